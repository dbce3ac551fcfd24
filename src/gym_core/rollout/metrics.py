"""The summary and aggregate metrics of a collection, in NeMo Gym's shapes."""

import math
import statistics
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from operator import itemgetter
from typing import Any, Protocol

from attrs import define, field, frozen

from gym_core import strict_json
from gym_core.capture.rows import TrainingRow
from gym_core.model_call import Response
from gym_core.rollout.outcome import Outcome
from gym_core.rollout.results import LARGEST
from gym_core.strict_json import JsonObject

PASSING_REWARD = 1.0

_NOT_METRICS = ("mask_sample",)


@frozen
class Summary:
    scored: int
    failed: int
    failed_share: float
    terminal: int
    truncated: int
    masked: int
    """Results that their verifier asked to keep out of the means."""
    tasks: int
    mean_reward: float | None
    standard_error: float | None
    pass_at_k: dict[str, float]
    failures_by_kind: dict[str, int]
    failure_examples: dict[str, str]
    training_rows: int
    trained_tokens: int
    untrainable_by_reason: dict[str, int]


class Pile(Protocol):
    """Numbers under keys. Medians and figures by task need them all, and a run may have more than fit in memory."""

    def add(self, key: Any, value: float) -> None: ...

    def ascending(self) -> Iterable[tuple[Any, float]]: ...


class _PileInMemory(list[tuple[Any, float]]):
    def add(self, key: Any, value: float) -> None:
        self.append((key, value))

    def ascending(self) -> Iterable[tuple[Any, float]]:
        self.sort()
        return self


@define
class Tally:
    """Takes outcomes one by one and keeps only their numbers."""

    _rewards: Pile = field(factory=_PileInMemory)
    """By task."""
    _fields: Pile = field(factory=_PileInMemory)
    """By name."""
    _scored: int = 0
    _failures: Counter[str] = field(factory=Counter)
    _examples: dict[str, str] = field(factory=dict)
    _terminal: int = 0
    _truncated: int = 0
    _masked: int = 0
    _training_rows: int = 0
    _trained_tokens: int = 0
    _untrainable: Counter[str] = field(factory=Counter)

    def add(self, outcome: Outcome, training_rows: Sequence[TrainingRow] = ()) -> None:
        self._untrainable.update(row.untrainable for row in training_rows if row.untrainable)
        self._training_rows += sum(not row.untrainable for row in training_rows)
        self._trained_tokens += sum(call["end"] - call["start"] for row in training_rows for call in row.calls)
        if outcome.failure:
            kind = outcome.failure.kind.value
            self._failures[kind] += 1
            self._examples.setdefault(kind, f"rollout {outcome.rollout_id}: {outcome.failure.message}")
            self._terminal += outcome.failure.terminal
            return
        assert outcome.result is not None
        if outcome.result.get("mask_sample"):
            self._masked += 1
            return
        response = Response(outcome.result["response"])
        self._rewards.add(int(outcome.group_id), float(outcome.result["reward"]))
        self._scored += 1
        self._truncated += response.truncated is not None
        for name, value in _numbers_in(outcome.result | (response.get("usage") or {})):
            self._fields.add(name, value)

    def summary(self) -> Summary:
        scored, failed = self._scored, self._failures.total()
        mean = math.fsum(reward for _, reward in self._rewards.ascending()) / scored if scored else 0.0
        by_task, residual = Counter[tuple[int, int]](), 0.0
        for _, rewards in _by_task(self._rewards):
            by_task[len(rewards), sum(reward < PASSING_REWARD for reward in rewards)] += 1
            residual = math.hypot(residual, math.fsum(rewards) - mean * len(rewards))
        tasks, most = by_task.total(), max(by_task, default=(0, 0))[0]
        sizes = sorted({2**power for power in range(most.bit_length())} | {most} - {0})
        return Summary(
            scored=scored,
            failed=failed,
            failed_share=failed / (scored + self._masked + failed) if failed else 0.0,
            terminal=self._terminal,
            truncated=self._truncated,
            masked=self._masked,
            tasks=tasks,
            mean_reward=mean if scored else None,
            # Clustered by task, because repeats of one task are not independent samples.
            standard_error=residual * math.sqrt(tasks / (tasks - 1)) / scored if tasks > 1 else None,
            pass_at_k={f"pass@{k}": _pass_at(k, by_task) for k in sizes},
            failures_by_kind=dict(sorted(self._failures.items())),
            failure_examples=self._examples,
            training_rows=self._training_rows,
            trained_tokens=self._trained_tokens,
            untrainable_by_reason=dict(self._untrainable.most_common()),
        )

    def aggregate_metrics(self, environment: str, notes: JsonObject) -> Iterator[bytes]:
        """The file's content. The figures of each task come last, and are never all in memory."""
        summary = self.summary()
        ours = {"se/reward": summary.standard_error, "failed_share": summary.failed_share, **summary.pass_at_k}
        named = {"agent_ref": {"name": environment}, "_ng_environment_server": environment}
        whole: JsonObject = named | notes | _metrics(self._fields, ours) | {"group_level_metrics": []}
        yield strict_json.dumps([whole]).removesuffix(b"]}]")
        for number, metrics in enumerate(_of_groups(self._rewards)):
            yield b"," * bool(number) + strict_json.dumps(metrics)
        yield b"]}]\n"


