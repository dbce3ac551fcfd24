"""OpenAI's Responses API."""

from collections.abc import Iterator
from typing import Any

from gym_core import chat, items
from gym_core.dialects.base import Dialect, Event
from gym_core.items import Item
from gym_core.model_call import Response
from gym_core.strict_json import JsonObject


class Responses(Dialect):
    def _parse(self, fields: JsonObject) -> tuple[Any, JsonObject, JsonObject]:
        chat.check_has_chat_spelling(fields)
        if isinstance(fields.get("tools"), list):
            fields["tools"] = [flat for tool in fields["tools"] for flat in _tools_in(tool)]
        given = fields.pop("input")
        if isinstance(given, list) and items.may_have_key(given, "namespace"):
            given = [_without_namespace(each) if type(each) is dict and "namespace" in each else each for each in given]
        return given, fields, {}

    def reply(self, response: Response, params: JsonObject) -> JsonObject:
        grouped = {tool["name"]: tool["namespace"] for tool in params.get("tools", ()) if "namespace" in tool}
        reply = response.echoing(params)
        return reply | {"output": [_with_namespace(item, grouped) for item in response.output]} if grouped else reply

    def events(self, reply: JsonObject, body: JsonObject) -> Iterator[Event]:
        begun: JsonObject = reply | {"status": "in_progress", "output": [], "usage": None, "incomplete_details": None}
        events: list[tuple[str, JsonObject]] = [("created", {"response": begun}), ("in_progress", {"response": begun})]
        for index, item in enumerate(reply["output"]):
            events += [(name, {"output_index": index, **data}) for name, data in _item_events(item)]
        events.append((reply["status"], {"response": reply}))
        for number, (name, data) in enumerate(events):
            yield f"response.{name}", {"type": f"response.{name}", "sequence_number": number, **data}


def _tools_in(tool: JsonObject) -> list[JsonObject]:
    """Models know no groups of tools, so each tool of a namespace gets the group's name in front of its own."""
    if tool.get("type") != "namespace":
        return [tool]
    group, about = tool["name"], tool.get("description")
    flat = [each | {"name": f"{group}__{each['name']}", "namespace": group} for each in tool["tools"]]
    return [each | {"description": "\n".join(filter(None, (about, each.get("description"))))} for each in flat]


def _without_namespace(item: Item) -> Item:
    if not (item.get("type") == "function_call" and item["namespace"]):
        return item
    flat = item | {"name": f"{item['namespace']}__{item['name']}"}
    del flat["namespace"]
    return flat


def _with_namespace(item: Item, grouped: dict[str, str]) -> Item:
    if item["type"] != "function_call" or item["name"] not in grouped:
        return item
    group = grouped[item["name"]]
    return item | {"name": item["name"].removeprefix(f"{group}__"), "namespace": group}


def _item_events(item: Item) -> Iterator[tuple[str, JsonObject]]:
    at = {"item_id": item.get("id")}
    empty: dict[str, JsonObject] = {"message": {"content": []}, "function_call": {"arguments": ""}}
    yield "output_item.added", {"item": item | empty.get(item["type"], {})}
    if item["type"] == "function_call":
        yield "function_call_arguments.delta", at | {"delta": item["arguments"]}
        yield "function_call_arguments.done", at | {"arguments": item["arguments"], "name": item["name"]}
    for index, part in enumerate(item["content"] if item["type"] == "message" else ()):
        at = at | {"content_index": index}
        yield "content_part.added", at | {"part": part | {"text": ""}}
        yield "output_text.delta", at | {"delta": part["text"], "logprobs": []}
        yield "output_text.done", at | {"text": part["text"], "logprobs": []}
        yield "content_part.done", at | {"part": part}
    yield "output_item.done", {"item": item}
