"""The paired difference in reward between two runs of the same tasks."""

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from attrs import define, evolve, field

from gym_core.errors import InputError
from gym_core.identity import digest
from gym_core.rollout.estimates import pass_at, tasks_behind, tries_up_to
from gym_core.rollout.metrics import Shares
from gym_core.rollout.results import Repeats, is_index, seed_of, task_of
from gym_core.rollout.rewards import PassRule, are_same, levelled
from gym_core.rollout.task import PARAMS
from gym_core.seeing.standing import status_of

_MAX_DEGREES = 2000  # Beyond it, Student's t hardly moves.


class Identity(NamedTuple):
    """Digests of a task's prompt and of its fields, and its run's seed."""

    prompt: str
    fields: str
    seed: int

    def is_same_task(self, other: "Identity") -> bool:
        """It may have another prompt or other fields, but not both."""
        return self.prompt == other.prompt or self.fields == other.fields != ""


@define
class Scores:
    """One run's rewards by task."""

    rewards: defaultdict[int | str, list[float]] = field(factory=lambda: defaultdict(list))
    """By the task's index, or by its prompt's digest where a result has none."""
    tasks: dict[int | str, Identity] = field(factory=dict)
    repeats: Repeats = field(factory=Repeats)
    masked: int = 0
    failed: int = 0
    unscored: int = 0
    """Results with no reward."""

    def add(self, result: Any, *, is_failure: bool = False) -> None:
        status, reward = status_of(result, is_failure=is_failure)
        if reward is None:
            self.failed += status == "failed"
            self.unscored += status == "unscored"
            return
        own_index = result.get("_ng_task_index")
        index = own_index if is_index(own_index) else _identity_of(result).prompt
        if index not in self.tasks:
            self.tasks[index] = _identity_of(result)
        self.repeats.add(result)
        if status == "masked":
            self.masked += 1
        else:
            self.rewards[index].append(reward)

    @property
    def finished(self) -> int:
        return sum(map(len, self.rewards.values())) + self.masked + self.unscored

    @property
    def lacks_indices(self) -> bool:
        return any(isinstance(key, str) for key in self.tasks)

    def by_prompt(self) -> "Scores":
        """Not by the fields too: NeMo Gym's results do not say which of them the verifier has added."""
        pooled = evolve(self, rewards=defaultdict(list), tasks={})
        for index, task in self.tasks.items():
            pooled.tasks[task.prompt] = task._replace(fields="")
            if index in self.rewards:
                pooled.rewards[task.prompt] += self.rewards[index]
        return pooled

    def shares_beside(self, other: "Scores") -> Shares:
        """What the mean over the tasks of both runs leaves out of this one."""
        paired = sum(len(rewards) for rewards, _ in self._paired_with(other))
        others = self.finished - self.masked - paired
        return Shares.of(counted=paired, failed=self.failed, masked=self.masked, others=others)

    def pass_rates_beside(self, other: "Scores", rule: PassRule) -> dict[str, float]:
        """Each pass@k is over the tasks that have k rewards in both runs, or it would compare different tasks.

        A reward that the rule cannot judge, in either run, leaves both without.
        """
        rewards = (reward for run in (self, other) for task in run.rewards.values() for reward in task)
        if not all(map(rule.can_judge, rewards)):
            return {}
        paired = self._paired_with(other)
        tries = tries_up_to(max((fewer for _, fewer in paired), default=0))
        return {f"pass@{k}": pass_at(k, (own for own, fewer in paired if fewer >= k), rule) for k in tries}

    def tasks_behind_rates(self, other: "Scores") -> dict[str, int]:
        return tasks_behind((fewer for _, fewer in self._paired_with(other)), "pass@")

    def _paired_with(self, other: "Scores") -> list[tuple[list[float], int]]:
        """This run's rewards for each task of both, and their number in the run that has fewer."""
        shared = (index for index in self.rewards if index in other.rewards)
        return [(self.rewards[index], min(len(self.rewards[index]), len(other.rewards[index]))) for index in shared]


