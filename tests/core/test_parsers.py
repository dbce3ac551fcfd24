"""Each parser of ours, on sound input with a few parts replaced. It may refuse, but only with our own errors."""

import json
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gym_adapters.rows import read_rows
from gym_adapters.serving.sessions import SessionCookie
from gym_adapters.workspace.roots import interpolated
from gym_core import Caller, Checkpoint, EpisodeId, GymError, staging, strict_json
from gym_core.checkpoint import files, wire
from gym_core.checkpoint.messages import read_request
from gym_core.dialects import DIALECTS
from gym_core.manifest import config, launching
from gym_core.manifest.composition import compose
from gym_core.manifest.documents import read_mapping
from gym_core.rollout.metrics import metrics_of
from gym_core.rollout.task import Task
from gym_core.staging.ledger import StagedLedger
from gym_core.staging.lineage import request_items
from gym_core.testing.strategies import json_values
from support.cases import few_or_all
from support.worker import coordinates_of, staged

junk = (
    st.sampled_from([None, True, -1, 2**70, 1e308, "", "\ud83d", "${x}", "???", [], {}, [None], [[]], [{}]])
    | json_values()
)


def places_in(value, path=()):
    yield path
    for key, each in value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ():
        yield from places_in(each, (*path, key))


@st.composite
def spoilt(draw, sound):
    whole = [json.loads(json.dumps(sound))]
    for _ in range(draw(st.integers(1, 2))):
        *path, last = draw(st.sampled_from(list(places_in(whole))[1:]))
        holder = whole
        for key in path:
            holder = holder[key]
        if path and draw(st.integers(0, 4)) == 0:
            del holder[last]
        else:
            holder[last] = json.loads(json.dumps(draw(junk)))
    return whole[0]


TOOL = {"name": "f", "description": "d", "parameters": {"type": "object"}}
SAMPLING = {"temperature": 1, "top_p": 1, "stream": True}
RESPONSES = SAMPLING | {
    "input": [
        {"role": "user", "content": [{"type": "input_text", "text": "q"}, {"type": "input_image", "image_url": "u"}]},
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "hm"}]},
        {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "c", "output": "1"},
    ],
    **{"tools": [{"type": "function", **TOOL}], "tool_choice": {"type": "function", "name": "f"}},
    **{"text": {"format": {"type": "json_schema", "schema": {}}}, "reasoning": {"effort": "low"}, "instructions": "i"},
}
CHAT = SAMPLING | {
    "messages": [
        {"role": "user", "content": [{"type": "text", "text": "q"}, {"type": "image_url", "image_url": {"url": "u"}}]},
        {
            "role": "assistant",
            "content": "a",
            "tool_calls": [{"id": "c", "function": {"name": "f", "arguments": "{}"}}],
        },
        {"role": "tool", "tool_call_id": "c", "content": "1"},
    ],
    **{"tools": [{"type": "function", "function": TOOL}], "tool_choice": {"function": {"name": "f"}}, "stop": ["x"]},
    **{"response_format": {"type": "json_schema", "json_schema": {"schema": {}}}, "max_tokens": 5, "n": 1},
}
MESSAGES = SAMPLING | {
    "messages": [
        {"role": "user", "content": [{"type": "image", "source": {"media_type": "image/png", "data": "AA"}}]},
        {
            "role": "assistant",
            "content": [
                {"type": "thinking", "thinking": "hm"},
                {"type": "tool_use", "id": "c", "name": "f", "input": {}},
            ],
        },
        {
            "role": "user",
            "content": [{"type": "tool_result", "tool_use_id": "c", "content": [{"type": "text", "text": "1"}]}],
        },
    ],
    **{"system": "s", "tools": [TOOL], "tool_choice": {"type": "tool", "name": "f"}, "stop_sequences": ["x"]},
}
SNAPSHOT = staged(
    {"rollout_id": "r", "model_call_id": "c", "prev_len": 0, "mode": "text"}
    | dict.fromkeys(("parent_call_id", "parent_chain_hash")),
    [],
    [1],
    [2],
)
RECORD = coordinates_of(SNAPSHOT) | {"mode": "text", "response_id": "id"}
LEDGER_ROW = RECORD | {"staging_digest": RECORD["digest"], "context_len": 1, "context_digest": "0" * 64}
SERVER = {"entrypoint": "app.py", "host": "h", "port": 1}
CONFIG = {
    "checkpoint": {"enabled": True, "control_auth_token": "t"},
    "rows": "data/rows.jsonl",
    "base": {"resources_servers": {"r": SERVER | {"domain": "other", "limit": "${rows}"}}},
    "tools": {"_inherit_from": "base", "_delete_key": "none"},
    "policy_model": {"responses_api_models": {"m": SERVER | {"base_url": ["u"], "gym_core": {"store": "s"}}}},
    "agent": {
        "responses_api_agents": {
            "simple_agent": SERVER
            | {
                "resources_server": {"type": "resources_servers", "name": "tools"},
                "model_server": {"type": "responses_api_models", "name": "policy_model"},
                "max_steps": 3,
                "datasets": [{"name": "e", "type": "example", "jsonl_fpath": "${rows}"}],
            }
        }
    },
}
LAUNCHED = {name: CONFIG[name] for name in ("checkpoint", "policy_model", "agent")} | {"tools": CONFIG["base"]}
ROOT = json.loads(next(Path(__file__).parents[1].glob("data/format_1/of_servers/checkpoint.json")).read_text())


