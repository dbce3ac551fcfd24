"""What a provider puts in a reply and wants back in the next request: signed or encrypted reasoning.

It rides on the turn's items, so it is saved and restored with them. It is no part of a conversation's digest.
"""

import re
from collections.abc import Mapping
from typing import Any

from gym_core import items
from gym_core.items import Item
from gym_core.strict_json import JsonObject

OF_MESSAGE = "chat_message_fields"
"""On one item of a turn: further fields of its Chat message."""
OF_CALL = "chat_call_fields"
"""On a function call: further fields of its Chat tool call."""
NAMES = "chat_names"
"""On a reasoning item: the Chat fields that held its text, unless that was `reasoning_content` alone."""
PARTS = "reasoning_parts"
"""Among a message's fields: the parts of its content that were reasoning."""

USUAL_NAME = "reasoning_content"
_TEXT_NAMES = (USUAL_NAME, "reasoning")
_USUAL_FIELDS = frozenset(("role", "content", "type", "id", "status", "tool_calls", "function"))
# Not all unknown fields: replies also hold citations, audio and token ids, which no server wants back.
_WANTED_BACK = re.compile(r"reasoning|thinking|thought|signature|encrypted|^extra_content$|^provider_specific_fields$")


def is_wanted_back(name: object) -> bool:
    return isinstance(name, str) and name not in _USUAL_FIELDS and bool(_WANTED_BACK.search(name))


def attached(turn: list[Item], message: Mapping[str, Any]) -> list[Item]:
    """The items that were made of an assistant's `message`, with what they would otherwise lose of it."""
    fields = _wanted_of(message)
    if not (fields or any(map(_wanted_of, message.get("tool_calls") or ()))):
        return turn
    turn = [{name: value for name, value in item.items() if name not in fields} for item in turn]
    if not turn:
        return turn
    if turn[0].get("type") == "reasoning":
        text = items.reasoning_text(turn[0])
        names = [name for name in _TEXT_NAMES if fields.get(name) == text]
        if names != [USUAL_NAME]:
            turn[0][NAMES] = names
        fields = {name: value for name, value in fields.items() if name not in _TEXT_NAMES}
    if fields:
        # Agents often drop reasoning items from a history, so another is the safer place.
        carrier = next((item for item in turn if item.get("type") != "reasoning"), turn[0])
        carrier[OF_MESSAGE] = fields
    calls = [item for item in turn if item.get("type") == "function_call"]
    for item, call in zip(calls, message.get("tool_calls") or (), strict=True):
        if call_fields := _wanted_of(call):
            item[OF_CALL] = call_fields
    return turn


def with_parts_as_field(message: JsonObject) -> JsonObject:
    """Some providers give reasoning as parts of the content, where only text would be kept."""
    content = message.get("content")
    if not isinstance(content, list):
        return message
    parts = [part for part in content if isinstance(part, dict) and is_wanted_back(part.get("type"))]
    parts = [part for part in parts if not items.is_text_part(part)]
    return message | {PARTS: parts} if parts else message


def carried(item: Item, key: str) -> JsonObject:
    """The fields under `OF_MESSAGE` or `OF_CALL`. Items also come from rows and clients, so nothing else gets by."""
    fields = item.get(key)
    return _wanted_of(fields) if isinstance(fields, dict) else {}


def names_of(reasoning: Item) -> list[str]:
    names = reasoning.get(NAMES)
    known = [name for name in _TEXT_NAMES if name in names] if isinstance(names, list) else []
    return known or [USUAL_NAME]


def _wanted_of(fields: Mapping[str, Any]) -> JsonObject:
    """An empty string counts: DeepSeek wants even an empty `reasoning_content` back."""
    if _USUAL_FIELDS.issuperset(fields.keys()):
        return {}
    return {name: value for name, value in fields.items() if is_wanted_back(name) and value not in (None, [], {})}
