"""The rollouts that wait for a server to have room for their sessions.

One at a time is let try: when a session ends or another is admitted, and otherwise after a pause, since the places may
be held by other runs. This is no outage. The timeouts of those who have a place go on, or one that hangs would keep it.
"""

import logging

import anyio

from gym_adapters.tasks import Signal
from gym_adapters.waits import Waits
from gym_core.rollout.excuses import NoRoom

_log = logging.getLogger(__name__)

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.5, 30.0


class Line:
    def __init__(self, waits: Waits) -> None:
        self._waits = waits
        self._front = anyio.Lock(fast_acquire=True)
        self._moved = Signal()
        self._waiting = self._admitted = 0
        self._pause = _SHORTEST_PAUSE
        self._shut_out_since: float | None = None
        self._has_warned = False

    async def wait(self, refusal: NoRoom | None) -> None:
        """Before each attempt. One that has not been refused waits too if others do, or it would always come first."""
        if refusal:
            self._note_refused(refusal)
        elif not self._waiting:
            return
        self._waiting += 1
        try:
            async with self._front:
                with anyio.move_on_after(self._pause):
                    await self._moved.wait()
        finally:
            self._waiting -= 1

    def note_admitted(self) -> None:
        self._admitted += 1
        self._shut_out_since = None
        self._moved.notify()

    def note_left(self) -> None:
        self._admitted -= 1
        self._moved.notify()

    def _note_refused(self, refusal: NoRoom) -> None:
        self._pause = min(max(refusal.retry_after, _SHORTEST_PAUSE), _LONGEST_PAUSE)
        if not self._has_warned:
            self._has_warned = True
            _log.warning("Rollouts wait for %s.", refusal)
        if self._admitted:  # However long the line is, it moves.
            return
        now = anyio.current_time()
        if self._shut_out_since is None:
            self._shut_out_since = now
        if now - self._shut_out_since > self._waits.timeout:
            self._shut_out_since = None
            raise self._waits.outlasted(str(refusal))
