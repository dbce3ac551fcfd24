"""What is replaced, in the whole process, for the length of one schedule: clock, ids, threads, network and disk."""

import gc
import logging
import os
import secrets
import tempfile
import time
import uuid
from collections.abc import Callable, Generator
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from types import SimpleNamespace, coroutine
from typing import Any

from anyio._backends import _asyncio as anyio_backend

from gym_adapters import http, processes, stages, threads, timeouts
from gym_adapters.engines import outages, tokenizer_format
from gym_adapters.simulation.network import Network
from gym_adapters.simulation.observer import current_observer
from gym_adapters.simulation.world import Numbered, World, current_party
from gym_adapters.storage import files, store
from gym_adapters.storage.database import Database
from gym_core.records import Batch

with suppress(ImportError):  # Its import draws an id, which would change the first schedule of a process.
    import opentelemetry.context  # noqa: F401


class Disk:
    """Storage from which a kill takes the unsynced writes.

    A journal is the real `Database`, in memory. SQLite is trusted, so a commit lasts once its thread has run, and all
    that is still queued dies with the process. Checkpoints are real files, and a kill empties those never synced.
    """

    def __init__(self, stack: ExitStack) -> None:
        memory = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None  # A real disk triples a schedule's cost.
        self.root = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=memory)))
        self._stack = stack
        self._journals: dict[Path, Database] = {}
        self._synced_inodes: set[int] = set()

    def open(self, path: Path) -> "_OpenJournal":
        if path not in self._journals:
            self._journals[path] = self._stack.enter_context(closing(Database(None)))
        return _OpenJournal(self._journals[path], path)

    def fsync(self, descriptor: int) -> None:
        self._synced_inodes.add(os.fstat(descriptor).st_ino)

    def lose_unsynced(self) -> None:
        for path in self.root.rglob("*"):
            if path.is_file() and path.stat().st_ino not in self._synced_inodes:
                os.truncate(path, 0)


class _OpenJournal:
    def __init__(self, database: Database, path: Path) -> None:
        self._database, self.path = database, path
        self.close = lambda: None  # The records stay for the next life of their owner.

    def commit(self, batch: Batch) -> None:
        current_observer.get().commits(batch, self._database)
        self._database.commit(batch)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._database, name)


class _NumberedScope(Numbered, anyio_backend.CancelScope): ...


async def _at_once(function: Callable[..., Any], *args: Any) -> Any:
    return function(*args)


@coroutine
def _no_stage() -> Generator[None, None, None]:
    yield from ()


def install(stack: ExitStack, world: World, network: Network, disk: Disk, *, has_stages: bool) -> None:
    """Closing `stack` puts everything back."""
    replacements: list[tuple[object, str, object]] = [
        (time, "time", lambda: 1e6 + world.time() + current_party.get().clock_skew),
        (time, "monotonic", world.time),
        (timeouts, "monotonic", world.time),
        (uuid, "uuid4", lambda: uuid.UUID(int=world.rng.getrandbits(128))),
        (secrets, "token_hex", lambda size: world.rng.randbytes(size).hex()),
        (secrets, "randbits", world.rng.getrandbits),
        (http, "_jitter", world.rng),
        (outages, "_jitter", world.rng),
        (anyio_backend, "CancelScope", _NumberedScope),
        (threads, "_ours", SimpleNamespace(run=world.in_thread)),
        (threads, "_users", SimpleNamespace(run=world.in_thread)),
        (http, "HttpxConnections", lambda *args, **options: network),
        (http, "DirectConnections", lambda *args, **options: network),
        (outages, "policy_server_of", lambda engine: True),  # The engines count as servers, which can hang,
        (outages, "_FAILURES_BEFORE_ANY_ANSWER", 0),  # and as ones that are known to be set up rightly.
        (store, "Database", disk.open),
        (os, "fsync", disk.fsync),
        (processes, "end_those_of_dead_runs", lambda name: None),
        # The rest only saves time.
        (tokenizer_format, "in_thread", _at_once),
        (store.Store, "publish", lambda store, status: _at_once(bool)),
        (files, "_sync", lambda folder: None),
        (logging.Logger, "isEnabledFor", lambda logger, level: False),
    ]
    if not has_stages:  # Its callers hold the function itself.
        replacements.append((stages.next_stage, "__code__", _no_stage.__code__))
    for owner, name, replacement in replacements:
        stack.callback(setattr, owner, name, getattr(owner, name))
        setattr(owner, name, replacement)
    if gc.isenabled():  # A collection runs the cleanups of abandoned generators, at no repeatable moment.
        stack.callback(gc.enable)
        gc.disable()
