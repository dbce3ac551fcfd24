"""Anthropic's Messages API."""

from collections.abc import Iterator
from itertools import groupby
from typing import Any

from gym_core import chat, items, strict_json
from gym_core.dialects.base import Dialect, Event, refuse_any
from gym_core.errors import InputError
from gym_core.items import Item
from gym_core.model_call import Response
from gym_core.rollout import extras
from gym_core.strict_json import JsonObject

_OWN_ITEMS = ("tool_use", "tool_result", "thinking")
_CHOICES = {"auto": "auto", "none": "none", "any": "required"}
# They concern billing, caching and routing at Anthropic, and change nothing that is sampled.
_IGNORED = (
    *("cache_control", "billing_policy", "diagnostics", "inference_geo", "speed", "server_timeout_minutes"),
    *("fallbacks", "fallback_credit_token", "anthropic_version", "anthropic_beta"),
)
_USUAL_EFFORT = "high"  # The API defines it as the same as no effort given.
_MALFORMED = "_malformed_arguments"
"""The API's `input` is always an object. Arguments that spell none go under this key, and come back as they were."""


class Messages(Dialect):
    def _parse(self, fields: JsonObject) -> tuple[Any, JsonObject, JsonObject]:
        messages = fields.pop("messages")
        choice = fields.pop("tool_choice", {})
        conversation = [item for message in messages for item in _items_of(message)]
        if conversation and items.is_model_output(conversation[-1]):
            raise InputError(
                "messages: the last one is the assistant's, and this server cannot continue a message. "
                "End with one of the user's."
            )
        output = {"format": fields.pop("output_format", None), **fields.pop("output_config", {})}
        for message in messages:  # A message may change these for the turns after it.
            output |= message.get("output_config") or {}
        wanted = output.pop("format")
        limit = fields.pop("max_tokens", None)
        settings = {
            "instructions": items.text_of(fields.pop("system", None)) or None,
            "max_output_tokens": limit,
            "temperature": fields.pop("temperature", None),
            "top_p": fields.pop("top_p", None),
            "tools": [_tool(tool) for tool in fields.pop("tools", [])] or None,
            "tool_choice": _tool_choice(choice),
            "parallel_tool_calls": False if choice.get("disable_parallel_tool_use") else None,
            "text": wanted and {"format": {"name": "output", **wanted}},
            "reasoning": _reasoning(fields.pop("thinking", {}), output.pop("effort", None), limit) or None,
        }
        extra = {"stop": fields.pop("stop_sequences", None), "top_k": fields.pop("top_k", None)}
        settings |= {name: fields.pop(name) for name in extras.NAMES if name in fields}
        _check_keeps_context(fields.pop("context_management", {}))
        refuse_any(output, "output_config.")
        refuse_any({name: value for name, value in fields.items() if name not in _IGNORED and value != []})
        return conversation, settings, {name: value for name, value in extra.items() if value}

    def reply(self, response: Response, params: JsonObject) -> JsonObject:
        cut_short = {"max_output_tokens": "max_tokens", "content_filter": "refusal"}
        reason = (response["incomplete_details"] or {}).get("reason", "")
        return {
            "id": response["id"],
            "type": "message",
            "role": "assistant",
            "model": response["model"],
            "content": [block for block in map(_block_of, response.output) if block],
            "stop_reason": cut_short.get(reason, "tool_use" if response.tool_calls else "end_turn"),
            "stop_sequence": None,
            "usage": {name: response["usage"][name] for name in ("input_tokens", "output_tokens")},
        }

    def events(self, reply: JsonObject, body: JsonObject) -> Iterator[Event]:
        events: list[JsonObject] = [{"type": "message_start", "message": reply | {"content": [], "stop_reason": None}}]
        for index, block in enumerate(reply["content"]):
            kind = block["type"]
            if kind == "tool_use":
                empty: JsonObject = {"input": {}}
                delta = {"type": "input_json_delta", "partial_json": strict_json.dumps(block["input"]).decode()}
            else:
                empty, delta = {kind: ""}, {"type": f"{kind}_delta", kind: block[kind]}
            events += [
                {"type": "content_block_start", "index": index, "content_block": block | empty},
                {"type": "content_block_delta", "index": index, "delta": delta},
                {"type": "content_block_stop", "index": index},
            ]
        ending = {"stop_reason": reply["stop_reason"], "stop_sequence": None}
        events += [{"type": "message_delta", "delta": ending, "usage": reply["usage"]}, {"type": "message_stop"}]
        return ((event["type"], event) for event in events)