def as_a_model_server_does(path):
    def parse(body):
        parsed, params = DIALECTS[path].parse(body)
        conversation = parsed.conversation
        ledger = StagedLedger("r", {})
        ledger.begin(EpisodeId("r"), "c", 0.0, request_items(body), params)
        with suppress(ValueError):  # The engines turn this into a refusal.
            conversation.to_chat()

    return parse


def as_config(tree):
    return read_mapping(
        json.dumps(tree, ensure_ascii=False).encode(errors="replace").decode(), "config.yaml", is_config=True
    )


def composed(tree):
    resolved = config.resolve(as_config(tree), lambda path, place: as_config({}), interpolated)
    if resolved.is_sound:
        parts = compose(resolved, None, resolved.tree.place)
        parts.max_steps(), parts.mirrors(), launching.all_called_by(resolved, parts.agent)
        launching.tree_for(resolved, parts.agent, "h", {parts.agent.name: 1}, {})


def launched(tree):
    for name in ("agent", "policy_model"):
        instance = launching.instance_in(tree := as_config(tree), name)
        launching.options_of(tree, instance), launching.own_options_of(instance)


PARSERS = {
    "row": (
        lambda row: (Task.from_row(row), wire.episode_of_row(row)),
        {"responses_create_params": RESPONSES, "_ng_rollout_id": "r", "_ng_attempt_index": 1},
    ),
    "materialized row": (
        Task.from_row,
        {"task_id": {}, "task_input": {"responses_create_params": {"input": "q"}, "task_data": {"a": 1}}},
    ),
    "responses": (as_a_model_server_does("/v1/responses"), RESPONSES),
    "chat": (as_a_model_server_does("/v1/chat/completions"), CHAT),
    "messages": (as_a_model_server_does("/v1/messages"), MESSAGES),
    "control request": (
        lambda body: read_request("gym-core/commit", body),
        {
            "checkpoint_id": "c",
            "deadline_ts": 1.0,
            "checkpoint_dir": "d",
            "episode_ids": [{"rollout_id": "r"}],
            "extension": {"epoch": 1},
        },
    ),
    "root manifest": (lambda root: Checkpoint.from_bytes(strict_json.dumps(root)), ROOT),
    "results": (
        lambda result: metrics_of([result, result] if isinstance(result, dict) else []),
        {
            "reward": 1.0,
            "_ng_task_index": 0,
            "_ng_rollout_index": 0,
            "mask_sample": False,
            "response": {"usage": {"input_tokens": 1}},
        },
    ),
    "manifest and result": (
        lambda both: isinstance(both, list) and len(both) == 2 and staging.build_receipt(*both),
        [
            {"rollout_id": "r", "records": [RECORD], "failures": []},
            {"reward": 1, "response": {"id": "id", "output": RESPONSES["input"]}},
        ],
    ),
    "snapshots": (
        lambda given: staging.verify_and_linearize(
            {"rollout_id": "r", "manifest": [RECORD], "terminal_model_call_id": "c"}, given
        ),
        [SNAPSHOT],
    ),
    "ledger row": (
        lambda row: StagedLedger.carried_over({"rows": [row], "generation_cuts": []}, EpisodeId("r", 1)),
        LEDGER_ROW,
    ),
    "config": (composed, CONFIG),
    "launched config": (launched, LAUNCHED),
}


