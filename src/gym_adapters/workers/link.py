"""The worker protocol: method calls, in both directions, between two of our own processes.

Arguments and results are pickled, so a link must never reach a process that we did not start. A `ByReference`
argument or result stays where it is, and the other side gets a proxy. Calls start in the order in which they were made.

Messages travel in batches: all that are made before the next send go in one pickle, so an argument must not be changed
after its call. A journal's owner takes several messages for each step of every worker, so only a call that
really has to wait gets a task.
"""

import asyncio
import inspect
import itertools
import logging
import os
import pickle
import socket
import struct
import weakref
from collections import deque
from collections.abc import Awaitable, Callable, Generator
from functools import partial
from typing import Any, NamedTuple

import anyio
from anyio.abc import ByteStream

from gym_adapters.by_reference import ByReference
from gym_adapters.stages import next_stage, while_the_loop_is_busy
from gym_adapters.tasks import DONE, SharedWork, Signal, background_tasks, is_stray_cancel
from gym_core import GymError, WorkerLostError
from gym_core.rollout.excuses import WorkerGoneError

_log = logging.getLogger(__name__)

_LENGTH = struct.Struct("<Q")
_ROOT = 0

_STRAY_CANCEL = (
    "A worker's task was cancelled from outside gym-core. Look in the environment and the agent for `task.cancel()`, "
    "or for an await of a cancelled task. What was saved is safe."
)

_sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def keep_from_forks(end: socket.socket) -> None:
    """A child that held one end of a link, such as a tool's or a data loader's, would hide its parent's death."""
    end.set_inheritable(False)
    _sockets.add(end)


def _close_in_a_fork() -> None:
    for end in list(_sockets):
        if (descriptor := end.detach()) >= 0:  # `close` would leave it open while uvloop refers to it.
            os.close(descriptor)


os.register_at_fork(after_in_child=_close_in_a_fork)


_Message = tuple[Any, ...]
"""Its kind, its number, and what that kind has."""


class _Reference(NamedTuple):
    handle: int


