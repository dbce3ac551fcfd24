"""A chat server with no tool parser leaves calls in its text."""

from string import Template

import pytest

from gym_adapters import Resources, Rollouts, tool
from gym_adapters.engines import OpenAIEngine
from gym_core import SetupError
from support.chat_server import completion
from support.harness import row, run_one, tool_outputs
from support.world import tool_call

pytestmark = pytest.mark.anyio

BARE_JSON = '{"name": "$name", "parameters": {"word": "$word"}}'
IN_TAGS = '<tool_call>{"name": "$name", "arguments": {"word": "$word"}}</tool_call>'
IN_WORDS = "I cannot call $name with $word."
QUOTED_CALL = '{"name": "look", "parameters": {"word": "cat"}}'


class Dictionary(Resources):
    @tool
    def look(self, word: str) -> str:
        """Look a word up."""
        return f"found {word}"

    def verify(self, response):
        return 0


def is_sample(body):
    return body["tools"][0]["function"]["name"] != "look"


def model(notation, *, says=None):
    """It calls the tool on offer in `notation`, which None leaves to the server's parser. It `says` that to a task."""

    def reply(body):
        if body["messages"][-1]["role"] == "tool":
            return completion("Done.")
        if says and not is_sample(body):
            return completion(says)
        name = body["tools"][0]["function"]["name"]
        word = "kumquat" if is_sample(body) else "cat"
        if notation is None:
            return completion(tool_call(name, word=word), "tool_calls")
        return completion(Template(notation).substitute(name=name, word=word))

    return reply


@pytest.mark.parametrize(
    "notation",
    [BARE_JSON, f"<|python_tag|>{BARE_JSON}", '<function=$name>{"word": "$word"}</function>', '[$name(word="$word")]'],
)
async def test_call_in_a_known_notation_is_made(chat_server, notation):
    chat_server.reply = model(notation)
    outcome = await run_one(Dictionary, OpenAIEngine(chat_server.url))
    assert (tool_outputs(outcome), outcome.response.output_text) == (["found cat"], "Done.")


@pytest.mark.parametrize(
    ("notation", "says"),
    [
        ("@@$name word=$word@@", None),
        ("Action: $name\nword: $word", None),
        ('function$name\n```json\n{"word": "$word"}\n```', None),
        (IN_WORDS, "CALL look(cat)"),
    ],
)
async def test_call_in_an_unknown_notation_stops_the_run_and_loses_no_task(chat_server, tmp_path, notation, says):
    engine, ended = OpenAIEngine(chat_server.url), []
    chat_server.reply = model(notation, says=says)
    with pytest.raises(SetupError, match=r"cannot be read.*--tool-call-parser"):
        await run_one(Dictionary, engine, journal=tmp_path / "journal", on_outcome=ended.append)
    assert not ended

    chat_server.reply = model(None)
    assert tool_outputs(await run_one(Dictionary, engine, journal=tmp_path / "journal")) == ["found cat"]


@pytest.mark.parametrize(
    ("notation", "answer"),
    [
        (None, QUOTED_CALL),
        (None, "@@look word=cat@@"),
        (IN_TAGS, QUOTED_CALL),
        (BARE_JSON, "@@look(cat)@@"),
        (BARE_JSON, '{"name": "look", "letters": 4}'),
        (IN_WORDS, "I did not look it up."),
    ],
)
async def test_answer_that_names_a_tool_is_scored(chat_server, notation, answer):
    chat_server.reply = model(notation, says=answer)
    outcome = await run_one(Dictionary, OpenAIEngine(chat_server.url))
    assert (outcome.reward, outcome.response.output_text, tool_outputs(outcome)) == (0, answer, [])


async def test_answer_in_a_requested_format_is_no_call(chat_server):
    chat_server.reply = model(BARE_JSON)
    settings = {"text": {"format": {"type": "json_object"}}}
    outcome = await run_one(Dictionary, OpenAIEngine(chat_server.url), sampling=settings)
    assert outcome.response.output_text == QUOTED_CALL


async def test_refused_sample_costs_no_rollout(chat_server):
    chat_server.reply = lambda body: (400, {"error": "No."}) if is_sample(body) else completion("I did not look.")
    assert (await run_one(Dictionary, OpenAIEngine(chat_server.url))).reward == 0


@pytest.mark.parametrize(("answer", "samples"), [("I did not look.", 1), ("A pet.", 0)])
async def test_sample_is_asked_for_once_and_only_in_doubt(chat_server, answer, samples):
    chat_server.reply = model(None, says=answer)
    async with Rollouts(Dictionary, OpenAIEngine(chat_server.url), journal=None) as rollouts:
        await rollouts.submit(row(), size=8)
        await rollouts.take()
    assert sum(map(is_sample, chat_server.requests)) == samples


async def test_server_that_has_parsed_a_call_is_asked_for_no_sample(chat_server):
    replies = iter([completion(tool_call("look", word="cat"), "tool_calls"), completion(QUOTED_CALL)])
    chat_server.reply = lambda body: next(replies)
    assert (await run_one(Dictionary, OpenAIEngine(chat_server.url))).response.output_text == QUOTED_CALL
    assert len(chat_server.requests) == 2
