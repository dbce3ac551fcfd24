"""The vLLM and SGLang engines, against stand-ins for servers that need a GPU."""

from collections import Counter

import pytest

from gym_adapters import Resources, Rollouts
from gym_adapters.engines.choose import choose_engine
from gym_adapters.engines.tokenizer_format import TokenizerFormat
from gym_core import SetupError
from support.harness import row, run_one
from support.tokens import (
    FakeSGLang,
    FakeVLLM,
    IncrementalSGLang,
    ToyTokenizer,
    assert_true_to_the_engine,
    trained_text,
)

pytestmark = pytest.mark.anyio

REPLIES = ("ab, first", "second")


class TwoTurns(Resources):
    def respond(self, message):
        return "Go on.", message != REPLIES[0]

    def verify(self, response):
        return 1


def auto(*servers, needs_ids=True):
    return choose_engine(
        "auto", None, [server.url for server in servers], api_key=None, tokenizer=None, needs_ids=needs_ids
    )


@pytest.fixture(params=[FakeVLLM, FakeSGLang, IncrementalSGLang])
def server(request, monkeypatch):
    monkeypatch.setattr(TokenizerFormat, "load", lambda name, template: TokenizerFormat({"toy": ToyTokenizer()}[name]))
    with request.param(*REPLIES) as running:
        yield running


async def test_auto_finds_the_engine_and_versions_come_from_the_server(server):
    server.faults = [("update", 4)]
    [only] = (await run_one(TwoTurns, auto(server), capture_tokens=True)).training_rows()
    assert_true_to_the_engine(only)
    assert trained_text(only) == "ab, first¶second¶"
    assert [(end - start, version) for start, end, version in only.weight_version_spans] == [(4, 3), (6, 4), (7, 4)]
    assert only.logprob_scale == {"vllm": "raw", "sglang": "tempered"}[server.name]


@pytest.mark.parametrize("fault", ["abort", "drop"])
async def test_broken_stream_is_continued_and_the_caller_sees_one_reply(server, fault):
    server.faults = [(fault, 5)]
    outcome = await run_one(TwoTurns, auto(server), max_attempts=1, sampling={"max_output_tokens": 50})
    [only] = outcome.training_rows()
    assert_true_to_the_engine(only)
    assert trained_text(only) == "ab, first¶second¶"
    first, second, _ = server.requests
    assert (second["prompt"], second["limit"]) == ([*first["prompt"], *b"ab, f"], 45)


async def test_missing_ids_make_that_call_untrainable_and_the_next_a_new_branch(server):
    server.faults = [("swallow", 2)]
    good, bad = (await run_one(TwoTurns, auto(server))).training_rows()
    assert trained_text(good) == "second¶"
    assert "the engine sampled 3 tokens but sent 2 ids" in bad.untrainable


async def test_limit_beyond_the_context_still_gives_what_fits(server):
    server.context_length = 25
    outcome = await run_one(TwoTurns, auto(server), sampling={"max_output_tokens": 1000})
    assert (outcome.response.output_text, outcome.response.truncated) == (
        {"vllm": "ab, ", "sglang": "ab"}[server.name],
        "context_length",
    )


async def test_image_passes_through_and_the_row_says_that_it_is_not_exact(server):
    content = [{"type": "input_image", "image_url": "data:image/png;base64,AAAA"}]
    outcome = await run_one(TwoTurns, auto(server), row([{"role": "user", "content": content}]))
    assert server.chat_requests[0]["messages"][0]["content"][0]["type"] == "image_url"
    assert "images" in outcome.training_rows()[0].untrainable


async def test_rollouts_spread_and_stay_on_their_server_until_it_dies(server):
    with type(server)(*REPLIES) as other:
        async with Rollouts(TwoTurns, auto(server, other), journal=None, max_attempts=1) as rollouts:

            async def run_ten():
                for number in range(10):
                    await rollouts.submit(row(f"task {number}"))
                assert [group.outcomes[0].reward for group in await rollouts.take(10)] == [1] * 10

            await run_ten()
            for each in (server, other):
                calls_by_task = Counter(bytes(request["prompt"][:12]) for request in each.requests)
                assert set(calls_by_task.values()) == {2}
            other.stop()
            await run_ten()
            other.start()


async def test_auto_without_a_tokenizer_uses_chat_unless_ids_are_needed(server, monkeypatch, caplog):
    def missing(name, template):
        raise SetupError("No tokenizer.")

    monkeypatch.setattr(TokenizerFormat, "load", missing)
    assert (await run_one(TwoTurns, auto(server, needs_ids=False))).response.output_text == "By chat."
    assert "No tokenizer." in caplog.text
    with pytest.raises(SetupError, match="No tokenizer"):
        await run_one(TwoTurns, auto(server))


async def test_request_with_no_limit_does_not_get_the_servers_small_default(server):
    server.replies = ("x" * 150,)
    assert (await run_one(TwoTurns, auto(server))).response.output_text == "x" * 150
