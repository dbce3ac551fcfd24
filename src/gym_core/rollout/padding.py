"""Undoing what a table does to rows.

pandas and Arrow, which Hugging Face `datasets` uses, give a column one shape. An object gets a null for each key that
only other rows have, and a whole number becomes a float beside a null or a fraction. Each `..._without` here gives a
part of a row without that padding. A null or a float that may have been meant is left alone.
"""

from collections.abc import Sequence
from typing import Any

from pydantic import BaseModel, ValidationError

from gym_core import strict_json
from gym_core.model_call import without_nulls
from gym_core.strict_json import JsonObject

_STAMPS = ("_ng_", "_gym_", "agent_ref", "task_source", "skills_ref")
_COUNTS = ("max_output_tokens", "max_tool_calls", "top_logprobs", "top_k")
_SMALL_OBJECTS = ("reasoning", "metadata", "tool_choice")

_SCHEMAS_BY_NAME = ("properties", "patternProperties", "dependentSchemas", "$defs", "definitions")
_SCHEMA_DATA = ("default", "const", "enum", "examples", "example")
_SCHEMA_COUNTS = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")
_NULLABLE_IN_TOOLS = ("description", "parameters", "strict")


def bare(value: Any) -> Any:
    """With no null member and no whole float at any depth. A list keeps its nulls: no table adds those."""
    if isinstance(value, dict):
        return {key: bare(each) for key, each in value.items() if each is not None}
    return [bare(each) for each in value] if isinstance(value, list) else _whole(value)


def stamps_without(row: JsonObject) -> JsonObject:
    """The row, with its bookkeeping fields such as `_ng_task_index` as they were written."""
    cleaned = dict(row)
    for key, value in row.items():
        if key.startswith(_STAMPS) and value is None:
            del cleaned[key]
        elif key.startswith(_STAMPS):
            cleaned[key] = _whole(value)
    return cleaned


def request_without(request: JsonObject) -> JsonObject:
    cleaned = without_nulls(request)
    for key in _COUNTS:
        if key in cleaned:
            cleaned[key] = _whole(cleaned[key])
    for key in _SMALL_OBJECTS:
        if isinstance(cleaned.get(key), dict):
            cleaned[key] = without_nulls(cleaned[key])
    entries, tools = _objects_in(cleaned.get("input")), _objects_in(cleaned.get("tools"))
    has_padded_entries = _are_padded(entries)
    if tools:
        is_padded = has_padded_entries or any(_is_padded_schema(_function_of(tool).get("parameters")) for tool in tools)
        tools = cleaned["tools"] = [_tool_without(tool, is_padded) for tool in tools]
    if entries:
        cleaned["input"] = [_entry_without(entry, tools, has_padded_entries) for entry in entries]
    if isinstance(cleaned.get("text"), dict):
        cleaned["text"] = _text_without(cleaned["text"], has_padded_entries)
    return cleaned


def validated_without(fields: JsonObject, model: type[BaseModel]) -> BaseModel:
    """`fields` as `model`. A null that the model refuses counts as absent, and a whole float as an integer."""
    text = strict_json.dumps(fields)
    while True:
        try:
            return model.model_validate_json(text)
        except ValidationError as error:
            repaired = strict_json.loads(text, any_depth=True)
            repairs = [_repair(repaired, fault["loc"]) for fault in error.errors()]
            if not any(repairs):
                raise
            text = strict_json.dumps(repaired)


def _repair(value: Any, location: Sequence[int | str]) -> bool:
    parent: Any = None
    key: int | str = ""
    for part in location:  # It also names the members of unions, which are no part of the value.
        is_member = isinstance(value, dict) and part in value
        if is_member or (isinstance(value, list) and part in range(len(value))):
            parent, key, value = value, part, value[part]
    if value is None and isinstance(parent, dict):
        del parent[key]
        return True
    if _whole(value) is not value:
        parent[key] = _whole(value)
        return True
    return False


def _whole(value: Any) -> Any:
    """Beyond 2**53 a float no longer says which integer it was."""
    return int(value) if type(value) is float and value.is_integer() and abs(value) <= 2**53 else value


def _objects_in(value: object) -> list[JsonObject]:
    """Anything else is left for the row's check to name."""
    return value if isinstance(value, list) and all(isinstance(each, dict) for each in value) else []


def _are_padded(entries: list[JsonObject]) -> bool:
    """Arrow gives all members of a list the same keys."""
    have_nulls = any(None in entry.values() for entry in entries)
    return have_nulls and all(entry.keys() == entries[0].keys() for entry in entries)


