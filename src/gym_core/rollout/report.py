"""Output rows and aggregate metrics of a collection, in NeMo Gym's shapes."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence

from attrs import define, field, frozen

from gym_core.capture.rows import TrainingRow
from gym_core.model_call import Response
from gym_core.rollout.outcome import Failure, Outcome
from gym_core.strict_json import JsonObject

PASSING_REWARD = 1.0

_NOT_METRICS = ("mask_sample",)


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
    return stamps | failure_fields(outcome.failure)


def failure_fields(failure: Failure) -> JsonObject:
    return {
        "_ng_failure_class": "environment_server_failed",
        "_ng_failure_terminal": failure.terminal,
        "_ng_failure_message": failure.message,
        "_ng_failure_stage": failure.stage,
        "failure_kind": failure.kind.value,
    }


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
class Tally:
    """Takes outcomes one by one and keeps only their numbers."""

    _rewards: defaultdict[int, list[float]] = field(factory=lambda: defaultdict(list))
    _fields: defaultdict[str, list[float]] = field(factory=lambda: defaultdict(list))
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
        self._rewards[int(outcome.group_id)].append(outcome.result["reward"])
        self._truncated += response.truncated is not None
        for name, value in _numbers_in(outcome.result | (response.get("usage") or {})):
            self._fields[name].append(value)

    def summary(self) -> Summary:
        by_task = list(self._rewards.values())
        scored, failed = sum(map(len, by_task)), self._failures.total()
        mean = statistics.fmean(reward for rewards in by_task for reward in rewards) if scored else None
        most = max(map(len, by_task), default=0)
        sizes = sorted({2**power for power in range(most.bit_length())} | {most} - {0})
        return Summary(
            scored=scored,
            failed=failed,
            failed_share=failed / (scored + self._masked + failed) if failed else 0.0,
            terminal=self._terminal,
            truncated=self._truncated,
            masked=self._masked,
            tasks=len(by_task),
            mean_reward=mean,
            standard_error=None if mean is None else _standard_error(by_task, mean),
            pass_at_k={f"pass@{k}": _pass_at(k, by_task) for k in sizes},
            failures_by_kind=dict(sorted(self._failures.items())),
            failure_examples=self._examples,
            training_rows=self._training_rows,
            trained_tokens=self._trained_tokens,
            untrainable_by_reason=dict(self._untrainable.most_common()),
        )

    def aggregate_metrics(self, environment: str) -> JsonObject:
        summary = self.summary()
        ours = {"se/reward": summary.standard_error, "failed_share": summary.failed_share, **summary.pass_at_k}
        return {
            "agent_ref": {"name": environment},
            "_ng_environment_server": environment,
            **_metrics(self._fields, self._rewards, ours),
        }


def metrics_of(results: Sequence[JsonObject]) -> JsonObject:
    """A server's reply to `/aggregate_metrics`."""
    fields, rewards = defaultdict[str, list[float]](list), defaultdict[int, list[float]](list)
    for result in (each for each in results if not each.get("mask_sample")):
        for name, value in _numbers_in(result):
            fields[name].append(value)
            if name == "reward" and isinstance(result.get("_ng_task_index"), int):
                rewards[result["_ng_task_index"]].append(value)
    return _metrics(fields, rewards, {})


def _metrics(fields: Mapping[str, list[float]], rewards: Mapping[int, list[float]], more: JsonObject) -> JsonObject:
    metrics = {key: value for name in sorted(fields) for key, value in _described(name, fields[name])}
    return {
        "agent_metrics": metrics | more,
        "key_metrics": {key: value for key, value in metrics.items() if key.startswith("mean/")} | more,
        "group_level_metrics": [
            {"_ng_task_index": index, **dict(_described("reward", values))} for index, values in sorted(rewards.items())
        ],
    }


def _numbers_in(result: JsonObject) -> Iterator[tuple[str, float]]:
    for name, value in result.items():
        if isinstance(value, int | float) and abs(value) < 1e150 and name not in _NOT_METRICS and name[:1] != "_":
            yield name, float(value)


def _described(name: str, values: Sequence[float]) -> list[tuple[str, float]]:
    mean = statistics.fmean(values)
    spread = math.sqrt(math.fsum((value - mean) * (value - mean) for value in values) / max(len(values) - 1, 1))
    figures = {"mean": mean, "max": max(values), "min": min(values), "median": statistics.median(values), "std": spread}
    return [(f"{figure}/{name}", value) for figure, value in figures.items()]


def _standard_error(by_task: Sequence[Sequence[float]], mean: float) -> float | None:
    """Clustered by task, because repeats of one task are not independent samples."""
    tasks = len(by_task)
    if tasks < 2:
        return None
    residuals = sorted(math.fsum(rewards) - mean * len(rewards) for rewards in by_task)
    return math.hypot(*residuals) * math.sqrt(tasks / (tasks - 1)) / sum(map(len, by_task))


def _pass_at(k: int, by_task: Sequence[Sequence[float]]) -> float:
    """The unbiased estimate, over the tasks that have at least `k` scored rollouts."""
    return statistics.fmean(
        1 - math.comb(sum(reward < PASSING_REWARD for reward in rewards), k) / math.comb(len(rewards), k)
        for rewards in by_task
        if len(rewards) >= k
    )