def _identity_of(result: Any) -> Identity:
    try:
        task = task_of(result)
    except InputError:  # Another program's agent may keep its conversation in a shape of its own.
        request = result.get(PARAMS)
        return Identity(digest(request.get("input") if isinstance(request, dict) else None), "", seed_of(result, 0))
    return Identity(task.input.digest, digest(task.fields) if task.fields else "", seed_of(result, 0))


class Comparison(NamedTuple):
    tasks: int
    """Those that both runs have scored. Each counts once, with the mean of its rollouts."""
    mean_a: float
    mean_b: float
    difference: float
    confidence: float
    interval: tuple[float, float] | None
    higher: int
    lower: int
    only_in_a: int
    only_in_b: int
    changed_tasks: dict[str, int]
    """How many paired tasks differ in their `prompt`, their `fields` and their `seed`."""


def compare(a: Scores, b: Scores, confidence: float) -> Comparison:
    """B minus A."""
    if not (paired := sorted(a.rewards.keys() & b.rewards.keys())):
        raise InputError("The two runs have no scored task in common. Run both on the same rows.")
    for index in paired:
        if not a.tasks[index].is_same_task(b.tasks[index]):
            raise InputError(f"Task {index} is another task in each run. Run both on the same rows, in one order.")
    first, second = ([statistics.fmean(run.rewards[index]) for index in paired] for run in (a, b))
    differences = levelled(_difference(a.rewards[index], b.rewards[index]) for index in paired)
    mean, interval = statistics.fmean(differences), None
    if len(paired) > 1:
        half = _t_quantile(confidence, len(paired) - 1) * statistics.stdev(differences) / math.sqrt(len(paired))
        interval = mean - half, mean + half
    return Comparison(
        tasks=len(paired),
        mean_a=statistics.fmean(first),
        mean_b=statistics.fmean(second),
        difference=mean,
        confidence=confidence,
        interval=interval,
        higher=sum(each > 0 for each in differences),
        lower=sum(each < 0 for each in differences),
        changed_tasks={
            name: sum(a.tasks[index][at] != b.tasks[index][at] for index in paired)
            for at, name in enumerate(Identity._fields)
        },
        only_in_a=len(a.rewards) - len(paired),
        only_in_b=len(b.rewards) - len(paired),
    )


def shared_rule(recorded: Sequence[PassRule], threshold: float | None) -> PassRule | None:
    """The one rule for both runs, if there is one. A run that was not told what a pass is follows the other."""
    declared = [rule for rule in recorded if rule.threshold is not None]
    rules = {rule.with_threshold(threshold) for rule in declared or recorded}
    return rules.pop() if len(rules) == 1 else None


def _difference(old: list[float], new: list[float]) -> float:
    """Of one task's means. Rounding, in the rewards or in their means, is no win and no loss."""
    rewards = levelled(old + new)
    before, after = statistics.fmean(rewards[: len(old)]), statistics.fmean(rewards[len(old) :])
    return 0.0 if are_same(before, after) else after - before


def _t_quantile(confidence: float, degrees: int) -> float:
    """Two-sided. It bisects the closed form that Student's distribution has in the angle atan(t / sqrt(degrees))."""
    degrees = min(degrees, _MAX_DEGREES)
    low = 0.0
    high = math.pi / 2
    is_odd = degrees % 2
    for _ in range(60):
        angle = (low + high) / 2
        term, total = math.cos(angle) if is_odd else 1.0, 0.0
        for power in range(is_odd, degrees - 1, 2):
            total, term = total + term, term * math.cos(angle) ** 2 * (power + 1) / (power + 2)
        within = (angle + math.sin(angle) * total) * 2 / math.pi if is_odd else math.sin(angle) * total
        low, high = (angle, high) if within < confidence else (low, angle)
    return math.tan(low) * math.sqrt(degrees)
