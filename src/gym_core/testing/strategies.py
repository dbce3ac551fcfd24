"""Hypothesis strategies for valid values. Each is a function, as Hypothesis's own are."""

from typing import Any, get_args

from hypothesis import strategies as st

from gym_core import items
from gym_core.capture.call import Call, Span
from gym_core.checkpoint.declarations import Kind
from gym_core.checkpoint.messages import WireEpisodeId
from gym_core.conversation import Conversation
from gym_core.identity import EpisodeId
from gym_core.manifest.model import Manifest
from gym_core.manifest.terms import DRIVER, KINDS, Domain, Profile
from gym_core.records import Change, Delete, Put
from gym_core.strict_json import JsonObject

__all__ = [
    "call_trees",
    "changes",
    "checkpoint_ids",
    "control_requests",
    "conversations",
    "episode_ids",
    "json_values",
    "manifests",
    "records",
    "rollout_ids",
]


def checkpoint_ids() -> st.SearchStrategy[str]:
    return st.builds(str.__add__, st.sampled_from("aZ07"), st.text("ab-._019Z", max_size=12))


def rollout_ids() -> st.SearchStrategy[str]:
    """Some nearly end like an attempt, such as `x-a0`."""
    endings = st.sampled_from(["", "-0", "-a", "-a0", "-a01", "-a1x"])
    return st.builds(lambda name, ending: name.replace("-a", "-b") + ending, checkpoint_ids(), endings)


def episode_ids() -> st.SearchStrategy[EpisodeId]:
    return st.builds(EpisodeId, rollout_ids(), st.integers(0, 3) | st.integers(0, 2**40))


def json_values() -> st.SearchStrategy[Any]:
    """What strict JSON carries without loss."""
    numbers = st.integers() | st.floats(allow_nan=False, allow_infinity=False)
    return st.recursive(
        st.none() | st.booleans() | numbers | st.text(max_size=8),
        lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=4), inner, max_size=3),
        max_leaves=6,
    )


def control_requests(now: float) -> st.SearchStrategy[tuple[str, JsonObject]]:
    """A route of the stock protocol and its body, with a deadline near the Unix time `now`."""
    attempts = episode_ids().map(lambda each: WireEpisodeId.of(each).model_dump())
    fields: dict[str, dict[str, st.SearchStrategy[Any]]] = {
        "prepare": {"restarts": st.lists(episode_ids().map(lambda each: each.capture_key), max_size=3)},
        "renew": {},
        "commit": {"checkpoint_dir": checkpoint_ids(), "episode_ids": st.none() | st.lists(attempts, max_size=3)},
        "restore": {"checkpoint_dir": checkpoint_ids(), "episode_ids": st.lists(attempts, max_size=3)},
        "resume": {},
        "retire": {"episode_ids": st.lists(attempts, min_size=1, max_size=3)},
        "forget": {"rollout_ids": st.lists(rollout_ids(), min_size=1, max_size=3)},
        "release": {"kept": st.lists(checkpoint_ids(), max_size=3)},
    }
    common = {
        "checkpoint_id": st.sampled_from(["c1", "c2"]) | checkpoint_ids(),
        "deadline_ts": st.floats(now - 9, now + 99),
    }
    return st.one_of(*(st.tuples(st.just(route), st.fixed_dictionaries(common | own)) for route, own in fields.items()))


def records(kind: str) -> st.SearchStrategy[JsonObject]:
    """The fields that an `export` hook returns for a participant of this kind."""
    fields: dict[Kind, dict[str, st.SearchStrategy[Any]]] = {
        Kind.ENVIRONMENT: {
            "task_digest": st.text("0123456789abcdef", min_size=64, max_size=64),
            "boundary": json_values(),
        },
        Kind.MODEL: {
            "rows": st.lists(json_values(), max_size=3),
            "generation_cuts": st.lists(json_values(), max_size=1),
        },
        Kind.AGENT: dict.fromkeys(("session", "boundary", "episode"), json_values()),
        Kind.RESOURCES: {"state": json_values()},
    }
    return st.fixed_dictionaries(fields[Kind(kind)])


def changes() -> st.SearchStrategy[Change]:
    """What the core hands to a store. They share a few owners and slots, so that they meet."""
    owners = st.sampled_from(["a", "a/b", "A", "é%"])
    slots = st.sampled_from(["head", "step/1", "step/10", ""])
    return st.builds(Put, owners, slots, st.binary(max_size=20)) | st.builds(Delete, owners, st.none() | slots)


@st.composite
def conversations(draw: st.DrawFn) -> Conversation:
    """A question, and turns of text or tool calls, each with its answer."""
    texts = st.text(min_size=1, max_size=12)
    conversation = Conversation(draw(texts))
    for turn in range(draw(st.integers(0, 3))):
        if draw(st.booleans()):
            call = items.function_call("tool", {"value": draw(texts)}, f"call_{turn}")
            conversation += [call, items.function_call_output(f"call_{turn}", draw(texts))]
        else:
            conversation += [items.assistant_message(draw(texts)), items.user_message(draw(texts))]
    return conversation


@st.composite
def call_trees(draw: st.DrawFn) -> list[Call]:
    """Calls for a `CaptureLedger`, parents first."""
    ids = st.lists(st.integers(0, 2**32 - 1), min_size=1, max_size=4)
    calls = list[Call]()
    for number in range(draw(st.integers(1, 6))):
        parent = draw(st.sampled_from([None, *(call.id for call in calls)]))
        generated = draw(ids)
        logprobs = [draw(st.floats(-50, 0)) for _ in generated]
        versions = [Span(0, len(generated), draw(st.integers(0, 9)))]
        calls.append(Call(f"call{number}", parent, draw(ids), generated, logprobs, versions))
    return calls


@st.composite
def manifests(draw: st.DrawFn) -> Manifest:
    texts = st.text(min_size=1, max_size=10).map(lambda text: f"t{text}t") | st.sampled_from(
        ["no", "1.0", "null", "a: b"]
    )
    kind = draw(st.sampled_from(KINDS))
    profile = draw(st.sampled_from(get_args(Profile)))
    dataset = {"name": draw(texts), "type": "example", "jsonl_fpath": "data/rows.jsonl"}
    benchmark = {"canonical_split": "test", "standard_prompt_config": "prompt.yaml"}
    if kind == "benchmark":
        dataset |= {"type": "benchmark", "prepare_script": "prepare.py"}
    bounds = draw(st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=2, max_size=2))
    return Manifest.model_validate(
        {name: draw(texts) for name in ("version", "description", "modality", "resources_server", "agent_server")}
        | {
            "name": draw(checkpoint_ids()),
            "kind": kind,
            "integration_profile": profile,
            "domain": draw(st.sampled_from(get_args(Domain))),
            "licensing": draw(st.sampled_from(["unknown", "MIT", "Apache-2.0 OR MIT"])),
            "authors": draw(st.lists(texts, min_size=1, max_size=3, unique=True)),
            "reward": {"range": sorted(bounds), "higher_is_better": draw(st.booleans())},
            "datasets": [dataset],
            "model_server": "policy_model",
            "rollout_driver": "driver:collect" if profile == DRIVER else None,
            **(benchmark if kind == "benchmark" else {}),
        }
    )
