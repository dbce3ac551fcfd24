"""The worker protocol: method calls, in both directions, between two of our own processes.

Arguments and results are pickled, so a link must never reach a process that we did not start. A `ByReference`
object stays where it is, and the other side gets a proxy. Calls start in the order in which they were made.
"""

import inspect
import io
import itertools
import pickle
import struct
import weakref
from collections import deque
from collections.abc import Awaitable, Callable, Generator
from typing import Any

import anyio
from anyio.abc import ByteStream
from anyio.streams.buffered import BufferedByteReceiveStream

from gym_adapters.by_reference import ByReference
from gym_adapters.tasks import Signal, background_tasks
from gym_core import WorkerLostError
from gym_core.rollout.excuses import WorkerGoneError

_LENGTH = struct.Struct("<Q")
_ROOT = 0


class Pending:
    """A call under way. To stop awaiting it cancels the call; to stop in `wait` does not."""

    def __init__(self, cancel: Callable[[], None]) -> None:
        self.done = anyio.Event()
        self.outcome: Any = None
        self._cancel = cancel

    async def wait(self) -> Any:
        await self.done.wait()
        if isinstance(self.outcome, Exception):
            raise self.outcome
        return self.outcome

    def __await__(self) -> Generator[Any, None, Any]:
        try:
            return (yield from self.wait().__await__())
        finally:
            if not self.done.is_set():
                self._cancel()


class Proxy:
    def __init__(self, link: "Link", handle: int) -> None:
        self._link, self._handle = link, handle

    def __getattr__(self, method: str) -> Callable[..., Pending]:
        return lambda *args: self._link.call(self._handle, method, args)


class Link:
    def __init__(self, stream: ByteStream, root: object = None, on_broken: Callable[[], None] | None = None) -> None:
        self.other: Any = Proxy(self, _ROOT)
        """The other side's root."""
        self.proxies = 0
        self.is_broken = False
        self._stream = stream
        self._on_broken = on_broken or self._fail_pending
        self._shared: dict[int, object] = {_ROOT: root}
        self._numbers = itertools.count(1)
        self._pending: dict[int, Pending] = {}
        self._running: dict[int, anyio.CancelScope] = {}
        self._outgoing: deque[bytes] = deque()
        self._released: deque[int] = deque()  # Filled by the garbage collector, on any thread.
        self._queued = Signal()

    def call(self, handle: int, method: str, args: tuple[Any, ...]) -> Pending:
        number = next(self._numbers)
        pending = self._pending[number] = Pending(lambda: self._send("cancel", number))
        self._send("call", number, handle, method, args)
        if self.is_broken:
            self._fail_pending(WorkerGoneError)
        return pending

    async def run(self) -> None:
        """Serve until the other process is gone."""
        incoming = BufferedByteReceiveStream(self._stream)
        try:
            async with background_tasks() as self._tasks:
                self._tasks.start_soon(self._write_queued)
                try:
                    while True:
                        [length] = _LENGTH.unpack(await incoming.receive_exactly(_LENGTH.size))
                        self._take(await incoming.receive_exactly(length))
                except (anyio.IncompleteRead, anyio.BrokenResourceError):
                    self.is_broken = True
                    self._on_broken()
        finally:
            self.is_broken = True
            self._fail_pending()

    def _take(self, frame: bytes) -> None:
        unpickler = _Unpickler(io.BytesIO(frame))
        unpickler.proxy_for = self._proxy_for
        match unpickler.load():
            case ("call", number, handle, method, args):
                try:
                    outcome = getattr(self._shared[handle], method)(*args)
                except Exception as error:
                    outcome = error
                if inspect.isawaitable(outcome):
                    self._running[number] = anyio.CancelScope()
                    self._tasks.start_soon(self._finish, number, outcome)
                else:
                    self._reply(number, outcome)
            case ("reply", number, outcome):
                pending = self._pending.pop(number)
                pending.outcome = outcome
                pending.done.set()
            case ("cancel", number) if number in self._running:
                self._running[number].cancel()
            case ("release", handle):
                del self._shared[handle]

    async def _finish(self, number: int, work: Awaitable[Any]) -> None:
        outcome = None
        with self._running[number]:
            try:
                outcome = await work
            except Exception as error:
                outcome = error
        del self._running[number]
        self._reply(number, outcome)

    def _reply(self, number: int, outcome: Any) -> None:
        if isinstance(outcome, Exception) and not type(outcome).__module__.startswith(("gym_", "builtins")):
            outcome = RuntimeError(f"{type(outcome).__name__}: {outcome}")  # Its class may not load over there.
        self._send("reply", number, outcome)

    def _send(self, *message: Any) -> None:
        buffer = io.BytesIO()
        pickler = _Pickler(buffer)
        pickler.share = self._share
        pickler.dump(message)
        if not self.is_broken:
            self._outgoing += (_LENGTH.pack(buffer.tell()), buffer.getvalue())
            self._queued.notify()

    async def _write_queued(self) -> None:
        while True:
            await self._queued.until(lambda: self._outgoing)
            while self._released:
                self.proxies -= 1
                self._send("release", self._released.popleft())
            frames, self._outgoing = self._outgoing, deque()
            try:
                await self._stream.send(b"".join(frames))
            except anyio.BrokenResourceError:
                return

    def _share(self, value: ByReference) -> int:
        self._shared[handle := next(self._numbers)] = value
        return handle

    def _proxy_for(self, handle: int) -> Proxy:
        self.proxies += 1
        weakref.finalize(proxy := Proxy(self, handle), self._released.append, handle)
        return proxy

    def _fail_pending(self, error: type[WorkerLostError] = WorkerLostError) -> None:
        while self._pending:
            _, pending = self._pending.popitem()
            pending.outcome = error("The worker process that held this has died. Try again.")
            pending.done.set()


class _Pickler(pickle.Pickler):
    share: Callable[[ByReference], int]

    def persistent_id(self, value: object) -> int | None:
        return self.share(value) if isinstance(value, ByReference) else None


class _Unpickler(pickle.Unpickler):
    proxy_for: Callable[[int], Proxy]

    def persistent_load(self, handle: int) -> Proxy:
        return self.proxy_for(handle)
