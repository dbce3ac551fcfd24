"""Tool calls that a chat server leaves in its text, as one with no parser for them does.

A call with a marker of its own is plain to see. Any other may just as well be an answer, and one reply cannot tell.
So the model is asked for a sample call, and what comes back decides for all its replies alike.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from attrs import frozen

from gym_core import chat
from gym_core.answers import reasoning_and_answer
from gym_core.errors import SetupError
from gym_core.strict_json import JsonObject
from gym_core.templates import replies
from gym_core.templates.replies import ParsedReply, Schemas
from gym_core.templates.syntaxes import CALL_SYNTAXES, CallSyntax

MARKED = tuple(syntax for syntax in CALL_SYNTAXES if not syntax.is_unmarked)

_NAME, _WORD = "save_word", "kumquat"
_PARAMETERS = {"type": "object", "properties": {"word": {"type": "string"}}, "required": ["word"]}
_TOOL = {"type": "function", "name": _NAME, "description": "Saves a word.", "parameters": _PARAMETERS}
_SAMPLE_TOKENS = 2048  # Room for reasoning before the call.
_NOT_PROSE = re.compile(r"[({\[<=|]|\bword\"?:")

SAMPLE_PROMPT = f"Call the tool {_NAME} with the word {_WORD}. Write nothing else."


@frozen
class CallParsing:
    """How the calls of one server's model arrive."""

    syntaxes: Sequence[CallSyntax] = ()
    """Those in which its text is read."""
    unreadable: str | None = None
    """A sample call that no syntax reads."""
    is_proved: bool = True
    """False if the model made no sample call."""

    def calls_in(self, text: str, schemas: Schemas) -> ParsedReply | None:
        """None for an answer. An unreadable call stops the run: to fail one rollout would spare it a low reward."""
        if found := calls_in(text, schemas, self.syntaxes):
            return found
        if self.unreadable:
            raise _cannot_read(self.unreadable)
        if not self.is_proved and any(_is_written_like_a_call(name, text) for name in schemas):
            raise _cannot_read(text)
        return None


PARSED_BY_THE_SERVER = CallParsing()
NO_SAMPLE = CallParsing(CALL_SYNTAXES, is_proved=False)


def calls_in(text: str, schemas: Schemas, syntaxes: Sequence[CallSyntax]) -> ParsedReply | None:
    """The reply as the first of `syntaxes` reads it that finds a call to a tool on offer."""
    for syntax in syntaxes:
        reply = replies.parse(text, "", None, syntax, schemas)
        if any(call.name in schemas for call in reply.calls):
            return reply
    return None


def names_a_tool(text: str, schemas: Schemas) -> bool:
    """A call does, in any notation. The name may touch a word, since servers strip the markers around it."""
    return any(name in text for name in schemas if name)


def is_unconstrained(params: Mapping[str, Any]) -> bool:
    """Whether the model writes as it likes. A server needs no parser for a call or a format that it enforces."""
    wanted = params.get("text", {}).get("format") or {}
    return params.get("tool_choice") in (None, "auto") and wanted.get("type") in (None, "text")


def sample_settings(params: Mapping[str, Any]) -> JsonObject:
    """For the sample call: those of a request that the server has taken, less whatever belongs to its task."""
    kept = {name: params[name] for name in ("temperature", "top_p", "reasoning") if name in params}
    extra = {name: value for name, value in params.get(chat.EXTRA, {}).items() if name != "stop"}
    return kept | {chat.EXTRA: extra, "tools": [_TOOL], "max_output_tokens": _SAMPLE_TOKENS}


def parsing_from(samples: Sequence[str]) -> CallParsing:
    """From the replies to `SAMPLE_PROMPT`, in none of which the server found a call."""
    answers = [reasoning_and_answer(sample)[1] for sample in samples]
    for syntax in CALL_SYNTAXES:
        if any(calls_in(answer, {_NAME: _PARAMETERS}, [syntax]) for answer in answers):
            return CallParsing([syntax])
    for answer in answers:
        if _NAME in answer and _WORD in answer and _NOT_PROSE.search(answer):
            return CallParsing(unreadable=answer)
    return NO_SAMPLE


def _is_written_like_a_call(name: str | None, text: str) -> bool:
    _, answer = reasoning_and_answer(text)
    return bool(name and re.search(rf"\b{re.escape(name)}(?:[(>|]|\s*\{{)", answer))


def _cannot_read(call: str) -> SetupError:
    return SetupError(
        f"The model's tool calls cannot be read: its server leaves them in the text, as in {call!r:.200}. They would "
        "be scored as answers. Start the server with the model's tool parser (vLLM: --enable-auto-tool-choice "
        "--tool-call-parser NAME; SGLang: --tool-call-parser NAME; llama.cpp: --jinja), and run again."
    )
