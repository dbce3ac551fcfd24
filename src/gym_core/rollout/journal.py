"""One rollout's journal, and the recovery rule.

A rollout is a series of steps. The journal holds the reply of each finished step and the newest saved
session state. To recover, an attempt installs that state and runs the agent's loop from the top:

* Session steps (seed, tools, game moves) that the state includes are answered from their saved replies.
  Later ones are dropped, because their effect on the session is lost, and so they run again.
* Model calls and the agent's own steps are answered from their saved replies while the request is the same.

Steps match by request digest and occurrence, never by position. An attempt that needs anything new before
it has asked for every included step, in order, has diverged: its transcript would not describe the installed state.

Methods that change the journal return the changes. The caller makes them durable before acting on them.
"""

import struct
from collections import Counter, deque
from collections.abc import Mapping
from enum import StrEnum
from typing import Literal, Self

from attrs import asdict, evolve, frozen

from gym_core import strict_json
from gym_core.checkpoint.declarations import StepType
from gym_core.errors import StaleAttemptError
from gym_core.identity import EpisodeId
from gym_core.rollout.outcome import Failure, FailureKind, Outcome
from gym_core.rollout.records import Change, Delete, Put
from gym_core.strict_json import JsonObject

HEAD, OUTCOME, _STATE, _STEP = "head", "outcome", "state", "step/"
_POSITION = struct.Struct("<I")

RetryFailed = Literal["resume", "resample"]
Status = Literal["open", "finished", "failed"]

_FAULTS_IN_CODE = {
    FailureKind.ENVIRONMENT_ERROR,
    FailureKind.ENVIRONMENT_TIMEOUT,
    FailureKind.INVALID_REWARD,
    FailureKind.AGENT_ERROR,
    FailureKind.AGENT_TIMEOUT,
}
_REFUSALS = {FailureKind.MODEL_REJECTED, FailureKind.RESOURCES_REJECTED}


class StepKind(StrEnum):
    SEED = "seed"
    TOOL = "tool"
    RESPOND = "respond"
    VERIFY = "verify"
    MODEL = "model"
    AGENT = "agent"

    @property
    def in_session(self) -> bool:
        return self not in (StepKind.MODEL, StepKind.AGENT)

    @property
    def step_type(self) -> StepType:
        """A verify step has the type that its environment declares."""
        return StepType.REPLAY if self in (StepKind.MODEL, StepKind.SEED) else StepType.WAIT

    def blame(self, *, timed_out: bool) -> FailureKind:
        """The kind of a failure that the step itself does not name."""
        party = "environment" if self.in_session else self.value
        return FailureKind(f"{party}_{'timeout' if timed_out else 'error'}")


@frozen
class Step:
    """The `occurrence`-th request of an attempt with this kind and digest."""

    kind: StepKind
    digest: str
    occurrence: int

    @property
    def key(self) -> str:
        return f"{self.kind}/{self.digest}/{self.occurrence}"

    def failure(self, kind: FailureKind, message: str) -> Failure:
        stage = {StepKind.SEED: "seed", StepKind.VERIFY: "verification"}.get(self.kind, "agent")
        return Failure(kind, message, stage, self.key)

    @classmethod
    def from_key(cls, key: str) -> Self:
        kind, digest, occurrence = key.split("/")
        return cls(StepKind(kind), digest, int(occurrence))


@frozen
class _Saved:
    """A reply or a state, and the place in the journal of the step that it came from."""

    position: int
    body: bytes

    def to_bytes(self) -> bytes:
        return _POSITION.pack(self.position) + self.body

    @classmethod
    def from_bytes(cls, record: bytes) -> Self:
        return cls(_POSITION.unpack_from(record)[0], record[_POSITION.size :])


@frozen
class Head:
    """The small record that says where a rollout stands."""

    status: Status = "open"
    attempts: int = 0
    resamples: int = 0
    terminal: bool = False
    faulty_step: str | None = None
    """Where the environment's or agent's own code last failed."""

    @classmethod
    def from_bytes(cls, record: bytes) -> Self:
        return cls(**strict_json.loads(record))

    def should_run(self, retry_failed: RetryFailed | None) -> bool:
        """Whether a new run takes this rollout up."""
        return self.status != "finished" and (not self.terminal or retry_failed is not None)


