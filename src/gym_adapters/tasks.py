"""Small pieces of concurrency."""

import asyncio
import math
from collections.abc import AsyncIterator, Awaitable, Callable, Generator
from contextlib import asynccontextmanager
from functools import cache
from typing import Any

import anyio
from anyio import lowlevel
from anyio.abc import AsyncBackend, TaskGroup


@asynccontextmanager
async def background_tasks(*, wait: bool = False) -> AsyncIterator[TaskGroup]:
    """A task group that raises a lone exception unwrapped. Without `wait`, the end of the block cancels it."""
    lone: BaseException | None = None
    try:
        async with anyio.create_task_group() as tasks:
            yield tasks
            if not wait:
                tasks.cancel_scope.cancel()
    except BaseExceptionGroup as group:
        if len(set(map(id, group.exceptions))) > 1:
            raise
        lone = group.exceptions[0]
    if lone is not None:
        raise lone


@cache
def backend() -> type[AsyncBackend]:
    """For what every step does. anyio's functions work out at each call that it is asyncio's, which takes longer."""
    return lowlevel.current_token().backend_class


def is_in_cancelled_scope() -> bool:
    return backend().current_effective_deadline() == -math.inf


def is_stray_cancel() -> bool:
    """Whether the cancellation that is being handled came from asyncio itself, and not from a cancel scope."""
    return not is_in_cancelled_scope()


class _Done:
    def __await__(self) -> Generator[Any, None, None]:
        yield from ()


DONE = _Done()
"""What a call gives in place of a coroutine, when there is nothing to wait for."""


class Latch:
    """An `asyncio.Event` that is set only once. Every step waits for one, and this needs no coroutine for that."""

    def __init__(self) -> None:
        self._is_set = False
        self._waiters: list[asyncio.Future[None]] = []

    def is_set(self) -> bool:
        return self._is_set

    def set(self) -> None:
        self._is_set = True
        for waiter in self._waiters:
            if not waiter.cancelled():
                waiter.set_result(None)
        self._waiters.clear()

    def wait(self) -> Awaitable[None]:
        if self._is_set:
            return DONE
        loop = self._waiters[0].get_loop() if self._waiters else asyncio.get_running_loop()
        self._waiters.append(loop.create_future())
        return self._waiters[-1]


class SharedWork:
    """Work with no result that many wait for and none can cancel, such as a commit."""

    def __init__(self) -> None:
        self.error: Exception | None = None
        self.done = Latch()
        """Only `end` sets it."""
        self.listeners: list[Callable[[], None]] = []
        """For those who would need a task only to wait. `end` calls them, so they must not raise."""

    def end(self, error: Exception | None = None) -> None:
        self.error = error
        self.done.set()
        while self.listeners:
            self.listeners.pop()()

    async def wait(self) -> None:
        await self.done.wait()
        if self.error:
            raise self.error

    def __await__(self) -> Generator[Any, None, None]:
        return self.wait().__await__()


class Signal:
    """Wakes all who wait for something to change."""

    def __init__(self) -> None:
        self._event: asyncio.Event | None = None

    def notify(self) -> None:
        if self._event:
            self._event.set()
            self._event = None

    async def wait(self) -> None:
        self._event = self._event or asyncio.Event()
        await self._event.wait()

    async def until(self, condition: Callable[[], object]) -> None:
        while not condition():
            await self.wait()