@few_or_all("examples", 80, 400)
@pytest.mark.parametrize("name", PARSERS)
def test_json(name, examples):
    parse, sound = PARSERS[name]
    parse(json.loads(json.dumps(sound)))

    @settings(max_examples=examples, report_multiple_bugs=False)
    @given(spoilt(sound))
    def check(value):
        with suppress(GymError):
            parse(value)

    check()


@pytest.mark.parametrize("name", [[], {}, ["tools"]])
def test_a_reference_whose_name_is_no_text_gives_no_address(name):
    tree = json.loads(json.dumps(LAUNCHED))
    tree["agent"]["responses_api_agents"]["simple_agent"]["resources_server"] = {"name": name}
    tree = as_config(tree)
    assert "resources_url" not in launching.options_of(tree, launching.instance_in(tree, "agent"))


def texts_of(*pieces):
    return st.lists(st.sampled_from(pieces) | st.text(max_size=2), max_size=14).map("".join)


@settings(max_examples=600)
@given(
    texts_of(
        "a",
        ": ",
        "\n",
        "  ",
        "- ",
        "&x ",
        "*x",
        "<<",
        "[",
        "]",
        "{",
        "}",
        "? ",
        "!!",
        "!!int ",
        "|",
        "---",
        "1e3",
        "2026-13-01",
        "'",
        "\t",
        "#",
        "%YAML",
    )
)
def test_yaml(text):
    with suppress(GymError):
        assert isinstance(read_mapping(text, "file.yaml", is_config=len(text) % 2 == 0), dict)


@settings(max_examples=300)
@given(
    texts_of('{"a":', "1", "}", "[", "]", ",", "\n", "\r", "NaN", '"', "\ufeff"),
    st.sampled_from(["utf-8", "utf-16", "utf-32-be", "cp1252"]),
)
def test_row_files(text, encoding):
    with tempfile.NamedTemporaryFile(suffix=".jsonl") as file, suppress(GymError):
        Path(file.name).write_bytes(text.encode(encoding, errors="replace"))
        assert all(line > 0 for line, _ in read_rows(Path(file.name)))


@given(texts_of("/ng-rollout/", "a", "-a", "1", "9" * 500, "~", "%", "/", "٣"))
def test_paths_cookies_and_headers(text):
    assert (ticket := SessionCookie.read(text)) is None or ticket.steps >= 0
    with suppress(GymError):
        Caller.of(wire.split_prefix(text)[0], {wire.EPOCH_HEADER: text})


@settings(max_examples=400)
@given(st.booleans(), st.integers(0, 10**6), st.binary(max_size=3), st.integers(0, 3))
def test_damaged_checkpoint_files_give_sound_records_or_none(in_index, at, inserted, removed):
    records = [files.Exported.of("resources", name, EpisodeId(name), {"state": name, "side": [name]}) for name in "ab"]
    manifest, written = files.encode("resources", "one", "c1", records, True)
    contents = list(written.values())
    at %= len(contents[in_index])
    contents[in_index] = contents[in_index][:at] + inserted + contents[in_index][at + removed :]
    with suppress(GymError):
        stored, lost = files.decode(manifest, *contents, None)
        assert all((each.fields["state"], each.fields["side"]) == (each.key, [each.key]) for each in stored)
        assert {each.key for each in stored} | lost.keys() == {"a", "b"}
