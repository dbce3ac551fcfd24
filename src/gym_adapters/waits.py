"""Who is waiting for an outage to end, in this process or in a server that it calls."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from gym_adapters.by_reference import ByReference
from gym_adapters.timeouts import Timeouts
from gym_core import OutageError
from gym_core.backoff import OUTAGE_TIMEOUT

RENEW_SECONDS = 2.0
"""Whoever waits says so again this often."""
_NOTICE_SECONDS = 3 * RENEW_SECONDS


class Waits:
    """While anyone waits, these deadlines stand still."""

    def __init__(self, *timeouts: Timeouts, timeout: float = OUTAGE_TIMEOUT) -> None:
        self.timeout = timeout
        """How long one outage is waited out."""
        self.on_change: Callable[[str | None], object] = lambda cause: None
        self._timeouts = timeouts
        self._causes: dict[object, str] = {}

    @property
    def cause(self) -> str | None:
        return next(reversed(self._causes.values()), None)

    def note(self, waiter: object, cause: str | None) -> None:
        """With no `cause`, the waiter is done."""
        was_waiting = bool(self._causes)
        self._causes.pop(waiter, None)
        if cause is not None:
            self._causes[waiter] = cause
        if was_waiting != bool(self._causes):
            for timeouts in self._timeouts:
                timeouts.hold(not was_waiting, "outage")
        if was_waiting or self._causes:
            self.on_change(self.cause)

    def outlasted(self, cause: str) -> OutageError:
        return OutageError(
            f"Waited {self.timeout:g} s for {cause}. No task is lost: run again when it is back, or wait longer "
            "with --outage-timeout (outage_timeout= in Python)."
        )

    @contextmanager
    def waiting(self) -> Iterator[Callable[[str], None]]:
        """Yields the function with which the block says what it waits for."""
        waiter = object()
        try:
            yield lambda cause: self.note(waiter, cause)
        finally:
            self.note(waiter, None)


class Notice(ByReference):
    """What a server tells its callers of an outage. It expires, since the worker that gave it may have died."""

    def __init__(self) -> None:
        self._text: str | None = None
        self._expires = 0.0

    def give(self, text: str | None) -> None:
        self._text, self._expires = text, time.monotonic() + _NOTICE_SECONDS

    @property
    def text(self) -> str | None:
        return self._text if time.monotonic() < self._expires else None
