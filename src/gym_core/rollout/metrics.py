"""The summary and aggregate metrics of a collection, in NeMo Gym's shapes."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeGuard

from attrs import asdict, define, evolve, field

from gym_core import strict_json
from gym_core.capture.rows import TrainingRow
from gym_core.model_call import Response
from gym_core.rollout.breakdown import Breakdown, ByField
from gym_core.rollout.estimates import mean_of, pass_rates, rates_of_all_passing, share_without_signal, tasks_behind
from gym_core.rollout.failure_groups import FailureGroups
from gym_core.rollout.figures import Figures, Prices, truncation_of
from gym_core.rollout.outcome import FAILURE_CLASS, Outcome
from gym_core.rollout.results import LARGEST, TASK, TRANSCRIPT, fields_in, flattened, task_fields_in
from gym_core.rollout.rewards import PassRule
from gym_core.rollout.server_metrics import ServerMetrics
from gym_core.rollout.sorting import MemorySorter, Sorter, by_key
from gym_core.strict_json import JsonObject

PASS_RULE, PRICES, BY = "pass_rule", "prices", "by"
"""Their keys in the metrics file."""

_LEFT_OUT = math.inf
"""Stands among a task's rewards for a rollout that failed or was masked. No reward is infinite."""
_MOST_FAILURE_GROUPS = 10
_MAX_NAMES = 2000
_MAX_NAMES_IN_A_FIELD = 200


class Shares(NamedTuple):
    """The rollouts that a mean leaves out, as shares of all that ended."""

    left_out_share: float
    failed_share: float
    masked_share: float

    @classmethod
    def of(cls, *, counted: int, failed: int, masked: int, others: int = 0) -> "Shares":
        total = max(counted + failed + masked + others, 1)
        return cls((failed + masked + others) / total, failed / total, masked / total)

    def __str__(self) -> str:
        failed = f"{_percent(self.failed_share)} failed"
        if self.left_out_share == self.failed_share:
            return failed
        reasons = f"{failed}, {_percent(self.masked_share)} masked"
        if not math.isclose(self.left_out_share, named := self.failed_share + self.masked_share):
            reasons += f", {_percent(self.left_out_share - named)} for other reasons"
        return f"{_percent(self.left_out_share)} left out ({reasons})"


@define
class Summary:
    scored: int = 0
    failed: int = 0
    left_out_share: float = 0.0
    failed_share: float = 0.0
    masked_share: float = 0.0
    terminal: int = 0
    truncated: int = 0
    masked: int = 0
    """Results that their verifier asked to keep out of the means."""
    tasks: int = 0
    mean_reward: float | None = None
    standard_error: float | None = None
    pass_at_k: dict[str, float] = field(factory=dict)
    """Empty where nothing says what a pass is."""
    pass_hat_k: dict[str, float] = field(factory=dict)
    tasks_behind: dict[str, int] = field(factory=dict)
    """For each of those rates that leaves out tasks with fewer than k rewards: the tasks that it has."""
    pass_rule: PassRule = field(factory=PassRule)
    no_signal_share: float | None = None
    reward_components: dict[str, float] = field(factory=dict)
    partial_components: dict[str, int] = field(factory=dict)
    """For each component that some scored results lack: the results that have it."""
    truncated_by_reason: dict[str, int] = field(factory=dict)
    tool_calls: int = 0
    tool_errors: int = 0
    tool_errors_by_name: dict[str, int] = field(factory=dict)
    input_tokens: int = 0
    output_tokens: int = 0
    cost: float | None = None
    without_token_counts: int = 0
    """Results that add nothing to those three."""
    failed_input_tokens: int = 0
    """With the next two: of the failed rollouts' last attempts. They come on top of the results'."""
    failed_output_tokens: int = 0
    failed_cost: float | None = None
    by: list[Breakdown] = field(factory=list)
    failures_by_kind: dict[str, int] = field(factory=dict)
    failure_examples: dict[str, str] = field(factory=dict)
    failures_by_message: list[JsonObject] = field(factory=list)
    """The largest groups, each with its `kind`, `count` and `message`."""
    training_rows: int = 0
    trainable_rollouts: int = 0
    """Those that gave the training rows. One that branches gives several."""
    trainable_seats: int = 0
    """The same, with each seat of a rollout counted apart."""
    trained_tokens: int = 0
    untrainable_by_reason: dict[str, int] = field(factory=dict)

    @property
    def shares(self) -> Shares:
        return Shares(self.left_out_share, self.failed_share, self.masked_share)


