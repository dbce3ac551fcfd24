"""What validation asks of a dataset's row, beyond what running it does."""

from collections.abc import Sequence
from typing import Any

from gym_core import items
from gym_core.errors import InputError, closest, did_you_mean
from gym_core.rollout import extras
from gym_core.rollout.task import PARAMS, Task

_CALLS = (
    *("function", "custom_tool", "computer", "local_shell", "shell", "apply_patch", "tool_search"),
    *("web_search", "file_search", "code_interpreter", "image_generation", "mcp"),
)
_ITEM_TYPES = {
    *("message", "reasoning", "item_reference", "compaction", "compaction_trigger", "additional_tools"),
    *("mcp_list_tools", "mcp_approval_request", "mcp_approval_response", "tool_search_output"),
    *(f"{name}_call{suffix}" for name in _CALLS for suffix in ("", "_output")),
}
_TOOL_KEYS = ("type", "name", "parameters", "strict")


def checked_task(row: Any) -> Task:
    task = Task.from_row(row)
    if task.params.get("stream"):
        raise InputError(f"{PARAMS}.stream: rollouts are not streamed. Remove it.")
    for index, item in enumerate(task.input):
        if (kind := items.kind_of(item)) not in _ITEM_TYPES:
            hint = did_you_mean(str(kind), _ITEM_TYPES)
            raise InputError(f"{PARAMS}.input.{index}.type: {kind!r:.60} is no item type of the Responses API.{hint}")
    return task


def lacking(task: Task, required: Sequence[str]) -> str | None:
    """Why the verifier could not score this row."""
    for name in required:
        if name not in task.row:
            near = closest(name, task.fields)
            return f"{name}: the verifier needs this field. " + (f"Is {near!r} meant to be it?" if near else "Add it.")
    return None


def unportable(task: Task) -> str | None:
    """Why NeMo Gym would refuse a row that runs here."""
    if task.prompt_field:
        return f"{task.prompt_field}: NeMo Gym does not read a prompt there. Move it to {PARAMS}.input."
    for name in extras.NAMES:
        if name in task.row[PARAMS]:
            place = extras.TEMPLATE_KWARGS if name == extras.TEMPLATE_KWARGS else extras.EXTRA_BODY
            return f"{PARAMS}.{name}: NeMo Gym has no such field. Move it into metadata.{place}, a JSON string."
    for index, tool in enumerate(task.row[PARAMS].get("tools") or []):
        if tool.get("type") == "function" and (absent := [key for key in _TOOL_KEYS if key not in tool]):
            return f"{PARAMS}.tools.{index}: NeMo Gym needs the keys {', '.join(absent)} on a function tool. Add them."
    return None
