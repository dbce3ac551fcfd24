"""Noticing that someone else's server has restarted.

A restarted NeMo Gym server answers an old cookie with 200 and empty state, so its replies prove nothing.
A connection does, because it dies with the process. The watch always holds one. To check, it opens the next
and only then sends a request down the old one: an answer shows that both belong to the same process.

Behind a proxy the connection is the proxy's. There a 502 or a 503, to the watch or to any session, stands for the loss.
"""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, suppress
from typing import Self

import anyio
from anyio.abc import ByteStream
from attrs import define

from gym_adapters.connections import ssl_context
from gym_adapters.http import Server, Unreachable
from gym_adapters.peer import OURS_HEADER
from gym_adapters.tasks import background_tasks
from gym_adapters.waits import Waits
from gym_core import FailureKind
from gym_core.rollout.excuses import Disturbed
from gym_core.rollout.task import Task

_CHECK_SECONDS = 1.0  # Well under the time for which servers keep a silent connection.
_CONNECT_SECONDS = 5.0
_ANSWER_SECONDS = 120.0  # A server may block on one slow verify. Silent for longer, it counts as lost.
_GONE_BEHIND_A_PROXY = (502, 503)
_BROKEN = (OSError, anyio.BrokenResourceError, anyio.EndOfStream)


class Watch:
    def __init__(self, server: Server) -> None:
        self.losses = 0
        """Sessions seeded before this number last rose are lost."""
        self.address, self.server = server.address, server
        self._held: ByteStream | None = None
        self._wanted = anyio.Event()
        self._checked = anyio.Event()
        self._error: Exception | None = None
        self.is_gone = False
        """By the proxy's last word."""

    async def run(self) -> None:
        """All checks run here, so that no caller's cancellation can cut one short."""
        while True:
            with anyio.move_on_after(_CHECK_SECONDS):
                await self._wanted.wait()
            checked, self._checked, self._wanted = self._checked, anyio.Event(), anyio.Event()
            await self._renew()
            checked.set()

    async def aclose(self) -> None:
        await _drop(self._held)

    async def attach(self) -> int:
        """Wait until the server is up and watched. Returns `losses`, for a new session to remember."""
        tries = 0
        while self._held is None or self.is_gone:
            await self.check()
            if (self._held is None or self.is_gone) and self._error:
                tries += 1
                await self.server.outlast_outage(tries, self._error)
        return self.losses

    def note_status(self, status: int) -> None:
        if status in _GONE_BEHIND_A_PROXY:
            self.losses += 1
            self.is_gone, self._error = True, ConnectionError(f"its proxy answers {status}")

    async def check(self) -> None:
        """Bring `losses` up to date as of this call. Callers that arrive together share one check."""
        self._wanted.set()
        await self._checked.wait()

    async def _renew(self) -> None:
        successor, old = await self._connect(), self._held
        proven = False
        try:
            proven = old is None or (successor is not None and await self._answers(old))
        finally:
            self._held = successor
            self.losses += not proven
            await _drop(old)

    async def _connect(self) -> ByteStream | None:
        url = self.server.url
        try:
            with anyio.fail_after(_CONNECT_SECONDS):
                stream: ByteStream
                if url.scheme == "https":
                    stream = await anyio.connect_tcp(
                        url.host, url.port or 443, ssl_context=ssl_context(), tls_standard_compatible=False
                    )
                else:
                    stream = await anyio.connect_tcp(url.host, url.port or 80)
        except _BROKEN as error:
            self._error = error
            return None
        if not self.is_gone:
            self.server.note_reached()
        return stream

    async def _answers(self, stream: ByteStream) -> bool:
        url = self.server.url
        path = url.raw_path.partition(b"?")[0].rstrip(b"/")
        with suppress(*_BROKEN), anyio.fail_after(_ANSWER_SECONDS):
            await stream.send(b"GET %s/health HTTP/1.1\r\nhost: %s\r\nconnection: close\r\n\r\n" % (path, url.netloc))
            status = (await stream.receive())[9:12]
            self.is_gone = False
            if status.isdigit():
                self.note_status(int(status))
            return status != b"408"  # That was written before our request, by a server that tired of the silence.
        return False


