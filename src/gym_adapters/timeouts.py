"""Deadlines that can stand still. They share one timer, since nearly all are moved or dropped before they are due."""

import asyncio
import math
from time import monotonic
from typing import Any

import anyio

_LEAST_SECONDS_APART = 0.01  # Each look goes through all deadlines.


class Timeouts:
    def __init__(self) -> None:
        self._due: dict[anyio.CancelScope, float] = {}
        """On a clock that leaves out the time for which they were held."""
        self._holders: set[str] = set()
        self._held_at = self._time_held = 0.0
        self._timer: asyncio.TimerHandle | None = None
        self._timer_due = math.inf
        self._loop: asyncio.AbstractEventLoop | None = None

    def pausable(self, seconds: float) -> "_Deadline":
        if self._loop is not (loop := asyncio.get_running_loop()):  # The timer has gone with its loop.
            self._loop, self._timer_due = loop, math.inf
        return _Deadline(self, seconds)

    def renew(self, scope: anyio.CancelScope, seconds: float) -> None:
        due = self._due[scope] = seconds if seconds == math.inf else self._now() + seconds
        if due < self._timer_due and not self._holders:
            self._look_at(due)

    def hold(self, is_held: bool, holder: str = "checkpoint") -> None:
        was_held = bool(self._holders)
        (self._holders.add if is_held else self._holders.discard)(holder)
        if self._holders and not was_held:
            self._held_at = monotonic()
            self._look_at(math.inf)
        elif was_held and not self._holders:
            self._time_held += monotonic() - self._held_at
            self._cancel_overdue()

    def _now(self) -> float:
        return (self._held_at if self._holders else monotonic()) - self._time_held

    def _look_at(self, due: float) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer, self._timer_due = None, due
        if due < math.inf:
            seconds = max(due - self._now(), _LEAST_SECONDS_APART)
            self._timer = asyncio.get_running_loop().call_later(seconds, self._cancel_overdue)

    def _cancel_overdue(self) -> None:
        now = self._now()
        for scope in [scope for scope, due in self._due.items() if due <= now]:
            scope.cancel()
        self._look_at(min((due for due in self._due.values() if due > now), default=math.inf))


class _Deadline:
    """A class, since every step has one and a generator costs more."""

    __slots__ = ("_scope", "_seconds", "_timeouts")

    def __init__(self, timeouts: Timeouts, seconds: float) -> None:
        self._timeouts, self._seconds, self._scope = timeouts, seconds, anyio.CancelScope()

    def __enter__(self) -> anyio.CancelScope:
        self._timeouts.renew(self._scope, self._seconds)
        return self._scope.__enter__()

    def __exit__(self, *raised: Any) -> bool:
        del self._timeouts._due[self._scope]
        return bool(self._scope.__exit__(*raised))