def _tool_choice(choice: JsonObject) -> str | JsonObject | None:
    if not choice:
        return None
    if choice["type"] == "tool":
        return {"type": "function", "name": choice["name"]}
    if choice["type"] not in _CHOICES:
        raise InputError(f"tool_choice.type: {choice['type']!r:.60} is not auto, any, tool or none.")
    return _CHOICES[choice["type"]]


def _reasoning(thinking: JsonObject, effort: str | None, limit: int | None) -> JsonObject:
    reasoning: JsonObject = {} if effort in (None, _USUAL_EFFORT) else {"effort": effort}
    if not thinking:
        return reasoning
    if thinking["type"] not in ("enabled", "adaptive", "disabled"):
        raise InputError(f"thinking.type: {thinking['type']!r:.60} is not enabled, adaptive or disabled.")
    budget = thinking.get("budget_tokens")
    # The API wants a budget below the limit, so one token less is how a client asks for no budget.
    if budget is not None and (limit is None or budget < limit - 1):
        raise InputError(
            "thinking.budget_tokens: this server can limit only the whole reply, with max_tokens. "
            'Send {"type": "adaptive"}, or a budget of max_tokens - 1.'
        )
    return reasoning | {chat.REASONING_IS_ON: thinking["type"] != "disabled"}


def _check_keeps_context(management: JsonObject) -> None:
    """Claude Code always sends an edit, which keeps everything."""
    if any(edit.get("keep") not in ("all", {"type": "all"}) for edit in management.get("edits") or ()):
        raise InputError("context_management: this server does not edit conversations. Shorten them in the client.")


def _tool(tool: JsonObject) -> JsonObject:
    if tool.get("type") not in (None, "custom") and "input_schema" not in tool:
        raise InputError(f"tools: only Anthropic knows {tool['type']!r:.60}. Give each tool an input_schema.")
    described = {"name": tool["name"], "description": tool.get("description"), "parameters": tool.get("input_schema")}
    return {"type": "function", **described, "strict": False}


def _items_of(message: JsonObject) -> Iterator[Item]:
    content = message["content"]
    blocks = [{"type": "text", "text": content}] if isinstance(content, str) else content
    for stands_alone, run in groupby(blocks, lambda block: block["type"] in _OWN_ITEMS):
        if stands_alone:
            yield from map(_item_of, run)
        else:
            yield {"type": "message", "role": message["role"], "content": list(map(_part_of, run))}


def _item_of(block: JsonObject) -> Item:
    if block["type"] == "tool_use":
        given = block["input"]
        is_malformed = isinstance(given, dict) and given.keys() == {_MALFORMED}
        return items.function_call(block["name"], given[_MALFORMED] if is_malformed else given, block["id"])
    if block["type"] == "thinking":
        return items.reasoning(block["thinking"])
    content = block.get("content") or ""
    return items.function_call_output(
        block["tool_use_id"], content if isinstance(content, str) else list(map(_part_of, content))
    )


def _part_of(block: JsonObject) -> JsonObject:
    if block["type"] == "image":
        source = block["source"]
        url = source.get("url") or f"data:{source['media_type']};base64,{source['data']}"
        return {"type": "input_image", "image_url": url, "detail": "auto"}
    return {"type": "input_text", "text": block["text"]} if block["type"] == "text" else block


def _block_of(item: Item) -> JsonObject | None:
    match item["type"]:
        case "message":
            return {"type": "text", "text": items.text_of(item["content"])}
        case "reasoning":
            return {"type": "thinking", "thinking": items.reasoning_text(item), "signature": ""}
        case "function_call":
            arguments = items.parsed_arguments(item["arguments"])
            given = arguments if isinstance(arguments, dict) else {_MALFORMED: arguments}
            return {"type": "tool_use", "id": item["call_id"], "name": item["name"], "input": given}
    return None
