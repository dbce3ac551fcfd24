"""The summary and aggregate metrics of a collection, in NeMo Gym's shapes."""

import heapq
import math
import statistics
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby

from attrs import define, field, frozen

from gym_core import strict_json
from gym_core.capture.rows import TrainingRow
from gym_core.model_call import Response
from gym_core.rollout.outcome import Outcome
from gym_core.rollout.results import LARGEST
from gym_core.strict_json import JsonObject

PASSING_REWARD = 1.0

_Tasks = Counter[tuple[float, ...]]
"""How many tasks have each set of rewards."""

_SORTED_AT_ONCE = 2**14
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


@define
class _Rewards:
    """In arrays, since a run may have millions."""

    values: "array[float]" = field(factory=lambda: array("d"))
    _tasks: "array[int]" = field(factory=lambda: array("q"))

    def add(self, task: int, reward: float) -> None:
        self._tasks.append(task)
        self.values.append(reward)

    def by_task(self) -> Iterator[tuple[int, list[float]]]:
        """In the order of the tasks. It sorts in runs and merges them, which needs little memory."""
        count, task_at = len(self._tasks), self._tasks.__getitem__
        starts = range(0, count, _SORTED_AT_ONCE)
        runs = [array("q", sorted(range(at, min(at + _SORTED_AT_ONCE, count)), key=task_at)) for at in starts]
        for task, places in groupby(heapq.merge(*runs, key=task_at), key=task_at):
            yield task, [self.values[place] for place in places]


@define
class Tally:
    """Takes outcomes one by one and keeps only their numbers."""

    _rewards: _Rewards = field(factory=_Rewards)
    _fields: defaultdict[str, "array[float]"] = field(factory=lambda: defaultdict(lambda: array("d")))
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
        self._rewards.add(int(outcome.group_id), outcome.result["reward"])
        self._truncated += response.truncated is not None
        for name, value in _numbers_in(outcome.result | (response.get("usage") or {})):
            self._fields[name].append(value)

    def summary(self) -> Summary:
        by_task = Counter(tuple(sorted(rewards)) for _, rewards in self._rewards.by_task())
        scored, failed = len(self._rewards.values), self._failures.total()
        mean = statistics.fmean(self._rewards.values) if scored else None
        most = max(map(len, by_task), default=0)
        sizes = sorted({2**power for power in range(most.bit_length())} | {most} - {0})
        return Summary(
            scored=scored,
            failed=failed,
            failed_share=failed / (scored + self._masked + failed) if failed else 0.0,
            terminal=self._terminal,
            truncated=self._truncated,
            masked=self._masked,
            tasks=by_task.total(),
            mean_reward=mean,
            standard_error=None if mean is None else _standard_error(by_task, mean),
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
        for number, metrics in enumerate(_of_groups(self._rewards.by_task())):
            yield b"," * bool(number) + strict_json.dumps(metrics)
        yield b"]}]\n"


def metrics_of(results: Sequence[JsonObject]) -> JsonObject:
    """A server's reply to `/aggregate_metrics`."""
    fields, rewards = defaultdict[str, list[float]](list), defaultdict[int, list[float]](list)
    for result in (each for each in results if not each.get("mask_sample")):
        for name, value in _numbers_in(result):
            fields[name].append(value)
            if name == "reward" and isinstance(result.get("_ng_task_index"), int):
                rewards[result["_ng_task_index"]].append(value)
    return _metrics(fields, {}) | {"group_level_metrics": list(_of_groups(sorted(rewards.items())))}


def _metrics(fields: Mapping[str, Sequence[float]], more: JsonObject) -> JsonObject:
    metrics = {key: value for name in sorted(fields) for key, value in _described(name, fields[name])}
    return {
        "agent_metrics": metrics | more,
        "key_metrics": {key: value for key, value in metrics.items() if key.startswith("mean/")} | more,
    }


def _of_groups(by_task: Iterable[tuple[int, list[float]]]) -> Iterator[JsonObject]:
    return ({"_ng_task_index": index, **dict(_described("reward", values))} for index, values in by_task)


def _numbers_in(result: JsonObject) -> Iterator[tuple[str, float]]:
    for name, value in result.items():
        if isinstance(value, int | float) and abs(value) < LARGEST and name not in _NOT_METRICS and name[:1] != "_":
            yield name, float(value)


def _described(name: str, values: Sequence[float]) -> list[tuple[str, float]]:
    mean = statistics.fmean(values)
    spread = math.sqrt(math.fsum((value - mean) * (value - mean) for value in values) / max(len(values) - 1, 1))
    figures = {"mean": mean, "max": max(values), "min": min(values), "median": statistics.median(values), "std": spread}
    return [(f"{figure}/{name}", value) for figure, value in figures.items()]


def _standard_error(by_task: _Tasks, mean: float) -> float | None:
    """Clustered by task, because repeats of one task are not independent samples."""
    if (tasks := by_task.total()) < 2:
        return None
    residuals = sorted((math.fsum(each) - mean * len(each)) * math.sqrt(count) for each, count in by_task.items())
    scored = sum(len(rewards) * count for rewards, count in by_task.items())
    return math.hypot(*residuals) * math.sqrt(tasks / (tasks - 1)) / scored


def _pass_at(k: int, by_task: _Tasks) -> float:
    """The unbiased estimate, over the tasks that have at least `k` scored rollouts."""
    enough = [rewards for rewards in by_task if len(rewards) >= k]
    misses = (
        math.comb(sum(reward < PASSING_REWARD for reward in each), k) / math.comb(len(each), k) for each in enough
    )
    return statistics.fmean([1 - miss for miss in misses], [by_task[rewards] for rewards in enough])
