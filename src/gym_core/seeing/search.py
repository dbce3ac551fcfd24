"""Finds one rollout among the lines of a run's files."""

from typing import Any

from attrs import define, field

from gym_core.errors import InputError
from gym_core.seeing.rollout_view import Branch, Names, RolloutView, view_of

_MOST_SUGGESTED = 5


@define
class Search:
    """Give it the results, then the failures, and last the training rows."""

    _wanted: str
    _names: Names = field(factory=Names)
    _view: RolloutView | None = None
    _branches: list[Branch] = field(factory=list)
    _first_ids: list[str] = field(factory=list)
    _of_its_task: list[str] = field(factory=list)

    def add_result(self, line: Any) -> None:
        self._add(line, is_failure=False)

    def add_failure(self, line: Any) -> None:
        self._add(line, is_failure=True)

    def add_training_row(self, line: Any) -> None:
        is_of_its_task = self._view and isinstance(line, dict) and line.get("_ng_task_index") == self._view.task
        if is_of_its_task and (branch := Branch.of(line)).rollout_id == self._wanted:
            self._branches.append(branch)

    def found(self) -> RolloutView:
        if self._view:
            self._view.add_branches(self._branches)
            return self._view
        near = ", ".join(self._of_its_task or self._first_ids)
        remedy = f"Give a task's index and a rollout's, such as {near}." if near else "None has ended yet."
        raise InputError(f"The run has no rollout {self._wanted!r:.60}. {remedy}")

    def _add(self, line: Any, *, is_failure: bool) -> None:
        name, task, index = self._names.of_next(line)
        if name == self._wanted:
            self._view = view_of(line, name, task, index, is_failure=is_failure)
        listed = self._of_its_task if str(task) == self._wanted.partition("-")[0] else self._first_ids
        if len(listed) < _MOST_SUGGESTED:
            listed.append(name)
