"""`--isolate`: a process for each session, so that nothing that one does can cost another."""

import itertools
import math
import pickle
import socket
import subprocess
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any

import anyio

from gym_adapters.limits import check_positive
from gym_adapters.processes import wait_after_killing
from gym_adapters.tasks import background_tasks
from gym_adapters.threads import in_thread
from gym_adapters.timeouts import time_to_close
from gym_adapters.workers.launching import python_on_a_socket
from gym_adapters.workers.link import Link
from gym_adapters.workers.packing import portable
from gym_adapters.workers.pool import OPEN_SECONDS, Backend
from gym_adapters.workers.sockets import SocketStream
from gym_adapters.workers.template import ORDER
from gym_core import SetupError
from gym_core.strict_json import JsonObject

_STUCK_CLOSE_SECONDS = 1.0
_GONE = "The process that starts the isolated sessions has ended. Run again to continue."


class ProcessExecutor:
    """Runs each session in a process of its own, with at most `memory_mib` of data if that is given."""

    def __init__(self, *, memory_mib: int | None = None) -> None:
        check_positive(memory_mib=1 if memory_mib is None else memory_mib)
        self._memory = (memory_mib or 0) << 20

    def backend(self, build: Callable[[], Backend]) -> Backend:
        return _Forks(pickle.dumps((portable(build), self._memory)))


class _Forks:
    def __init__(self, setup: bytes) -> None:
        self._setup, self._numbers = setup, itertools.count()

    @asynccontextmanager
    async def opened(self) -> AsyncIterator[JsonObject]:
        self._orders, template = python_on_a_socket("gym_adapters.workers.template", stdin=subprocess.PIPE)
        try:
            assert template.stdin
            with template.stdin:
                template.stdin.write(self._setup)
            said = f"The environment was not loaded within {OPEN_SECONDS} s. Check its imports.".encode()
            with anyio.move_on_after(OPEN_SECONDS):
                said = await in_thread(self._orders.recv, 65536)
            if said != b"\0":
                raise SetupError(said.decode(errors="replace") or _GONE)
            async with background_tasks() as self._tasks:
                yield {}
        finally:
            with self._orders, suppress(OSError):
                self._orders.shutdown(socket.SHUT_RDWR)  # It then ends what is left, and itself.
            with suppress(subprocess.TimeoutExpired):
                template.wait(_STUCK_CLOSE_SECONDS)
            template.kill()
            wait_after_killing(template)

    async def make(self, *args: Any) -> "_Isolated":
        ours, theirs = socket.socketpair()
        number, life = next(self._numbers), anyio.CancelScope()
        with theirs:
            try:
                socket.send_fds(self._orders, [ORDER.pack(number)], [theirs.fileno()])
            except OSError:
                ours.close()
                raise SetupError(_GONE) from None
        with anyio.CancelScope(shield=True):
            stream = await SocketStream.of(ours)
        self._tasks.start_soon(self._serve, number, link := Link(stream), stream, life)
        try:
            return _Isolated(await link.other.make(*args), life.cancel)
        except BaseException:
            life.cancel()
            raise

    def hold_timeouts(self, held: bool) -> None:
        """Timeouts run with the loop."""

    async def _serve(self, number: int, link: Link, stream: SocketStream, life: anyio.CancelScope) -> None:
        try:
            async with stream:
                with life:
                    await link.run()
        finally:
            with suppress(OSError):
                self._orders.sendall(ORDER.pack(number))


class _Isolated:
    """Passes calls on to the session in its own process, and ends that process when the session closes."""

    def __init__(self, session: Any, kill: Callable[[], None]) -> None:
        self._session, self._kill = session, kill
        self._may_be_stuck = False

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return partial(self._pass_on, method)

    async def close(self) -> None:
        try:
            with time_to_close(_STUCK_CLOSE_SECONDS if self._may_be_stuck else math.inf):
                await self._session.close()
        finally:
            self._kill()

    async def _pass_on(self, method: str, *args: Any) -> Any:
        try:
            return await getattr(self._session, method)(*args)
        except anyio.get_cancelled_exc_class():
            self._may_be_stuck = True
            raise
