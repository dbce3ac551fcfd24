"""A process that imports the environment once, and forks for each session. It has no thread, so forking is safe.

Its one argument is the descriptor on which it takes orders: a number with a socket starts a fork, and the same
number alone ends it.
"""

import os
import pickle
import resource
import signal
import socket
import struct
import sys
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

import anyio
from anyio.abc import UNIXSocketStream

from gym_adapters.workers.pool import Backend
from gym_adapters.workers.process import serve
from gym_core import GymError

ORDER = struct.Struct("<Q")


def _main(orders: socket.socket) -> None:
    orders.set_inheritable(False)
    try:
        build, memory = pickle.load(sys.stdin.buffer)
        backend = build()
    except GymError as error:
        return orders.sendall(str(error).encode())
    anyio.run(anyio.sleep, 0)  # Loads the event loop's modules before the first fork.
    orders.sendall(b"\0")
    forks: dict[int, int] = {}
    try:
        while (order := socket.recv_fds(orders, ORDER.size, 1))[0]:
            [number], descriptors = ORDER.unpack(order[0]), order[1]
            if not descriptors:
                _end(forks.pop(number))
            elif pid := os.fork():
                forks[number] = pid
                os.close(descriptors[0])
            else:
                orders.close()
                _run_fork(backend, descriptors[0], memory)
    finally:
        for pid in forks.values():
            _end(pid)
    return None


def _end(pid: int) -> None:
    """Until it is waited for, its id cannot be anyone else's."""
    os.kill(pid, signal.SIGKILL)
    with suppress(OSError):
        os.killpg(pid, signal.SIGKILL)
    os.waitpid(pid, 0)


def _run_fork(backend: Backend, descriptor: int, memory: int) -> NoReturn:
    async def serve_one() -> None:
        await serve(await UNIXSocketStream.from_socket(socket.socket(fileno=descriptor)), backend)

    try:
        os.setsid()
        os.set_inheritable(descriptor, False)
        with suppress(OSError):
            Path("/proc/self/oom_score_adj").write_text("1000")  # When memory runs out, Linux takes this first.
        if memory:
            resource.setrlimit(resource.RLIMIT_DATA, (memory, memory))
        anyio.run(serve_one)
    finally:
        os._exit(1)


if __name__ == "__main__":
    _main(socket.socket(fileno=int(sys.argv[1])))