@define
class _Fields:
    """The numbers in results, by name. The names are limited, since a field's keys may be new in every result."""

    _sorter: Sorter
    _counts: Counter[str] = field(factory=Counter)
    """Of each name's numbers."""
    _plain_names: int = 0
    _nested_names: Counter[str] = field(factory=Counter)
    """By the field that they are in."""
    _skipped: int = 0

    def add(self, fields: JsonObject) -> None:
        seen: set[str] = set()  # A key with a slash in it may spell the name of a nested one.
        for outer, whole in fields.items():
            for name, value in flattened(outer, whole):
                if not _is_number(value) or name in seen:
                    continue
                if name in self._counts or self._admit(outer, name):
                    seen.add(name)
                    self._counts[name] += 1
                    self._sorter.add(name, float(value))
                else:
                    self._skipped += 1

    def metrics(self, scored: int, ended: int, more: JsonObject) -> JsonObject:
        counts, metrics = self._counts, JsonObject()
        sums = {name: math.fsum(values) for name, values in by_key(self._sorter)}
        for name, values in by_key(self._sorter):
            metrics |= _described(name, values, counts[name], sums[name])
            if counts[name] < scored:  # This mean also leaves out the results that lack the field.
                metrics[f"left_out_share/{name}"] = (ended - counts[name]) / ended
        key_metrics = {key: value for key, value in metrics.items() if key.startswith(("mean/", "left_out_share/"))}
        if self._skipped:
            metrics["numbers_without_metrics"] = self._skipped
        return {"agent_metrics": metrics | more, "key_metrics": key_metrics | more}

    def _admit(self, outer: str, name: str) -> bool:
        if name == outer and (self._plain_names < _MAX_NAMES or name == "reward"):
            self._plain_names += 1
        elif name != outer and self._has_room_in(outer):
            self._nested_names[outer] += 1
        else:
            return False
        return True

    def _has_room_in(self, outer: str) -> bool:
        nested = len(self._counts) - self._plain_names
        return nested < _MAX_NAMES and self._nested_names[outer] < _MAX_NAMES_IN_A_FIELD


