"""A checkpoint that is being written in the background."""

from collections.abc import Awaitable, Callable

import anyio

from gym_core import Checkpoint, CheckpointError


class Saving:
    def __init__(self) -> None:
        self.is_settled = False
        """Whether the trainer has been told how it ended."""
        self._fixed, self._done = anyio.Event(), anyio.Event()
        self._outcome: Checkpoint | Exception = CheckpointError("Rollouts was closed before the checkpoint was whole.")

    async def wait(self) -> Checkpoint:
        """Return once the checkpoint is durable."""
        await self._done.wait()
        self.is_settled = True
        if isinstance(self._outcome, Exception):
            raise self._outcome
        return self._outcome

    async def fixed(self) -> None:
        await self._fixed.wait()
        if self._done.is_set():
            await self.wait()

    async def run(self, save: Callable[[Callable[[], None]], Awaitable[Checkpoint]]) -> None:
        try:
            self._outcome = await save(self._fixed.set)
        except Exception as error:
            self._outcome = error
        finally:
            self._done.set()
            self._fixed.set()
