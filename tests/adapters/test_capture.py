"""Exact tokens and generation cuts, on a trainer's own token engine."""

import asyncio
import math

import anyio
import pytest

from gym_adapters import Agent, Resources, Rollouts, tool
from gym_adapters.engines import Chunk, OpenAIEngine, TokenEngine, generation
from gym_core import Conversation, EngineError, SetupError
from support.clock import LIMIT
from support.harness import row, run_one
from support.tokens import AB, ToyEngine, ToyTokenizer, assert_true_to_the_engine, trained_text

pytestmark = pytest.mark.anyio

CALL = '<call>{"arguments":{ },"name":"look"}'  # Not as the template would spell it.


class World(Resources):
    checkpoint_mode = "stateless"

    @tool
    def look(self):
        return "a cab"

    def verify(self, response):
        return 0.5


def agent(run):
    return type("Custom", (Agent,), {"checkpoint_mode": "exported", "run": run})


async def rows_of(engine, task=None, **options):
    outcome = await run_one(World, engine, task, capture_tokens=True, **options)
    assert outcome.failure is None
    rows = outcome.training_rows()
    for each in rows:
        assert_true_to_the_engine(each)
    return rows


def aborting_at(*positions):
    left = list(positions)

    async def before_token(position):
        return bool(left) and position == left[0] and left.pop(0) is not None

    return before_token


async def test_next_prompt_and_row_keep_the_sampled_ids_though_the_text_encodes_otherwise():
    engine = ToyEngine("<think>ab</think>ab" + CALL, "😀 done")
    [only] = await rows_of(engine)

    first, second = (sampling.prompt_ids for sampling in engine.samplings)
    assert second[: len(first) + 9] == [*first, *b"<think>ab"]
    assert second.count(AB) == 1  # In the tool's output.
    assert only.token_ids[: len(second)] == second
    assert trained_text(only) == f"<think>ab</think>ab{CALL}¶😀 done¶"
    assert (only.prompt_len, only.reward, only.logprob_scale) == (len(first), 0.5, "raw")


async def test_template_that_drops_reasoning_starts_a_branch_and_each_token_is_trained_once():
    engine = ToyEngine("<think>hm</think>" + CALL, "done", tokenizer=ToyTokenizer(drops_reasoning=True))
    first, second = await rows_of(engine)
    assert (trained_text(first), trained_text(second)) == (f"<think>hm</think>{CALL}¶", "done¶")
    assert "hm" not in ToyTokenizer().decode(second.token_ids)


async def test_sub_agents_resets_few_shot_prompts_and_twin_replies_are_all_trained():
    async def run(self, episode):
        twins = await asyncio.gather(episode.model(episode.input), episode.model(episode.input))
        await asyncio.gather(
            *(episode.model(episode.input + twin.output + ask) for twin, ask in zip(twins, "xy", strict=True))
        )
        return (await episode.model(Conversation("Start afresh."))).output_text

    example = [
        {"role": "user", "content": "Q"},
        {"role": "assistant", "content": "A"},
        {"role": "user", "content": "Q2"},
    ]
    rows = await rows_of(ToyEngine("reset", "twin", "next"), row(example), agent=agent(run))

    assert sorted(map(trained_text, rows)) == ["next¶", "reset¶", "twin¶", "twin¶next¶"]
    assert [each.branch for each in rows] == [0, 1, 2, 3]


async def test_rows_hold_only_the_calls_that_the_finishing_attempt_used():
    prompts = iter(["dead end", "second try"])

    async def run(self, episode):
        prompt = next(prompts)
        await episode.model(prompt)
        return {"second try": "ok"}[prompt]

    [only] = await rows_of(ToyEngine("hi"), agent=agent(run))
    assert "second try" in ToyTokenizer().decode(only.token_ids)


async def test_cut_keeps_its_prefix_and_only_the_remaining_budget_is_asked_for():
    engine = ToyEngine("x" * 500)
    engine.before_token = aborting_at(40, 40)  # The second cut returns nothing.
    [only] = await rows_of(engine, sampling={"max_output_tokens": 100})
    assert [(each.position, each.max_tokens) for each in engine.samplings] == [(0, 100), (40, 60), (40, 60)]
    assert trained_text(only) == "x" * 100


async def test_tokens_carry_the_version_that_sampled_them_across_a_restart(tmp_path):
    engine, stuck = ToyEngine("0123456789" + CALL, "abcdefgh"), anyio.Event()

    async def update_then_stall(position):
        engine.version = 3 if position < 4 else 4
        if position == 7:
            stuck.set()
            await anyio.sleep_forever()

    engine.before_token = update_then_stall
    async with Rollouts(World, engine, journal=tmp_path / "j") as rollouts:
        await rollouts.submit(row(), group_id="g")
        await stuck.wait()

    engine = ToyEngine(*engine.replies)
    engine.version, engine.before_token = 6, aborting_at(20, 3)
    [only] = await rows_of(engine, journal=tmp_path / "j")

    assert engine.samplings[0].position == 7
    assert trained_text(only) == f"0123456789{CALL}¶abcdefgh¶"
    lengths = [(end - start, version) for start, end, version in only.weight_version_spans]
    assert lengths == [(4, 3), (3, 4), (4 + len(CALL), 6), (9, 6)]


async def test_constrained_call_is_regenerated_and_says_why():
    class Constraining(ToyEngine):
        _can_constrain = True

    engine = Constraining('{"a": 1}')
    engine.before_token = aborting_at(4)
    [only] = await rows_of(engine, sampling={"text": {"format": {"type": "json_object"}}})
    assert [each.position for each in engine.samplings] == [0, 0]
    assert only.calls[0]["cut_regenerate_reason"] == "response_format:json_object"
    assert trained_text(only) == '{"a": 1}¶'