@define
class Tally:
    """Takes outcomes one by one and keeps only their numbers."""

    _sorter: Callable[[], Sorter] = MemorySorter
    pass_rule: PassRule = field(factory=PassRule, kw_only=True)
    prices: Prices | None = field(default=None, kw_only=True)
    by: Sequence[str] = field(default=(), kw_only=True)
    """The fields to break the reward down by."""
    figures: Figures = field(factory=Figures, init=False)
    _counts: Summary = field(factory=Summary, init=False)
    """The figures that can be added up as outcomes come. `summary` works out the others."""
    _failures: Counter[str] = field(factory=Counter, init=False)
    _failure_groups: FailureGroups = field(factory=FailureGroups, init=False)
    _untrainable: Counter[str] = field(factory=Counter, init=False)
    _rewards: Sorter = field(init=False)
    """By task."""
    _fields: _Fields = field(init=False)
    _by_field: list[ByField] = field(init=False)

    def __attrs_post_init__(self) -> None:
        self._rewards, self._fields = self._sorter(), _Fields(self._sorter())
        self._by_field = [ByField(name, self._sorter()) for name in dict.fromkeys(self.by)]

    def add(self, outcome: Outcome, training_rows: Sequence[TrainingRow] = ()) -> None:
        self._untrainable.update(row.untrainable for row in training_rows if row.untrainable)
        self._counts.training_rows += sum(not row.untrainable for row in training_rows)
        self._counts.trainable_rollouts += any(not row.untrainable for row in training_rows)
        self._counts.trainable_seats += len({row.seat for row in training_rows if not row.untrainable})
        self._counts.trained_tokens += sum(call["end"] - call["start"] for row in training_rows for call in row.calls)
        task = int(outcome.group_id)
        if outcome.failure:
            kind = outcome.failure.kind.value
            self._failures[kind] += 1
            self._counts.failure_examples.setdefault(kind, f"rollout {outcome.rollout_id}: {outcome.failure.message}")
            self._counts.terminal += outcome.failure.terminal
            self._failure_groups.add(kind, outcome.failure.message)
            unfinished = outcome.unfinished or {}
            self.add_left_out(task, unfinished.get(TASK), unfinished.get(TRANSCRIPT))
            return
        assert outcome.result is not None
        response = Response(outcome.result["response"])
        self.figures.add_tokens(response)
        if outcome.result.get("mask_sample"):
            self._counts.masked += 1
            self._add_reward(task, None, outcome.result)
            return
        self._add_reward(task, float(outcome.result["reward"]), outcome.result)
        self.figures.add_scored(outcome.result, response)
        self._counts.scored += 1
        self._counts.truncated += truncation_of(response) is not None
        tokens = {name: count for name, count in (response.get("usage") or {}).items() if _is_number(count)}
        self._fields.add(fields_in(outcome.result) | tokens)

    def add_left_out(self, task: int, row: object, said: object) -> None:
        """A rollout with no reward. Its row, if that is known, places it in the breakdowns."""
        self._add_reward(task, None, row if isinstance(row, dict) else {})
        self.figures.add_failed_tokens(said)

    def summary(self) -> Summary:
        scored, failed = self._counts.scored, self._failures.total()
        mean, figures = mean_of(self._of_tasks), self.figures
        pass_at_k = pass_rates(self._of_tasks(), self.pass_rule)
        return evolve(
            self._counts,
            failed=failed,
            **Shares.of(counted=scored, failed=failed, masked=self._counts.masked)._asdict(),
            tasks=mean.tasks,
            mean_reward=mean.value,
            standard_error=mean.standard_error,
            pass_at_k=pass_at_k,
            pass_hat_k=rates_of_all_passing(self._of_tasks(), self.pass_rule),
            tasks_behind=tasks_behind(map(len, self._of_tasks()), "pass@", "pass^") if pass_at_k else {},
            no_signal_share=share_without_signal(self._of_tasks()),
            reward_components=figures.component_means(),
            partial_components=figures.partial_components(scored),
            truncated_by_reason=_most_first(figures.truncated_by_reason),
            tool_calls=figures.tool_calls,
            tool_errors=figures.tool_errors,
            tool_errors_by_name=_most_first(figures.tool_errors_by_name),
            input_tokens=figures.input_tokens,
            output_tokens=figures.output_tokens,
            cost=self._cost_of(figures.input_tokens, figures.output_tokens),
            without_token_counts=figures.without_token_counts,
            failed_input_tokens=figures.failed_input_tokens,
            failed_output_tokens=figures.failed_output_tokens,
            failed_cost=self._cost_of(figures.failed_input_tokens, figures.failed_output_tokens),
            by=[each.breakdown(self.pass_rule) for each in self._by_field],
            pass_rule=self.pass_rule,
            failures_by_kind=dict(sorted(self._failures.items())),
            failures_by_message=[
                {"kind": group.kind, "count": group.count, "message": group.message}
                for group in self._failure_groups.largest_first()[:_MOST_FAILURE_GROUPS]
            ],
            untrainable_by_reason=dict(self._untrainable.most_common()),
        )

    def aggregate_metrics(
        self, environment: str, notes: JsonObject, of_server: ServerMetrics | None = None
    ) -> Iterator[bytes]:
        """The file's content. The figures of each task come last, and are never all in memory."""
        summary = self.summary()
        ours = {"se/reward": summary.standard_error, **summary.shares._asdict(), **summary.pass_at_k}
        ours |= summary.pass_hat_k | _further_metrics(summary)
        ours |= {f"tasks/{name}": count for name, count in summary.tasks_behind.items()}
        whole: JsonObject = {"agent_ref": {"name": environment}, "_ng_environment_server": environment}
        whole |= notes | {PASS_RULE: asdict(self.pass_rule)}
        whole |= {PRICES: asdict(self.prices)} if self.prices else {}
        whole |= {BY: [asdict(each) for each in summary.by]} if summary.by else {}
        whole |= self._fields.metrics(summary.scored, summary.scored + summary.failed + summary.masked, ours)
        whole = of_server.added_to(whole) if of_server else whole
        yield strict_json.dumps([whole | {"group_level_metrics": []}]).removesuffix(b"]}]")
        for number, metrics in enumerate(_of_groups(self._rewards)):
            separator = b"," if number else b""
            yield separator + strict_json.dumps(metrics)
        yield b"]}]\n"

    def _cost_of(self, input_tokens: int, output_tokens: int) -> float | None:
        return self.prices.cost_of(input_tokens, output_tokens) if self.prices else None

    def _add_reward(self, task: int, reward: float | None, row: JsonObject) -> None:
        self._rewards.add(task, _LEFT_OUT if reward is None else reward)
        for each in self._by_field:
            each.add(task_fields_in(row), task, reward)

    def _of_tasks(self) -> Iterator[list[float]]:
        return (rewards for _, rewards, _ in _by_task(self._rewards))