class Watches:
    """Of all the servers that a reward depends on. The loss of any one is the loss of every session."""

    def __init__(self) -> None:
        self._all: list[Watch] = []
        self._stack = AsyncExitStack()

    async def add(self, server: Server) -> None:
        watch = Watch(server)
        self._all.append(watch)
        self._stack.push_async_callback(watch.aclose)
        tasks = await self._stack.enter_async_context(background_tasks())
        tasks.start_soon(watch.run)

    async def aclose(self) -> None:
        await self._stack.aclose()

    async def attach(self) -> list[int]:
        return [await watch.attach() for watch in self._all]

    def raise_if_lost(self, attached: Sequence[int]) -> None:
        for watch, losses in zip(self._all, attached, strict=False):
            if watch.losses != losses:
                raise Disturbed(FailureKind.SESSION_LOST, f"{watch.address} went down, and its sessions with it.")

    def note_status(self, server: Server, status: int) -> None:
        for watch in self._all:
            if watch.server is server:
                watch.note_status(status)

    async def confirm(self, attached: Sequence[int]) -> None:
        for watch in self._all:
            await watch.check()
        self.raise_if_lost(attached)


@define
class _Shared:
    watch: Watch
    task: "asyncio.Task[None]"
    users: int = 0


_shared: dict[tuple[object, str], _Shared] = {}


@asynccontextmanager
async def watching(url: str) -> AsyncIterator[Callable[[], Awaitable[bool]]]:
    """For a server that sessions find by themselves. Yields a check of whether it has been lost since.

    All those of one event loop share a watch.
    """

    async def run(watch: Watch) -> None:
        async with aclosing(watch):
            await watch.run()

    async def was_lost() -> bool:
        await shared.watch.check()
        return is_watchable and shared.watch.losses != losses

    if (key := (asyncio.get_running_loop(), url)) not in _shared:
        watch = Watch(Server(url, use_proxy=False))
        _shared[key] = _Shared(watch, asyncio.create_task(run(watch)))
    shared = _shared[key]
    shared.users += 1
    try:
        await shared.watch.check()
        await shared.watch.check()  # The first may only have connected.
        # A gateway that answers every check with 503 says nothing of the server behind it.
        losses, is_watchable = shared.watch.losses, not shared.watch.is_gone
        yield was_lost
    finally:
        shared.users -= 1
        if not shared.users:
            _shared.pop(key).task.cancel()


class WatchedServer:
    """A server that holds sessions, with the servers that it calls."""

    def __init__(self, url: str, called_urls: Iterable[str] = ()) -> None:
        self.server = Server(url, use_proxy=False)  # A proxy would hide a restart.
        self._called = [Server(each, use_proxy=False) for each in called_urls]
        self.watches = Watches()
        self.ours: list[Server] = []
        """Those that are gym-core's, and so tell of the outages that they wait for."""

    def supervised(self, is_coming_back: Callable[[], bool], called_urls: Iterable[str]) -> Self:
        """This process restarts them all. A verifier may take a dead judge for a 0."""
        self._called = [Server(url, use_proxy=False) for url in called_urls]
        for server in (self.server, *self._called):
            server.is_coming_back = is_coming_back
        return self

    def wait_out_outages(self, waits: Waits) -> None:
        """Once it is open. Until then, a server that cannot be reached more likely has a wrong address."""
        for server in (self.server, *self._called):
            server.waits = waits

    async def watch_called(self) -> None:
        for called in self._called:
            await self.watches.add(called)
            with suppress(Unreachable):
                if OURS_HEADER in (await called.probe("/health")).headers:
                    self.ours.append(called)

    def check(self, task: Task) -> None:
        """Only the server knows its task fields."""

    async def aclose(self) -> None:
        await self.watches.aclose()
        await self.server.aclose()


async def _drop(stream: ByteStream | None) -> None:
    if stream is not None:
        await anyio.aclose_forcefully(stream)
