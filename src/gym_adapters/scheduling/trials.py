"""One trial at a time, for rollouts that are suspected of killing workers. `gym_core.rollout.deaths` has the rule."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

import anyio

from gym_adapters.tasks import background_tasks
from gym_adapters.timeouts import Timeouts


class Trials:
    def __init__(self, timeouts: Timeouts, on_waiting: Callable[[], None]) -> None:
        self.waiting = 0
        self._timeouts, self._on_waiting = timeouts, on_waiting
        self._turn = anyio.Semaphore(1)

    @asynccontextmanager
    async def held(self, seconds: float | None) -> AsyncIterator[Callable[[], bool]]:
        """Yields whether the trial is still on. The block goes on after it, and the next suspect's begins."""
        if seconds is None:
            yield lambda: False
            return
        is_on = True

        async def keep_the_turn() -> None:
            nonlocal is_on
            try:
                with self._timeouts.pausable(seconds):
                    await anyio.sleep_forever()
                is_on = False
            finally:
                self._turn.release()

        self.waiting += 1
        self._on_waiting()
        try:
            await self._turn.acquire()
        finally:
            self.waiting -= 1
        async with background_tasks() as tasks:
            tasks.start_soon(keep_the_turn)
            yield lambda: is_on
