"""Blocking calls on daemon threads.

anyio's own workers keep the process alive, so one verifier that never returns would block every exit.
"""

import asyncio
import contextvars
import inspect
import os
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from anyio import lowlevel

from gym_adapters.tasks import is_stray_cancel

_T = TypeVar("_T")

_IDLE_SECONDS = 10

_unfinished: set[Future[Any]] = set()


class _Pool:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._jobs: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._idle = threading.Semaphore(0)

    def submit(self, job: Callable[[], None]) -> None:
        if not self._idle.acquire(blocking=False):
            threading.Thread(target=self._work, name="gym-core worker", daemon=True).start()
        self._jobs.put(job)

    def _work(self) -> None:
        while True:
            try:
                self._jobs.get(timeout=_IDLE_SECONDS)()
            except queue.Empty:
                if self._idle.acquire(blocking=False):
                    return
            else:
                self._idle.release()


_pool = _Pool()
os.register_at_fork(after_in_child=_pool.reset)


async def in_thread(function: Callable[..., _T], *args: Any) -> _T:
    """Run `function` on a thread. If the caller is cancelled, the thread is abandoned."""
    done, loop, context = asyncio.Event(), asyncio.get_running_loop(), contextvars.copy_context()
    future: Future[_T] = Future()

    # The thread lets go of the arguments before it reports. Were it the last to hold a torch model, it would
    # free it while the interpreter exits, which aborts the process.
    work = [partial(context.run, function, *args)]

    def job() -> None:
        try:
            future.set_result(work.pop()())
        except BaseException as error:
            future.set_exception(error)
        _unfinished.discard(future)
        with suppress(RuntimeError):  # The event loop may be gone by now.
            loop.call_soon_threadsafe(done.set)

    _unfinished.add(future)
    _pool.submit(job)
    await done.wait()
    return future.result()


def any_unfinished() -> bool:
    return bool(_unfinished)


async def call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a user's `async def` here, or their `def` on a thread."""
    try:
        if inspect.iscoroutinefunction(function):
            result = await function(*args, **kwargs)
        elif inspect.isawaitable(result := await in_thread(partial(function, *args, **kwargs))):
            result = await result
        await lowlevel.checkpoint_if_cancelled()  # What a bare `except:` returns after a timeout is no result.
        return result
    except asyncio.CancelledError as error:
        # Awaiting a task that was cancelled raises this too. Passed on, it would end every rollout.
        task = asyncio.current_task()
        if task is None or task.cancelling() or not is_stray_cancel():
            raise
        raise RuntimeError("a CancelledError escaped from it").with_traceback(error.__traceback__) from None
