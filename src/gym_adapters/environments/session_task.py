"""Runs the async methods of one session in one task.

A client that is opened in `seed` and closed in `close` may hold a task group, as MCP's does. Such a group must be left
by the task that entered it, and no cancel scope may be left in between. So this task has no scope of ours around its
work, and a call that is abandoned is cancelled in asyncio's own way.
"""

import asyncio
import inspect
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

import anyio

from gym_adapters import signals
from gym_adapters.environments.exits import OwnInterruptsAsErrors, keep_exits_in_their_tasks
from gym_adapters.tasks import is_in_cancelled_scope, is_stray_cancel
from gym_adapters.threads import EndingForks, in_users_thread, is_async
from gym_adapters.tracebacks import USER_ERRORS, as_ordinary, is_unusual

_CANCEL_AGAIN_SECONDS = 1.0  # A bare `except:` may have swallowed the last.
_GROUP_FAILED = "the session's task was cancelled, as it is when a task fails in a group that the session holds"


async def _nothing() -> None:
    return


def _is_running(task: "asyncio.Task[None] | None") -> bool:
    return task is not None and asyncio.current_task(task.get_loop()) is task


class _Call(NamedTuple):
    work: Callable[[], Awaitable[Any]]
    outcome: "asyncio.Future[tuple[Any, BaseException | None]]"
    step: Any
    is_last: bool


class SessionTask:
    def __init__(self) -> None:
        self._calls: deque[_Call | None] = deque()
        self._arrived = asyncio.Event()
        self._task: asyncio.Task[None] | None = None
        self._running: _Call | None = None
        self._cancels = 0
        self._was_cancelled = False

    async def call(self, work: Callable[[], Any], *, is_last: bool = False) -> Any:
        """A `def` runs on a thread. The last call is the one that closes what the session holds."""
        if is_async(work):
            return await self._in_task(work, is_last)
        if self._task and not is_last:
            await self._in_task(_nothing, is_last)  # Fails if a held group has.
        result = await in_users_thread(work, stops=True)
        if self._task and not is_last:
            await self._in_task(_nothing, is_last)
        return await self._in_task(lambda: result, is_last) if inspect.isawaitable(result) else result

    def end(self) -> None:
        self._calls.append(None)
        self._arrived.set()

    @property
    def _has_failed(self) -> bool:
        return self._was_cancelled or is_in_cancelled_scope()

    async def _in_task(self, work: Callable[[], Awaitable[Any]], is_last: bool) -> Any:
        call = _Call(work, asyncio.get_running_loop().create_future(), signals.in_step.get(), is_last)
        self._calls.append(call)
        self._arrived.set()
        if self._task is None or self._task.done():
            self._start()
        try:
            result, error = await call.outcome
        except asyncio.CancelledError:
            self._cancel(call)
            raise
        if error:
            raise error
        return result

    def _start(self) -> None:
        keep_exits_in_their_tasks()
        self._was_cancelled = self._task is not None  # Nothing else ends it before the session.
        self._task = asyncio.create_task(self._serve())
        self._task.add_done_callback(self._start_again_if_needed)

    def _start_again_if_needed(self, ended: "asyncio.Task[None]") -> None:
        if ended is self._task and any(call and not call.outcome.done() for call in self._calls):
            self._start()

    def _cancel(self, call: _Call) -> None:
        if self._running is call and self._task and self._task.cancel():
            self._cancels += 1
            asyncio.get_running_loop().call_later(_CANCEL_AGAIN_SECONDS, self._cancel, call)

    async def _serve(self) -> None:
        task = asyncio.current_task()
        assert task
        while call := await self._next():
            if call.outcome.done():
                continue
            self._running = call
            outcome = await self._outcome_of(call)
            self._running = None
            for _ in range(self._cancels):
                task.uncancel()
            self._cancels = 0
            if not call.outcome.done():
                call.outcome.set_result(outcome)
            if task.cancelling() and is_stray_cancel():  # The event loop may be shutting down.
                return

    async def _next(self) -> _Call | None:
        if not self._calls:
            self._arrived.clear()
            try:
                await self._arrived.wait()
            except asyncio.CancelledError:
                # A held group that fails is for the next call to report. asyncio's ends the task, and anyio's does not.
                if is_stray_cancel():
                    raise
                with anyio.CancelScope(shield=True):
                    await self._arrived.wait()
        return self._calls.popleft()

    async def _outcome_of(self, call: _Call) -> tuple[Any, BaseException | None]:
        signals.in_step.set(call.step)
        result = None
        try:
            if call.is_last or not self._has_failed:
                with OwnInterruptsAsErrors(), EndingForks():
                    result = await call.work()
        except asyncio.CancelledError as error:
            if is_stray_cancel():
                return None, as_ordinary(error)
            return None, RuntimeError(_GROUP_FAILED).with_traceback(error.__traceback__)
        except USER_ERRORS as error:
            return None, error
        except BaseException as error:
            # Python raises GeneratorExit too, but only as it frees a task that is not running.
            if is_unusual(error) or (isinstance(error, GeneratorExit) and _is_running(self._task)):
                return None, as_ordinary(error)
            raise
        return result, RuntimeError(_GROUP_FAILED) if self._has_failed and not call.is_last else None
