"""Deadlines that can be paused, as during a checkpoint or an outage.

They are kept on a clock that stops while anyone holds it. They share one timer, set for the earliest, since nearly all
are moved or dropped before they are due.

The clock also stops while that timer is overdue, because the run is then suspended or its event loop is held, and no
step could have ended. The timer goes off several times on the way to a deadline, so that this is seen early.
"""

import asyncio
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import monotonic
from typing import Any, Self

from gym_adapters.tasks import backend

_LEAST_SECONDS_APART = 0.01  # The timer goes through all deadlines each time.
_LONGEST_STALL = 1.0
_SHARE_BETWEEN_LOOKS = 0.1


class Timeouts:
    def __init__(self, *, coarseness: float = 1.0) -> None:
        """Less `coarseness` sees a stall sooner, as a limit of a few seconds needs."""
        self._coarseness = coarseness
        self._clocks: dict[Clock, None] = {}
        self._holders: set[str] = set()
        self._held_at = self._time_held = 0.0
        self._timer: asyncio.TimerHandle | None = None
        self._timer_due = math.inf
        self._stalled_from = math.inf
        self._loop: asyncio.AbstractEventLoop | None = None

    def pausable(self, seconds: float) -> "Deadline":
        return Deadline(self, seconds)

    def add(self, clock: "Clock") -> None:
        """Start it."""
        loop = asyncio.get_running_loop()
        if self._loop is not loop:  # The timer has gone with its loop.
            self._loop, self._timer_due, self._stalled_from = loop, math.inf, math.inf
        self._clocks[clock] = None
        self.renew(clock, clock.seconds)

    def renew(self, clock: "Clock", seconds: float) -> None:
        due = clock.due = self._now() + seconds
        if due < self._timer_due and not self._holders:
            self._set_timer(due)

    def drop(self, clock: "Clock") -> None:
        del self._clocks[clock]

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
            longest_stall = _LONGEST_STALL * self._coarseness
            seconds = min(left, max(left * _SHARE_BETWEEN_LOOKS, longest_stall))
            self._stalled_from = monotonic() + seconds + longest_stall
            self._timer = asyncio.get_running_loop().call_later(seconds, self._cancel_overdue)

    def _cancel_overdue(self) -> None:
        now = self._now()
        for clock in [clock for clock in self._clocks if clock.due <= now]:
            clock.stop()
            clock.on_overdue()
        self._set_timer(min((clock.due for clock in self._clocks), default=math.inf))


class Clock:
    """One running timeout. `end` it when its work is over."""

    __slots__ = ("_timeouts", "due", "on_overdue", "seconds")

    def __init__(self, timeouts: Timeouts, seconds: float, on_overdue: Callable[[], object]) -> None:
        self._timeouts, self.seconds, self.on_overdue = timeouts, seconds, on_overdue
        self.due = math.inf

    def allow(self, more: float = 0.0) -> None:
        """It starts again, with `more` seconds for work that has a limit of its own."""
        self._timeouts.renew(self, self.seconds + more)

    def stop(self) -> None:
        """Until the next `allow`."""
        self.due = math.inf

    def end(self) -> None:
        self._timeouts.drop(self)


class Deadline(Clock):
    """A clock for a `with` block, which it cancels."""

    __slots__ = ("_scope", "was_cut_short")

    def __init__(self, timeouts: Timeouts, seconds: float) -> None:
        self._scope = backend().create_cancel_scope()
        self.was_cut_short = False
        super().__init__(timeouts, seconds, self._scope.cancel)

    def cut_short(self) -> None:
        """Cancel the block now, for another reason than its time."""
        self.was_cut_short = True
        self._scope.cancel()

    @property
    def cancelled_caught(self) -> bool:
        return self._scope.cancelled_caught

    def __enter__(self) -> Self:
        self._timeouts.add(self)
        self._scope.__enter__()
        return self

    def __exit__(self, *raised: Any) -> bool:
        self.end()
        return bool(self._scope.__exit__(*raised))


@contextmanager
def time_to_close(seconds: float) -> Iterator[Deadline]:
    """A limit for closing a session. Only a stall is left out of it, so one that hangs ends even in a pause."""
    timeouts = Timeouts(coarseness=min(seconds * _SHARE_BETWEEN_LOOKS, 1.0))
    try:
        with timeouts.pausable(seconds) as deadline:
            yield deadline
    finally:
        timeouts.hold(True)  # That cancels its timer.
