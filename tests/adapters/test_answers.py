"""Only a real answer is scored, and whatever the policy itself did is."""

import pytest

from gym_adapters import Agent, Resources, tool
from gym_adapters.engines import OpenAIEngine, ScriptedEngine
from gym_core import ModelReply, Response, SetupError, items
from support.chat_server import completion
from support.harness import in_turn, run_one
from support.world import tool_call

pytestmark = pytest.mark.anyio

FULL = 400, {"error": {"message": "Too much.", "code": "context_length_exceeded"}}
GUESS = tool_call("look") | {"content": "It may be 42."}


class Graded(Resources):
    @tool
    def look(self) -> str:
        return "Nothing."

    def verify(self, response):
        last_message = next(reversed(items.assistant_texts(response.output)), "")  # As NeMo Gym's verifiers read it.
        return {"reward": 1, "answer": response.output_text, "last_message": last_message}


class Judged(Resources):
    async def verify(self, response):
        return float(await self.judge("grader", "Is it right?") == "YES")


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        ("<think>41? No.</think>\n\n42", "42"),
        ("41? No.\n</think>\n\n42", "42"),
        ("<think>It may be 42, or", ""),
        ("[THINK]41? No.[/THINK]42", "42"),
        ("<think>a</think>4<think>b</think>2", "42"),
        ('<think>Say "41"</think>42', "42"),
        ("Write `<think>` first.", "Write `<think>` first."),
        ("  42\n", "  42\n"),
        ("Wrap it in <think> tags.", "Wrap it in <think> tags."),
    ],
)
async def test_inline_reasoning_is_never_graded(text, answer):
    result = (await run_one(Graded, in_turn(text))).result
    assert (result["answer"], result["last_message"]) == (answer, answer)
    assert Response(output=[items.assistant_message(text)]).output_text == answer


async def test_an_answer_that_follows_reasoning_may_speak_of_the_tags():
    code = 're.sub(r"<think>.*?</think>\\s*", "", text)'
    assert (await run_one(Graded, in_turn({"reasoning_content": "Hm.", "content": code}))).result["answer"] == code


async def test_a_call_that_a_chat_server_has_left_in_its_text_is_made(chat_server):
    replies = iter(['<tool_call>\n{"name": "look", "arguments": {}}\n</tool_call>', "42"])
    chat_server.reply = lambda body: completion(next(replies))
    outcome = await run_one(Graded, OpenAIEngine(chat_server.url))
    assert ([call["name"] for call in outcome.response.tool_calls], outcome.result["answer"]) == (["look"], "42")


async def test_inline_reasoning_is_no_move_and_goes_back_to_the_model_as_it_came():
    class Game(Resources):
        def respond(self, message):
            moves.append(message)
            return "Again.", len(moves) == 2

        def verify(self, response):
            return 1

    moves, script = [], in_turn("<think>Not 1.</think>2", "3")
    outcome = await run_one(Game, script)
    assert moves == ["2", "3"]
    assert script.requests[1].messages[1]["content"] == "<think>Not 1.</think>2"
    assert items.reasoning_text(outcome.response.output[0]) == "Not 1."
    assert len(outcome.training_rows()) == 1


@pytest.mark.parametrize("last", ["", {"reasoning_content": "It is 42."}], ids=["empty", "only_reasoning"])
async def test_an_earlier_reply_does_not_stand_in_for_the_last(last):
    result = (await run_one(Graded, in_turn(GUESS, last))).result
    assert (result["answer"], result["last_message"]) == ("", "")


async def test_a_last_reply_that_only_calls_a_tool_has_no_answer():
    assert (await run_one(Graded, in_turn(GUESS, tool_call("look")), max_steps=2)).result["answer"] == ""


@pytest.mark.parametrize(
    "verdict",
    [
        ModelReply(),
        ModelReply.from_message(" \n"),
        ModelReply.from_message("<think>YES</think>"),
        ModelReply.from_message("YES", incomplete="max_output_tokens"),
        ModelReply.from_message("YES", incomplete="content_filter"),
        ModelReply(incomplete="context_length"),
        ModelReply.from_message(tool_call("look")),
    ],
)
async def test_a_judge_with_no_whole_verdict_fails_the_rollout(verdict):
    judges = {"grader": ScriptedEngine(lambda request: verdict)}
    failure = (await run_one(Judged, in_turn("4"), judges=judges)).failure
    assert failure.kind == "judge_failed"
    assert "no verdict" in failure.message


