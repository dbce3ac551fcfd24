"""The reward by the values of a field, as `--by` asks for it."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from attrs import define, field, frozen

from gym_core import strict_json
from gym_core.errors import did_you_mean
from gym_core.rollout.estimates import mean_of, pass_rates
from gym_core.rollout.rewards import PassRule
from gym_core.rollout.sorting import MemorySorter, Sorter, by_key
from gym_core.strict_json import JsonObject

MOST_VALUES = 200
_ABSENT = "(none)"


@frozen
class Slice:
    value: str
    tasks: int
    scored: int
    left_out: int
    """Rollouts that failed, were masked or have no reward."""
    mean_reward: float | None
    standard_error: float | None
    pass_at_1: float | None


@frozen
class Breakdown:
    field: str
    slices: list[Slice]
    problem: str | None = None
    """Why it has no slices."""


@define
class ByField:
    name: str
    _rewards: Sorter = field(factory=MemorySorter)
    """By the number of the value, and then by task."""
    _numbers: dict[str, int] = field(factory=dict)
    _left_out: Counter[str] = field(factory=Counter)
    _other_names: Sequence[str] = ()

    def add(self, fields: JsonObject, task: int, reward: float | None) -> None:
        value = _as_label(_value_at(fields, self.name))
        self._other_names = self._other_names or list(fields)
        if len(self._numbers) > MOST_VALUES:
            return
        number = self._numbers.setdefault(value, len(self._numbers))
        if reward is None:
            self._left_out[value] += 1
        else:
            self._rewards.add(f"{number} {task}", reward)

    def breakdown(self, rule: PassRule | None) -> Breakdown:
        if len(self._numbers) > MOST_VALUES:
            return Breakdown(self.name, [], f"it has more than {MOST_VALUES} values; choose a field with fewer")
        if list(self._numbers) == [_ABSENT]:
            return Breakdown(self.name, [], f"no task has this field.{did_you_mean(self.name, self._other_names)}")
        # Tasks with the same rewards are counted together, which keeps this small where rewards have few values.
        tasks = {number: Counter[tuple[float, ...]]() for number in self._numbers.values()}
        for key, rewards in by_key(self._rewards):
            tasks[int(key.partition(" ")[0])][tuple(rewards)] += 1
        values = sorted(self._numbers, key=_order_of)
        return Breakdown(self.name, [self._slice(value, tasks[self._numbers[value]], rule) for value in values])

    def _slice(self, value: str, tasks: Counter[tuple[float, ...]], rule: PassRule | None) -> Slice:
        mean = mean_of(tasks.elements)
        passing = pass_rates(tasks.elements(), rule).get("pass@1") if rule else None
        return Slice(value, mean.tasks, mean.scored, self._left_out[value], mean.value, mean.standard_error, passing)


def _value_at(fields: Any, path: str) -> Any:
    """A dot leads into an object, unless a field has it in its name."""
    if not isinstance(fields, dict):
        return None
    outer, dot, rest = path.partition(".")
    return fields.get(path) if path in fields or not dot else _value_at(fields.get(outer), rest)


def _as_label(value: Any) -> str:
    if value is None:
        return _ABSENT
    if isinstance(value, float) and value.is_integer():  # A table may have made 3.0 of 3.
        value = int(value)
    return value if isinstance(value, str) else strict_json.dumps(value, sort_keys=True).decode()


def _order_of(label: str) -> tuple[int, float, str]:
    """Numbers by their size, then text."""
    try:
        return 0, float(strict_json.loads(label)), label
    except (ValueError, TypeError, OverflowError):
        return 1 + (label == _ABSENT), 0.0, label
