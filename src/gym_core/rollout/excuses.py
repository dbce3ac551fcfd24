"""Attempts that end for something that is none of their rollout's doing."""

from typing import NamedTuple

from gym_core.checkpoint.errors import SessionLostError, WorkerLostError
from gym_core.rollout.outcome import Failure, FailureKind, StepFailed
from gym_core.rollout.step import StepKind


class WorkerGoneError(WorkerLostError):
    """The worker had died before this call, so the call cannot be the cause."""

    code = "worker_gone"


LOST_WORKERS = {error.code: error for error in (WorkerLostError, WorkerGoneError)}


class Disturbed(StepFailed):
    """Raised in a step for a signal, or for the loss of a server or a worker that other rollouts use too."""

    lost_worker: WorkerLostError | None = None

    @classmethod
    def by(cls, lost_worker: WorkerLostError) -> "Disturbed":
        disturbed = cls(FailureKind.SESSION_LOST, str(lost_worker))
        disturbed.lost_worker = lost_worker
        return disturbed

    def for_the_caller(self) -> SessionLostError | WorkerLostError:
        """How our servers say so."""
        return self.lost_worker or SessionLostError(str(self))


class Spoilt(Disturbed):
    """Something outside has harmed the session, and nothing tells when. So what was saved of it is not believed."""

    def for_the_caller(self) -> SessionLostError:
        return SessionSpoiltError(str(self))


class ChildKilled(Disturbed):
    """See kills.py."""

    def for_the_caller(self) -> SessionLostError:
        return ChildKilledError(str(self))


class ChildKilledError(SessionLostError):
    """How our servers say so."""

    code = "child_killed"


class NoRoom(Disturbed):
    """A server cannot take a new session now, since it is full or away. The rollout waits in line."""

    retry_after = 0.0
    is_certain = True
    """Not for a bare 503, which a server may also give to one task for ever."""

    @classmethod
    def at(cls, cause: str, retry_after: float = 0.0, *, is_certain: bool = True) -> "NoRoom":
        refusal = cls(FailureKind.RESOURCES_ERROR, cause)
        refusal.retry_after, refusal.is_certain = retry_after, is_certain
        return refusal


class SessionSpoiltError(SessionLostError):
    """How our resources server says so."""

    code = "session_spoilt"


class IncompleteState(StepFailed):
    """A saved state lacks something that its session had, so no try can install it."""


class IncompleteStateError(SessionLostError):
    """How our resources server says so."""

    code = "incomplete_state"


class Excused(NamedTuple):
    """The rollout recovers, and spends no attempt. If that keeps happening, `failure` counts after all."""

    failure: Failure
    lost_worker: WorkerLostError | None = None
    spoils_state: bool = False
    lost_a_child_in: StepKind | None = None
