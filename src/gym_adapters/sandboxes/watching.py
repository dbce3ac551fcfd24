"""The processes of a confined command, as the host sees them in the command's own /proc."""

import os
import re
import signal
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from gym_core.sandbox.commands import MIB, CommandLimits, Limit


class ConfinedProcesses:
    def __init__(self, first_pid: int) -> None:
        self.proc = Path(f"/proc/{first_pid}/root/proc")

    def running(self) -> set[int]:
        """Their ids inside. There are none while the command is being set up, or once it has ended."""
        with suppress(OSError):
            if self.proc.stat().st_dev != Path("/proc").stat().st_dev:
                return {int(each.name) for each in self.proc.iterdir() if each.name.isdigit()}
        return set()

    def kill(self, pids: Iterable[int]) -> None:
        """Parents first, so that none goes on after its child. The first process is ours, and reports the rest."""
        for pid in sorted(set(pids) - {1}):
            with suppress(OSError):  # It has ended.
                process = os.open(self.proc / str(pid), os.O_RDONLY)
                try:
                    signal.pidfd_send_signal(process, signal.SIGKILL)
                finally:
                    os.close(process)


class Usage:
    """Without privileges there are no cgroups, so a command's use is looked at many times a second."""

    def __init__(self, first_pid: int, limits: CommandLimits, fresh_room: Callable[[], int]) -> None:
        self._processes = ConfinedProcesses(first_pid)
        self._limits = limits
        self._fresh_room = fresh_room
        self._next_walk = 0.0

    def over_limit(self) -> Limit | None:
        most_bytes = self._limits.memory_mib * MIB
        its_processes = [self._processes.proc / str(pid) for pid in self._processes.running()]
        if len(its_processes) > self._limits.processes:
            return Limit.PROCESSES
        # The first count is quick, but has what forks share once for each of them.
        if all(sum(map(count, its_processes)) > most_bytes for count in (_resident_bytes, _own_share_of_bytes)):
            return Limit.MEMORY
        if (began := time.monotonic()) > self._next_walk:
            if self._fresh_room() > self._limits.disk_mib * MIB:
                return Limit.DISK
            self._next_walk = began + (time.monotonic() - began) * 5  # A large tree takes a fifth of the time at most.
        return None


def _resident_bytes(process: Path) -> int:
    with suppress(OSError, ValueError):
        _, resident, shared, *_ = (process / "statm").read_bytes().split()
        return (int(resident) - int(shared)) * os.sysconf("SC_PAGE_SIZE")
    return 0


def _own_share_of_bytes(process: Path) -> int:
    with suppress(OSError):
        if found := re.search(rb"Pss_Anon: +(\d+) kB", (process / "smaps_rollup").read_bytes()):
            return int(found[1]) * 1024
    return _resident_bytes(process)