def metrics_of(results: Sequence[JsonObject]) -> JsonObject:
    """A server's reply to `/aggregate_metrics`. It knows only of the failures that it is sent."""
    fields, rewards = _Fields(MemorySorter()), MemorySorter()
    scored = failed = masked = 0
    for result in results:
        reward = _LEFT_OUT
        if result.get(FAILURE_CLASS) or not _is_number(result.get("reward")):
            failed += 1
        elif result.get("mask_sample"):
            masked += 1
        else:
            scored += 1
            reward = float(result["reward"])
            fields.add(fields_in(result))
        if isinstance(result.get("_ng_task_index"), int):
            rewards.add(result["_ng_task_index"], reward)
    shares = Shares.of(counted=scored, failed=failed, masked=masked)
    return fields.metrics(scored, len(results), shares._asdict()) | {"group_level_metrics": list(_of_groups(rewards))}


def _further_metrics(summary: Summary) -> dict[str, float]:
    """Those that this run has."""
    metrics = {
        "no_signal_share": summary.no_signal_share,
        "truncated_share": summary.truncated / summary.scored if summary.scored else None,
        "tool_error_share": summary.tool_errors / summary.tool_calls if summary.tool_calls else None,
        "total/input_tokens": summary.input_tokens,
        "total/output_tokens": summary.output_tokens,
        "total/cost": summary.cost,
    }
    return {name: value for name, value in metrics.items() if value is not None}


def _most_first(counts: Counter[str]) -> dict[str, int]:
    """In an order that does not depend on which rollout ended first."""
    return dict(sorted(counts.items(), key=lambda pair: (-pair[1], pair[0])))


def _of_groups(rewards: Sorter) -> Iterator[JsonObject]:
    for index, values, left_out in _by_task(rewards):
        figures = _described("reward", values, len(values), math.fsum(values))
        yield {"_ng_task_index": index, **figures, "left_out_share": left_out / (left_out + len(values))}


def _by_task(rewards: Sorter) -> Iterator[tuple[int, list[float], int]]:
    """Each task that has a score: its index, its rewards, and how many of its rollouts are left out."""
    for index, values in by_key(rewards):
        ended = list(values)
        if scored := [reward for reward in ended if reward != _LEFT_OUT]:
            yield index, scored, len(ended) - len(scored)


def _is_number(value: object) -> TypeGuard[float]:
    return isinstance(value, int | float) and abs(value) < LARGEST


def _percent(share: float) -> str:
    return "under 0.1%" if 0 < share < 0.001 else f"{share:.1%}"


def _described(name: str, ascending: Iterable[float], count: int, total: float) -> JsonObject:
    mean, squares, last = total / count, 0.0, count - 1
    at = dict.fromkeys((0, last // 2, count // 2, last), 0.0)
    for place, value in enumerate(ascending):
        squares += (value - mean) * (value - mean)
        if place in at:
            at[place] = value
    median = (at[last // 2] + at[count // 2]) / 2
    spread = math.sqrt(squares / max(last, 1))
    figures = {"mean": mean, "max": at[last], "min": at[0], "median": median, "std": spread}
    return {f"{figure}/{name}": value for figure, value in figures.items()}
