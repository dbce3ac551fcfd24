"""A result's own fields as flat names and plain values, for metrics and for trainers' logs."""

from collections.abc import Iterator
from typing import Any

from gym_core.rollout.results import without_verdict
from gym_core.rollout.task import PARAMS
from gym_core.strict_json import JsonObject

_NOT_FIELDS = ("response", PARAMS, "mask_sample")
_LONGEST_NESTED_NAME = 200
_LONGEST_LIST = 32  # A longer one is data, such as token ids, and its places mean nothing.


def fields_in(result: JsonObject) -> JsonObject:
    """Without the transcript and the stamps."""
    return {name: value for name, value in result.items() if name not in _NOT_FIELDS and not name.startswith("_")}


def verifier_fields_in(result: JsonObject) -> JsonObject:
    """Those that the verifier added to the task's, or gave in their place."""
    of_the_task = without_verdict(result).keys() - (result.get("_gym_task_fields") or {}).keys()
    return {name: value for name, value in fields_in(result).items() if name not in of_the_task and name != "reward"}


def flattened(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Each plain value in a field, under a name such as `reward_components/format` or `scores/0`."""
    if not isinstance(value, dict | list):
        yield name, value
        return
    if isinstance(value, list) and len(value) > _LONGEST_LIST:
        return
    for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
        path = f"{name}/{key}"
        if len(path) <= _LONGEST_NESTED_NAME and not str(key).startswith("_"):
            yield from flattened(path, inner)
