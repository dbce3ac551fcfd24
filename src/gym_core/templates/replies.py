"""The one parser: from a reply's text to its reasoning, its answer and its tool calls.

A call that is malformed is the model's mistake. It stays text, unless its name is plain to see: then its arguments are
passed on as written, and the model is told that they are no JSON.
"""

import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from gym_core import unicode
from gym_core.answers import leading_reasoning, trimmed
from gym_core.strict_json import JsonObject
from gym_core.templates import arguments
from gym_core.templates.syntaxes import CallSyntax, ReasoningSyntax

Schemas = Mapping[str, Any]
"""The parameters of each tool on offer, by its name."""

_MAX_MALFORMED = 16  # Each may cost a search to the end of the text.
_ARGUMENTS_KEYS = ("arguments", "parameters", "args")


class ParsedCall(NamedTuple):
    name: str
    arguments: str
    id: str | None = None


class ParsedReply(NamedTuple):
    reasoning: str
    text: str
    calls: list[ParsedCall]

    def as_message(self) -> JsonObject:
        calls = [{"id": call.id, "function": {"name": call.name, "arguments": call.arguments}} for call in self.calls]
        return {"reasoning_content": self.reasoning, "content": self.text, "tool_calls": calls}


def parse(
    text: str, prompt_end: str, reasoning: ReasoningSyntax | None, calls: CallSyntax | None, schemas: Schemas
) -> ParsedReply:
    """`text` has no stop token. `prompt_end` tells whether the template has opened the reasoning already."""
    thought, rest, is_closed = _split_reasoning(text, prompt_end, reasoning) if reasoning else ("", text, True)
    found: list[ParsedCall] = []
    if calls and schemas:
        if is_closed:
            inline = leading_reasoning(rest)  # Where the template knows of none, it stays in the text.
            rest, found, _ = find_calls(rest.removeprefix(inline), calls, schemas)
            rest = inline + rest
        else:  # Models sometimes begin a call without closing their reasoning.
            thought, found, _ = find_calls(thought, calls, schemas)
    if reasoning:
        rest = re.sub(reasoning.framing, "", rest)
    return ParsedReply(thought.strip("\n"), rest if rest == text else trimmed(rest), found)


def schemas_in(params: Mapping[str, Any]) -> Schemas:
    """Of the tools that a request lets the model call."""
    tools = () if params.get("tool_choice") == "none" else params.get("tools", ())
    return {tool.get("name"): tool.get("parameters") for tool in tools}


def find_calls(text: str, syntax: CallSyntax, schemas: Schemas) -> tuple[str, list[ParsedCall], int]:
    """The text around the calls, the calls, and where the last of them ends."""
    around: list[str] = []
    calls: list[ParsedCall] = []
    end = position = malformed = 0
    while malformed < _MAX_MALFORMED and (opening := re.compile(syntax.opening).search(text, position)):
        try:
            found, position = _read_call(text, opening, syntax, schemas)
        except (ValueError, RecursionError):
            position = max(opening.end(), position) + 1
            malformed = malformed + 1
        else:
            around.append(text[end : opening.start()])
            calls, end = calls + found, position
    rest = "".join(around) + text[end:]
    return re.sub(syntax.framing, "", rest) if calls else text, calls, end


def _split_reasoning(text: str, prompt_end: str, syntax: ReasoningSyntax) -> tuple[str, str, bool]:
    """The reasoning that the reply begins with, the rest, and whether the reasoning was closed."""
    thoughts = []
    opening = re.compile(rf"\s*(?:{syntax.opening})")
    is_open = bool(re.search(rf"(?:{syntax.opening})\s*\Z", prompt_end))
    while (opened := opening.match(text)) or is_open:
        thought, *after = re.split(syntax.closing, text[opened.end() if opened else 0 :], maxsplit=1)
        thoughts.append(thought)
        if not after:
            return "\n".join(thoughts), "", False
        text, is_open = after[0], False
    return "\n".join(thoughts), text, True


def _read_call(text: str, opening: re.Match[str], syntax: CallSyntax, schemas: Schemas) -> tuple[list[ParsedCall], int]:
    name, call_id = opening.groupdict().get("name", ""), opening.groupdict().get("id")
    start, closing = opening.end(), re.compile(syntax.closing)
    match syntax.body:
        case "json":
            end = _end_of_json(text, start, closing)
            calls = [ParsedCall(name, text[start:end], call_id)]
        case "named json":
            value, end = json.JSONDecoder().raw_decode(text, start)
            calls = [_named_call(each, syntax) for each in (value if isinstance(value, list) else [value])]
        case "pairs":
            pairs, end = _read_pairs(text, start, syntax, schemas.get(name))
            calls = [ParsedCall(name, _as_json(pairs))]
        case "bare keys":
            end = _found(closing.search(text, start)).start()
            while text.count(arguments.QUOTE, start, end) % 2:  # That one is within a string.
                end = _found(closing.search(text, end + 1)).start()
            calls = [ParsedCall(name, _as_json(arguments.from_bare_keys(text[start:end])))]
        case "python":
            end = _found(closing.search(text, start)).start()
            calls = [ParsedCall(called, _as_json(given)) for called, given in arguments.from_python(text[start:end])]
    if not calls:
        raise ValueError("no call")
    return calls, _found(closing.match(text, end)).end()


def _end_of_json(text: str, start: int, closing: re.Pattern[str]) -> int:
    """A string in valid JSON may quote the closing marker. Invalid JSON runs to the first one."""
    try:
        end = json.JSONDecoder().raw_decode(text, start)[1]
        _found(closing.match(text, end))
    except ValueError:
        return _found(closing.search(text, start)).start() if closing.pattern else len(text)
    return end


def _named_call(value: Any, syntax: CallSyntax) -> ParsedCall:
    if not (isinstance(value, dict) and isinstance(value.get("name"), str)):
        raise ValueError("no name")
    given = [value[key] for key in _ARGUMENTS_KEYS if key in value]
    if syntax.is_unmarked and not (given and isinstance(given[0], dict)):
        raise ValueError("an answer in JSON may have a name too")
    written = given[0] if given else {}
    call_id = unicode.valid(value["id"]) if isinstance(value.get("id"), str) else None
    text = unicode.valid(written) if isinstance(written, str) else _as_json(written)
    return ParsedCall(unicode.valid(value["name"]), text, call_id)


def _read_pairs(text: str, position: int, syntax: CallSyntax, parameters: Any) -> tuple[JsonObject, int]:
    pairs = {}
    while pair := re.compile(syntax.pair, re.DOTALL).match(text, position):
        key = pair["key"].strip()
        value = pair["value"]
        position = pair.end()
        match pair.groupdict().get("is_string"):
            case "true":
                pairs[key] = value
            case "false":
                pairs[key] = arguments.typed(value, key, None)
            case _:
                pairs[key] = arguments.typed(value, key, parameters)
    return pairs, position


def _as_json(value: object) -> str:
    """The standard library keeps what ours would refuse or round, so that the model hears of its mistake."""
    return json.dumps(unicode.valid_throughout(value), ensure_ascii=False, separators=(",", ":"))


def _found(match: re.Match[str] | None) -> re.Match[str]:
    if match is None:
        raise ValueError("the call is not closed")
    return match
