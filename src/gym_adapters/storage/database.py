"""The journal's SQLite file: blocking calls, one owner, a checksum on every record.

One table holds the records, by owner and slot, and each batch is one synced transaction. A checkpoint freezes the main
file and copies it while commits go on in the write-ahead log. An older format is upgraded when the file is opened.
"""

import sqlite3
import tempfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from itertools import chain
from pathlib import Path

from gym_adapters.storage import shared_parts
from gym_adapters.storage.copies import JournalSnapshot
from gym_adapters.storage.files import reporting, sync_folders_of
from gym_adapters.storage.layout import (
    JOURNAL_ID,
    PUT_AT,
    SCHEMA,
    DamagedJournalError,
    checked_version,
    checksum,
    is_intact,
    open_copy,
    uri,
)
from gym_adapters.storage.locks import locked
from gym_adapters.storage.log_room import LOG_PAGES, LogRoom
from gym_adapters.storage.status import read_status
from gym_core import StorageError
from gym_core.migrations import JOURNAL
from gym_core.parts import SHARED
from gym_core.records import Batch, Place, Put
from gym_core.rollout import history
from gym_core.sandbox.tree import pieces_in

_INDEX = "sqlite_autoindex_records_1"  # Its name for that of the primary key.
_DELETE = "DELETE FROM records WHERE owner = ? AND slot = ?"
# A record keeps its rowid, and so its place in a scan.
_PUT_IN_PLACE = """
INSERT INTO records VALUES (?, ?, ?, ?)
ON CONFLICT (owner, slot) DO UPDATE SET body = excluded.body, crc = excluded.crc
"""
# Each statement gives up the interpreter lock and must win it back, so rows go many to a statement.
_ROWS_PER_STATEMENT = 200
_CACHE_KIB = 8192  # A result deletes its rollout's steps, whose pages would otherwise be read back one by one.


