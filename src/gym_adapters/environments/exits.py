"""Keeps a `sys.exit()` in a task that a step has started from ending the event loop, and so the whole run.

asyncio passes `SystemExit` and `KeyboardInterrupt` out of the loop itself, past whoever awaits the task.
"""

import asyncio
from collections.abc import Coroutine
from typing import Any

from gym_adapters import signals
from gym_adapters.threads import EndingForks
from gym_adapters.tracebacks import as_ordinary


def keep_exits_in_their_tasks() -> None:
    """In the running loop. Tasks that are started outside a step stay as they are."""
    loop = asyncio.get_running_loop()
    if not isinstance(earlier := loop.get_task_factory(), _Factory):
        loop.set_task_factory(_Factory(earlier))


class OwnInterruptsAsErrors:
    """A `KeyboardInterrupt` with no signal behind it was raised by the code, and is not meant for the run."""

    def __enter__(self) -> None:
        self._signals = signals.count()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if not isinstance(error, KeyboardInterrupt):
            return
        if signals.count() == self._signals and signals.is_counting_interrupts():
            raise as_ordinary(error) from error


class _Factory:
    def __init__(self, earlier: Any) -> None:
        self._earlier = earlier

    def __call__(self, loop: asyncio.AbstractEventLoop, work: Any, /, **options: Any) -> "asyncio.Future[Any]":
        coroutine = work if signals.in_step.get() is None else _contained(work)
        task: asyncio.Future[Any] = (
            self._earlier(loop, coroutine, **options)
            if self._earlier
            else asyncio.Task(coroutine, loop=loop, **options)
        )
        if coroutine is not work:
            task.add_done_callback(lambda _: work.close())  # It may be cancelled before it has begun.
        return task


async def _contained(work: Coroutine[Any, Any, Any]) -> Any:
    try:
        with OwnInterruptsAsErrors(), EndingForks():
            return await work
    except SystemExit as error:
        raise RuntimeError(f"a task that it started called sys.exit({error.code!r})") from error
