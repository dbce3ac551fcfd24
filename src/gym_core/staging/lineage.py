"""Which earlier call a request continues, by NeMo Gym's fingerprints. They read all three APIs' items as sent."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from typing import Any, Literal, NamedTuple

from gym_core import strict_json
from gym_core.errors import InputError
from gym_core.identity import sha256
from gym_core.items import user_message
from gym_core.staging.digests import text
from gym_core.strict_json import JsonObject

FINGERPRINT_VERSION = 2

Items = Sequence[Mapping[str, Any]]

_TEXT_BLOCKS = ("", "text", "input_text", "output_text")


class Ending(NamedTuple):
    """How a finished call is found again."""

    call_id: str
    fingerprint: str
    context_len: int
    context_digest: str
    tokens: object
    """Equal for calls with the same tokens."""


class Resolution(NamedTuple):
    status: Literal["root", "resolved", "unresolved"]
    call_id: str | None = None
    reason: str = ""


def fingerprint(items: Items) -> str:
    """Of what the model said, without its reasoning. It is empty if the model said nothing."""
    said = [item for item in _checked(items) if is_by_the_model(item)]
    fields = (field for item in said for field in (*_numbered(0, _parts(item)), *_numbered(2, _calls(item))))
    return sha256(b"nemo-gym-lineage", *fields) if said else ""


def context_digest(items: Items) -> str:
    """Of every item, whoever wrote it."""
    fields: list[bytes] = []
    for item in _checked(items):
        fields += _numbered(0, [[str(item.get("role") or item.get("type") or "")]])
        fields += (*_numbered(1, _parts(item)), *_numbered(3, _calls(item)), *_numbered(6, _results(item)))
    return sha256(b"nemo-gym-lineage-context", *fields)


def resolve(endings: Iterable[Ending], request: Items) -> Resolution:
    if not (wanted := fingerprint(request)):
        return Resolution("root")
    beginning = cache(lambda length: context_digest(request[:length]))
    fitting = [
        each
        for each in endings
        if each.fingerprint == wanted and each.context_len <= len(request)
        if beginning(each.context_len) == each.context_digest
    ]
    if len({each.tokens for each in fitting}) == 1:
        return Resolution("resolved", min(each.call_id for each in fitting))
    return Resolution("unresolved", reason="ambiguous" if fitting else "no_match")


def request_items(body: JsonObject) -> list[JsonObject]:
    """What a ledger matches on. NeMo Gym's differ in two ways, each of which loses or mistakes a parent.

    It takes a string for no item at all, and keeps the thinking that it leaves out of a reply.
    """
    given = body.get("messages") or body.get("input")
    turns = [user_message(given)] if isinstance(given, str) else list(map(_without_thinking, _checked(given or [])))
    envelope = {name: body.get(name) for name in ("instructions", "tools")}
    if not any(envelope.values()):
        return turns
    return [{"role": "_ng_request_envelope", "content": json.dumps(envelope, sort_keys=True)}, *turns]


def is_by_the_model(item: Mapping[str, Any]) -> bool:
    return item.get("role") == "assistant" or item.get("type") == "function_call"


def _without_thinking(item: Mapping[str, Any]) -> JsonObject:
    thoughts = _blocks(item, "thinking") + _blocks(item, "redacted_thinking")
    return {**item, "content": [each for each in item["content"] if each not in thoughts]} if thoughts else dict(item)


def _checked(items: Items) -> Items:
    if not (isinstance(items, list | tuple) and all(isinstance(item, Mapping) for item in items)):
        raise InputError(f"Expected a list of conversation items, not {items!r:.80}.")
    return items


def _numbered(first: int, rows: Iterable[Sequence[str]]) -> list[bytes]:
    return [bytes([first + column]) + text(value) for row in rows for column, value in enumerate(row)]


def _parts(item: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    content = item.get("content")
    if content is None:
        return
    for block in content if isinstance(content, list) else [content]:
        kind = str(block.get("type") or "") if isinstance(block, dict) else ""
        said = block.get("text") if isinstance(block, dict) else block
        if isinstance(said, str) and kind in _TEXT_BLOCKS:
            if said:
                yield "text", said
        elif not kind:
            raise InputError(f"Content is text, or a list of blocks that have a type, not {block!r:.80}.")
        elif kind not in ("tool_use", "tool_result"):
            yield kind, _canonical(block)


def _calls(item: Mapping[str, Any]) -> Iterator[tuple[str, str, str]]:
    if item.get("type") == "function_call":
        name = (f"{item['namespace']}__" if item.get("namespace") else "") + _first(item, "name")
        yield _first(item, "call_id", "id"), name, _arguments(item.get("arguments"))
    for block in _blocks(item, "tool_use"):
        yield _first(block, "id"), _first(block, "name"), _arguments(block.get("input"))
    for call in _checked(item.get("tool_calls") or ()):
        [function] = _checked([call.get("function") or {}])
        yield _first(call, "id"), _first(function, "name"), _arguments(function.get("arguments"))


def _results(item: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    if item.get("type") == "function_call_output":
        yield _first(item, "call_id", "id"), _output(item.get("output"))
    elif item.get("role") == "tool":
        yield _first(item, "tool_call_id"), _output(item.get("content"))
    for block in _blocks(item, "tool_result"):
        yield _first(block, "tool_use_id", "id"), _output(block.get("content"))


def _blocks(item: Mapping[str, Any], kind: str) -> list[JsonObject]:
    content = item["content"] if isinstance(item.get("content"), list) else []
    return [block for block in content if isinstance(block, dict) and block.get("type") == kind]


def _first(item: Mapping[str, Any], *keys: str) -> str:
    return next((str(item[key]) for key in keys if item.get(key)), "")


def _arguments(given: object) -> str:
    if not isinstance(given, str):
        return "" if given is None else _canonical(given)
    try:
        return _canonical(json.loads(given))  # The standard parser, since NaN must be read as NeMo Gym reads it.
    except (ValueError, RecursionError):
        return given.strip()


def _output(given: object) -> str:
    return given if isinstance(given, str) else _canonical(given)


def _canonical(value: object) -> str:
    return strict_json.dumps(value, sort_keys=True).decode()
