"""The journal for async code. Writes that arrive together share one commit and one sync."""

import asyncio
import os
import socket
import time
import uuid
from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import anyio

from gym_adapters.stages import while_the_loop_is_busy
from gym_adapters.storage.checkpoints import check_is_no_copy
from gym_adapters.storage.database import Database
from gym_adapters.storage.files import reporting
from gym_adapters.storage.layout import DamagedJournalError
from gym_adapters.storage.status import remove_status, write_status
from gym_adapters.tasks import SharedWork, background_tasks
from gym_adapters.threads import in_thread
from gym_core import StorageError
from gym_core.records import Batch, Change, Place
from gym_core.rollout import binding
from gym_core.rollout.binding import Binding

_T = TypeVar("_T")

_PAGE = 256
_CLOSED = "The journal is closed."


class PendingWrite(SharedWork):
    """One trip to the database: the writes, then the reads. It ends once they and all earlier ones are durable."""

    def __init__(self) -> None:
        super().__init__()
        self.batch = Batch()
        self.reads: list[Callable[[], Any]] = []
        self.answers: list[Any] = []


class Store:
    def __init__(self, database: Database) -> None:
        self.error: StorageError | None = None
        """After one failure nothing more is written: a later change must never outlive an earlier one."""
        self._database, self._opened_at = database, time.time()
        self._next = PendingWrite()
        self._wanted = asyncio.Event()
        self._copying = anyio.Lock(fast_acquire=True)

    @property
    def path(self) -> Path | None:
        return self._database.path

    @property
    def is_durable(self) -> bool:
        return self._database.path is not None

    @classmethod
    @asynccontextmanager
    async def open(cls, path: Path | None, *, replace_damaged: bool = False) -> AsyncIterator["Store"]:
        try:
            database = await in_thread(_database_at, path)
        except DamagedJournalError:
            if not (path and replace_damaged):
                raise
            with reporting(path):
                path.with_name(f"{path.name}-wal").unlink(missing_ok=True)
                path.unlink()
            database = await in_thread(Database, path)
        store = cls(database)
        try:
            async with background_tasks() as tasks:
                tasks.start_soon(store._commit_until_closed)
                try:
                    await store.publish({})
                    yield store
                finally:
                    await store._close()
        finally:
            database.close()

    def write(self, changes: Iterable[Change]) -> PendingWrite:
        """Queue `changes` at once, in order and as one write."""
        self.write_with_the_next(changes)
        self._wanted.set()
        return self._next

    def write_with_the_next(self, changes: Iterable[Change]) -> None:
        """For what is not worth a commit of its own. It keeps its place in the order."""
        if self.error:
            raise self.error
        self._next.batch.add(changes)

    async def read(self, owner: str) -> dict[str, bytes]:
        return await self._ask(lambda: self._database.read(owner))

    async def read_whole(self, owner: str) -> dict[str, bytes]:
        """With the contents of its shared parts, which may be large."""
        return await self._ask(lambda: self._database.read_whole(owner))

    async def read_places(self, places: Sequence[Place]) -> dict[Place, bytes]:
        return await self._ask(lambda: self._database.read_places(places))

    async def read_kept_parts(self, places: Sequence[Place], known: int) -> dict[str, bytes]:
        return await self._ask(lambda: self._database.read_kept_parts(places, known))

    async def read_all(self, owners: Sequence[str]) -> list[dict[str, bytes]]:
        return await self._ask(lambda: [self._database.read(owner) for owner in owners])

    async def read_slot(self, owners: Sequence[str], slot: str) -> dict[str, bytes]:
        return await self._ask(lambda: self._database.read_slot(owners, slot))

    async def scan(self, slot: str) -> AsyncIterator[tuple[str, bytes]]:
        """Every owner's record in `slot`, in the order of writing."""
        async for page in self.pages(slot):
            for record in page:
                yield record

    async def pages(self, slot: str) -> AsyncIterator[list[tuple[str, bytes]]]:
        cursor = found = 0
        while page := await self._ask(partial(self._page, slot, cursor, found)):
            cursor, found = page[-1][0], found + len(page)
            yield [(owner, body) for _, owner, body in page]

    async def bind(self, settings: Mapping[str, Any], *, allow_changes: bool = False) -> Binding:
        """Tie a new journal to `settings`, or check them against those of an old one."""
        stored = (await self.read(binding.OWNER)).get(binding.SLOT)
        bound = Binding.bind(stored, settings, run_id=uuid.uuid4().hex, allow_changes=allow_changes)
        await self.write([bound.record()]).wait()
        return bound

    async def clear(self, *, keep: Sequence[str] = ()) -> None:
        """Delete every record but those of these owners."""
        await self._ask(lambda: self._database.clear(keep))

    async def copy_to(self, path: Path, on_fixed: Callable[[], None] = lambda: None) -> str:
        """Copy the journal as it is now, while writes go on. Returns the copy's SHA-256."""
        async with self._copying:
            try:
                snapshot = await self._ask(self._database.freeze)
                on_fixed()
                return await in_thread(snapshot.write_to, path)
            finally:
                # A cancel leaves the thread running. The thaw stops it, and is queued ahead of the next freeze.
                with suppress(StorageError):
                    self.write(()).reads.append(self._database.thaw)

    async def replace_with(self, copy: Path) -> None:
        await self._ask(lambda: self._database.replace_with(copy))

    async def publish(self, status: Mapping[str, Any]) -> None:
        """Tell other processes, which the lock keeps out, who owns the journal and how far it is."""
        if path := self._database.path:
            owner = {"pid": os.getpid(), "host": socket.gethostname(), "time": time.time(), "opened": self._opened_at}
            await in_thread(write_status, path, owner | dict(status))

    def _page(self, slot: str, cursor: int, found: int) -> list[tuple[int, str, bytes]]:
        if not (page := self._database.scan(slot, cursor, _PAGE)):
            self._database.check_scan(slot, found)
        return page

    async def _ask(self, read: Callable[[], _T]) -> _T:
        commit = self.write(())
        index = len(commit.reads)
        commit.reads.append(read)
        await commit.wait()
        answer: _T = commit.answers[index]
        return answer

    async def _commit_until_closed(self) -> None:
        commit = self._next
        try:
            with anyio.CancelScope(shield=True):  # What is queued still lands when the owner is cancelled.
                while not self.error:
                    await self._wanted.wait()
                    await while_the_loop_is_busy()
                    commit, self._next, self._wanted = self._next, PendingWrite(), asyncio.Event()
                    await in_thread(self._carry_out, commit)
                    commit.end()
        except StorageError as error:
            self.error = error
        finally:  # Also when asyncio tears the loop down, which no shield stops. Nobody may be left waiting.
            self.error = self.error or StorageError(_CLOSED)
            for unfinished in (commit, self._next):
                if not unfinished.done.is_set():
                    unfinished.end(self.error)

    def _carry_out(self, commit: PendingWrite) -> None:
        if commit.batch:
            self._database.commit(commit.batch)
        commit.answers = [read() for read in commit.reads]

    async def _close(self) -> None:
        try:
            with anyio.CancelScope(shield=True), suppress(StorageError):
                await self.write(()).wait()
        finally:  # No shield stops asyncio's own cancellation, and the writer must end all the same.
            self.error = self.error or StorageError(_CLOSED)
            self._wanted.set()
            if path := self._database.path:
                remove_status(path)


def _database_at(path: Path | None) -> Database:
    if path:
        check_is_no_copy(path)
    return Database(path)
