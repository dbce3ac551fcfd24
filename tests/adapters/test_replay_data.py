"""Routed experts and sampling masks: each stays with its own token."""

import base64

import anyio
import numpy as np
import pytest
from attrs import evolve

from gym_adapters import Resources, Rollouts
from gym_adapters.engines import SGLangEngine, VLLMEngine, sglang
from gym_adapters.engines.tokenizer_format import TokenizerFormat
from gym_adapters.formats import nemo_rl_result, padded, verl_fields
from gym_core import Call, CaptureLedger, InputError
from gym_core.capture.experts import RoutedExperts
from gym_core.capture.rows import without_stale_tokens
from support.harness import row, run_one
from support.tokens import (
    FakeSGLang,
    FakeVLLM,
    IncrementalSGLang,
    ToyEngine,
    ToyTokenizer,
    assert_true_to_the_engine,
    candidates_at,
    experts_at,
    trained_text,
)

pytestmark = pytest.mark.anyio

REPLIES = ("ab, first", "second")
BOTH = {"return_routed_experts": True, "return_sampling_mask": True, "top_k": 2}


class TwoTurns(Resources):
    def respond(self, message):
        return "Go on.", message != REPLIES[0]

    def verify(self, response):
        return 1


class Routing(ToyEngine):
    """It gives each token's experts at once, and lets `spoil` change a chunk."""

    extra_settings = tuple(BOTH)
    spoil = staticmethod(lambda chunk, position: chunk)

    async def sample(self, sampling):
        ids, start = list(sampling.prompt_ids), sampling.experts_from
        async for chunk in super().sample(sampling):
            mask = [candidates_at(len(ids), chunk.ids[0])]
            ids += chunk.ids
            whole = evolve(chunk, routed_experts=experts_at(ids, start), sampling_mask=mask, text="?")
            yield self.spoil(whole, len(ids) - len(sampling.prompt_ids))
            start = len(ids) - 1


def assert_aligned(only):
    assert_true_to_the_engine(only)
    assert only.routed_experts.tolist() == experts_at(only.token_ids)
    tokens = enumerate(zip(only.token_ids, only.token_mask, strict=True))
    assert only.sampling_mask == [candidates_at(at, token) if trained else [] for at, (token, trained) in tokens]


async def only_row(engine, sampling=BOTH, **options):
    outcome = await run_one(TwoTurns, engine, sampling=sampling, **options)
    assert outcome.failure is None
    [only] = outcome.training_rows()
    return only


@pytest.fixture(params=[FakeVLLM, FakeSGLang, IncrementalSGLang])
def server(request, monkeypatch):
    monkeypatch.setattr(TokenizerFormat, "load", lambda *_: TokenizerFormat(ToyTokenizer()))
    monkeypatch.setattr(sglang, "expert_shape_of", lambda model: (2, 2))
    with request.param(*REPLIES) as running:
        yield running


def engine_for(server):
    return (VLLMEngine if server.name == "vllm" else SGLangEngine)(server.url)


async def test_servers_give_both_across_aborts_dropped_streams_and_turns(server):
    server.faults = [("abort", 2), ("drop", 3), (None, None), ("abort", 1)]
    only = await only_row(engine_for(server))
    assert (trained_text(only), only.logprob_scale, len(server.requests)) == ("ab, first¶second¶", "truncated", 5)
    assert_aligned(only)


async def test_reply_that_we_end_gets_its_experts_from_a_request_for_one_token(server):
    server.faults = [("drop", 5)]  # Its last event, which has the experts, must not come with the first.
    only = await only_row(engine_for(server), BOTH | {"stop": ","})
    assert (trained_text(only), server.requests[-1]["limit"]) == ("ab,", 1)
    assert_aligned(only)


@pytest.mark.parametrize("switch", ["return_routed_experts", "return_sampling_mask"])
async def test_each_comes_only_when_asked_for_and_a_server_without_it_fails_by_name(server, switch):
    fields = (await only_row(engine_for(server), {switch: True, "top_k": 2})).to_json()
    assert fields.keys() & {"routed_experts", "sampling_mask"} == {switch.removeprefix("return_")}

    server.gives_replay = False
    outcome = await run_one(TwoTurns, engine_for(server), sampling={switch: True, "top_k": 2})
    assert f"did not give what {switch} asks for" in outcome.failure.message


async def test_mask_without_top_k_is_refused_before_it_is_sent(server):
    outcome = await run_one(TwoTurns, engine_for(server), sampling={"return_sampling_mask": True})
    assert ("only under top_k" in outcome.failure.message, server.requests) == (True, [])


