import threading

import pytest

from gym_adapters import Resources
from gym_adapters.engines import OpenAIEngine
from support.chat_server import completion
from support.clock import LIMIT
from support.harness import row, run_one
from support.world import tool_call

pytestmark = pytest.mark.anyio


class Plain(Resources):
    def verify(self, response):
        return 1


@pytest.fixture
def run(chat_server):
    return lambda task=None, **options: run_one(Plain, OpenAIEngine(chat_server.url), task, **options)


async def test_request_and_tool_loop_have_the_chat_shape(chat_server, run):
    thinking = tool_call("look", at="é") | {"reasoning_content": "Hmm.", "content": "One moment."}
    replies = iter([completion(thinking, "tool_calls"), completion("A cat \ud83d", "length")])
    chat_server.reply = lambda body: next(replies)
    picture = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA", "detail": "low"}}
    tool = {"type": "function", "function": {"name": "look", "parameters": {"type": "object"}}}
    request = {"input": [{"role": "user", "content": [picture]}], "instructions": "Be brief.", "tools": [tool]}

    outcome = await run({"responses_create_params": request | {"max_output_tokens": 9, "top_p": None}})

    last = chat_server.requests[1]
    assert (last["model"], last["max_tokens"], last["tools"], "top_p" in last) == ("tiny", 9, [tool], False)
    system, user, assistant, answer = last["messages"]
    assert (system["content"], user["content"]) == ("Be brief.", [picture])
    assert (assistant["reasoning_content"], assistant["content"]) == ("Hmm.", "One moment.")
    assert answer["tool_call_id"] == assistant["tool_calls"][0]["id"]
    assert (outcome.response.output_text, outcome.response.truncated) == ("A cat \ud83d", "max_output_tokens")


async def test_passing_faults_are_ridden_out_within_one_attempt(chat_server, run):
    replies = iter([(429, {}, {"retry-after": "0"}), None, (503, {}), completion("ok")])
    chat_server.reply = lambda body: next(replies)
    assert (await run(max_attempts=1)).reward == 1


@pytest.mark.parametrize(
    ("reply", "kind", "said"),
    [
        ((500, {"error": "a bug"}), "model_error", "(try 5)"),
        (None, "model_error", "dropped the connection"),
        ((200, b"<html>"), "model_error", "not a chat completion"),
        ((200, {"choices": []}), "model_error", "not a chat completion"),
        ((200, {"choices": [{"message": {}}]}), "model_error", "not a chat completion"),
        (completion({"content": 5}), "model_error", "not a chat completion"),
        (completion({"tool_calls": [{"function": {"name": None}}]}), "model_error", "not a chat completion"),
        (completion("half", "abort"), "model_error", "finish_reason 'abort'"),
        ((400, {"error": "no such field"}), "model_rejected", "no such field"),
    ],
)
async def test_lasting_fault_is_a_typed_failure_that_names_the_address(chat_server, run, reply, kind, said):
    chat_server.reply = lambda body: reply
    failure = (await run(max_attempts=1)).failure
    assert (failure.kind, failure.terminal) == (kind, kind == "model_rejected")
    assert said in failure.message
    assert chat_server.url in failure.message


async def test_slow_engine_times_out(chat_server, run, clock):
    over = threading.Event()
    chat_server.reply = lambda body: clock.skip() or (over.wait() and None)
    assert (await run(step_timeout=LIMIT)).failure.kind == "model_timeout"
    over.set()


@pytest.mark.parametrize(
    "message",
    ["This model's maximum context length is 8 tokens.", "the request exceeds the available context size"],
)
async def test_full_context_ends_the_episode_and_it_is_scored(chat_server, run, message):
    full = 400, {"error": {"message": message}}
    chat_server.reply = lambda body: full if body["messages"][1:] else completion(tool_call("look"))
    outcome = await run(row())
    assert (outcome.reward, outcome.response.truncated) == (1, "context_length")


async def test_reply_limit_that_does_not_fit_is_not_a_full_context(chat_server, run):
    refusal = 400, {"error": {"message": "'max_tokens' is too large: 8192. The maximum context length is 4096."}}
    chat_server.reply = lambda body: refusal if "max_tokens" in body else completion("An answer.")
    assert (await run(sampling={"max_output_tokens": 8192})).response.output_text == "An answer."