class Pending:
    """A call under way. To stop awaiting it cancels the call; to stop in `wait` does not."""

    def __init__(self, cancel: Callable[[], None]) -> None:
        self.done = asyncio.Event()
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
    def __init__(
        self,
        stream: ByteStream,
        root: object = None,
        on_broken: Callable[[], None] | None = None,
        *,
        gathers: bool = False,
    ) -> None:
        """With `gathers`, a batch waits a little for more messages while this process has other work ready."""
        self.other: Any = Proxy(self, _ROOT)
        """The other side's root."""
        self.proxies = 0
        self.reads = 0
        """It grows whenever the other side is heard from."""
        self.is_broken = False
        self._gathers = gathers
        self._stream = stream
        self._on_broken = on_broken or self._fail_pending
        self._shared: dict[int, object] = {_ROOT: root}
        self._numbers = itertools.count(1)
        self._pending: dict[int, Pending] = {}
        self._running: dict[int, anyio.CancelScope] = {}
        self._sharing: dict[SharedWork, list[int]] = {}
        """The calls that wait for one and the same thing, such as a commit."""
        self._outgoing: list[_Message] = []
        self._done: list[int] = []
        """Calls that have returned nothing. One message answers them all, after the batch's others."""
        self._released: deque[int] = deque()  # Filled by the garbage collector, on any thread.
        self._queued = Signal()

    def call(self, handle: int, method: str, args: tuple[Any, ...]) -> Pending:
        number = next(self._numbers)
        self._send("call", number, handle, method, tuple(map(self._to_send, args)))
        pending = self._pending[number] = Pending(lambda: self._send("cancel", number))
        if self.is_broken:
            self._fail_pending(WorkerGoneError)
        return pending

    async def run(self) -> None:
        """Serve until the other process is gone."""
        incoming = bytearray()
        try:
            async with background_tasks() as self._tasks:
                self._tasks.start_soon(self._write_queued)
                try:
                    while True:
                        incoming += await self._stream.receive()
                        self.reads += 1
                        self._take_whole_batches(incoming)
                except (anyio.EndOfStream, anyio.BrokenResourceError):
                    self._break()
        finally:
            self.is_broken = True
            self._fail_pending()

    def _take_whole_batches(self, incoming: bytearray) -> None:
        taken = 0
        while (start := taken + _LENGTH.size) <= len(incoming):
            end = start + _LENGTH.unpack_from(incoming, taken)[0]
            if end > len(incoming):
                break
            for message in pickle.loads(memoryview(incoming)[start:end]):
                if message[0] == "call":
                    self._begin(message)
                else:
                    self._take(*message)
            taken = end
        del incoming[:taken]
        if self._done:
            self._queued.notify()

    def _take(self, kind: str, number: int, *rest: Any) -> None:
        if kind == "reply":
            self._settle(number, self._received(rest[0]))
        elif kind == "done":
            for each in (number, *rest):
                self._settle(each, None)
        elif kind == "release":
            del self._shared[number]
        elif number in self._running:
            self._running[number].cancel()

    def _settle(self, number: int, outcome: Any) -> None:
        if pending := self._pending.pop(number, None):  # Otherwise a failed send has just broken the link.
            pending.outcome = outcome
            pending.done.set()

    def _begin(self, call: _Message) -> None:
        _, number, handle, method, args = call
        try:
            if _Reference in map(type, args):
                args = map(self._received, args)
            outcome = getattr(self._shared[handle], method)(*args)
        except Exception as error:
            outcome = error
        if outcome is None or outcome is DONE:
            self._done.append(number)
        elif isinstance(outcome, SharedWork) and not outcome.done.is_set():
            if outcome not in self._sharing:
                self._sharing[outcome] = []
                outcome.listeners.append(partial(self._answer_those_sharing, outcome))
            self._sharing[outcome].append(number)
        elif inspect.isawaitable(outcome):
            self._running[number] = anyio.CancelScope()
            self._tasks.start_soon(self._finish, number, outcome)
        else:
            self._answer([number], outcome)

    def _answer_those_sharing(self, work: SharedWork) -> None:
        self._answer(self._sharing.pop(work), work.error)

    async def _finish(self, number: int, work: Awaitable[Any]) -> None:
        outcome = None
        with self._running[number]:
            try:
                outcome = await work
            except Exception as error:
                outcome = error
            except anyio.get_cancelled_exc_class():
                if not is_stray_cancel():
                    raise
                outcome = GymError(_STRAY_CANCEL)
        del self._running[number]
        self._answer([number], outcome)

    def _answer(self, numbers: list[int], outcome: Any) -> None:
        if outcome is None:
            self._done += numbers
            self._queued.notify()
            return
        if isinstance(outcome, Exception) and not type(outcome).__module__.startswith(("gym_", "builtins")):
            outcome = RuntimeError(f"{type(outcome).__name__}: {outcome}")  # Its class may not load over there.
        for number in numbers:
            self._send("reply", number, self._to_send(outcome))

    def _send(self, *message: Any) -> None:
        if not self.is_broken:
            self._outgoing.append(message)
            self._queued.notify()

    async def _write_queued(self) -> None:
        while True:
            await self._queued.until(lambda: self._outgoing or self._done)
            if self._gathers:
                await next_stage()  # The stock loop begins a step two stages after the last one's end. Send both.
                await while_the_loop_is_busy()
            if self._done:
                self._send("done", *self._done)
                self._done = []
            while self._released:
                self.proxies -= 1
                self._send("release", self._released.popleft())
            try:
                await self._stream.send(self._next_batch())
            except anyio.BrokenResourceError:
                self._break()
                return

    def _next_batch(self) -> bytes:
        messages, self._outgoing = self._outgoing, []
        try:
            batch = pickle.dumps(messages)
        except Exception:  # Any object's own pickling code may raise anything.
            batch = pickle.dumps(list(filter(self._can_be_sent, messages)))
        return _LENGTH.pack(len(batch)) + batch

    def _can_be_sent(self, message: _Message) -> bool:
        """If not, only its own call fails."""
        try:
            pickle.dumps(message)
        except Exception as error:
            if message[0] == "call":
                _log.warning("A call of %s cannot be sent: %s", message[3], error)  # Nobody may be awaiting it.
                self._settle(message[1], error)
            else:
                self._answer([message[1]], RuntimeError(f"Its result cannot be sent to another process: {error}"))
            return False
        return True

    def _break(self) -> None:
        self.is_broken = True
        self._tasks.cancel_scope.cancel()
        self._on_broken()

    def _to_send(self, value: Any) -> Any:
        if not isinstance(value, ByReference):
            return value
        self._shared[handle := next(self._numbers)] = value
        return _Reference(handle)

    def _received(self, value: Any) -> Any:
        if type(value) is not _Reference:
            return value
        self.proxies += 1
        weakref.finalize(proxy := Proxy(self, value.handle), self._released.append, value.handle)
        return proxy

    def _fail_pending(self, error: type[WorkerLostError] = WorkerLostError) -> None:
        while self._pending:
            _, pending = self._pending.popitem()
            pending.outcome = error("The worker process that held this has died. Try again.")
            pending.done.set()
