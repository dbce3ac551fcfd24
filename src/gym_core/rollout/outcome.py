"""How a rollout ends: with a result, or with a typed failure and no reward."""

import statistics
from collections.abc import Collection, Iterator, Mapping
from enum import StrEnum
from typing import Any, Self

from attrs import evolve, field, frozen

from gym_core import strict_json
from gym_core.capture.call import Call
from gym_core.capture.rows import TrainingRow, components_in, without_stale_tokens
from gym_core.capture.tree import CallTree
from gym_core.errors import InputError
from gym_core.model_call import Response
from gym_core.rollout.rewards import levelled
from gym_core.rollout.turns import SEAT_REWARDS, TURN_REWARDS, ModelTurn, seat_rewards_in, turns_in
from gym_core.strict_json import JsonObject

_MAX_MESSAGE_LENGTH = 2000
STAGES = ("seed", "agent", "verification")

FAILURE_CLASS = "_ng_failure_class"
"""A verdict or a line that has it is a failure, whatever its reward."""


class FailureKind(StrEnum):
    """Whose fault a failure is, and whether it was a timeout."""

    ENVIRONMENT_ERROR = "environment_error"
    ENVIRONMENT_TIMEOUT = "environment_timeout"
    INVALID_REWARD = "invalid_reward"
    AGENT_ERROR = "agent_error"
    AGENT_TIMEOUT = "agent_timeout"
    MODEL_ERROR = "model_error"
    MODEL_TIMEOUT = "model_timeout"
    MODEL_REJECTED = "model_rejected"
    PROMPT_TOO_LONG = "prompt_too_long"
    JUDGE_FAILED = "judge_failed"
    RESOURCES_ERROR = "resources_error"
    RESOURCES_REJECTED = "resources_rejected"
    SESSION_LOST = "session_lost"
    SERVER_ERROR = "server_error"
    GROUP_TIMEOUT = "group_timeout"


def _shortened(message: str) -> str:
    return message[:_MAX_MESSAGE_LENGTH]


@frozen
class Failure:
    """Why an attempt gave no reward."""

    kind: FailureKind = field(converter=FailureKind)
    message: str = field(converter=_shortened)
    stage: str = "agent"
    """`seed`, `agent` or `verification`."""
    step: str = ""
    """Names the step across attempts."""
    terminal: bool = False
    """A terminal failure is not tried again unless the user asks."""


class StepFailed(Exception):
    """Ends the attempt with a failure. The step that it escapes from fills in where that happened."""

    stage: str | None = None
    """Where it happened on a server that ran the whole rollout."""

    def __init__(self, kind: FailureKind, message: str, terminal: bool = False) -> None:
        super().__init__(message)
        self.kind, self.terminal = kind, terminal

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.kind, str(self), self.terminal), vars(self)


