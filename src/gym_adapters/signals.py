"""Noticing SIGINT and SIGTERM in someone else's program, and keeping them apart from those of forked children.

Such a signal may have killed the children of a running step too, so what that step returns cannot be believed.
The program's own handlers stay in charge. With none, the signal ends the process, and nothing false is saved.
"""

import os
import signal
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from types import FrameType
from typing import Any

STOPS = (signal.SIGINT, signal.SIGTERM)

in_step: ContextVar[Any] = ContextVar("in_step", default=None)
"""Set while a user's step runs."""


class _Counting:
    """Stands in front of the program's handler."""

    def __init__(self, handler: Callable[[int, FrameType | None], object]) -> None:
        self.handler = handler

    def __call__(self, number: int, frame: FrameType | None) -> object:
        _process.count += 1
        return self.handler(number, frame)


class _Process:
    count = 0
    watchers = 0
    wakeups: socket.socket | None = None
    has_only_our_handlers = False
    forking = threading.local()


_process = _Process()


def count() -> int:
    """A number that has risen if there was a signal since it was last asked for."""
    if wakeups := _process.wakeups:
        with suppress(OSError):
            if not set(wakeups.recv(4096)).isdisjoint(STOPS):
                _process.count += 1
    return _process.count


def begin_counting() -> int:
    """Like `count`, and it takes in any handler that the program has installed meanwhile."""
    if _process.watchers and _is_main_thread():
        for number in STOPS:
            handler = signal.getsignal(number)
            if callable(handler) and not isinstance(handler, _Counting):
                signal.signal(number, _Counting(handler))
    return count()


def is_counting_interrupts() -> bool:
    """Whether a Ctrl-C cannot raise on this thread without `count` showing it."""
    return not _is_main_thread() or signal.getsignal(signal.SIGINT) is not signal.default_int_handler


@contextmanager
def watching() -> Iterator[None]:
    _process.watchers += 1
    try:
        begin_counting()
        yield
    finally:
        _process.watchers -= 1
        if not _process.watchers and _is_main_thread():
            for number in STOPS:
                if isinstance(counting := signal.getsignal(number), _Counting):
                    signal.signal(number, counting.handler)


@contextmanager
def watching_for_another_thread() -> Iterator[None]:
    """Python runs a handler only after a long call in C, such as a training step. Its descriptor tells at once."""
    reader, writer = socket.socketpair()
    with watching(), reader, writer:
        reader.setblocking(False)
        writer.setblocking(False)
        if _is_main_thread():
            earlier = signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False)
            if earlier == -1:
                _process.wakeups = reader
            else:
                signal.set_wakeup_fd(earlier)  # An event loop, or another Rollouts, depends on it.
        try:
            yield
        finally:
            if _process.wakeups is reader:
                _process.wakeups = None
                if (now := signal.set_wakeup_fd(-1)) != writer.fileno():
                    signal.set_wakeup_fd(now)


def keep_handlers_from_forks() -> None:
    """For a program whose handlers stop a run: no forked child is to have them."""
    _process.has_only_our_handlers = True


def die_of_interrupts() -> None:
    """Make SIGINT end this process at once. asyncio would only cancel its tasks, and wait for shielded ones."""
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, _die)  # With `SIG_DFL`, a step's forked child would get no KeyboardInterrupt.


def _die(number: int, frame: FrameType | None) -> None:
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _before_fork() -> None:
    """A signal to the child must wait until the child has let go of the parent's handlers."""
    _process.forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOPS)


def _after_fork() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _process.forking.mask)


def _in_forked_child() -> None:
    is_ours = _process.has_only_our_handlers or in_step.get() is not None
    if is_ours or _process.wakeups:
        signal.set_wakeup_fd(-1)  # Or the parent would take the child's signals for its own.
    _process.wakeups = None
    if is_ours and callable(signal.getsignal(signal.SIGINT)):
        signal.signal(signal.SIGINT, signal.default_int_handler)
    if is_ours and callable(signal.getsignal(signal.SIGTERM)):
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
    _after_fork()


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_forked_child)
