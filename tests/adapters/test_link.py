"""The worker protocol between two ends in one process."""

import socket
import threading
from contextlib import asynccontextmanager

import pytest
from anyio.abc import UNIXSocketStream

from gym_adapters.tasks import background_tasks
from gym_adapters.workers.link import Link

pytestmark = pytest.mark.anyio


class Root:
    def echo(self, value):
        return value

    def lock(self):
        return threading.Lock()


@asynccontextmanager
async def far_root():
    near, far = [await UNIXSocketStream.from_socket(end) for end in socket.socketpair()]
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
