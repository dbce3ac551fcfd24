"""Keeps an app's resources open, whether or not its host runs its lifespan. Starlette does not, for a mounted app."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager


class Lifetime:
    def __init__(self, opened: Callable[[], AbstractAsyncContextManager[None]]) -> None:
        self._opened = opened
        self._task: asyncio.Task[None] | None = None

    async def ensure_open(self) -> None:
        """Open on first use. If that fails, the next use tries again."""
        if self._task is None or self._task.done():
            self._ready, self._closing = asyncio.Event(), asyncio.Event()
            # A task of its own, since no request lives long enough to own a task group.
            self._task = asyncio.create_task(self._hold())
        task = self._task
        if not self._ready.is_set():
            await self._ready.wait()
        if task.done():
            task.result()

    @asynccontextmanager
    async def lifespan(self, app: object = None) -> AsyncIterator[None]:
        await self.ensure_open()
        try:
            yield
        finally:
            assert self._task
            self._closing.set()
            await self._task

    async def _hold(self) -> None:
        try:
            async with self._opened():
                self._ready.set()
                await self._closing.wait()
        finally:
            self._ready.set()
