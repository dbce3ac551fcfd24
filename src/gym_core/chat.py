"""Conversion between Chat Completions messages and Responses items."""

from collections.abc import Iterable, Mapping
from typing import Any

from gym_core import items, signatures, unicode
from gym_core.errors import InputError
from gym_core.items import Item
from gym_core.strict_json import JsonObject

EXTRA = "extra"
"""Among a request's settings, those that only Chat Completions servers have a name for, such as `stop`."""

KEEP_REASONING = "keep_reasoning"
"""Among those, the one that is for gym-core itself. No server gets it."""

USUAL_VERBOSITY = "medium"

REASONING_IS_ON = "enabled"
"""Beside `effort` in a request's `reasoning`: whether the model may reason, whatever its template calls that."""

_SAME_IN_BOTH = ("temperature", "top_p", "user", "service_tier")
_WITHOUT_CHAT_SPELLING = {
    **dict.fromkeys(
        ("previous_response_id", "conversation", "prompt"),
        "conversations are not looked up. Send the whole input each time.",
    ),
    **dict.fromkeys(("context_management", "moderation"), "no engine can honour that setting. Leave it out."),
}


def items_from_message(message: JsonObject) -> list[Item]:
    """The items for one Chat message. Whatever is already an item is returned as it is."""
    if message.get("type") not in (None, "message"):
        return [message]
    made = _plain_items(message)
    return signatures.attached(made, message) if message.get("role") == "assistant" else made


def _plain_items(message: JsonObject) -> list[Item]:
    role, content = message.get("role"), message.get("content")
    if role == "tool":
        return [items.function_call_output(message.get("tool_call_id", ""), content or "")]
    if role == "assistant" and ("tool_calls" in message or _thought_in(message)):
        said = items.text_of(content)
        is_blank = not (said or message.get("tool_calls") or _thought_in(message))
        return _turn_of(message, said) + ([items.assistant_message("")] if is_blank else [])
    return [{**message, "content": list(map(_part_from_chat, content))} if isinstance(content, list) else message]


def output_from_message(message: JsonObject) -> list[Item]:
    """The output items for a model's own Chat message. An empty message gives none."""
    return _turn_of(message, items.text_of(message.get("content") or message.get("refusal")))


def _turn_of(message: JsonObject, said: str) -> list[Item]:
    thought = _thought_in(message)
    turn = [items.reasoning(thought)] if isinstance(thought, str) else []
    if said:
        turn.append(items.assistant_message(said))
    for call in message.get("tool_calls") or ():
        function = call["function"]
        turn.append(items.function_call(function["name"], function.get("arguments") or "", call.get("id")))
    return turn


def _thought_in(message: JsonObject) -> Any:
    return message.get("reasoning_content") or message.get("reasoning")


def messages_from_items(
    conversation: Iterable[Item], instructions: str | None = None, *, as_received: bool = False
) -> list[JsonObject]:
    """The Chat messages to send to a model for `conversation`."""
    return system_messages(instructions) + messages_as_written(
        map(items.sendable, conversation), as_received=as_received
    )


def system_messages(instructions: str | None) -> list[JsonObject]:
    return [{"role": "system", "content": unicode.valid(instructions)}] if instructions else []


def messages_as_written(conversation: Iterable[Item], *, as_received: bool = False) -> list[JsonObject]:
    """Chat messages for `conversation`. The reasoning, text and calls of one turn become one message.

    Reasoning is in `reasoning_content`, where templates look for it. With `as_received` it is only where it came.
    """
    messages: list[JsonObject] = []
    turn: JsonObject | None = None  # The assistant message that later items of its turn still join.
    for item in conversation:
        kind = items.kind_of(item)
        if items.is_model_output(item):
            if turn is None or (kind != "function_call" and turn["content"]):
                turn = {"role": "assistant", "content": ""}
                messages.append(turn)
            _join_turn(turn, item, kind, as_received)
            continue
        turn = None
        if kind == "function_call_output":
            content = _content_to_chat(item.get("output"))
            messages.append({"role": "tool", "tool_call_id": item.get("call_id"), "content": content})
        elif kind == "message":
            role = "system" if item.get("role") == "developer" else item.get("role")
            named = {"name": item["name"]} if item.get("name") else {}
            messages.append({"role": role, "content": _content_to_chat(item.get("content")), **named})
        else:
            raise ValueError(f"an item of type {kind!r} has no Chat Completions form")
    return list(map(_with_parts_in_content, messages)) if as_received else messages


