"""Rows as trainers keep them, with the prompt in a field and no request.

TRL's rows have `prompt` or `messages`, and may have `tools`. verl's have `prompt`, and the task's own fields under
`extra_info`. Every field stays in the row, since a verifier may need it.
"""

import re
from collections.abc import Mapping
from typing import Any

from gym_core import strict_json
from gym_core.errors import InputError
from gym_core.strict_json import JsonObject

PARAMS = "responses_create_params"
PROMPT_FIELDS = ("prompt", "messages")
"""In a row that has both, the second is the whole of a recorded conversation."""
VERL_FIELDS = ("data_source", "reward_model")
TRAINER_FIELDS = (*PROMPT_FIELDS, *VERL_FIELDS, "tools", "extra_info", "ability", "agent_name")

_STARTS_LIKE_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']\s*:""")


def prompt_field_of(row: JsonObject) -> str | None:
    """None if the row's request has its own input, or if no field holds a prompt."""
    request = row.get(PARAMS)
    if isinstance(request, dict) and request.get("input") is not None:
        return None
    return next((name for name in PROMPT_FIELDS if row.get(name) not in (None, "")), None)


def with_request(row: JsonObject, field: str) -> JsonObject:
    """The row with a request whose input is what `field` holds."""
    row = row | {name: value for name, value in extra_fields_in(row).items() if row.get(name) is None}
    request = row.get(PARAMS) or {}
    if not isinstance(request, dict):
        raise InputError(f"{PARAMS}: must be an object.")
    if request.get("tools") is None and (tools := _tools_in(row.get("tools"))):
        request = request | {"tools": tools}
    return row | {PARAMS: request | {"input": _input_in(row[field], field)}}


def extra_fields_in(row: Mapping[str, Any]) -> JsonObject:
    """The task's own fields in a row of verl's. `index` is verl's, and a null is a table's."""
    extra_info = row.get("extra_info")
    if not isinstance(extra_info, Mapping):
        return {}
    return {name: value for name, value in extra_info.items() if name != "index" and value is not None}


def _input_in(value: Any, field: str) -> Any:
    if isinstance(value, str) and _STARTS_LIKE_MESSAGES.match(value):
        try:
            value = strict_json.loads(value)
        except ValueError:
            raise InputError(
                f"{field}: it looks like a list of messages, but is not JSON. Write it with json.dumps, or use Parquet."
            ) from None
    if isinstance(value, list) and field != "prompt":
        value = _without_the_answer(value)
    if value == [] or (isinstance(value, str) and value.isspace()):
        raise InputError(f"{field}: it has nothing to ask the model. Fill it in, or remove the row.")
    return value


def _without_the_answer(messages: list[Any]) -> list[Any]:
    """A recorded conversation ends with the reply that the model is to give, which it must not see."""
    end = len(messages)
    while end and isinstance(messages[end - 1], dict) and messages[end - 1].get("role") == "assistant":
        end -= 1
    return messages[:end]


def _tools_in(value: Any) -> list[Any] | None:
    """Only function schemas count: a task may have a field `tools` that means something else."""
    if isinstance(value, str):
        try:
            value = strict_json.loads(value)
        except ValueError:
            return None
    if isinstance(value, list) and all(isinstance(tool, dict) and tool.get("type") == "function" for tool in value):
        return value
    return None
