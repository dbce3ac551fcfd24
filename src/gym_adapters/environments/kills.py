"""Child processes that something outside has killed, as when memory runs out or a scheduler signals a whole job.

A verifier whose grader was killed returns a false 0. A status names the signal and not its sender, so the functions
that send one are wrapped, and a child that this process has signalled is not counted. Any other kill may still be the
child's own doing. That comes again when the step is run again, and one from outside does not.
"""

import asyncio
import math
import os
import signal
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable
from functools import cache, wraps
from typing import Any

from gym_adapters import processes

AFTER_A_KILL = "Something may have killed a child process of the step, as when memory runs out, so it must run again."

_SENT_TO_JOBS = (signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
# A shell adds 128. Most such codes are also what some program exits with by itself, as git does with 129.
_KILLED = {*(-number for number in _SENT_TO_JOBS), 128 + signal.SIGKILL, 128 + signal.SIGTERM}
_REMEMBERED = 10_000

_signalled: OrderedDict[Hashable, None] = OrderedDict()
_repeated: OrderedDict[Hashable, None] = OrderedDict()


class _Memory:
    kills = 0
    short_at = -math.inf
    """When the count of kills was last found to have risen."""


def is_from_outside(pid: int | None, code: int | None) -> bool:
    return code in _KILLED and pid not in _signalled


def note_own(pid: int) -> None:
    """However this child ends, that is no news to its owner."""
    _remember(_signalled, pid)


def note_started(pid: int) -> None:
    """An earlier process may have had this id."""
    _signalled.pop(pid, None)


def has_memory_run_out(since: float) -> bool:
    """The kernel does not tell whom it has killed, and a child may hide that it was one of its own."""
    if (kills := processes.kills_for_memory()) != _Memory.kills:
        _Memory.kills, _Memory.short_at = kills, time.monotonic()
    return _Memory.short_at >= since


def is_first_in(rollout: Hashable, step_name: str) -> bool:
    """By name and not by place, or a tool that always ends so would have its rollout start over at each call."""
    if (rollout, step_name) in _repeated:
        return False
    _remember(_repeated, (rollout, step_name))
    return True


def _remember(memory: OrderedDict[Hashable, None], key: Hashable) -> None:
    memory[key] = None
    if len(memory) > _REMEMBERED:
        memory.popitem(last=False)


@cache
def watch_kills() -> None:
    _Memory.kills = processes.kills_for_memory()
    for name in ("kill", "killpg"):
        setattr(os, name, _noting_the_id(getattr(os, name)))
    for name in ("kill", "terminate", "send_signal"):  # On uvloop, these do not come to the functions above.
        setattr(asyncio.subprocess.Process, name, _noting_the_child(getattr(asyncio.subprocess.Process, name)))


def _noting_the_id(send: Callable[[int, int], None]) -> Callable[[int, int], None]:
    @wraps(send)
    def noting(pid: int, number: int, /) -> None:
        if number:  # 0 only asks whether it lives.
            note_own(abs(pid))
        send(pid, number)

    return noting


def _noting_the_child(send: Callable[..., None]) -> Callable[..., None]:
    @wraps(send)
    def noting(child: asyncio.subprocess.Process, *args: Any, **options: Any) -> None:
        note_own(child.pid)
        send(child, *args, **options)

    return noting
