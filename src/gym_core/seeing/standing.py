"""What a line of a run's files counts as. Every command that reads a run asks here, so their figures agree."""

from collections import Counter
from typing import Any, Literal

from attrs import define, field

from gym_core.errors import InputError
from gym_core.rollout import results
from gym_core.rollout.outcome import FAILURE_CLASS
from gym_core.strict_json import JsonObject

Status = Literal["scored", "masked", "unscored", "failed"]


def status_of(line: Any, *, is_failure: bool = False) -> tuple[Status, float | None]:
    """With its reward. `is_failure` says that it is from the failures file."""
    if not isinstance(line, dict):
        raise InputError("It is not a JSON object. Give the results of a run, such as its OUT.jsonl.")
    # NeMo Gym may give a failure a reward of 0, which is no score.
    if is_failure or line.get(FAILURE_CLASS):
        return "failed", None
    reward = line.get("reward")
    if isinstance(reward, int | float) and abs(reward) < results.LARGEST:
        return "masked" if line.get("mask_sample") else "scored", float(reward)
    if not said_in(line):
        raise InputError("It has no reward and no response. Give the results of a run, such as its OUT.jsonl.")
    return "unscored", None


def said_in(line: JsonObject) -> JsonObject:
    """A result's response, or what a failure has of one."""
    said = line.get(results.TRANSCRIPT) or line.get("response")
    return said if isinstance(said, dict) else {}


@define
class Attempts:
    """NeMo Gym's failures file has a line for each attempt, and keeps them after a success. Only the last one counts.

    Note the results and the failures, and then ask about the failures in the same order.
    """

    _with_a_result: set[tuple[int, int]] = field(factory=set)
    _failures_ahead: Counter[tuple[int, int]] = field(factory=Counter)

    def note_result(self, line: Any) -> None:
        if rollout := _rollout_of(line):
            self._with_a_result.add(rollout)

    def note_failure(self, line: Any) -> None:
        if rollout := _rollout_of(line):
            self._failures_ahead[rollout] += 1

    def is_the_last(self, failure: Any) -> bool:
        if not (rollout := _rollout_of(failure)):
            return True
        self._failures_ahead[rollout] -= 1
        return self._failures_ahead[rollout] <= 0 and rollout not in self._with_a_result


def _rollout_of(line: Any) -> tuple[int, int] | None:
    if not isinstance(line, dict):
        return None
    task, member = line.get("_ng_task_index"), line.get("_ng_rollout_index")
    return (task, member) if results.is_index(task) and results.is_index(member) else None