async def test_finished_prefix_is_returned_without_decoding():
    class FailsOnce(ToyTokenizer):
        failures = iter([EngineError("lost at the last moment")])

        def parse_response(self, reply, *arguments, **options):
            if reply == "whole" and (error := next(self.failures, None)):
                raise error
            return super().parse_response(reply, *arguments, **options)

    engine = ToyEngine("whole", tokenizer=FailsOnce())
    assert trained_text((await rows_of(engine))[0]) == "whole¶"
    assert len(engine.samplings) == 1


@pytest.mark.parametrize(
    "cut_seconds", [generation._CUT_SECONDS, 0.6 * LIMIT], ids=["many cuts in time", "one cut in time"]
)
async def test_generation_that_keeps_growing_outlasts_the_step_timeout(cut_seconds, clock, monkeypatch):
    monkeypatch.setattr(generation, "_CUT_SECONDS", cut_seconds)

    async def slowly(position):
        clock.skip(LIMIT / 10)
        await anyio.sleep(0.001)  # The timers that are due get their turn.

    engine = ToyEngine("x" * 40)
    engine.before_token = slowly
    await rows_of(engine, step_timeout=LIMIT)
    assert len(engine.samplings) == 1


async def test_full_context_truncates_unless_the_prompt_never_fitted():
    outcome = await run_one(World, ToyEngine("y" * 99, context_length=30), row("x"))
    assert (outcome.response.truncated, outcome.response.output_text) == ("context_length", "y" * 11)
    outcome = await run_one(World, ToyEngine("y" * 99, context_length=30), row("x" * 50))
    assert outcome.failure.kind == "prompt_too_long"


@pytest.mark.parametrize("total", [1, 3])
async def test_a_reply_that_keeps_lacking_or_repeating_a_token_is_not_scored(total, monkeypatch):
    class Lossy(TokenEngine):
        async def sample(self, sampling):
            yield Chunk([104, 256], [-1.0, -1.0], finish="stop", text="h", total=total)

    monkeypatch.setattr("gym_adapters.engines.outages._LONGEST_OWN_PAUSE", 0)
    failure = (await run_one(World, Lossy(ToyTokenizer()), max_attempts=1)).failure
    assert failure.kind == "model_error" and "lost or repeated" in failure.message


@pytest.mark.parametrize(("text", "without_ids", "lost"), [("a b", "a b", ""), ("a b", " ", ""), ("1234", "3", "2")])
async def test_text_stands_in_only_for_as_many_tokens_as_it_can_hold(text, without_ids, lost):
    class Careless(TokenEngine):
        async def sample(self, sampling):
            for total, letter in enumerate(text[sampling.position :], 1):
                ids = [] if letter in without_ids else [ord(letter)]
                if sampling.position or letter not in lost:
                    yield Chunk(ids, [-1.0] * len(ids), text=letter, total=total)
            yield Chunk([256], [-1.0], finish="stop", total=total + 1)

    assert (await run_one(World, Careless(ToyTokenizer()), max_attempts=1)).response.output_text == text


async def test_a_space_that_the_tokenizer_drops_excuses_no_lost_token():
    class Dropping(ToyTokenizer):
        def decode(self, *args, **options):
            return super().decode(*args, **options).removeprefix(" ")

    class Lossy(TokenEngine):
        async def sample(self, sampling):
            if not sampling.position:
                yield Chunk([*b"a:"], [-1.0] * 2, text="a:", total=2)
                yield Chunk([*b"  y", 256], [-1.0] * 4, finish="stop", text="  y", total=7)
            else:
                yield Chunk([*b"\n  y", 256], [-1.0] * 5, finish="stop")

    assert (await run_one(World, Lossy(Dropping()), max_attempts=1)).response.output_text == "a:\n  y"


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"total": 6}, "did not send an id for each token"),
        ({"logprobs": [-1.0]}, "2 token ids came with 1 logprobs"),
        ({"logprobs": [-1.0, -math.inf]}, "finite"),
        ({"logprobs": [-1.0, None]}, "numbers"),
        ({"ids": [104, -1]}, "whole numbers"),
    ],
)
async def test_tokens_that_cannot_be_proved_are_untrainable_but_the_rollout_is_scored(fields, reason):
    class Faulty(TokenEngine):
        async def sample(self, sampling):
            yield Chunk(**{"ids": [104, 256], "logprobs": [-1.0, -1.0], "finish": "stop", "text": "hello"} | fields)

    outcome = await run_one(World, Faulty(ToyTokenizer()))
    [only] = outcome.training_rows()
    assert (outcome.reward, outcome.response.output_text, only.token_ids) == (0.5, "hello", [])
    assert reason in only.untrainable


async def test_capture_is_refused_on_an_engine_with_no_ids(chat_server):
    with pytest.raises(SetupError, match="not token ids"):
        await rows_of(OpenAIEngine(chat_server.url))
    assert chat_server.requests == []
    [only] = (await run_one(World, OpenAIEngine(chat_server.url))).training_rows()
    assert only.untrainable == "the engine gave no token ids"


async def test_reply_is_whole_when_the_engine_leaves_the_stop_token_out():
    class NoStopToken(TokenEngine):
        async def sample(self, sampling):
            yield Chunk(list(b"hi"), [-1.0, -1.0], finish="stop")

    assert (await run_one(World, NoStopToken(ToyTokenizer()))).response.output_text == "hi"
