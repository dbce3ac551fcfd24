"""A line of results, ours or NeMo Gym's: how it is written, and what can be read back from it."""

from collections.abc import Iterable, Iterator
from typing import Any, TypeGuard

from attrs import define, field

from gym_core.conversation import Conversation
from gym_core.errors import InputError
from gym_core.rollout import padding
from gym_core.rollout.outcome import Failure, Outcome
from gym_core.rollout.task import PARAMS, Task
from gym_core.strict_json import JsonObject

LARGEST = 1e150  # Its square is still finite.

SEED = "_gym_seed"
"""In a result: the run's seed, if that is not 0."""

TASK, TRANSCRIPT = "_gym_task", "_gym_transcript"
"""In a failure: its row, and what would be its response so far. Under these names no reader takes it for a result."""

_SHADOWED, _ADDED = "_gym_task_fields", "_gym_verifier_fields"
"""In a result: the task's own values of the fields that the verifier replaced, and the names of those that it added."""

ONLY_OF_A_VERDICT = ("seat_rewards", "reward_components")
"""Trainers read these as rewards, so a task's own field of that name goes among the shadowed ones."""

_OF_THE_RESULT = ("response", "reward", "mask_sample", "failure_kind", "failure_reason")
_NESTED = ("output", "usage", "metadata", "incomplete_details")
_NOT_FIELDS = ("response", PARAMS, "mask_sample")
_LONGEST_NESTED_NAME = 200
_LONGEST_LIST = 32  # A longer one is data, such as token ids, and its places mean nothing.


def indices_of(outcome: Outcome) -> JsonObject:
    """In a collection, a group's id is its task's index."""
    return {"_ng_task_index": int(outcome.group_id), "_ng_rollout_index": outcome.index}


def output_row(outcome: Outcome, environment: str) -> JsonObject:
    """The line for `outcome` in the results or the failures."""
    stamps = {
        **indices_of(outcome),
        "_ng_environment_server": environment,
        "_ng_result_type": "single_agent_turn_legacy",
    }
    if outcome.failure is None:
        return {**(outcome.result or {}), **stamps}
    return stamps | failure_fields(outcome.failure) | (outcome.unfinished or {})


def as_written(line: Any) -> Any:
    """A line of results or failures, without what a table has added to the parts that are read back."""
    if not isinstance(line, dict):
        return line
    result = padding.stamps_without(line)
    if isinstance(response := line.get("response"), dict):
        result["response"] = response | {key: padding.bare(response[key]) for key in _NESTED if key in response}
    if isinstance(request := line.get(PARAMS), dict):
        result[PARAMS] = padding.request_without(request)
    if isinstance(shadowed := line.get(_SHADOWED), dict) and result != line:  # Only then are its nulls a table's.
        result[_SHADOWED] = {key: value for key, value in shadowed.items() if value is not None}
    return result


def comparable(result: Any) -> Any:
    """With its task's fields in a form that is the same whether or not they have been through a table."""
    if not isinstance(result, dict):
        return result
    whole = {key: result[key] for key in (PARAMS, "response") if key in result}
    return padding.bare({key: value for key, value in result.items() if key not in whole}) | whole


def with_mask_for_nemo_rl(result: JsonObject) -> JsonObject:
    """NeMo RL looks for a verifier's `mask_sample` in `instance_config`, and would otherwise train on the reward."""
    config = result.get("instance_config") or {}
    if not (result.get("mask_sample") and isinstance(config, dict)):
        return result
    return result | {"instance_config": config | {"mask_sample": True}}


def failure_fields(failure: Failure) -> JsonObject:
    return {
        "_ng_failure_class": "environment_server_failed",
        "_ng_failure_terminal": failure.terminal,
        "_ng_failure_message": failure.message,
        "_ng_failure_stage": failure.stage,
        "failure_kind": failure.kind.value,
    }


def task_of(result: Any) -> Task:
    """As much of its task as a result holds."""
    response = result.get("response") if isinstance(result, dict) else None
    output = response.get("output") if isinstance(response, dict) else None
    if not (isinstance(output, list) and all(isinstance(each, dict) for each in output)):
        raise InputError("It has no response with an 'output' list. Give the results of a run, not its tasks.")
    own = {key: value for key, value in without_verdict(result).items() if not key.startswith("_gym_")}
    if isinstance(result.get(_SHADOWED), dict):
        own |= result[_SHADOWED]
    return Task.from_row(own)


def indices_in(result: JsonObject, position: int) -> tuple[str, int]:
    """Its task's index and its own. A result with none is taken for the only one of the task at its position."""
    task, index = (result.get(key) for key in ("_ng_task_index", "_ng_rollout_index"))
    return str(task if is_index(task) else position), index if is_index(index) else 0


