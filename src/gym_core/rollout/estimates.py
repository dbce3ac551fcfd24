"""Estimates from the rewards of tasks. The repeats of one task are not independent, so all of them go by task."""

import math
import statistics
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from gym_core.rollout.rewards import PassRule, are_same

Tasks = Iterable[Sequence[float]]


class Mean(NamedTuple):
    tasks: int
    scored: int
    value: float | None
    standard_error: float | None


def mean_of(tasks: Callable[[], Tasks]) -> Mean:
    """`tasks` is called several times, since they may not fit in memory."""
    scored = sum(map(len, tasks()))
    if not scored:
        return Mean(0, 0, None, None)
    mean = math.fsum(reward for rewards in tasks() for reward in rewards) / scored
    count, residual = 0, 0.0
    for rewards in tasks():
        count += 1
        residual = math.hypot(residual, math.fsum(rewards) - mean * len(rewards))
    return Mean(count, scored, mean, residual * math.sqrt(count / (count - 1)) / scored if count > 1 else None)


def share_without_signal(tasks: Tasks) -> float | None:
    """Of the groups of two or more: those whose rewards are all the same, so that every advantage is 0."""
    are_level = Counter(are_same(min(rewards), max(rewards)) for rewards in tasks if len(rewards) > 1)
    return are_level[True] / are_level.total() if are_level else None


def pass_rates(tasks: Tasks, rule: PassRule) -> dict[str, float]:
    """pass@k: the chance that any of k tries passes. Empty if the rule cannot judge."""
    by_task = _by_size_and_passes(tasks, rule)
    return {f"pass@{k}": _estimate(k, by_task, _chance_of_any) for k in _sizes(by_task)}


def rates_of_all_passing(tasks: Tasks, rule: PassRule) -> dict[str, float]:
    """pass^k: the chance that all of k tries pass. For one try it is pass@1."""
    by_task = _by_size_and_passes(tasks, rule)
    return {f"pass^{k}": _estimate(k, by_task, _chance_of_all) for k in _sizes(by_task) if k > 1}


def pass_at(k: int, tasks: Tasks, rule: PassRule) -> float:
    return _estimate(k, _by_size_and_passes(tasks, rule), _chance_of_any)


def tries_up_to(most: int) -> list[int]:
    """The values of k that are shown: the powers of two, and the most that a task has."""
    return sorted({2**power for power in range(most.bit_length())} | {most} - {0})


def tasks_behind(sizes: Iterable[int], *prefixes: str) -> dict[str, int]:
    """The number of tasks behind each rate that leaves some out, because they have fewer than k rewards."""
    by_size = Counter(sizes)
    behind: dict[str, int] = {}
    for k in tries_up_to(max(by_size, default=0)):
        enough = sum(count for size, count in by_size.items() if size >= k)
        if enough < by_size.total():
            behind |= {f"{prefix}{k}": enough for prefix in prefixes}
    return behind


def _by_size_and_passes(tasks: Tasks, rule: PassRule) -> Counter[tuple[int, int]]:
    by_task = Counter[tuple[int, int]]()
    for rewards in tasks:
        if not all(map(rule.can_judge, rewards)):
            return Counter()
        by_task[len(rewards), sum(map(rule.passes, rewards))] += 1
    return by_task


def _sizes(by_task: Counter[tuple[int, int]]) -> list[int]:
    return tries_up_to(max((size for size, _ in by_task), default=0))


def _estimate(k: int, by_task: Counter[tuple[int, int]], chance: Callable[[int, int, int], float]) -> float:
    """It is unbiased, over the tasks with at least `k` scored rollouts."""
    enough = [(size, passes) for size, passes in by_task if size >= k]
    return statistics.fmean([chance(k, *each) for each in enough], [by_task[each] for each in enough])


def _chance_of_all(k: int, size: int, passes: int) -> float:
    return math.comb(passes, k) / math.comb(size, k)


def _chance_of_any(k: int, size: int, passes: int) -> float:
    return 1 - _chance_of_all(k, size, size - passes)
