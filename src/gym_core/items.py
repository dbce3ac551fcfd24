"""Items of the OpenAI Responses API, the one form of a conversation inside gym-core. They stay plain dicts."""

from collections.abc import Iterable
from itertools import repeat
from operator import contains, itemgetter
from typing import Any

from gym_core import strict_json, unicode
from gym_core.strict_json import JsonObject

Item = JsonObject

_TEXT_PARTS = (None, "text", "input_text", "output_text", "summary_text", "reasoning_text")
_TEXT = itemgetter("text")
_ARGUMENTS_BUDGET = 256 << 20  # They are JSON within a string, which the limit on a request's values does not see.


def user_message(text: str) -> Item:
    return {"type": "message", "role": "user", "content": text}


def assistant_message(text: str) -> Item:
    part = {"type": "output_text", "text": text, "annotations": []}
    return {"type": "message", "role": "assistant", "status": "completed", "content": [part]}


def reasoning(text: str) -> Item:
    return {"type": "reasoning", "summary": [{"type": "summary_text", "text": text}]}


def function_call(name: str, arguments: object, call_id: str | None = None) -> Item:
    if not isinstance(name, str):
        raise TypeError(f"a tool's name is a string, not {name!r}")
    text = arguments if isinstance(arguments, str) else strict_json.dumps(arguments).decode()
    return {"type": "function_call", "call_id": call_id, "name": name, "arguments": text}


def function_call_output(call_id: str, output: object) -> Item:
    return {"type": "function_call_output", "call_id": call_id, "output": output}


def kind_of(item: Item) -> object:
    """The item's type; a message may leave it out."""
    return item.get("type") or ("message" if "role" in item else None)


def may_have_key(entries: Iterable[Any], key: str) -> bool:
    """Each request has all earlier items, so this takes no Python for each. They need not have been checked yet."""
    try:
        return any(map(contains, entries, repeat(key)))
    except TypeError:  # An entry that is refused later.
        return True


def is_assistant_message(item: Item) -> bool:
    return item.get("role") == "assistant" and (item.get("type") or "message") == "message"


def is_model_output(item: Item) -> bool:
    return item.get("type") in ("reasoning", "function_call") or is_assistant_message(item)


def is_text_part(part: object) -> bool:
    return isinstance(part, dict) and part.get("type") in _TEXT_PARTS and isinstance(part.get("text"), str)


def text_of(content: object) -> str:
    """The text in a message's content, whether that is a string or a list of parts."""
    if isinstance(content, str):
        return content
    return "".join(map(_TEXT, filter(is_text_part, content))) if isinstance(content, list) else ""


def as_text_if_all_is(content: Any) -> Any:
    """The content's text, or the content as it is if it has more than text."""
    if not isinstance(content, list):
        return "" if content is None else content
    return "".join(map(_TEXT, content)) if all(map(is_text_part, content)) else content


def reasoning_text(item: Item) -> str:
    return text_of(item.get("content")) or text_of(item.get("summary"))


def assistant_texts(items: Iterable[Item]) -> list[str]:
    return [text_of(item.get("content")) for item in items if is_assistant_message(item)]


def meaning_of(item: Item) -> object:
    """What a model sees of `item`.

    Ids, statuses and the spelling of JSON arguments are left out, because clients change them when they
    send a reply back. Items of unknown types count whole.
    """
    match kind_of(item):
        case "message":
            return ["message", item.get("role"), item.get("name"), as_text_if_all_is(item.get("content"))]
        case "function_call":
            return ["function_call", item.get("call_id"), item.get("name"), parsed_arguments(item.get("arguments"))]
        case "function_call_output":
            return ["function_call_output", item.get("call_id"), as_text_if_all_is(item.get("output"))]
        case "reasoning":
            return ["reasoning", reasoning_text(item), item.get("encrypted_content")]
        case _:
            return item


def sendable(item: Item) -> Item:
    """`item` as a strict server takes it in a history: all text is valid, and a call's arguments spell an object."""
    if item.get("type") == "function_call":
        item = item | {"arguments": _sendable_arguments(item.get("arguments"))}
    return unicode.valid_throughout(item)


def _sendable_arguments(arguments: object) -> str:
    parsed = parsed_arguments("" if arguments is None else arguments)
    if not isinstance(parsed, dict):
        # The model still sees its mistake.
        return strict_json.dumps({"_": unicode.valid_throughout(parsed)}).decode()
    valid = unicode.valid_throughout(parsed)
    if isinstance(arguments, str) and valid is parsed:
        return arguments.strip() or "{}"
    return strict_json.dumps(valid).decode()


def parsed_arguments(arguments: object) -> object:
    """A call's arguments as an object where they spell one, and otherwise unchanged."""
    if not (isinstance(arguments, str) and strict_json.fits_in_memory(arguments, _ARGUMENTS_BUDGET)):
        return arguments
    try:
        parsed = strict_json.loads(arguments.strip() or "{}")
    except ValueError:
        return arguments
    return parsed if isinstance(parsed, dict) else arguments