def is_index(value: object) -> TypeGuard[int]:
    return type(value) is int and 0 <= value < 2**63


def with_verdict(fields: JsonObject, verdict: JsonObject) -> JsonObject:
    """A result's fields, from which `task_of` gets the task's back."""
    shadowed = {key: value for key, value in fields.items() if verdict.get(key, value) != value}
    shadowed |= {key: fields[key] for key in (*_OF_THE_RESULT, *ONLY_OF_A_VERDICT) if key in fields}
    added = [key for key in verdict if key not in fields and key not in (*_OF_THE_RESULT, PARAMS) and key[:4] != "_ng_"]
    notes = {name: note for name, note in ((_SHADOWED, shadowed), (_ADDED, added)) if note}
    shown = {key: value for key, value in fields.items() if key not in ONLY_OF_A_VERDICT}
    return {**shown, "mask_sample": False, **verdict, **notes}


def seed_of(result: JsonObject, default: int) -> int:
    seed = result.get(SEED)
    return seed if type(seed) is int else default


def without_verdict(result: JsonObject) -> JsonObject:
    added = result[_ADDED] if isinstance(result.get(_ADDED), list) else []
    dropped = (*_OF_THE_RESULT, *added, _SHADOWED, _ADDED, "_gym_changes")
    return {key: value for key, value in result.items() if key not in dropped}


def fields_in(result: JsonObject) -> JsonObject:
    """A result's own fields, for metrics and for trainers' logs: without the transcript and the stamps."""
    return {name: value for name, value in result.items() if name not in _NOT_FIELDS and not name.startswith("_")}


def task_fields_in(result: JsonObject) -> JsonObject:
    """With the verifier's further ones. Where that has replaced a field, this has the task's own value."""
    shadowed = result.get(_SHADOWED)
    return fields_in(result) | (shadowed if isinstance(shadowed, dict) else {})


def marks_verifier_fields(result: JsonObject) -> bool:
    """NeMo Gym's results do not, so there the task's and the verifier's cannot be told apart."""
    return _ADDED in result or _SHADOWED in result


def only_task_fields_in(result: JsonObject) -> JsonObject:
    """As the task had them. Unlike `task_of`, it refuses no row."""
    return task_fields_in(without_verdict(result) | {_SHADOWED: result.get(_SHADOWED)})


def verifier_fields_in(result: JsonObject) -> JsonObject:
    """Those that the verifier added to the task's, or gave in their place."""
    shadowed = result.get(_SHADOWED)
    of_the_task = without_verdict(result).keys() - (shadowed if isinstance(shadowed, dict) else {}).keys()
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


class Tasks:
    """Finds the row that a result came from, by its prompt."""

    def __init__(self, files: Iterable[Iterable[Any]], *, are_all: bool = False) -> None:
        self._by_prompt: dict[str, dict[int, JsonObject]] = {}
        self._are_all = are_all
        for index, row in (each for rows in files for each in enumerate(rows)):
            task = Task.from_row(row)
            if type(task.row.get("_ng_task_index")) is int:
                index = task.row["_ng_task_index"]
            self._by_prompt.setdefault(task.input.digest, {}).setdefault(index, task.row)

    def row_of(self, result: Any) -> JsonObject | None:
        own = task_of(result)
        prompts = (own.input, Conversation(list(own.input)[:-1]))  # The second is without a game's opening.
        rows = next(filter(None, (self._by_prompt.get(each.digest) for each in prompts)), {})
        if self._are_all and not rows:
            raise InputError(
                "No task has its prompt. Give the tasks that it ran as --input, with their prompts unchanged."
            )
        fields, index = own.fields, own.row.get("_ng_task_index")
        fitting = [row for row in rows.values() if all(row.get(key, fields[key]) == fields[key] for key in fields)]
        row = rows.get(index) if type(index) is int else None
        if row and (row in fitting or not fitting or "_ng_task_index" in row):
            return row
        candidates = fitting or list(rows.values())
        is_reordered = self._are_all and index is not None
        if is_reordered or any(row | {PARAMS: None} != candidates[0] | {PARAMS: None} for row in candidates):
            raise InputError(
                "Its task cannot be told from the others. Give --input with the rows in the order that they ran, or "
                "give each row and result its _ng_task_index."
            )
        return candidates[0] if candidates else None


@define
class Repeats:
    """Results that have the task and rollout index of an earlier one, as when two files were joined."""

    count: int = 0
    _seen: set[tuple[int, int]] = field(factory=set)

    def add(self, result: JsonObject) -> None:
        task, member = result.get("_ng_task_index"), result.get("_ng_rollout_index")
        if is_index(task) and is_index(member):
            self.count += (task, member) in self._seen
            self._seen.add((task, member))