def tool_from_chat(tool: JsonObject) -> JsonObject:
    """A tool in Responses form, given either form."""
    if not isinstance(tool.get("function"), dict):
        return tool
    return {"type": "function", "parameters": None, "strict": False, **tool["function"]}


def tool_to_chat(tool: JsonObject) -> JsonObject:
    if tool.get("type") != "function":
        return tool
    function = {key: tool[key] for key in ("name", "description", "parameters") if tool.get(key) is not None}
    return {"type": "function", "function": function | ({"strict": True} if tool.get("strict") else {})}


def check_has_chat_spelling(params: Mapping[str, Any]) -> None:
    """Refuse the Responses API's settings that change what the model sees, and that no engine has."""
    for name in filter(params.get, _WITHOUT_CHAT_SPELLING):
        raise InputError(f"{name}: {_WITHOUT_CHAT_SPELLING[name]}")


def params_to_chat(params: Mapping[str, Any]) -> JsonObject:
    """The Chat Completions spelling of a Responses request's settings."""
    check_has_chat_spelling(params)
    body: JsonObject = dict(params.get(EXTRA, ()))
    body.pop(KEEP_REASONING, None)
    _copy(_SAME_IN_BOTH, params, body)
    if "max_output_tokens" in params:
        body["max_tokens"] = params["max_output_tokens"]
    if reasoning := params.get("reasoning"):
        effort = "none" if reasoning.get(REASONING_IS_ON) is False else reasoning.get("effort")
        if effort:
            body["reasoning_effort"] = effort
    if params.get("tools"):
        body["tools"] = list(map(tool_to_chat, params["tools"]))
        _copy(("tool_choice", "parallel_tool_calls"), params, body)
        if isinstance(body.get("tool_choice"), dict):
            body["tool_choice"] = tool_to_chat(body["tool_choice"])
    if params.get("text"):
        body |= _text_to_chat(params["text"])
    return body


def _copy(names: Iterable[str], source: Mapping[str, Any], target: JsonObject) -> None:
    for name in names:
        if name in source:
            target[name] = source[name]


def _text_to_chat(text: JsonObject) -> JsonObject:
    body: JsonObject = {}
    if text.get("verbosity") not in (None, USUAL_VERBOSITY):
        body["verbosity"] = text["verbosity"]
    wanted = text.get("format") or {}
    if wanted.get("type") == "json_schema":
        schema = {key: value for key, value in wanted.items() if key != "type"}
        body["response_format"] = {"type": "json_schema", "json_schema": schema}
    elif wanted:
        body["response_format"] = wanted
    return body


def _join_turn(turn: JsonObject, item: Item, kind: object, as_received: bool) -> None:
    match kind:
        case "reasoning":
            names = signatures.names_of(item)
            for name in names if as_received else dict.fromkeys([signatures.USUAL_NAME, *names]):
                turn[name] = items.text_of(turn.get(name)) + items.reasoning_text(item)
        case "function_call":
            function = {"name": item.get("name"), "arguments": item.get("arguments")}
            call = {"id": item.get("call_id"), "type": "function", "function": function}
            if signatures.OF_CALL in item:
                call |= signatures.carried(item, signatures.OF_CALL)
            turn.setdefault("tool_calls", []).append(call)
        case _:
            turn["content"] = items.text_of(item.get("content"))
    if signatures.OF_MESSAGE in item:
        for name, value in signatures.carried(item, signatures.OF_MESSAGE).items():
            turn.setdefault(name, value)


def _with_parts_in_content(message: JsonObject) -> JsonObject:
    parts = message.pop(signatures.PARTS, None)
    if isinstance(parts, list):
        said = [{"type": "text", "text": message["content"]}] if message["content"] else []
        message["content"] = parts + said
    return message


def _content_to_chat(content: Any) -> Any:
    content = items.as_text_if_all_is(content)
    return list(map(_part_to_chat, content)) if isinstance(content, list) else content


def _part_to_chat(part: Any) -> Any:
    if items.is_text_part(part):
        return {"type": "text", "text": part["text"]}
    if isinstance(part, dict) and part.get("type") == "input_image":
        image = {"url": part.get("image_url"), "detail": part.get("detail") or "auto"}
        return {"type": "image_url", "image_url": image}
    return part


def _part_from_chat(part: Any) -> Any:
    if isinstance(part, dict) and part.get("type") not in ("text", "image_url"):  # The patterns are slow to fail.
        return part
    match part:
        case {"type": "text", "text": text}:
            return {"type": "input_text", "text": text}
        case {"type": "image_url", "image_url": {"url": url, **rest}}:
            return {"type": "input_image", "image_url": url, "detail": rest.get("detail", "auto")}
    return part
