"""Which signals end a command's processes, whatever their parents make of that.

From Linux 6.15, a pidfd tells anyone how its process ended. On an older kernel nothing is seen here.
"""

import fcntl
import os
import struct
from contextlib import suppress
from pathlib import Path

from gym_adapters.sandboxes.watching import ConfinedProcesses

_NS_GET_PID_FROM_PIDNS = 0x8004B706
_PIDFD_GET_INFO = 0xC040FF0B
_PIDFD_INFO_EXIT = 8
_INFO = struct.Struct("=Q52xi")  # What is asked for or given, and the status as `wait` has it.
_MOST_WATCHED = 32  # Each takes a file descriptor.


class Endings:
    def __init__(self, first_pid: int) -> None:
        self._first_pid = first_pid
        self._processes = ConfinedProcesses(first_pid)
        self._watched: dict[int, int] = {}
        self._signals: set[int] = set()

    def look(self) -> None:
        signals = self._take_ended()
        running = self._processes.running()
        if running:  # Otherwise the command is over, and the kernel is killing what it has left.
            self._signals |= signals
        room = _MOST_WATCHED - len(self._watched)
        for pid in sorted(running - self._watched.keys())[:room]:
            with suppress(OSError):  # It has ended, or the kernel is too old.
                self._watched[pid] = os.pidfd_open(self._on_the_host(pid))

    def signals(self, *, left_processes: bool) -> frozenset[int]:
        """Once the command is over. What it has left was killed by us."""
        return frozenset(self._signals if left_processes else self._signals | self._take_ended())

    def close(self) -> None:
        while self._watched:
            os.close(self._watched.popitem()[1])

    def _on_the_host(self, pid: int) -> int:
        with Path(f"/proc/{self._first_pid}/ns/pid").open("rb") as namespace:
            return fcntl.ioctl(namespace, _NS_GET_PID_FROM_PIDNS, pid)

    def _take_ended(self) -> set[int]:
        signals = set()
        for pid, pidfd in list(self._watched.items()):
            try:
                given, status = _INFO.unpack(fcntl.ioctl(pidfd, _PIDFD_GET_INFO, _INFO.pack(_PIDFD_INFO_EXIT, 0)))
            except OSError:  # The kernel does not keep it.
                status = 0
            else:
                if not given & _PIDFD_INFO_EXIT:
                    continue
            os.close(self._watched.pop(pid))
            if os.WIFSIGNALED(status):
                signals.add(os.WTERMSIG(status))
        return signals