def metrics_of(results: Sequence[JsonObject]) -> JsonObject:
    """A server's reply to `/aggregate_metrics`."""
    fields, rewards = _PileInMemory(), _PileInMemory()
    for result in (each for each in results if not each.get("mask_sample")):
        for name, value in _numbers_in(result):
            fields.add(name, value)
            if name == "reward" and isinstance(result.get("_ng_task_index"), int):
                rewards.add(result["_ng_task_index"], value)
    return _metrics(fields, {}) | {"group_level_metrics": list(_of_groups(rewards))}


def _metrics(fields: Pile, more: JsonObject) -> JsonObject:
    counts, metrics = Counter[str](), JsonObject()
    sums = {name: math.fsum(_counted(name, values, counts)) for name, values in _by_key(fields)}
    for name, values in _by_key(fields):
        metrics |= _described(name, values, counts[name], sums[name])
    return {
        "agent_metrics": metrics | more,
        "key_metrics": {key: value for key, value in metrics.items() if key.startswith("mean/")} | more,
    }


def _of_groups(rewards: Pile) -> Iterator[JsonObject]:
    for index, values in _by_task(rewards):
        yield {"_ng_task_index": index} | _described("reward", values, len(values), math.fsum(values))


def _by_key(pile: Pile) -> Iterator[tuple[Any, Iterator[float]]]:
    return ((key, map(itemgetter(1), pairs)) for key, pairs in groupby(pile.ascending(), itemgetter(0)))


def _by_task(rewards: Pile) -> Iterator[tuple[int, list[float]]]:
    return ((index, list(values)) for index, values in _by_key(rewards))


def _counted(name: str, values: Iterable[float], counts: Counter[str]) -> Iterator[float]:
    for value in values:
        counts[name] += 1
        yield value


def _numbers_in(result: JsonObject) -> Iterator[tuple[str, float]]:
    for name, value in result.items():
        if isinstance(value, int | float) and abs(value) < LARGEST and name not in _NOT_METRICS and name[:1] != "_":
            yield name, float(value)


def _described(name: str, ascending: Iterable[float], count: int, total: float) -> JsonObject:
    mean, squares, last = total / count, 0.0, count - 1
    at = dict.fromkeys((0, last // 2, count // 2, last), 0.0)
    for place, value in enumerate(ascending):
        squares += (value - mean) * (value - mean)
        if place in at:
            at[place] = value
    median, spread = (at[last // 2] + at[count // 2]) / 2, math.sqrt(squares / max(last, 1))
    figures = {"mean": mean, "max": at[last], "min": at[0], "median": median, "std": spread}
    return {f"{figure}/{name}": value for figure, value in figures.items()}


def _pass_at(k: int, by_task: Counter[tuple[int, int]]) -> float:
    """The unbiased estimate, over the tasks with at least `k` scored rollouts. They are counted by size and misses."""
    enough = [(size, misses) for size, misses in by_task if size >= k]
    passes = [1 - math.comb(misses, k) / math.comb(size, k) for size, misses in enough]
    return statistics.fmean(passes, [by_task[each] for each in enough])
