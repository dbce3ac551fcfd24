"""The worker protocol between two ends in one process."""

import random
import socket
import subprocess
import sys
import threading
import weakref
from contextlib import asynccontextmanager
from types import SimpleNamespace

import anyio
import pytest

from gym_adapters.storage.database import Database
from gym_adapters.storage.store import Store
from gym_adapters.tasks import SharedWork, background_tasks
from gym_adapters.workers.link import Link
from gym_adapters.workers.sockets import SocketStream
from gym_core import Put, StorageError, WorkerLostError
from support.in_process import until

pytestmark = pytest.mark.anyio


class Root:
    def __init__(self):
        self.commit = SharedWork()

    def echo(self, value):
        return value

    def lock(self):
        return threading.Lock()

    def write(self):
        return self.commit


@pytest.fixture(params=["asyncio", "uvloop"])
def anyio_backend(request):
    pytest.importorskip(request.param)
    return "asyncio", {"use_uvloop": request.param == "uvloop"}


@asynccontextmanager
async def far_root(root=None):
    near, far = [await SocketStream.of(end) for end in socket.socketpair()]
    async with near, far, background_tasks() as tasks:
        link = Link(near)
        tasks.start_soon(link.run)
        tasks.start_soon(Link(far, root or Root()).run)
        yield link.other


async def test_what_cannot_be_sent_fails_only_its_own_call_of_a_batch():
    async with far_root() as root:
        first, bad_argument, bad_result, last = root.echo(1), root.echo(threading.Lock()), root.lock(), root.echo(2)
        assert (await first, await last) == (1, 2)
        with pytest.raises(TypeError, match="cannot pickle"):
            await bad_argument
        with pytest.raises(RuntimeError, match="result cannot be sent"):
            await bad_result


async def test_calls_larger_than_the_socket_holds_cross_whole_and_in_order():
    values = [random.Random(size).randbytes(size) for size in (3_000_000, 1, 70_000, 5_000_000, 0)]
    async with far_root() as root:
        calls = []
        for value in values:
            calls.append(root.echo(value))
            await anyio.lowlevel.checkpoint()  # So the next goes in a batch of its own, behind unsent bytes.
        assert [await call for call in calls] == values


async def test_no_write_is_answered_before_its_commit_even_if_its_caller_gives_up():
    async with far_root(owner := Root()) as root:
        given_up, awaited = root.write(), root.write()
        with anyio.CancelScope() as scope:
            scope.cancel()
            await given_up
        await root.echo("all before this has arrived")
        await root.echo("and any answer has come back")
        assert not given_up.done.is_set() and not awaited.done.is_set()

        owner.commit.end()
        assert [await given_up.wait(), await awaited, await root.write()] == [None] * 3


async def test_a_journal_answers_writes_over_a_link_and_its_commits_are_then_freed(monkeypatch):
    def write():
        commit = store.write([Put("rollout/a", "head", b"{}")])
        commits.add(commit)
        return commit

    def on_a_full_disk(database, batch):
        raise StorageError("The disk is full.")

    commits = weakref.WeakSet()
    async with Store.open(None) as store, far_root(SimpleNamespace(write=write)) as root:
        await root.write()
        assert await store.read("rollout/a") == {"head": b"{}"}
        assert not commits

        monkeypatch.setattr(Database, "commit", on_a_full_disk)
        for call in [root.write(), root.write()]:
            with pytest.raises(StorageError, match="disk is full"):
                await call


async def test_a_failed_commit_fails_every_write_in_it_and_any_that_comes_late():
    async with far_root(owner := Root()) as root:
        writes = [root.write(), root.write()]
        await root.echo("all before this has arrived")
        owner.commit.end(StorageError("The disk is full."))
        for write in [*writes, root.write()]:
            with pytest.raises(StorageError, match="disk is full"):
                await write


@pytest.mark.parametrize("end_it", [socket.socket.close, lambda end: end.shutdown(socket.SHUT_WR)])
async def test_the_other_side_s_end_fails_a_call_that_it_never_read(end_it):
    ours, theirs = socket.socketpair()
    with theirs:
        async with await SocketStream.of(ours) as stream, background_tasks() as tasks:
            link = Link(stream)
            tasks.start_soon(link.run)
            call = link.other.echo(bytes(5_000_000))
            await anyio.wait_readable(theirs)
            end_it(theirs)
            with pytest.raises(WorkerLostError):
                await call


async def test_all_that_was_sent_before_the_end_is_received_however_late():
    ours, theirs = socket.socketpair()
    sent = random.Random(0).randbytes(2_000_000)
    async with await SocketStream.of(ours) as stream:
        with theirs:
            await anyio.to_thread.run_sync(theirs.sendall, sent)
        await until(lambda: ours.fileno() == -1)  # The stream has seen the end, and has closed its socket.
        assert b"".join([piece async for piece in stream]) == sent
        with pytest.raises(anyio.BrokenResourceError):
            await stream.send(b"too late")


async def test_a_send_waits_behind_a_full_socket_until_the_other_side_ends():
    async def send():
        await stream.send(bytes(5_000_000))
        has_returned.set()

    (ours, theirs), has_returned = socket.socketpair(), anyio.Event()
    with theirs:
        async with await SocketStream.of(ours) as stream, background_tasks() as tasks:
            tasks.start_soon(send)
            await anyio.wait_readable(theirs)
            assert not has_returned.is_set()
            theirs.shutdown(socket.SHUT_WR)
            await has_returned.wait()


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
