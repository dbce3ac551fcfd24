"""Telling how a child process was killed, and whether this process did it. `gym_core.rollout.kills` has the rule.

A status names the signal and not its sender, so the functions that send one are wrapped.
"""

import asyncio
import os
import signal
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from functools import cache, wraps
from typing import Any

from gym_core.rollout.kills import Kill

# A shell adds 128. Some such codes are left out, since programs exit with them by themselves, as git does with 129.
_SENT = (-signal.SIGHUP, -signal.SIGUSR1, -signal.SIGUSR2, 128 + signal.SIGUSR1, 128 + signal.SIGUSR2)
_FORCED = (-signal.SIGKILL, -signal.SIGTERM, -signal.SIGINT, 128 + signal.SIGKILL, 128 + signal.SIGTERM)
_KILLS = dict.fromkeys(_SENT, Kill.SENT) | dict.fromkeys(_FORCED, Kill.FORCED)
_REMEMBERED = 10_000

_own: OrderedDict[int | None, None] = OrderedDict()


def kill_of(pid: int | None, code: int | None) -> Kill | None:
    """None also for a child that this process has signalled."""
    return None if code is None or pid in _own else _KILLS.get(code)


def note_own(pid: int) -> None:
    """However this child ends, that is no news to its owner."""
    _own[pid] = None
    if len(_own) > _REMEMBERED:
        _own.popitem(last=False)


def note_started(pid: int) -> None:
    """An earlier process may have had this id."""
    _own.pop(pid, None)


def wrap_in_os(name: str, wrap: Callable[[Any], Any]) -> None:
    wrapper = wrap(getattr(os, name))
    wrapper.__module__ = "os"  # Where pickle looks for it.
    setattr(os, name, wrapper)


@cache
def watch_kills() -> None:
    for name in ("kill", "killpg"):
        wrap_in_os(name, _noting_the_id)
    for name in ("kill", "terminate", "send_signal"):  # On uvloop, these do not come to the functions above.
        setattr(asyncio.subprocess.Process, name, _noting_the_child(getattr(asyncio.subprocess.Process, name)))


def _note_signal_to(pid: int) -> None:
    """Graders often clear up by killing a child that has ended already, which says nothing of how it did."""
    with suppress(OSError, OverflowError):
        if not hasattr(os, "waitid") or os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is None:
            note_own(pid)


def _noting_the_id(send: Callable[[int, int], None]) -> Callable[[int, int], None]:
    @wraps(send)
    def noting(pid: int, number: int, /) -> None:
        if number:  # 0 only asks whether it lives.
            _note_signal_to(abs(pid))
        send(pid, number)

    return noting


def _noting_the_child(send: Callable[..., None]) -> Callable[..., None]:
    @wraps(send)
    def noting(child: asyncio.subprocess.Process, *args: Any, **options: Any) -> None:
        _note_signal_to(child.pid)
        send(child, *args, **options)

    return noting
