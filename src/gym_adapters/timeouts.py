"""Deadlines that can be paused, as during a checkpoint or an outage.

They are kept on a clock that stops while anyone holds it. They share one timer, set for the earliest, since nearly all
are moved or dropped before they are due.

The clock also stops while that timer is overdue, because the run is then suspended or its event loop is held, and no
step could have ended. The timer goes off several times on the way to a deadline, so that this is seen early.
"""

import asyncio
import math
from time import monotonic
from typing import Any

import anyio

_LEAST_SECONDS_APART = 0.01  # The timer goes through all deadlines each time.
_LONGEST_STALL = 1.0
_SHARE_BETWEEN_LOOKS = 0.1


class Timeouts:
    def __init__(self) -> None:
        self._due: dict[anyio.CancelScope, float] = {}
        self._holders: set[str] = set()
        self._held_at = self._time_held = 0.0
        self._timer: asyncio.TimerHandle | None = None
        self._timer_due = math.inf
        self._stalled_from = math.inf
        self._loop: asyncio.AbstractEventLoop | None = None

    def pausable(self, seconds: float) -> "_Deadline":
        loop = asyncio.get_running_loop()
        if self._loop is not loop:  # The timer has gone with its loop.
            self._loop, self._timer_due, self._stalled_from = loop, math.inf, math.inf
        return _Deadline(self, seconds)

    def renew(self, scope: anyio.CancelScope, seconds: float) -> None:
        due = self._due[scope] = seconds if seconds == math.inf else self._now() + seconds
        if due < self._timer_due and not self._holders:
            self._set_timer(due)

    def drop(self, scope: anyio.CancelScope) -> None:
        del self._due[scope]

    def hold(self, is_held: bool, holder: str = "checkpoint") -> None:
        self._leave_out_a_stall()
        was_held = bool(self._holders)
        if is_held:
            self._holders.add(holder)
        else:
            self._holders.discard(holder)
        if self._holders and not was_held:
            self._held_at = monotonic()
            self._set_timer(math.inf)
        elif was_held and not self._holders:
            self._time_held += monotonic() - self._held_at
            self._cancel_overdue()

    def _now(self) -> float:
        return (self._held_at if self._holders else self._leave_out_a_stall()) - self._time_held

    def _leave_out_a_stall(self) -> float:
        """Returns the real time."""
        now = monotonic()
        if now > self._stalled_from:
            self._time_held += now - self._stalled_from
            self._stalled_from = now
        return now

    def _set_timer(self, due: float) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer, self._timer_due, self._stalled_from = None, due, math.inf
        if due < math.inf:
            left = max(due - self._now(), _LEAST_SECONDS_APART)
            seconds = min(left, max(left * _SHARE_BETWEEN_LOOKS, _LONGEST_STALL))
            self._stalled_from = monotonic() + seconds + _LONGEST_STALL
            self._timer = asyncio.get_running_loop().call_later(seconds, self._cancel_overdue)

    def _cancel_overdue(self) -> None:
        now = self._now()
        for scope in [scope for scope, due in self._due.items() if due <= now]:
            scope.cancel()
        self._set_timer(min((due for due in self._due.values() if due > now), default=math.inf))


class _Deadline:
    """A class, since every step has one and a generator costs more."""

    __slots__ = ("_scope", "_seconds", "_timeouts")

    def __init__(self, timeouts: Timeouts, seconds: float) -> None:
        self._timeouts, self._seconds, self._scope = timeouts, seconds, anyio.CancelScope()

    def __enter__(self) -> anyio.CancelScope:
        self._timeouts.renew(self._scope, self._seconds)
        return self._scope.__enter__()

    def __exit__(self, *raised: Any) -> bool:
        self._timeouts.drop(self._scope)
        return bool(self._scope.__exit__(*raised))
