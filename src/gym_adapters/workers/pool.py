"""A number of workers, kept alive. One process keeps the gate and the journal, and only users' code runs in the others.

So a run or a server is one participant however many workers it has, and a checkpoint knows nothing of them.
"""

import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from typing import Any, Protocol

import anyio

from gym_adapters.tasks import Signal, background_tasks
from gym_adapters.workers.launching import Launched, child_process
from gym_adapters.workers.link import Link
from gym_adapters.workers.packing import portable
from gym_core import SetupError, WorkerLostError
from gym_core.strict_json import JsonObject

_log = logging.getLogger(__name__)

_RESTART_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 1.0, 30.0
_CLOSE_SECONDS = 1.0
OPEN_SECONDS = 600
_START_TRIES = 3
LOOK_SECONDS, _LOOKS_WHILE_STOPPED = 1.0, 3


class _LostAtStartError(Exception):
    """Its text is the cause and the remedy."""


class Backend(Protocol):
    """Makes the objects that run users' code, here or in workers."""

    def opened(self) -> AbstractAsyncContextManager[JsonObject]:
        """Yields what the server needs to know about that code."""

    async def make(self, *args: Any) -> Any: ...

    def hold_timeouts(self, held: bool) -> None: ...


def backend_of(build: Callable[[], Backend], workers: int) -> Backend:
    """With more than one worker, `build` is pickled and called in each."""
    return build() if workers == 1 else Pool(portable(build), workers)


class Pool:
    """`launch` starts one worker, and ends it with the block."""

    def __init__(
        self,
        build: Callable[[], Backend],
        size: int,
        launch: Callable[[], AbstractAsyncContextManager[Launched]] | None = None,
    ) -> None:
        self.check: Callable[[JsonObject], None] = lambda about: None
        """Raises for a worker that must not be used, given what it said when it opened."""
        self.attend: Callable[[Link], Awaitable[bool]] = self._offer
        """Puts a worker to use. When it returns, that worker is ended: in good order if it returns true."""
        self.size = size
        self._build, self._launch = build, launch or child_process
        self._links: list[Link] = []
        self._places = 0
        """Each holds a worker, or is trying to start one."""
        self._first_tries: list[JsonObject | Exception] = []
        self._are_timeouts_held = False
        self._changed = Signal()

    @asynccontextmanager
    async def opened(self) -> AsyncIterator[JsonObject]:
        """It opens if any worker starts. The others join when they can, as when a cluster grows."""
        self._places, self._first_tries = 0, []
        async with background_tasks() as self._tasks:
            self.resize(self.size)
            await self._changed.until(lambda: len(self._first_tries) >= self.size)
            started = [each for each in self._first_tries if not isinstance(each, Exception)]
            errors = [each for each in self._first_tries if isinstance(each, Exception)]
            if not started:
                raise errors[0]
            if errors:
                _log.warning("%d of %d workers have started. %s", len(started), self.size, errors[0])
            yield started[0]

    def resize(self, size: int) -> None:
        """Those beyond `size` are not replaced when they end."""
        self.size = size
        while self._places < size:
            self._places += 1
            self._tasks.start_soon(self._keep_one)

    async def make(self, *args: Any) -> Any:
        await self._changed.until(lambda: not all(each.is_broken for each in self._links))
        link = min((each for each in self._links if not each.is_broken), key=lambda each: each.proxies)
        self._links.append(self._links.pop(self._links.index(link)))  # Calls that come together are spread too.
        return await link.other.make(*args)

    def hold_timeouts(self, held: bool) -> None:
        self._are_timeouts_held = held
        for link in self._links:
            link.other.hold_timeouts(held)

    async def _offer(self, link: Link) -> bool:
        link.other.hold_timeouts(self._are_timeouts_held)
        self._links.append(link)
        self._changed.notify()
        try:
            await anyio.sleep_forever()
            return True
        finally:
            self._links.remove(link)

    async def _keep_one(self) -> None:
        """A worker that will not start is tried ever more seldom."""
        is_opening, failures = len(self._first_tries) < self.size, 0

        def note_try(result: JsonObject | Exception) -> None:
            nonlocal is_opening, failures
            failures = failures + 1 if isinstance(result, Exception) else 0
            if is_opening:
                is_opening = False
                self._first_tries.append(result)
                self._changed.notify()
            elif failures:
                _log.warning("A new worker could not start: %s", result)

        while self._places <= self.size:
            try:
                await self._start_and_run(note_try)
            except Exception as error:
                note_try(error)
            if self._places <= self.size:
                await anyio.sleep(min(_RESTART_PAUSE_SECONDS * 2 ** min(failures, 10), _LONGEST_PAUSE_SECONDS))
        self._places -= 1

    async def _start_and_run(self, on_ready: Callable[[JsonObject], None]) -> None:
        """One death at the start may be chance. An error that the worker has raised would only come again."""
        for tries_left in reversed(range(_START_TRIES)):
            try:
                await self._run_one(on_ready)
                return
            except _LostAtStartError as lost:
                if not tries_left:
                    raise SetupError(
                        f"A worker was lost while it started, {_START_TRIES} times in a row. {lost}"
                    ) from None
                _log.warning("A worker was lost while it started, and another takes its place. %s", lost)

    async def _run_one(self, on_ready: Callable[[JsonObject], None]) -> None:
        async with self._launch() as worker, background_tasks() as tasks:
            link, attending = Link(worker.stream), anyio.CancelScope()
            serving = anyio.CancelScope(shield=True)  # The link must outlast a cancel, to carry the call to close.
            tasks.start_soon(_serve, link, serving, attending)
            tasks.start_soon(_break_when_stopped, worker, serving)
            may_close = True
            try:
                about = await self._open(link, worker)
                self.check(about)
                on_ready(about)
                with attending:
                    may_close = await self.attend(link)
                if link.is_broken:
                    fate = "has been stopped by a signal" if worker.is_stopped() else "has died"
                    _log.warning("A worker process %s. Another takes its place.", fate)
            finally:
                try:
                    with anyio.move_on_after(_CLOSE_SECONDS, shield=True), suppress(Exception):
                        if may_close:
                            await link.other.close()
                finally:
                    serving.cancel()

    async def _open(self, link: Link, worker: Launched) -> JsonObject:
        with anyio.move_on_after(OPEN_SECONDS):
            try:
                about: JsonObject = await link.other.open(self._build)
            except WorkerLostError:
                raise _LostAtStartError(await worker.explain_death()) from None
            return about
        raise SetupError(f"A worker was not ready within {OPEN_SECONDS:g} s. Check its imports, and its engine's open.")


async def _serve(link: Link, serving: anyio.CancelScope, attending: anyio.CancelScope) -> None:
    with serving:
        await link.run()
    attending.cancel()


async def _break_when_stopped(worker: Launched, serving: anyio.CancelScope) -> None:
    """It takes several looks, since a job that was suspended as a whole wakes one process at a time."""
    looks = 0
    while looks < _LOOKS_WHILE_STOPPED:
        await anyio.sleep(LOOK_SECONDS)
        looks = looks + 1 if worker.is_stopped() else 0
    serving.cancel()
