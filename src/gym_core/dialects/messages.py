"""Anthropic's Messages API."""

from collections.abc import Iterator
from itertools import groupby
from typing import Any

from gym_core import items, strict_json
from gym_core.dialects.base import Dialect, Event
from gym_core.items import Item
from gym_core.model_call import Response
from gym_core.rollout import extras
from gym_core.strict_json import JsonObject

_OWN_ITEMS = ("tool_use", "tool_result", "thinking")


class Messages(Dialect):
    def _parse(self, fields: JsonObject) -> tuple[Any, JsonObject, JsonObject]:
        choice = fields.get("tool_choice", {})
        choices = {
            "auto": "auto",
            "none": "none",
            "any": "required",
            "tool": {"type": "function", "name": choice.get("name")},
        }
        wanted = fields.get("output_config", {}).get("format")
        settings = {
            "instructions": items.text_of(fields.get("system")) or None,
            "max_output_tokens": fields.get("max_tokens"),
            "temperature": fields.get("temperature"),
            "top_p": fields.get("top_p"),
            "tools": [_tool(tool) for tool in fields.get("tools", [])] or None,
            "tool_choice": choices.get(choice.get("type")),
            "text": wanted and {"format": {"name": "output", **wanted}},
        }
        settings |= {name: fields[name] for name in extras.NAMES if name in fields and name != "top_k"}
        extra = {"stop": fields.get("stop_sequences"), "top_k": fields.get("top_k")}
        conversation = [item for message in fields["messages"] for item in _items_of(message)]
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


def _tool(tool: JsonObject) -> JsonObject:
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
        return items.function_call(block["name"], block["input"], block["id"])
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
            given = arguments if isinstance(arguments, dict) else {}
            return {"type": "tool_use", "id": item["call_id"], "name": item["name"], "input": given}
    return None