def owner_of(rollout_id: str) -> str:
    return f"rollout/{rollout_id}"


def rollout_of(owner: str) -> str:
    return owner.removeprefix("rollout/")


class Journal:
    """What one rollout has saved. Only its newest attempt can write to it."""

    def __init__(self, rollout_id: str, records: Mapping[str, bytes] | None = None) -> None:
        records = records or {}
        self.rollout_id = rollout_id
        self.head = Head.from_bytes(records[HEAD]) if HEAD in records else Head()
        self._owner = owner_of(rollout_id)
        self._state = _Saved.from_bytes(records[_STATE]) if _STATE in records else None
        self._replies = {
            Step.from_key(slot.removeprefix(_STEP)): _Saved.from_bytes(record)
            for slot, record in records.items()
            if slot.startswith(_STEP)
        }
        self._next_position = max((saved.position for saved in self._replies.values()), default=-1) + 1
        self._live: Attempt | None = None
        self._diverged = False
        self.failures = 0
        """Failed attempts since the journal was loaded."""

    def reopen(self, retry_failed: RetryFailed | None) -> list[Change]:
        """Take up a failed rollout again. `resample` forgets its steps and changes its seeds."""
        if self.head.status != "failed":
            return []
        if retry_failed == "resample":
            self._replies, self._state = {}, None
            return [
                Delete(self._owner),
                self._set(Head(attempts=self.head.attempts, resamples=self.head.resamples + 1)),
            ]
        faulty_step = None if self.head.terminal else self.head.faulty_step
        head = evolve(self.head, status="open", terminal=False, faulty_step=faulty_step)
        return [Delete(self._owner, OUTCOME), self._set(head)]

    def begin(self, *, use_state: bool) -> tuple["Attempt", list[Change]]:
        """Replace the running attempt, if any. Without `use_state` the new one starts from the seed."""
        assert self.head.status == "open"
        changes: list[Change] = []
        if self._state and (self._diverged or not use_state):
            self._state, self._diverged = None, False
            changes.append(Delete(self._owner, _STATE))
        last_included = self._state.position if self._state else -1
        for step, saved in list(self._replies.items()):
            if step.kind.in_session and saved.position > last_included:
                del self._replies[step]
                changes.append(Delete(self._owner, _STEP + step.key))
        episode_id = EpisodeId(self.rollout_id, self.head.attempts)
        self._live = Attempt(episode_id, self._state.body if self._state else None, self._replies)
        return self._live, [*changes, self._set(evolve(self.head, attempts=self.head.attempts + 1))]

    def record(self, attempt: "Attempt", step: Step, reply: bytes, state: bytes | None = None) -> list[Change]:
        """Save a step's reply and, in the same write, the session's state after it."""
        self.check(attempt)
        assert step not in self._replies and (state is None or step.kind.in_session)
        saved = self._replies[step] = _Saved(self._next_position, reply)
        self._next_position += 1
        attempt.session_steps += step.kind.in_session
        changes: list[Change] = [Put(self._owner, _STEP + step.key, saved.to_bytes())]
        if state is not None:
            self._state = _Saved(saved.position, state)
            changes.append(Put(self._owner, _STATE, self._state.to_bytes()))
        return changes

    def finish(self, attempt: "Attempt", result: JsonObject) -> tuple[Outcome, list[Change]]:
        """End with a result, which takes the place of the steps."""
        self.check(attempt)
        assert not attempt.owes_steps, "a diverged attempt is never scored"
        body = strict_json.dumps({"result": result})
        outcome = Outcome.from_bytes(self.rollout_id, body)
        self._live, self._replies, self._state = None, {}, None
        head = self._set(Head("finished", self.head.attempts, self.head.resamples))
        return outcome, [Delete(self._owner), head, Put(self._owner, OUTCOME, body)]

    def fail(self, attempt: "Attempt", failure: Failure, *, max_attempts: int) -> tuple[Outcome | None, list[Change]]:
        """End an attempt that failed. There is no outcome if the rollout should be tried again now."""
        self.check(attempt)
        self._live = None
        self.failures += 1
        in_code = failure.kind in _FAULTS_IN_CODE
        terminal = failure.kind in _REFUSALS or (in_code and failure.step == self.head.faulty_step)
        head = evolve(self.head, faulty_step=failure.step) if in_code else self.head
        if self.failures < max_attempts and not terminal:
            return None, [self._set(head)]
        failure = evolve(failure, terminal=terminal)
        return Outcome(self.rollout_id, failure=failure), [
            self._set(evolve(head, status="failed", terminal=terminal)),
            Put(self._owner, OUTCOME, strict_json.dumps({"failure": asdict(failure)})),
        ]

    def diverge(self, attempt: "Attempt") -> None:
        """End an attempt that cannot use its state. That is no failure: the next one starts from the seed."""
        self.check(attempt)
        assert attempt.state is not None
        self._live, self._diverged = None, True

    def check(self, attempt: "Attempt") -> None:
        if attempt is not self._live:
            raise StaleAttemptError(f"Attempt {attempt.id.attempt} of rollout {self.rollout_id} has ended.")

    def _set(self, head: Head) -> Put:
        self.head = head
        return Put(self._owner, HEAD, strict_json.dumps(asdict(head)))


