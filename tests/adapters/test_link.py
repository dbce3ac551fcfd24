"""The worker protocol between two ends in one process."""

import socket
import subprocess
import sys
import threading
from contextlib import asynccontextmanager

import pytest

from gym_adapters.tasks import background_tasks
from gym_adapters.workers.link import Link
from gym_adapters.workers.sockets import SocketStream

pytestmark = pytest.mark.anyio


class Root:
    def echo(self, value):
        return value

    def lock(self):
        return threading.Lock()


@asynccontextmanager
async def far_root():
    near, far = [await SocketStream.of(end) for end in socket.socketpair()]
    async with near, far, background_tasks() as tasks:
        link = Link(near)
        tasks.start_soon(link.run)
        tasks.start_soon(Link(far, Root()).run)
        yield link.other


async def test_what_cannot_be_sent_fails_only_its_own_call_of_a_batch():
    async with far_root() as root:
        first, bad_argument, bad_result, last = root.echo(1), root.echo(threading.Lock()), root.lock(), root.echo(2)
        assert (await first, await last) == (1, 2)
        with pytest.raises(TypeError, match="cannot pickle"):
            await bad_argument
        with pytest.raises(RuntimeError, match="result cannot be sent"):
            await bad_result


FORK_AND_DIE = """
import os, socket, sys
import anyio
from gym_adapters.workers.link import keep_from_forks
from gym_adapters.workers.sockets import SocketStream

async def main():
    keep_from_forks(end := socket.socket(fileno=int(sys.argv[1])))
    async with await SocketStream.of(end):
        if os.fork() == 0:
            sys.stdin.read()
        os._exit(0)

anyio.run(main, backend_options={"use_uvloop": sys.argv[2] == "uvloop"})
"""


@pytest.mark.parametrize("loop", ["asyncio", "uvloop"])
def test_a_forked_child_does_not_keep_its_parent_s_link_open(loop):
    pytest.importorskip(loop)
    ours, theirs = socket.socketpair()
    command = [sys.executable, "-c", FORK_AND_DIE, str(theirs.fileno()), loop]
    with ours, subprocess.Popen(command, pass_fds=[theirs.fileno()], stdin=subprocess.PIPE) as parent:
        theirs.close()
        assert parent.wait() == 0
        ours.settimeout(10)
        assert ours.recv(1) == b""