async def test_both_survive_a_kill_and_a_checkpoint_in_the_middle_of_a_reply(tmp_path):
    engine, stuck = Routing(*REPLIES), anyio.Event()

    async def stall(position):
        if len(engine.samplings) == 2 and position == 3:
            stuck.set()
            await anyio.sleep_forever()

    engine.before_token = stall
    async with Rollouts(TwoTurns, engine, journal=tmp_path / "first", sampling=BOTH) as rollouts:
        await rollouts.submit(row(), group_id="g")
        await stuck.wait()
        await rollouts.pause()
        await rollouts.checkpoint(tmp_path / "saved")

    for journal in ("first", "restored"):
        engine = Routing(*REPLIES)
        async with Rollouts(TwoTurns, engine, journal=tmp_path / journal, sampling=BOTH) as rollouts:
            if journal == "restored":
                await rollouts.restore(tmp_path / "saved")
            [group] = await rollouts.take()
        [continued] = engine.samplings
        assert (continued.position, continued.experts_from) == (3, len(continued.prompt_ids) - 1)
        assert_aligned(*group.training_rows())


async def test_whole_array_in_one_chunk_is_trimmed_with_the_tokens_after_a_stop():
    class AtOnce(ToyEngine):
        async def sample(self, sampling):
            chunks = [chunk async for chunk in super().sample(sampling)]
            ids = [chunk.ids[0] for chunk in chunks] + [65, 66]
            yield evolve(
                chunks[-1],
                ids=ids,
                logprobs=[chunk.logprobs[0] for chunk in chunks] + [-1, -1],
                routed_experts=np.array(experts_at(sampling.prompt_ids + ids), "int32"),
                sampling_mask=[candidates_at(at, token) for at, token in enumerate(ids, len(sampling.prompt_ids))],
            )

    engine = AtOnce(*REPLIES)
    assert_aligned(await only_row(engine, {"stop_token_ids": [256]}))
    assert len(engine.samplings) == 2


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"routed_experts": [[[1, 2], [3, 4]]] * 2}, "came for 2 tokens"),
        ({"routed_experts": [[[1, 2]]]}, "changed their shape"),
        ({"routed_experts": [[[1, 2], [3]]]}, "differ in shape"),
        ({"routed_experts": np.full((1, 2, 2), -1, "int16")}, "out of that range"),
        ({"routed_experts": np.full((1, 2, 2), 0.5)}, "whole numbers"),
        ({"sampling_mask": [[1, 2]]}, "not in its own sampling mask"),
        ({"sampling_mask": None}, "a sampling mask for 0"),
    ],
)
async def test_values_that_are_out_of_step_are_never_trained_on(change, cause):
    engine = Routing("one turn")
    engine.spoil = lambda chunk, position: evolve(chunk, **change) if position == 3 else chunk
    only = await only_row(engine, {})
    assert (cause in only.untrainable, only.token_ids, only.routed_experts) == (True, [], None)


def test_ledger_refuses_experts_of_another_length_and_does_not_train_a_branch_that_has_only_some():
    ledger, ids = CaptureLedger(), [1, 2, 3]
    first = Call("first", None, ids[:2], ids[2:], [-1], routed_experts=experts_at(ids))
    with pytest.raises(InputError, match="for 1 tokens, not 2"):
        ledger.record("7-0", evolve(first, routed_experts=experts_at(ids, 1)))
    changes = ledger.record("7-0", first) + ledger.record("7-0", Call("second", "first", [4], [5], [-1]))
    reopened = CaptureLedger(changes)
    assert reopened.rows("7-0", used=["first"])[0].routed_experts == RoutedExperts.of(experts_at(ids))
    assert "only some" in reopened.rows("7-0")[0].untrainable


async def test_formats_hand_them_over_in_the_shapes_that_trainers_take():
    long, short = await only_row(Routing(*REPLIES), version=0), await only_row(Routing("no"))
    experts, never_routed = experts_at(long.token_ids), [[0, 1], [0, 1]]
    assert np.asarray(long.routed_experts).tolist() == experts
    stored = long.to_json()["routed_experts"]
    assert np.frombuffer(base64.b64decode(stored["data"]), stored["dtype"]).reshape(stored["shape"]).tolist() == experts

    log = nemo_rl_result(long, arrays="numpy")["message_log"]
    assert [len(each["routed_experts"]) for each in log] == [len(each["token_ids"]) for each in log]
    assert np.concatenate([each["routed_experts"] for each in log]).tolist() == [*experts, never_routed]
    assert verl_fields(long, response_length=4)["routed_experts"].tolist() == experts[: long.prompt_len + 4]

    batch = padded([short, long], pad_id=0, arrays="numpy")
    gap = len(long.token_ids) - len(short.token_ids)
    assert batch["routed_experts"][0].tolist() == experts_at(short.token_ids) + [never_routed] * (gap + 1)
    unpadded = [[each for each in ids if each >= 0] for ids in batch["sampling_mask"][0].tolist()]
    assert unpadded == short.sampling_mask + [[]] * gap
    with pytest.raises(InputError, match="has no routed experts"):
        padded([long, evolve(short, routed_experts=None)], pad_id=0, arrays="numpy")

    first, second = long.weight_version_spans
    fresh = without_stale_tokens(evolve(long, weight_version_spans=[first, second._replace(version=1)]), 1)
    assert fresh.stale_tokens
    assert_aligned(fresh)
