"""A participant's phases, as a table, and the lease that ends a checkpoint whose controller has died.

An operation takes two calls. `begin` refuses it, answers a repeat, or lets it go ahead. The participant then does
the work, and `finish` moves the phase. Work that fails therefore leaves the phase as it was.
"""

from collections import deque
from enum import StrEnum
from typing import NamedTuple

from gym_core.checkpoint.errors import ConflictError, DeadlineExceededError, InvalidPhaseError, StaleCheckpointError
from gym_core.checkpoint.messages import (
    Commit,
    ControlRequest,
    Forget,
    Prepare,
    Release,
    Renew,
    Restore,
    Resume,
    Retire,
)
from gym_core.errors import InputError
from gym_core.strict_json import JsonObject

_RESUMED_IDS_REMEMBERED = 64
_MAX_LEASE_SECONDS = 3600.0
_FURTHEST_DEADLINE_SECONDS = 30 * 86400


class Phase(StrEnum):
    IDLE = "idle"
    PREPARING = "preparing"
    PREPARED = "prepared"
    COMMITTED = "committed"
    RESTORED = "restored"


_OUTSIDE_CHECKPOINTS = (Retire, Forget, Release)  # Any id will do for them.

TRANSITIONS: dict[tuple[Phase, type[ControlRequest]], Phase] = {
    (Phase.IDLE, Prepare): Phase.PREPARED,  # By way of PREPARING, where it stays until the participant is ready.
    (Phase.PREPARING, Prepare): Phase.PREPARED,
    (Phase.PREPARED, Commit): Phase.COMMITTED,
    (Phase.IDLE, Restore): Phase.RESTORED,
    **{(phase, Renew): phase for phase in Phase if phase is not Phase.IDLE},
    **{(phase, Resume): Phase.IDLE for phase in Phase},
    **{(phase, operation): phase for phase in (Phase.IDLE, Phase.RESTORED) for operation in _OUTSIDE_CHECKPOINTS},
}


class Now(NamedTuple):
    """Deadlines are in wall time. Leases run on the monotonic clock, so that setting the other cannot move them."""

    wall: float
    monotonic: float


class Phases:
    def __init__(self, *, lease_grace: float = 600.0) -> None:
        if not (isinstance(lease_grace, int | float) and lease_grace > 0):
            raise InputError(f"lease_grace must be a number of seconds above 0, not {lease_grace!r}.")
        self.phase = Phase.IDLE
        self.checkpoint_id: str | None = None
        self._lease_grace = lease_grace
        self._lease_ends: float | None = None
        self.resumed: deque[str] = deque(maxlen=_RESUMED_IDS_REMEMBERED)
        self._replies: dict[type[ControlRequest], tuple[object, JsonObject]] = {}

    @property
    def admits(self) -> bool:
        return self.phase is Phase.IDLE

    def lease_expires_at(self, now: Now) -> float | None:
        return None if self._lease_ends is None else now.wall + self._lease_ends - now.monotonic

    def expire(self, now: Now) -> bool:
        """Resume if the lease has run out, and say so."""
        if self.checkpoint_id is None or self._lease_ends is None or now.monotonic < self._lease_ends:
            return False
        self._resume(self.checkpoint_id)
        return True

    def look_up(self, request: ControlRequest, now: Now, *, despite_open: bool = False) -> JsonObject | None:
        """The stored reply for a repeat, or None if the operation is to be done. It changes nothing."""
        operation = type(request)
        name = type(request).__name__.lower()
        check_units(request, now)
        if request.checkpoint_id == self.checkpoint_id and operation in self._replies:
            terms, reply = self._replies[operation]
            if terms != request.terms:
                raise ConflictError(f"This {name} already ran with another directory or scope. Repeat it unchanged.")
            return reply
        takes_any_id = operation in _OUTSIDE_CHECKPOINTS
        if request.checkpoint_id in self.resumed and not takes_any_id:
            if operation is Resume:
                return {"phase": Phase.IDLE.value, "idempotent": True}
            raise StaleCheckpointError(f"Checkpoint {request.checkpoint_id} was resumed. Use a new id.")
        phase, open_id = (Phase.IDLE, None) if despite_open else (self.phase, self.checkpoint_id)
        is_allowed = (phase, operation) in TRANSITIONS
        if open_id not in (None, request.checkpoint_id) and (is_allowed or not takes_any_id):
            left = max((self._lease_ends or 0) - now.monotonic, 0)
            raise ConflictError(f"Checkpoint {open_id} is open. Resume it, or wait {left:.0f} s for its lease to end.")
        if not is_allowed:
            possible = ", ".join(each.__name__.lower() for start, each in TRANSITIONS if start is phase)
            raise InvalidPhaseError(f"Cannot {name} while {phase}. What is possible now: {possible}.")
        # Retire checks its own deadline, after it has set its marks.
        if operation in (Commit, Restore, Forget, Release):
            check_deadline(request, now)
        return None

    def begin(self, request: ControlRequest, now: Now, *, max_grace: float | None = None) -> JsonObject | None:
        """`look_up`, and then start the operation if it is to be done."""
        if (stored := self.look_up(request, now)) is not None:
            return stored
        if isinstance(request, Prepare):
            self.phase, self.checkpoint_id = Phase.PREPARING, request.checkpoint_id
        if not isinstance(request, Resume):
            self._extend_lease(request, now, max_grace)
        return None

    def abort(self) -> None:
        if self.checkpoint_id is not None:
            self._resume(self.checkpoint_id)

    def finish(self, request: ControlRequest, reply: JsonObject, now: Now) -> bool:
        """The work is done. False means that a resume or the lease's end overtook it, so it does not count."""
        operation = type(request)
        if operation is Resume:
            self._resume(request.checkpoint_id)
        elif operation in (Prepare, Commit, Restore):
            expected = None if operation is Restore else request.checkpoint_id
            if self.checkpoint_id != expected or request.checkpoint_id in self.resumed:
                return False
            if operation not in self._replies:  # Two prepares may have waited side by side.
                self.phase, self.checkpoint_id = TRANSITIONS[self.phase, operation], request.checkpoint_id
                self._replies[operation] = request.terms, reply
                if operation is Restore:
                    self._extend_lease(request, now)
        return True

    def _extend_lease(self, request: ControlRequest, now: Now, max_grace: float | None = None) -> None:
        if self.checkpoint_id is not None:
            grace = min(self._lease_grace, max_grace or self._lease_grace)
            ends = now.monotonic + min(max(request.deadline_ts - now.wall, 0) + grace, _MAX_LEASE_SECONDS)
            self._lease_ends = ends if self._lease_ends is None else max(ends, self._lease_ends)

    def _resume(self, checkpoint_id: str) -> None:
        if checkpoint_id not in self.resumed:
            self.resumed.append(checkpoint_id)
        if checkpoint_id == self.checkpoint_id:
            self.phase = Phase.IDLE
            self.checkpoint_id = self._lease_ends = None
            self._replies = {}


def check_units(request: ControlRequest, now: Now) -> None:
    if request.deadline_ts > now.wall + _FURTHEST_DEADLINE_SECONDS:
        raise InputError(f"deadline_ts is {request.deadline_ts:.6g}. Give Unix seconds, not milliseconds.")


def check_deadline(request: ControlRequest, now: Now) -> None:
    if (late := now.wall - request.deadline_ts) >= 0:
        raise DeadlineExceededError(f"The deadline passed {late:.1f} s ago. Try again with a later one.")