@frozen
class Outcome:
    """The end of one rollout. Exactly one of `result` and `failure` is set."""

    rollout_id: str
    result: JsonObject | None = None
    """NeMo Gym's result row: the task's fields, `response`, `reward` and what else the verifier returned."""
    failure: Failure | None = None
    packed_calls: bytes = field(default=b"", repr=False)
    used_call_ids: tuple[str, ...] | None = field(default=None, repr=False)
    """The calls to train on. None stands for all."""
    _oldest: int | None = field(default=None, repr=False)
    """Tokens from weights older than this are masked."""
    unfinished: JsonObject | None = field(default=None, repr=False, eq=False, kw_only=True)
    """Of a failure: its task and its transcript so far, as fields of a line in the failures file."""
    stored_size: int = field(default=0, repr=False, eq=False, kw_only=True)
    """Of its record, in bytes."""

    @property
    def group_id(self) -> str:
        return split_rollout_id(self.rollout_id)[0]

    @property
    def index(self) -> int:
        """The rollout's place in its group."""
        return split_rollout_id(self.rollout_id)[1]

    @property
    def reward(self) -> float | None:
        return None if self.result is None else float(self.result["reward"])

    @property
    def response(self) -> Response | None:
        return None if self.result is None else Response(self.result["response"])

    def training_rows(self) -> list[TrainingRow]:
        """The exact tokens of the attempt that finished, a row for each branch of each seat. A failure has none."""
        if self.result is None:
            return []
        if self.result.get("mask_sample"):
            return [
                TrainingRow(rollout_id=self.rollout_id, branch=0, reward=None, untrainable="masked by the verifier")
            ]
        used = None if self.used_call_ids is None else dict.fromkeys(self.used_call_ids)
        tree = CallTree(Call.unpack(self.packed_calls))
        if turns := turns_in(self.result.get("response") or {}):
            rows = self._rows_by_seat(tree, tree.calls if used is None else used, turns)
        else:
            rows = tree.rows(self.rollout_id, self.reward, used)
        rows = [evolve(row, result=self.result) for row in rows]
        return rows if self._oldest is None else [without_stale_tokens(row, self._oldest) for row in rows]

    def _rows_by_seat(self, tree: CallTree, used: Collection[str], turns: list[ModelTurn]) -> list[TrainingRow]:
        """Where seats share a conversation, one's tokens are only context in the rows of another."""
        seats = {turn.id: turn.seat for turn in turns}
        turn_rewards = {turn.id: turn.reward for turn in turns if turn.reward is not None}
        seat_rewards = seat_rewards_in(self.result or {})
        calls_of: dict[str | None, dict[str, None]] = {}
        for call_id in used:
            calls_of.setdefault(seats.get(call_id), {})[call_id] = None
        rows: list[TrainingRow] = []
        for seat, own in calls_of.items() or [(None, {})]:
            reward = self.reward if seat is None else seat_rewards.get(seat, self.reward)
            if reward is None:
                reason = f"the verifier gave the seat {seat} no reward"
                found = [TrainingRow(rollout_id=self.rollout_id, branch=0, reward=None, untrainable=reason)]
            else:
                found = tree.rows(self.rollout_id, reward, own)
            for row in found:
                calls = [_with_turn_reward(call, turn_rewards) for call in row.calls]
                rows.append(evolve(row, branch=len(rows), seat=seat, calls=calls))
        return rows

    @classmethod
    def from_bytes(cls, rollout_id: str, body: bytes) -> Self:
        text, calls = strict_json.split_attachment(body)
        return cls.from_json(rollout_id, strict_json.loads(text, any_depth=True), calls, len(body))

    @classmethod
    def from_json(cls, rollout_id: str, stored: JsonObject, calls: bytes, stored_size: int) -> Self:
        return cls(
            rollout_id,
            stored.get("result"),
            Failure(**stored["failure"]) if "failure" in stored else None,
            calls,
            tuple(stored["used"]) if "used" in stored else None,
            unfinished=stored.get("unfinished"),
            stored_size=stored_size,
        )

    def masked_before(self, oldest: int | None) -> Self:
        return self if oldest == self._oldest else evolve(self, oldest=oldest)


def _with_turn_reward(call: JsonObject, rewards: Mapping[str, float]) -> JsonObject:
    return call | {"reward": rewards[call["id"]]} if call["id"] in rewards else call


@frozen
class Group:
    """The rollouts of one task, all ended, in the order of their indices."""

    id: str
    row: JsonObject
    outcomes: tuple[Outcome, ...]
    environment: str = ""
    """Its name, where a run has several."""
    submission: int | None = field(default=None, repr=False, eq=False)
    """Tells apart groups that had the same id at different times. None if the group is not from a journal."""

    def training_rows(self) -> list[TrainingRow]:
        """The rows that can be trained on, each with its advantage. Failed, masked and wholly stale rollouts have none.

        Rewards that differ only by rounding are made equal, since a trainer may work out advantages itself.
        """
        rewards = self._rewards_by_seat()
        advantages = {seat: _standardised(each) for seat, each in rewards.items()}
        rows = []
        for outcome in self.outcomes:
            for row in outcome.training_rows():
                if not row.untrainable:
                    name = row.rollout_id
                    seat = row.seat if name in rewards.get(row.seat, ()) else None
                    rows.append(evolve(row, reward=rewards[seat][name], advantage=advantages[seat][name]))
        return rows

    def advantages(self, *, seat: str | None = None, component: str | None = None) -> dict[str, float]:
        """Standardised rewards by rollout id. A rollout counts once, unless it failed or its verifier masked it.

        With a `seat` or a `component`, that reward is compared among the rollouts that have it.
        """
        if seat is not None and component is not None:
            raise InputError("Components belong to the whole rollout. Give seat= or component=, not both.")
        if component is not None:
            scored = {name: components_in(result) for name, result in self._scored().items()}
            return _standardised(_levelled({name: own[component] for name, own in scored.items() if component in own}))
        rewards = self._rewards_by_seat()
        if seat is None and (seats := [each for each in rewards if each is not None]):
            raise InputError(
                f"The seats of group {self.id} have rewards of their own, so a rollout has no single advantage. "
                f"Use each row's `advantage`, or name a seat, as in advantages(seat={seats[0]!r})."
            )
        return _standardised(rewards.get(seat, {}))

    def _scored(self) -> dict[str, JsonObject]:
        results = {each.rollout_id: each.result for each in self.outcomes if each.result}
        return {name: result for name, result in results.items() if not result.get("mask_sample")}

    def _rewards_by_seat(self) -> dict[str | None, dict[str, float]]:
        """Those of whole rollouts are under None."""
        rewards: dict[str | None, dict[str, float]] = {None: {}}
        for name, result in self._scored().items():
            rewards[None][name] = float(result["reward"])
            for seat, reward in seat_rewards_in(result).items():
                if reward is not None:
                    rewards.setdefault(seat, {})[name] = reward
        return {seat: _levelled(each) for seat, each in rewards.items()}


