"""A process that imports the environment once, and forks for each session.

Its one argument is the descriptor on which it takes orders: a number with a socket starts a fork, and the same
number alone ends it.
"""

import faulthandler
import gc
import os
import pickle
import random
import re
import resource
import signal
import socket
import struct
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

import anyio

from gym_adapters import processes, signals
from gym_adapters.tracebacks import USER_ERRORS, describe
from gym_adapters.workers.pool import Backend
from gym_adapters.workers.process import serve_socket
from gym_core import GymError

ORDER = struct.Struct("<Q")
_ROOM_TO_START = 32 << 20  # For the stacks of its threads.
_HAS_THREADS = (
    "The environment starts a thread when it is imported, and an isolated session would not have that thread. "
    "Start it in seed(), or at its first use."
)


def _main(orders: socket.socket) -> None:
    orders.set_inheritable(False)
    try:
        build, memory = pickle.load(sys.stdin.buffer)
        backend = build()
    except GymError as error:
        return orders.sendall(str(error).encode())
    except USER_ERRORS as error:
        return orders.sendall(f"Loading the environment raised {describe(error)}".encode())
    if threading.active_count() > 1:
        return orders.sendall(_HAS_THREADS.encode())
    if memory and memory < (least := _data_bytes() + _ROOM_TO_START):
        said = f"A session needs {least >> 20} MiB before it does anything. Raise the limit on its memory."
        return orders.sendall(said.encode())
    faulthandler.enable()  # A fork that crashes then names the signal and the line.
    generators = [each for each in gc.get_objects() if type(each) is random.Random]
    anyio.run(anyio.sleep, 0)  # Loads the event loop's modules before the first fork.
    of_the_import = processes.children()
    # A command may leave its process group. Through adoption it still ends up here when its session has ended.
    if ends_descendants := not backend.keeps_outside_state:
        backend.leave_children_to_the_template()
        processes.adopt_orphans()
    orders.sendall(b"\0")
    forks: dict[int, int] = {}
    try:
        while (order := socket.recv_fds(orders, ORDER.size, 1))[0]:
            [number], descriptors = ORDER.unpack(order[0]), order[1]
            if not descriptors:
                if number in forks:
                    _end(forks.pop(number))
                    if ends_descendants:
                        processes.end_children(but_not={*forks.values(), *of_the_import})
                continue
            with suppress(OSError):  # With no room for another process, only that session is lost.
                if not (pid := os.fork()):
                    _run_fork(backend, orders, descriptors[0], memory, generators)
                forks[number] = pid
            os.close(descriptors[0])
    finally:
        for pid in forks.values():
            _end(pid)
        if ends_descendants:
            processes.end_children(but_not=())
    return None


def _data_bytes() -> int:
    """What `RLIMIT_DATA` counts, where the system tells."""
    with suppress(OSError):
        if found := re.search(r"VmData:\s*(\d+) kB", Path("/proc/self/status").read_text()):
            return int(found[1]) << 10
    return 0


def _end(pid: int) -> None:
    """Until it is waited for, its id cannot be anyone else's."""
    os.kill(pid, signal.SIGKILL)
    with suppress(OSError):
        os.killpg(pid, signal.SIGKILL)
    os.waitpid(pid, 0)


def _reseed(generators: list[random.Random]) -> None:
    """Or every session would draw the same numbers."""
    for generator in generators:
        generator.seed()
    for name in ("numpy.random", "torch"):
        if name in sys.modules:
            sys.modules[name].seed()


def _run_fork(
    backend: Backend, orders: socket.socket, descriptor: int, memory: int, generators: list[random.Random]
) -> NoReturn:
    try:
        orders.close()
        os.setsid()
        signals.die_of_interrupts()
        processes.adopt_orphans()  # While it lives, the end of another session leaves its daemons alone.
        _reseed(generators)
        with suppress(OSError):
            Path("/proc/self/oom_score_adj").write_text("1000")  # When memory runs out, Linux takes this first.
        if memory:
            resource.setrlimit(resource.RLIMIT_DATA, (memory, memory))
        anyio.run(serve_socket, descriptor, backend)
    finally:
        os._exit(1)


if __name__ == "__main__":
    _main(socket.socket(fileno=int(sys.argv[1])))