@pytest.mark.parametrize(
    "reply", [completion("NO", "MAX_TOKENS"), completion("NO", "sensitive"), completion({"refusal": "I will not."})]
)
async def test_a_judge_that_stops_in_its_providers_own_words_fails_the_rollout(chat_server, reply):
    chat_server.reply = lambda body: reply
    outcome = await run_one(Judged, in_turn("4"), judges={"grader": OpenAIEngine(chat_server.url)}, max_attempts=1)
    assert outcome.failure.kind == "judge_failed"


async def test_an_empty_move_shows_in_the_result_so_that_a_replay_makes_it():
    class Game(Graded):
        def respond(self, message):
            return "", message == "42"

    moves = iter(["7", "", "", "42"])
    outcome = await run_one(Game, lambda request: next(moves))
    assert items.assistant_texts(outcome.response.output) == ["7", "", "", "42"]


async def test_a_judges_reasoning_is_not_its_verdict():
    judges = {"grader": ScriptedEngine(lambda request: "<think>NO?</think> YES")}
    assert (await run_one(Judged, in_turn("4"), judges=judges)).reward == 1


BLANK = {"message": {"role": "assistant", "content": ""}, "finish_reason": None}


@pytest.mark.parametrize(
    "body",
    [
        {"error": {"code": 502, "message": "Overloaded."}, "choices": [BLANK | {"finish_reason": "stop"}]},
        {"choices": [BLANK | {"finish_reason": "stop", "error": {"message": "Overloaded."}}]},
        {"choices": [BLANK]},
        completion("Half an ans", "insufficient_system_resource")[1],
        completion("Half an ans", "network_error")[1],
    ],
)
async def test_an_error_dressed_as_a_reply_is_asked_again(chat_server, body):
    replies = iter([(200, body), completion("42")])
    chat_server.reply = lambda body: next(replies)
    assert (await run_one(Graded, OpenAIEngine(chat_server.url), max_attempts=1)).result["answer"] == "42"


@pytest.mark.parametrize(
    "reply",
    [completion(""), completion({"content": None, "reasoning_content": "Hmm"}, "length"), completion("", "length")],
)
async def test_what_the_policy_itself_did_is_scored(chat_server, reply):
    chat_server.reply = lambda body: reply
    assert (await run_one(Graded, OpenAIEngine(chat_server.url))).result["answer"] == ""


@pytest.mark.parametrize("refusal", [FULL, (200, {"choices": [BLANK | {"finish_reason": "length"}]})])
async def test_a_prompt_that_never_fitted_fails_and_runs_in_a_larger_window(chat_server, tmp_path, refusal):
    chat_server.reply, journal = lambda body: refusal, tmp_path / "journal"
    failure = (await run_one(Graded, OpenAIEngine(chat_server.url), journal=journal)).failure
    assert (failure.kind, failure.terminal) == ("prompt_too_long", True)
    chat_server.reply = lambda body: completion("42")
    outcome = await run_one(Graded, OpenAIEngine(chat_server.url), journal=journal, retry_failed="resume")
    assert outcome.result["answer"] == "42"


async def test_an_agent_may_shorten_a_prompt_that_does_not_fit(chat_server):
    class Shortening(Agent):
        async def run(self, episode):
            assert (await episode.model("A long one.")).truncated == "context_length"
            return (await episode.model("Short.")).output_text

    chat_server.reply = lambda body: FULL if "long" in body["messages"][0]["content"] else completion("42")
    assert (await run_one(Graded, OpenAIEngine(chat_server.url), agent=Shortening)).result["answer"] == "42"


@pytest.mark.parametrize(
    "echoed",
    [
        "This model's maximum context length is 8 tokens.",
        "context_length_exceeded",
        "unknown model",
        "insufficient_quota",
    ],
)
async def test_words_that_an_error_only_quotes_decide_nothing(chat_server, echoed):
    refusal = 400, {"error": {"message": f"Extra inputs are not permitted: {echoed}", "code": 400}}
    chat_server.reply = lambda body: refusal if body["messages"][1:] else completion(GUESS)
    assert (await run_one(Graded, OpenAIEngine(chat_server.url))).failure.kind == "model_rejected"


async def test_a_wrong_key_names_the_option(chat_server):
    chat_server.key = "secret"
    with pytest.raises(SetupError, match="--model-api-key"):
        await run_one(Graded, OpenAIEngine(chat_server.url))
