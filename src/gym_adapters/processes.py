"""Finding and ending what is left of a dead session's processes. It needs Linux's /proc, and does nothing without."""

import atexit
import ctypes
import hashlib
import logging
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from functools import cache
from operator import methodcaller
from pathlib import Path
from typing import Any

_log = logging.getLogger(__name__)

MARK = "GYM_SESSION_PROCESS"
"""The variable by which a session's descendants are known, however they have detached. Empty, it exempts them."""

_PROC = Path("/proc")
_PR_SET_CHILD_SUBREAPER = 36
_SECONDS_TO_DIE = 5.0
_SECONDS_TO_REAP = 1.0


@cache
def mark_for(environment: str, pid: int) -> str:
    """For the sessions of this environment in that process, which is this one. A child's number follows it.

    A file of that name stays behind only if the process is killed. What a run leaves on purpose is left alone.
    """
    mark = f"{_family(environment)}{pid}-{_started_at(pid)}-"
    with suppress(OSError):
        file = Path(tempfile.gettempdir(), mark)
        file.touch(exist_ok=False)
        atexit.register(_remove_at_exit, file, pid)
    return mark


def end_marked(mark: str, variable: str = MARK) -> list[int]:
    return _end_all(lambda found: found == mark, variable)


def end_those_of_dead_runs(environment: str) -> None:
    family = _family(environment)
    for file in Path(tempfile.gettempdir()).glob(f"{family}*-*-"):
        pid, started_at, *_ = file.name.removeprefix(family).split("-")
        if pid.isdigit() and _started_at(int(pid)) != started_at:
            if ended := _end_all(methodcaller("startswith", file.name)):
                _log.warning("A killed run of %s had left processes, which are now ended: %s.", environment, ended)
            with suppress(OSError):
                file.unlink()


def _remove_at_exit(file: Path, pid: int) -> None:
    if os.getpid() == pid:  # Not in a forked child.
        file.unlink(missing_ok=True)


def adopt_orphans() -> None:
    """From now on, a descendant whose parent has ended becomes a child of this process."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def children() -> list[int]:
    parent = str(os.getpid())
    return [pid for pid in _pids() if _status(pid)[1:2] == [parent]]


def is_stopped(pid: int) -> bool:
    """By a signal, such as SIGSTOP. False where the system does not tell."""
    return _status(pid)[:1] == ["T"]


def end_children(*, but_not: Collection[int]) -> None:
    """For a process that adopts orphans: each one that is killed hands it the next generation."""
    while found := [pid for pid in children() if pid not in but_not]:
        for pid in found:
            try:
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)
            except OSError:  # It runs as another user.
                but_not = [*but_not, pid]


def _end_all(matches: Callable[[str], bool], variable: str = MARK) -> list[int]:
    """Until none is left, since one may have forked meanwhile."""
    deadline = time.monotonic() + _SECONDS_TO_DIE
    ended = set()
    while (found := [pid for pid, mark in _marks(variable) if matches(mark)]) and time.monotonic() < deadline:
        ended.update(found)
        for pid in found:
            with suppress(OSError):
                os.kill(pid, signal.SIGKILL)
    return sorted(ended)


def kills_for_memory() -> int:
    """How many processes the kernel has killed for lack of memory. It does not tell which."""
    with suppress(OSError):
        if found := re.search(rb"oom_kill (\d+)", (_PROC / "vmstat").read_bytes()):
            return int(found[1])
    return 0


def _family(environment: str) -> str:
    """A process id means something only on its machine and in its namespace."""
    namespace = ""
    with suppress(OSError):
        namespace = str((_PROC / "self/ns/pid").readlink())
    family = ascii((environment, socket.gethostname(), namespace, os.getuid()))
    return f"gym-core-{hashlib.sha256(family.encode()).hexdigest()[:16]}-"


def _pids() -> list[int]:
    with suppress(OSError):
        return [int(each.name) for each in os.scandir(_PROC) if each.name.isdigit() and int(each.name) != os.getpid()]
    return []


def _marks(name: str) -> Iterator[tuple[int, str]]:
    prefix = f"{name}=".encode()
    for pid in _pids():
        with suppress(OSError):
            for variable in (_PROC / f"{pid}/environ").read_bytes().split(b"\0"):
                if variable.startswith(prefix):
                    yield pid, variable.removeprefix(prefix).decode(errors="replace")


def _status(pid: int) -> list[str]:
    """The fields of `stat` from the state on. The name before them may hold anything."""
    with suppress(OSError):
        return (_PROC / f"{pid}/stat").read_bytes().rpartition(b")")[2].decode().split()
    return []


def _started_at(pid: int) -> str:
    """Tells a live process from a dead one, and from a later one with its id."""
    status = _status(pid)
    return status[19] if status and status[0] != "Z" else ""


def wait_after_killing(process: "subprocess.Popen[Any]") -> None:
    """Not for long: one that waits for a dead file server outlasts its kill."""
    with suppress(subprocess.TimeoutExpired):
        process.wait(_SECONDS_TO_REAP)