def _entry_without(entry: JsonObject, tools: list[JsonObject], is_padded: bool) -> JsonObject:
    cleaned = without_nulls(entry)
    if entry.get("role") == "assistant" and "tool_calls" in entry and not cleaned.keys() & {"content", "tool_calls"}:
        cleaned["content"] = ""
    for key in ("content", "output", "summary"):
        if isinstance(cleaned.get(key), list):
            cleaned[key] = bare(cleaned[key])
    if is_padded and (calls := _objects_in(cleaned.get("tool_calls"))):
        cleaned["tool_calls"] = [_call_without(call, tools) for call in calls]
    return _call_without(cleaned, tools) if is_padded and cleaned.get("type") == "function_call" else cleaned


def _call_without(call: JsonObject, tools: list[JsonObject]) -> JsonObject:
    """Arguments that are JSON text are out of a table's reach. In an object, only a required null was meant."""
    cleaned = without_nulls(call)
    if isinstance(call.get("function"), dict):
        return cleaned | {"function": _call_without(call["function"], tools)}
    if isinstance(arguments := call.get("arguments"), dict):
        kept = without_nulls(arguments, but=_required_by(call.get("name"), tools))
        cleaned["arguments"] = {key: bare(value) for key, value in kept.items()}
    return cleaned


def _required_by(name: object, tools: list[JsonObject]) -> list[str]:
    for function in map(_function_of, tools):
        match function:
            case {"name": named, "parameters": {"required": list(required)}} if named == name:
                return required
    return []


def _function_of(tool: JsonObject) -> JsonObject:
    inner = tool.get("function")
    return inner if isinstance(inner, dict) else tool


def _is_padded_schema(schema: object) -> bool:
    """Whether it has a null where no schema can."""
    return bool(_schema_without(schema, is_padded=False) != schema)


def _tool_without(tool: JsonObject, is_padded: bool) -> JsonObject:
    cleaned = without_nulls(tool, but=() if is_padded else _NULLABLE_IN_TOOLS)
    if isinstance(tool.get("function"), dict):
        cleaned["function"] = _tool_without(tool["function"], is_padded)
    if "parameters" in cleaned:
        cleaned["parameters"] = _schema_without(cleaned["parameters"], is_padded)
    return cleaned


def _text_without(text: JsonObject, is_padded: bool) -> JsonObject:
    cleaned = without_nulls(text)
    if isinstance(cleaned.get("format"), dict):
        wanted = cleaned["format"] = without_nulls(cleaned["format"])
        if "schema" in wanted:
            wanted["schema"] = _schema_without(wanted["schema"], is_padded or _is_padded_schema(wanted["schema"]))
    return cleaned


def _schema_without(schema: Any, is_padded: bool) -> Any:
    """`is_padded` says that the row is known to come from a table."""
    if isinstance(schema, list):
        return [_schema_without(each, is_padded) for each in schema]
    if not isinstance(schema, dict):
        return schema
    cleaned: JsonObject = {}
    for key, value in schema.items():
        if value is None:
            if key in ("default", "const") and (not is_padded or _may_mean_null(schema, key)):
                cleaned[key] = None
        elif key in _SCHEMAS_BY_NAME and isinstance(value, dict):
            cleaned[key] = {name: _schema_without(each, is_padded) for name, each in without_nulls(value).items()}
        elif key in _SCHEMA_COUNTS or "integer" in _types_of(schema):
            cleaned[key] = bare(value)
        elif key in _SCHEMA_DATA:
            cleaned[key] = bare(value) if is_padded and isinstance(value, dict) else value
        else:
            cleaned[key] = _schema_without(value, is_padded)
    return cleaned


def _types_of(schema: JsonObject) -> list[Any]:
    named = schema.get("type")
    return named if isinstance(named, list) else [named]


def _may_mean_null(schema: JsonObject, key: str) -> bool:
    if key == "const":  # It allows nothing else, so the rest must not either.
        return schema.get("type") in (None, "null") and not _is_narrowed(schema)
    return _allows_null(schema)


def _is_narrowed(schema: JsonObject) -> bool:
    return any(schema.get(key) for key in ("enum", "anyOf", "oneOf", "allOf", "$ref"))


def _allows_null(schema: JsonObject) -> bool:
    if schema.get("nullable") or "null" in _types_of(schema):
        return True
    if isinstance(schema.get("enum"), list):
        return None in schema["enum"]
    if choices := _objects_in(schema.get("anyOf") or schema.get("oneOf")):
        return any(map(_allows_null, choices))
    return schema.get("type") is None and not _is_narrowed(schema)