class Attempt:
    """One run of the loop: which saved replies it has asked for, and whose turn it is to be released."""

    def __init__(self, episode_id: EpisodeId, state: bytes | None, replies: Mapping[Step, _Saved]) -> None:
        self.id = episode_id
        self.state = state
        """The session state to install, or None to seed afresh."""
        self.released = 0
        """How many saved replies have been handed over."""
        self.session_steps = sum(step.kind.in_session for step in replies)
        """How many steps the session's state includes."""
        self._unreleased = dict(replies)
        self._order = deque(sorted(replies, key=lambda step: replies[step].position))
        self._owed = deque(step for step in self._order if step.kind.in_session)
        self._passed: set[Step] = set()
        self._awaited: set[Step] = set()
        self._occurrences: Counter[tuple[StepKind, str]] = Counter()

    def ask(self, kind: StepKind, digest: str) -> Step:
        step = Step(kind, digest, self._occurrences[kind, digest])
        self._occurrences[kind, digest] += 1
        if step in self._unreleased:
            self._awaited.add(step)
        return step

    def has_saved_reply(self, step: Step) -> bool:
        return step in self._unreleased

    @property
    def owes_steps(self) -> bool:
        """The installed state includes steps that the loop has not been given yet, so nothing new may run."""
        return bool(self._owed)

    def is_premature(self, step: Step) -> bool:
        """Whether `step` must wait for included steps. If the loop never asks for those, it has diverged."""
        if step in self._unreleased:
            return step.kind.in_session and self._owed[0] != step
        return self.owes_steps

    @property
    def awaited(self) -> int:
        return len(self._awaited)

    def may_release(self, step: Step) -> bool:
        """Saved replies go out in journal order, so that a loop with parallel branches repeats itself."""
        return step in self._passed or self._order[0] == step

    def release(self, step: Step) -> bytes:
        """Hand over a saved reply, once."""
        assert self.may_release(step) and not self.is_premature(step)
        if step not in self._passed:
            self._order.popleft()
        self._awaited.discard(step)
        if step.kind.in_session:
            self._owed.popleft()
        self.released += 1
        return self._unreleased.pop(step).body

    def abandon(self, step: Step) -> None:
        """The loop no longer waits for this reply."""
        self._awaited.discard(step)

    def pass_unasked(self) -> None:
        """Stop holding awaited replies back for earlier ones that nobody asks for, such as a dead branch's."""
        while self._awaited and self._order and self._order[0] not in self._awaited:
            self._passed.add(self._order.popleft())
