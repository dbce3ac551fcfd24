"""A worker's main module. Its one argument is the descriptor of its link."""

import os
import select
import socket
import sys
import threading
import traceback
from collections.abc import Callable
from typing import Any

import anyio
from anyio.abc import ByteStream, TaskGroup, TaskStatus

from gym_adapters import fast, signals
from gym_adapters.workers.link import Link, keep_from_forks
from gym_adapters.workers.pool import Backend
from gym_adapters.workers.sockets import SocketStream
from gym_core.strict_json import JsonObject


class _Root:
    def __init__(self, tasks: TaskGroup, backend: Backend | None) -> None:
        self._tasks, self._backend = tasks, backend
        self._must_close, self._has_closed = anyio.Event(), anyio.Event()

    async def open(self, build: Callable[[], Backend]) -> Any:
        self._backend = build()
        return await self._tasks.start(self._hold_open, self._backend)

    async def close(self) -> None:
        self._must_close.set()
        await self._has_closed.wait()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._backend, name)

    async def _hold_open(self, backend: Backend, *, task_status: TaskStatus[JsonObject]) -> None:
        try:
            async with backend.opened() as about:
                task_status.started(about)
                await self._must_close.wait()
        finally:
            self._has_closed.set()


async def serve(stream: ByteStream, backend: Backend | None = None) -> None:
    """Without a `backend`, the other side's first call says how to build one."""
    async with anyio.create_task_group() as tasks:
        try:
            # Once the link is broken, nothing that still runs here can be saved.
            await Link(stream, _Root(tasks, backend), on_broken=lambda: os._exit(0), gathers=True).run()
        except BaseException:  # A process that lived on without its link would only look slow to its owner.
            traceback.print_exc()
            os._exit(1)


async def serve_socket(descriptor: int, backend: Backend | None = None) -> None:
    keep_from_forks(end := socket.socket(fileno=descriptor))
    await serve(await SocketStream.of(end), backend)


def _end_with_the_owner(descriptor: int) -> None:
    """The link does that too, but not while a step holds the event loop. This only needs the interpreter lock."""
    hang_up = select.poll()
    hang_up.register(descriptor, select.POLLHUP)
    hang_up.poll()
    os._exit(0)


if __name__ == "__main__":
    signals.die_of_interrupts()
    threading.Thread(target=_end_with_the_owner, args=[int(sys.argv[1])], daemon=True).start()
    anyio.run(serve_socket, int(sys.argv[1]), backend_options=fast.loop_options())
