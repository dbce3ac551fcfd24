"""`--workers`: one process keeps the port, the gate and the journal, and only users' code runs in the others.

So a server is one participant however many workers it has, and a checkpoint knows nothing of them.
"""

import logging
import socket
import subprocess
import sys
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any, Protocol

import anyio
from anyio.abc import ByteStream, TaskStatus, UNIXSocketStream

from gym_adapters.tasks import Signal, background_tasks
from gym_adapters.workers.link import Link
from gym_core import GymError
from gym_core.strict_json import JsonObject

_log = logging.getLogger(__name__)

_RESTART_PAUSE_SECONDS = 1.0


class Backend(Protocol):
    """Makes the objects that run users' code, here or in workers."""

    def opened(self) -> AbstractAsyncContextManager[JsonObject]:
        """Yields what the server needs to know about that code."""

    async def make(self, *args: Any) -> Any: ...

    def hold_timeouts(self, held: bool) -> None: ...


def backend_of(build: Callable[[], Backend], workers: int) -> Backend:
    """With more than one worker, `build` is pickled and called in each."""
    return build() if workers == 1 else Pool(build, workers, _child_process)


class Pool:
    """`launch` starts one worker, and yields the stream to it."""

    def __init__(
        self, build: Callable[[], Backend], size: int, launch: Callable[[], AbstractAsyncContextManager[ByteStream]]
    ) -> None:
        self._build, self._size, self._launch = build, size, launch
        self._links: list[Link] = []
        self._joined = Signal()

    @asynccontextmanager
    async def opened(self) -> AsyncIterator[JsonObject]:
        async with background_tasks() as tasks:
            async with background_tasks(wait=True) as starting:
                for _ in range(self._size - 1):
                    starting.start_soon(tasks.start, self._keep_one)
                about = await tasks.start(self._keep_one)
            yield about

    async def make(self, *args: Any) -> Any:
        await self._joined.until(lambda: self._links)
        link = min(self._links, key=lambda each: each.proxies)
        self._links.append(self._links.pop(self._links.index(link)))  # Calls that come together are spread too.
        return await link.other.make(*args)

    def hold_timeouts(self, held: bool) -> None:
        for link in self._links:
            link.other.hold_timeouts(held)

    async def _keep_one(self, *, task_status: TaskStatus[JsonObject] = anyio.TASK_STATUS_IGNORED) -> None:
        await self._run_one(task_status.started)
        while True:
            _log.warning("A worker process has died. Another takes its place.")
            await anyio.sleep(_RESTART_PAUSE_SECONDS)
            try:
                await self._run_one(lambda about: None)
            except GymError as error:
                _log.warning("The new worker could not start: %s", error)

    async def _run_one(self, on_ready: Callable[[JsonObject], None]) -> None:
        async with self._launch() as stream, background_tasks(wait=True) as tasks:
            link = Link(stream)
            tasks.start_soon(self._serve, link)
            about = await link.other.open(self._build)
            if not link.is_broken:
                self._links.append(link)
                self._joined.notify()
            on_ready(about)

    async def _serve(self, link: Link) -> None:
        try:
            await link.run()
        finally:
            if link in self._links:
                self._links.remove(link)


def python_on_a_socket(*arguments: str, stdin: int) -> tuple[socket.socket, "subprocess.Popen[bytes]"]:
    """Start Python with one end's descriptor as its last argument. Returns the other end, and the process."""
    ours, theirs = socket.socketpair()
    with theirs:
        command = [sys.executable, *arguments, str(theirs.fileno())]
        # A session of its own keeps Ctrl-C from it. It ends when its socket does.
        return ours, subprocess.Popen(command, pass_fds=[theirs.fileno()], stdin=stdin, start_new_session=True)


@asynccontextmanager
async def _child_process() -> AsyncIterator[ByteStream]:
    ours, process = python_on_a_socket("-m", "gym_adapters.workers.process", stdin=subprocess.DEVNULL)
    try:
        async with await UNIXSocketStream.from_socket(ours) as stream:
            yield stream
    finally:
        process.kill()
        process.wait()
