"""The rollouts that wait for a server to have room for their sessions.

This is no outage. The timeouts of those who have a place go on, or one that hangs would keep it.
"""

import logging

import anyio

from gym_adapters.tasks import Signal
from gym_adapters.waits import Waits
from gym_core.rollout.excuses import NoRoom
from gym_core.rollout.room import Room

_log = logging.getLogger(__name__)


class Line:
    def __init__(self, waits: Waits) -> None:
        self.room = Room()
        self._waits = waits
        self._front = anyio.Lock(fast_acquire=True)
        self._moved = Signal()
        self._last_refusal: str | None = None

    @property
    def waiting_for(self) -> str | None:
        return self._last_refusal if self.room.waiting else None

    async def wait(self, refusal: NoRoom | None) -> None:
        """Before each attempt. One that has not been refused waits too if others do, or it would always come first."""
        room = self.room
        if refusal:
            self._note_refused(refusal)
        elif not room.waiting:
            return
        room.waiting += 1
        try:
            async with self._front:
                with anyio.move_on_after(room.pause):
                    await self._moved.until(lambda: room.tries)
                    room.tries -= 1
        finally:
            room.waiting -= 1

    def note_admitted(self) -> None:
        self.room.note_admitted()
        self._moved.notify()

    def note_left(self) -> None:
        self.room.note_left()
        self._moved.notify()

    def _note_refused(self, refusal: NoRoom) -> None:
        if self._last_refusal is None:
            _log.warning("Rollouts wait for %s.", refusal)
        self._last_refusal = str(refusal)
        if self.room.note_refused(anyio.current_time(), refusal.retry_after, self._waits.timeout):
            raise self._waits.outlasted(f"{refusal} (restart it if the sessions of a killed run hold its places)")