def _levelled(rewards: Mapping[str, float]) -> dict[str, float]:
    return dict(zip(rewards, levelled(rewards.values()), strict=True))


def _standardised(rewards: Mapping[str, float]) -> dict[str, float]:
    if len(set(rewards.values())) < 2:
        return dict.fromkeys(rewards, 0.0)
    mean, spread = statistics.mean(rewards.values()), statistics.pstdev(rewards.values())
    return {name: (reward - mean) / spread for name, reward in rewards.items()}


def used_calls(outcome: Outcome) -> Iterator[Call]:
    """Those of the attempt that finished. Nothing is unpacked until the first is asked for."""
    used = None if outcome.used_call_ids is None else set(outcome.used_call_ids)
    yield from (call for call in Call.unpack(outcome.packed_calls) if used is None or call.id in used)


def may_have_branched(outcome: Outcome) -> bool:
    """Without unpacking its calls: a header names the call that it `follows` only where a branch begins."""
    return b'"follows":' in outcome.packed_calls


def rollout_id_of(group_id: str, index: int) -> str:
    return f"{group_id}-{index}"


def split_rollout_id(rollout_id: str) -> tuple[str, int]:
    group_id, _, index = rollout_id.rpartition("-")
    return group_id, int(index)


def verdict_from(returned: Any) -> JsonObject:
    """A verifier's return value as result fields with a finite `reward`."""
    fields = dict(returned) if isinstance(returned, Mapping) else {"reward": returned}
    if failure_class := fields.get(FAILURE_CLASS):
        raise reported_failure("The verifier", failure_class, fields)
    reward: Any = fields.get("reward")
    if (number := strict_json.finite(reward)) is None:
        raise StepFailed(
            FailureKind.INVALID_REWARD,
            f"The verifier gave the reward {reward!r:.200}. Return a finite number, or a dict with one as 'reward'.",
        )
    _check_further_rewards(fields)
    return fields | {"reward": number}


def reported_failure(reporter: str, kind: object, verdict: JsonObject) -> StepFailed:
    """For a verdict that names a failure in NeMo Gym's way. Its reward of 0 is no score."""
    ours = FailureKind.JUDGE_FAILED if kind == FailureKind.JUDGE_FAILED else FailureKind.RESOURCES_ERROR
    return StepFailed(ours, f"{reporter} reported {kind}: {verdict.get('failure_reason')}")


def _check_further_rewards(verdict: JsonObject) -> None:
    """Before JSON makes a null of NaN, which would read as a reward that was left out on purpose."""
    for name, kind in ((SEAT_REWARDS, "dict"), (TURN_REWARDS, "list")):
        if (given := verdict.get(name)) is None:
            continue
        given = given.tolist() if hasattr(given, "tolist") else given
        is_of_its_kind = isinstance(given, Mapping if kind == "dict" else list | tuple)
        rewards = given.values() if isinstance(given, Mapping) else given
        if not is_of_its_kind or any(each is not None and strict_json.finite(each) is None for each in rewards):
            raise StepFailed(
                FailureKind.INVALID_REWARD,
                f"The verifier gave {name} as {given!r:.200}. Return a {kind} of finite numbers or None.",
            )
