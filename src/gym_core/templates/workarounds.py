"""Puts a conversation into the form that one chat template takes, so that none of it is refused or left out."""

import json
import re
from collections.abc import Iterator, Sequence
from itertools import groupby
from string import Template

from attrs import frozen

from gym_core import items
from gym_core.identity import digest
from gym_core.strict_json import JsonObject

_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_TOOL_LIST = "You can call these tools:\n{tools}\n\nTo call one, write this and end your turn:\n{example}"


@frozen(kw_only=True)
class Workarounds:
    """What a template needs done for it. `probe` finds that out."""

    content_as_parts: bool = False
    arguments_as_text: bool = False
    short_call_ids: bool = False
    text_in_own_turn: bool = False
    """It drops or refuses text beside a call, so the text is a turn before the call."""
    no_text_beside_calls: bool = False
    """It takes no such turn either, so the text joins the reasoning."""
    one_call_per_turn: bool = False
    calls_in_text: str | None = None
    """It shows no calls, so they are written into the turn's text, in this form."""
    no_tool_role: bool = False
    call_example: str | None = None
    """It lists no tools, so the system message does, and shows this call."""
    no_system_role: bool = False
    no_later_system: bool = False
    roles_alternate: bool = False

    def applied(self, messages: Sequence[JsonObject], tools: Sequence[JsonObject]) -> list[JsonObject]:
        """From Chat Completions messages whose content is text. They are not changed."""
        if tools and self.call_example:
            messages = _with_tool_list(messages, tools, self.call_example)
        messages = list(_outputs_in_order_of_calls(messages))
        if self.one_call_per_turn:
            messages = list(_one_call_per_turn(messages))
        if self.text_in_own_turn:
            messages = list(_text_in_own_turn(messages))
        names = {call["id"]: call["function"]["name"] for each in messages for call in each.get("tool_calls") or ()}
        adapted: list[JsonObject] = []
        for message in messages:
            if message["role"] == "assistant":
                message = self._turn(message)
            elif message["role"] == "tool":
                message = self._output(message, names)
            elif message["role"] == "system" and not self._takes_system_after(adapted):
                message = message | {"role": "user"}
            if adapted and self._must_join(adapted[-1], message):
                adapted[-1] = adapted[-1] | {"content": f"{adapted[-1]['content']}\n\n{message['content']}"}
            else:
                adapted.append(message)
        if self.content_as_parts:
            return [each | {"content": [{"type": "text", "text": each["content"]}]} for each in adapted]
        return adapted

    def _takes_system_after(self, earlier: list[JsonObject]) -> bool:
        is_later = bool(earlier) and earlier[-1]["role"] != "system"
        return not (self.no_system_role or (self.no_later_system and is_later))

    def _must_join(self, previous: JsonObject, message: JsonObject) -> bool:
        if message["role"] != previous["role"]:
            return False
        if message["role"] == "system":
            return self.no_later_system
        has_calls = previous.get("tool_calls") or message.get("tool_calls")
        return self.roles_alternate and message["role"] != "tool" and not has_calls

    def _turn(self, message: JsonObject) -> JsonObject:
        text, reasoning = message["content"], reasoning_of(message)
        calls = message.get("tool_calls") or []
        if calls and self.calls_in_text:
            written = [Template(self.calls_in_text).substitute(call["function"]) for call in calls]
            text, calls = "\n".join(filter(None, [text, *written])), []
        if calls and text and self.no_text_beside_calls:
            text, reasoning = "", f"{reasoning}\n\n{text}".strip()
        turn: JsonObject = {"role": "assistant", "content": text}
        if reasoning:
            turn |= dict.fromkeys(_REASONING_KEYS, reasoning)  # Each template reads one of them.
        if calls:
            turn["tool_calls"] = [self._call(call) for call in calls]
        return turn

    def _call(self, call: JsonObject) -> JsonObject:
        written = call["function"]["arguments"]
        arguments = written if self.arguments_as_text else items.parsed_arguments(written)
        function = {"name": call["function"]["name"], "arguments": arguments}
        return {"id": self._id(call["id"]), "type": "function", "function": function}

    def _output(self, message: JsonObject, names: dict[str, str]) -> JsonObject:
        if self.no_tool_role:
            return {"role": "user", "content": f"<tool_response>\n{message['content']}\n</tool_response>"}
        call_id = message.get("tool_call_id")
        return message | {"tool_call_id": self._id(call_id), "name": names.get(call_id or "", "unknown")}

    def _id(self, call_id: str | None) -> str | None:
        is_fine = not self.short_call_ids or re.fullmatch("[A-Za-z0-9]{9}", call_id or "")
        return call_id if is_fine else digest(call_id)[:9]


def reasoning_of(message: JsonObject) -> str:
    return next((text for key in _REASONING_KEYS if isinstance(text := message.get(key), str) and text), "")


def _with_tool_list(messages: Sequence[JsonObject], tools: Sequence[JsonObject], example: str) -> list[JsonObject]:
    lines = "\n".join(json.dumps(tool.get("function", tool), ensure_ascii=False) for tool in tools)
    text = _TOOL_LIST.format(tools=lines, example=example)
    if messages and messages[0]["role"] == "system":
        return [{"role": "system", "content": f"{messages[0]['content']}\n\n{text}"}, *messages[1:]]
    return [{"role": "system", "content": text}, *messages]


def _outputs_in_order_of_calls(messages: Sequence[JsonObject]) -> Iterator[JsonObject]:
    """Most templates show no ids, so only its place says which call an output answers."""
    places: dict[str, int] = {}
    for is_output, run in groupby(messages, lambda message: message["role"] == "tool"):
        together = list(run)
        if is_output:
            together.sort(key=lambda output: places.get(output.get("tool_call_id", ""), 0))
        else:
            places = {call["id"]: place for place, call in enumerate(together[-1].get("tool_calls") or ())}
        yield from together


def _one_call_per_turn(messages: Sequence[JsonObject]) -> Iterator[JsonObject]:
    """Each further call of a turn becomes a turn of its own, just before its output."""
    waiting: dict[str, JsonObject] = {}
    for message in messages:
        if calls := message.get("tool_calls"):
            waiting = {call["id"]: call for call in calls[1:]}
            message = message | {"tool_calls": calls[:1]}
        elif call := waiting.pop(message.get("tool_call_id", ""), None):
            yield {"role": "assistant", "content": "", "tool_calls": [call]}
        yield message


def _text_in_own_turn(messages: Sequence[JsonObject]) -> Iterator[JsonObject]:
    for message in messages:
        if message.get("tool_calls") and message["content"].strip():
            yield {"role": "assistant", "content": message["content"]}
        yield message | {"content": ""} if message.get("tool_calls") else message
