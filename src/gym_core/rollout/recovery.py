"""Why an attempt ends early, and what the rollout does next.

| The attempt ends by | Then |
|---|---|
| a `Failure` | it runs again, until `max_attempts` are spent or the failure is terminal |
| something `Excused` | it runs again at no cost |
| `NoRoom` | it waits in line and runs again, at no cost |
| `Diverged` or `NotRestored` | it runs again from its seed, or from where its fork began, at no cost |
| `NotRestored`, where its fork began | as for a `Failure` or something `Excused`, unless the state is incomplete |
| an error of the run itself | the run stops, and the rollout stays as it was saved |
"""

from typing import NamedTuple

from attrs import evolve

from gym_core.errors import EngineError, SetupError, StaleAttemptError, StorageError
from gym_core.records import Change
from gym_core.rollout.attempt import Attempt
from gym_core.rollout.excuses import ChildKilled, Disturbed, Excused, IncompleteState, NoRoom, Spoilt
from gym_core.rollout.forks import Fork
from gym_core.rollout.journal import Describe, Journal
from gym_core.rollout.outcome import STAGES, Failure, FailureKind, Outcome, StepFailed
from gym_core.rollout.room import Room
from gym_core.rollout.step import Step

_RETRY_PAUSE_SECONDS = 0.1


class Diverged(NamedTuple):
    """The agent has not repeated itself, so the installed state is of no use."""

    reason: str


class NotRestored(NamedTuple):
    """The saved state could not be installed."""

    reason: str
    error: BaseException


Interruption = Failure | Excused | NoRoom | Diverged | NotRestored | SetupError | StorageError | StaleAttemptError


class Decision(NamedTuple):
    changes: list[Change]
    outcome: Outcome | None = None
    """Without one, another attempt follows."""
    pause: float = 0.0
    """The seconds before that attempt."""


def interruption_by(error: BaseException, step: Step) -> Interruption | None:
    """None for an error that is not one of ours, and so does not say whose fault it is."""
    match error:
        case SetupError() | StorageError() | StaleAttemptError() | NoRoom():
            return error
        case ChildKilled():
            return Excused(step.failure(error.kind, str(error)), lost_a_child_in=step.kind)
        case Disturbed():
            return Excused(step.failure(error.kind, str(error)), error.lost_worker, isinstance(error, Spoilt))
        case StepFailed():
            failure = step.failure(error.kind, str(error), error.terminal)
            return evolve(failure, stage=error.stage) if error.stage in STAGES else failure
        case EngineError():
            kind = FailureKind.MODEL_ERROR if error.retryable else FailureKind.MODEL_REJECTED
            return step.failure(kind, str(error))
    return None


def believed(cause: Interruption, room: Room) -> Interruption:
    """While this process has no session there, a doubtful refusal is excused only so often."""
    if isinstance(cause, NoRoom) and not (cause.is_certain or room.sessions):
        return Excused(Failure(cause.kind, f"It waited in vain for {cause}", "seed"))
    return cause


def decide(
    journal: Journal, attempt: Attempt, cause: Interruption, *, max_attempts: int, can_seed: bool, describe: Describe
) -> Decision:
    """A runner that plays on someone else's session cannot seed, so it leaves the retrying to that one."""
    if isinstance(cause, NoRoom):
        journal.retire()
        return Decision([])
    if isinstance(cause, Diverged | NotRestored) and journal.fork and journal.has_only_inherited_state:
        if isinstance(cause, NotRestored) and isinstance(cause.error, IncompleteState):
            journal.give_up_inherited_state()
        else:
            cause = _at_the_start_of(journal.fork, cause)
    if isinstance(cause, Exception):
        raise cause
    if isinstance(cause, Diverged | NotRestored):
        journal.diverge(attempt)
        return Decision([])
    if isinstance(cause, Excused):
        if cause.lost_worker and not can_seed:
            raise cause.lost_worker
        if cause.lost_worker:
            journal.deaths.has_lost_a_worker = True
        if cause.spoils_state:
            journal.distrust_state()
        if cause.lost_a_child_in:
            journal.repeats.note(cause.lost_a_child_in)
        if journal.excuse(attempt):
            return Decision([], pause=_RETRY_PAUSE_SECONDS * (journal.excuses - 1))
        cause = cause.failure
    outcome, changes = journal.fail(attempt, cause, max_attempts=max_attempts if can_seed else 1, describe=describe)
    return Decision(changes, outcome, _RETRY_PAUSE_SECONDS * journal.failures)


def _at_the_start_of(fork: Fork, cause: Diverged | NotRestored) -> Failure | Excused | SetupError:
    """A replay of the prefix may give the same replies and another state. So no fault may lead to one."""
    if isinstance(cause, Diverged):
        refusal = fork.refusal(cause.reason)
        return Failure(refusal.kind, str(refusal), terminal=True)
    if isinstance(cause.error, SetupError):
        return cause.error
    message = f"It cannot take over the state of {fork.parent} at turn {fork.turn}: {cause.reason}"
    failure = Failure(FailureKind.SESSION_LOST, message)
    return Excused(failure, cause.error.lost_worker) if isinstance(cause.error, Disturbed) else failure