class Database:
    """Holds an exclusive lock from opening to closing. Without a path it lives in memory."""

    _APPLICATION_ID = JOURNAL_ID
    _FORMAT = JOURNAL
    _WHAT = "journal"
    _BUSY_SECONDS = 0.5

    def __init__(self, path: Path | None) -> None:
        self.path = path
        self._snapshot: JournalSnapshot | None = None
        self._log_room: LogRoom | None = None
        self._lock = threading.RLock()  # A call abandoned by a cancel may still be running.
        if path:
            with reporting(path):
                path.parent.mkdir(parents=True, exist_ok=True)
                _check_locks_work(path)
            sync_folders_of(path)
        with self._guarded(), ExitStack() as opened:
            self._claim(opened)
            self._may_have_shared_parts = shared_parts.any_in(self._sqlite)
            self._opened = opened.pop_all()

    def commit(self, batch: Batch) -> None:
        with self._guarded():
            if self._log_room:
                self._log_room.make()
            self._apply(batch)

    def clear(self, keep: Sequence[str]) -> None:
        with self._guarded():
            self._sqlite.execute(f"DELETE FROM records WHERE owner NOT IN ({','.join('?' * len(keep))})", keep)

    def freeze(self) -> JournalSnapshot:
        """The records as they are now. Until `thaw`, commits go on in the write-ahead log and leave the file alone."""
        with self._guarded():
            if self.path is None:
                source = sqlite3.connect(":memory:", uri=True, check_same_thread=False)
                self._sqlite.backup(source)
            else:
                self._sqlite.execute("PRAGMA wal_checkpoint(TRUNCATE)")
                self._sqlite.execute("PRAGMA wal_autocheckpoint = 0")
                if self._log_room:
                    self._log_room.note_emptied()
                source = open_copy(self.path)
            self._snapshot = JournalSnapshot(source)
            return self._snapshot

    def thaw(self) -> None:
        with self._guarded():
            self._close_snapshot()
            self._sqlite.execute(f"PRAGMA wal_autocheckpoint = {LOG_PAGES}")

    def replace_with(self, copy: Path) -> None:
        with self._guarded(), closing(open_copy(copy)) as source, self._sqlite:
            version = checked_version(source, JOURNAL, copy)
            self._sqlite.execute("BEGIN")
            self._sqlite.execute("DELETE FROM records")
            # With their rowids, so that the next checkpoint in a bucket finds its records unchanged.
            rows = source.execute("SELECT rowid, owner, slot, body, crc FROM records ORDER BY rowid")
            self._sqlite.executemany(PUT_AT, rows)
            self._upgrade_from(version)
            self._may_have_shared_parts = shared_parts.any_in(self._sqlite)

    def read(self, owner: str) -> dict[str, bytes]:
        """Shared parts come without their contents."""
        return {slot: body for _, _, slot, body in self._select("owner = ?", owner)}

    def read_whole(self, owner: str) -> dict[str, bytes]:
        return self._with_contents(self.read(owner), owner)

    def read_places(self, places: Sequence[Place]) -> dict[Place, bytes]:
        """In their order, without those that hold nothing."""
        return {place: body for place in places for *_, body in self._select("owner = ? AND slot = ?", *place)}

    def read_kept_parts(self, places: Sequence[Place], known: int) -> dict[str, bytes]:
        """What the changes at these places of a history add up to, or add to those at the first `known` places."""
        changes = self.read_places(places[known:]).values()
        if not known:
            return self._with_contents(history.parts_after(changes), "a history")
        changed = history.parts_changed_by(changes)
        return self._with_contents(changed | dict.fromkeys(pieces_in(changed), b""), "a history")

    def read_slot(self, owners: Sequence[str], slot: str) -> dict[str, bytes]:
        """By owner."""
        chunks = (owners[start : start + _ROWS_PER_STATEMENT] for start in range(0, len(owners), _ROWS_PER_STATEMENT))
        pages = (self._select(f"slot = ? AND owner IN ({','.join('?' * len(each))})", slot, *each) for each in chunks)
        return {owner: body for page in pages for _, owner, _, body in page}

    def scan(self, slot: str, after: int, limit: int) -> list[tuple[int, str, bytes]]:
        """One page of every owner's record in `slot`, in the order of writing, each with its cursor."""
        rows = self._select("slot = ? AND rowid > ? ORDER BY rowid LIMIT ?", slot, after, limit)
        return [(cursor, owner, body) for cursor, owner, _, body in rows]

    def check_scan(self, slot: str, found: int) -> None:
        """A scan passes by a record whose slot is damaged, and so never sees its checksum. The index still has it."""
        count = "SELECT count(*) FROM records {} WHERE slot = ?"
        with self._guarded():
            [indexed] = self._sqlite.execute(count.format(f"INDEXED BY {_INDEX}"), [slot]).fetchone()
            if found != indexed:  # Records may also have come or gone during the scan.
                [found] = self._sqlite.execute(count.format("NOT INDEXED"), [slot]).fetchone()
        if found != indexed:
            raise self._damaged(f"it has {found} records named {slot}, and its index has {indexed}")

    def close(self) -> None:
        with self._lock:
            self._close_snapshot()
            self._log_room = None
            self._opened.close()

    def _with_contents(self, records: dict[str, bytes], holder: str) -> dict[str, bytes]:
        shared = [slot for slot in records if slot.startswith(SHARED)]
        contents = self.read_slot(shared, shared_parts.CONTENT)
        if len(contents) < len(shared):
            raise self._damaged(f"a saved file of {holder} is missing")
        return records | contents

    def _close_snapshot(self) -> None:
        if self._snapshot:
            self._snapshot.close()
            self._snapshot = None

    def _claim(self, opened: ExitStack) -> None:
        opened.enter_context(self._file_locked())
        self._connect(opened)
        # Exclusive locking comes first: with it, WAL needs no shared memory, which network file systems lack.
        self._sqlite.execute("PRAGMA locking_mode = EXCLUSIVE")
        self._set_up("WAL")
        self._sqlite.execute(f"PRAGMA wal_autocheckpoint = {LOG_PAGES}")
        self._sqlite.execute(f"PRAGMA cache_size = -{_CACHE_KIB}")
        # An insert of many rows first copies each page that it changes, and would otherwise write those to a file.
        self._sqlite.execute("PRAGMA temp_store = MEMORY")
        if self.path:
            with suppress(OSError):  # It only saves time.
                self._log_room = opened.enter_context(closing(LogRoom(self.path)))

    def _connect(self, opened: ExitStack) -> None:
        name = uri(self.path) if self.path else ":memory:"
        self._sqlite = sqlite3.connect(name, uri=True, isolation_level=None, check_same_thread=False)
        opened.callback(self._sqlite.close)

    @contextmanager
    def _file_locked(self) -> Iterator[None]:
        with ExitStack() as held:
            try:
                if self.path:
                    held.enter_context(locked(self.path, self._BUSY_SECONDS))
            except TimeoutError:
                raise StorageError(
                    f"{self.path} is in use by {self._owner()}. Wait for it or stop it, or choose another output."
                ) from None
            except OSError as error:
                raise self._unwritable(error.strerror) from None
            yield

    def _set_up(self, journal_mode: str) -> None:
        application, tables = self._sqlite.execute(
            "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id"
        ).fetchone()
        if tables and application != self._APPLICATION_ID:
            raise StorageError(f"{self.path} is another program's database, not a {self._WHAT}. Choose another path.")
        version = self._stored_version() if tables else None
        self._sqlite.execute(f"PRAGMA journal_mode = {journal_mode}")
        self._sqlite.execute("PRAGMA synchronous = FULL")
        self._sqlite.execute("PRAGMA fullfsync = ON")
        # Debian's SQLite would otherwise write every finished step a second time, as zeros.
        self._sqlite.execute("PRAGMA secure_delete = OFF")
        with self._sqlite:
            self._sqlite.execute("BEGIN EXCLUSIVE")
            if version:
                self._upgrade_from(version)
            else:
                self._sqlite.execute(SCHEMA)
                self._sqlite.execute(f"PRAGMA application_id = {self._APPLICATION_ID}")
                self._stamp()

    def _upgrade_from(self, version: int) -> None:
        """Within the caller's transaction, so that the records and their version change together or not at all."""
        if version == self._FORMAT.version:
            return
        owners = self._sqlite.execute("SELECT owner FROM records GROUP BY owner ORDER BY min(rowid)").fetchall()
        for (owner,) in owners:
            old = [Put(*row[1:]) for row in self._select("owner = ? ORDER BY rowid", owner)]
            new = self._FORMAT.upgraded(old, version, str(self.path), StorageError)
            if new == old:
                continue
            gone = {each.slot for each in old} - {each.slot for each in new}
            self._sqlite.executemany(_DELETE, [(owner, slot) for slot in gone])
            rows = [(owner, each.slot, each.body, checksum(owner, each.slot, each.body)) for each in new]
            self._sqlite.executemany(_PUT_IN_PLACE, rows)
        self._stamp()

    def _stored_version(self) -> int:
        return checked_version(self._sqlite, self._FORMAT, self.path)

    def _stamp(self) -> None:
        self._sqlite.execute(f"PRAGMA user_version = {self._FORMAT.version}")

    def _apply(self, batch: Batch) -> None:
        """In the caller's transaction, or in one of its own."""
        records = batch.puts
        has_shared_parts = any(slot.startswith(SHARED) for _, slot, _ in records)
        self._may_have_shared_parts |= has_shared_parts
        if len(records) == len(batch) <= _ROWS_PER_STATEMENT and not has_shared_parts:
            self._put(records)  # One statement is a synced transaction by itself.
            return
        with self._transaction():
            if self._may_have_shared_parts:
                batch = shared_parts.with_contents_apart(batch, self._sqlite)
                records = batch.puts
            self._execute_rows("DELETE FROM records WHERE owner IN (VALUES {})", [(o,) for o in batch.cleared])
            if deleted := batch.deleted:
                self._sqlite.executemany(_DELETE, deleted)
            self._put(records)

    @contextmanager
    def _transaction(self) -> Iterator[None]:
        if self._sqlite.in_transaction:
            yield
            return
        with self._sqlite:
            self._sqlite.execute("BEGIN")
            yield

    def _put(self, records: list[tuple[str, str, bytes]]) -> None:
        """Small records go together, so that to replace them soon changes few pages."""
        # One size stands for all records of a slot, so that they keep the order in which a scan gives them.
        sizes = {slot: len(body) for _, slot, body in records}
        rows = [(owner, slot, body, checksum(owner, slot, body)) for owner, slot, body in records]
        rows.sort(key=lambda row: sizes[row[1]])
        self._execute_rows("INSERT OR REPLACE INTO records VALUES {}", rows)

    def _execute_rows(self, template: str, rows: Sequence[tuple[object, ...]]) -> None:
        for start in range(0, len(rows), _ROWS_PER_STATEMENT):
            chunk = rows[start : start + _ROWS_PER_STATEMENT]
            marks = f"({','.join('?' * len(chunk[0]))})"
            self._sqlite.execute(template.format(",".join([marks] * len(chunk))), list(chain.from_iterable(chunk)))

    def _select(self, condition: str, *values: object) -> list[tuple[int, str, str, bytes]]:
        with self._guarded():
            query = f"SELECT rowid, owner, slot, body, crc FROM records WHERE {condition}"
            rows = self._sqlite.execute(query, values).fetchall()
        for _, owner, slot, body, crc in rows:
            if not is_intact(owner, slot, body, crc):
                raise self._damaged(f"the record {owner}/{slot} fails its checksum")
        return [row[:4] for row in rows]

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            with self._lock:
                yield
        except sqlite3.Error as error:
            code = getattr(error, "sqlite_errorcode", sqlite3.SQLITE_CORRUPT) & 0xFF
            if code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
                raise self._damaged(str(error)) from None
            raise self._unwritable(error) from None

    def _unwritable(self, cause: object) -> StorageError:
        return StorageError(
            f"Cannot write the {self._WHAT} {self.path}: {cause}. Check that the disk is not full and that "
            "the path is writable, then run again; what was saved is safe."
        )

    def _damaged(self, cause: str) -> DamagedJournalError:
        return DamagedJournalError(
            f"The {self._WHAT} {self.path} is damaged: {cause}. Put back a copy of it, or start again."
        )

    def _owner(self) -> str:
        if self.path:
            with suppress(StorageError, KeyError):
                status = read_status(self.path)
                return f"process {status['pid']} on {status['host']}"
        return "another process"


def _check_locks_work(path: Path) -> None:
    """Without locks two runs could share a journal and corrupt it."""
    with tempfile.NamedTemporaryFile(dir=path.parent, prefix=".lock-test-") as file:
        with suppress(OSError), locked(Path(file.name), 0):
            try:
                with locked(Path(file.name), 0):
                    pass
            except TimeoutError:
                return
        raise StorageError(
            f"File locks do not work in {path.parent}, so the journal cannot be kept from a second process. "
            "Use another disk, or mount this one with locking (Lustre: -o flock)."
        )
