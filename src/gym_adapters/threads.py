"""Blocking calls on daemon threads.

anyio's own workers keep the process alive, so one verifier that never returns would block every exit. Users' code
has a pool of its own, so that the journal keeps a thread however many of those hang.
"""

import asyncio
import contextvars
import ctypes
import inspect
import os
import queue
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from gym_adapters.tasks import backend, is_stray_cancel
from gym_adapters.tracebacks import USER_ERRORS, as_ordinary, is_unusual
from gym_core.errors import SetupError

_T = TypeVar("_T")
_IDLE_SECONDS = 10
_SECONDS_TO_RETURN = 2.0


class _Stopped(BaseException):
    """Raised in an abandoned thread."""


class _Job:
    result: Any = None
    error: BaseException | None = None
    is_abandoned = is_done = False

    def __init__(self, work: Callable[[], Any], on_done: Callable[[], object]) -> None:
        # The thread lets go of the arguments before it reports. Were it the last to hold a torch model, it would
        # free it while the interpreter exits, which aborts the process.
        self._work = [work]
        self._on_done = on_done
        self._thread: int | None = None
        self._lock = threading.Lock()

    @property
    def is_running(self) -> bool:
        return not (self._work or self.is_done)

    def run(self) -> None:
        try:
            try:
                with self._lock:
                    if not self._work:
                        return
                    self._thread, taken = threading.get_ident(), self._work
                    self._work = []
                self.result = taken.pop()()
            finally:
                with self._lock:  # A stop that was sent lands by the end of this block, and so not in the next job.
                    self._thread = None
        except BaseException as error:
            self.error = error
        self.is_done = True

    def report(self) -> None:
        with suppress(RuntimeError):  # The event loop may be gone by now.
            self._on_done()

    def withdraw(self) -> bool:
        """False if it has begun."""
        with self._lock:
            if not self._work:
                return False
            self._work, self.is_done = [], True
            return True

    def stop(self) -> None:
        """It takes effect at the thread's next line of Python, and so not while that waits in C."""
        with self._lock:
            if self._thread is not None:
                _raise_stopped_in(self._thread)


def _raise_stopped_in(thread: int) -> None:
    """Python 3.11 flags the whole interpreter until such an error lands, and traced threads spin meanwhile.

    A second one, which lands here at once, takes the flag down. The other thread puts it up again whenever it
    takes the interpreter lock, so one that does so within C can still hold up a traced process until it returns.
    """
    with suppress(_Stopped):
        for each in (thread, threading.get_ident()):
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(each), ctypes.py_object(_Stopped))


class _Pool:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.unfinished: set[_Job] = set()
        self._jobs: queue.SimpleQueue[_Job] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._threads = 0

    async def run(self, work: Callable[[], _T], on_abandoned: Callable[[_Job], object]) -> _T:
        done, loop = asyncio.Event(), asyncio.get_running_loop()
        job = _Job(partial(contextvars.copy_context().run, work), lambda: loop.call_soon_threadsafe(done.set))
        self._submit(job)
        try:
            await done.wait()
        except BaseException:
            job.is_abandoned = True
            on_abandoned(job)
            raise
        if job.error is not None:
            raise job.error
        result: _T = job.result
        return result

    def _submit(self, job: _Job) -> None:
        with self._lock:
            if len(self.unfinished) >= self._threads:
                self._add_thread()
            self.unfinished.add(job)
        self._jobs.put(job)

    def _add_thread(self) -> None:
        """Where the system allows no more, the job waits for one that is still expected to end."""
        try:
            threading.Thread(target=self._work, name="gym-core worker", daemon=True).start()
        except RuntimeError:
            stuck = sum(job.is_abandoned and job.is_running for job in self.unfinished)
            if stuck >= self._threads:
                raise SetupError(
                    f"No thread can be started, and {stuck} are stuck in code that has timed out. Run again to "
                    "continue, with --isolate so that such code can be killed."
                ) from None
        else:
            self._threads += 1

    def _work(self) -> None:
        while True:
            try:
                self._run_next()
            except queue.Empty:
                with self._lock:
                    if self._threads > max(len(self.unfinished), 1):  # The last stays, in case no other can start.
                        self._threads -= 1
                        return

    def _run_next(self) -> None:
        job = self._jobs.get(timeout=_IDLE_SECONDS)
        with suppress(_Stopped):  # It may land just after the work has ended.
            job.run()
        with self._lock:
            self.unfinished.discard(job)
        job.report()  # Last, so that the caller's next job finds this thread free.


_ours, _users = _Pool(), _Pool()
os.register_at_fork(after_in_child=_ours.reset)
os.register_at_fork(after_in_child=_users.reset)


async def in_thread(function: Callable[..., _T], *args: Any) -> _T:
    """Run our own `function` on a thread. If the caller is cancelled, it runs on."""
    return await _ours.run(partial(function, *args), lambda job: None)


async def in_users_thread(work: Callable[[], _T], *, stops: bool = False) -> _T:
    """If the caller is cancelled, the thread is abandoned. With `stops`, it is also told to end."""

    def abandon(job: _Job) -> None:
        if not job.withdraw() and stops:
            asyncio.get_running_loop().call_later(_SECONDS_TO_RETURN, job.stop)

    def guarded() -> _T:
        with EndingForks():
            try:
                return work()
            except (*USER_ERRORS, _Stopped):
                raise
            except BaseException as error:  # On this thread, none can be meant for us.
                raise as_ordinary(error) from None

    return await _users.run(guarded, abandon)


class EndingForks:
    """A child that users' code has forked must not leave this block, where it would go on as a second run."""

    def __enter__(self) -> None:
        self._pid = os.getpid()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if os.getpid() == self._pid:
            return
        if isinstance(error, SystemExit):
            os._exit(error.code if isinstance(error.code, int) else int(error.code is not None))
        os._exit(int(error is not None))


def any_unfinished() -> bool:
    return any(not job.is_done for pool in (_ours, _users) for job in list(pool.unfinished))


def is_async(function: Callable[..., Any]) -> bool:
    """`inspect` takes a dozen calls to say this of a method."""
    code = getattr(function.func if type(function) is partial else function, "__code__", None)
    return bool(code and code.co_flags & inspect.CO_COROUTINE) or inspect.iscoroutinefunction(function)


async def call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a user's `async def` here, or their `def` on a thread."""
    try:
        if is_async(function):
            result = await function(*args, **kwargs)
        else:
            result = await in_users_thread(partial(function, *args, **kwargs))
            if inspect.isawaitable(result):
                result = await result
        await backend().checkpoint_if_cancelled()  # What a bare `except:` returns after a timeout is no result.
        return result
    except asyncio.CancelledError as error:
        # Awaiting a task that was cancelled raises this too. Passed on, it would end every rollout.
        task = asyncio.current_task()
        if task is None or task.cancelling() or not is_stray_cancel():
            raise
        raise as_ordinary(error) from None
    except BaseException as error:
        if is_unusual(error):
            raise as_ordinary(error) from None
        raise
