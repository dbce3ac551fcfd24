"""The journal's SQLite file: blocking calls, one owner, a checksum on every record.

One table holds the records, by owner and slot, and each batch is one synced transaction. A checkpoint freezes the main
file and copies it while commits go on in the write-ahead log. An older format is upgraded when the file is opened.
"""

import hashlib
import os
import sqlite3
import struct
import tempfile
import threading
import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import BinaryIO

from gym_adapters.storage import shared_parts
from gym_adapters.storage.files import replacing, reporting, sync_folders_of
from gym_adapters.storage.locks import locked
from gym_adapters.storage.log_room import LOG_PAGES, LogRoom
from gym_adapters.storage.status import read_status
from gym_core import StorageError
from gym_core.checkpoint.files import damaged
from gym_core.migrations import JOURNAL, RecordFormat
from gym_core.parts import SHARED
from gym_core.records import Batch, Put
from gym_core.rollout import history
from gym_core.sandbox.tree import pieces_in

_JOURNAL_ID = 0x67796D6A  # "gymj"
_SCHEMA = """
CREATE TABLE records (owner TEXT NOT NULL, slot TEXT NOT NULL, body BLOB NOT NULL, crc INTEGER NOT NULL,
                      PRIMARY KEY (owner, slot))
"""
_INDEX = "sqlite_autoindex_records_1"  # Its name for that of the primary key.
_DELETE = "DELETE FROM records WHERE owner = ? AND slot = ?"
_PUT = "INSERT OR REPLACE INTO records VALUES (?, ?, ?, ?)"
# A record keeps its rowid, and so its place in a scan.
_PUT_IN_PLACE = """
INSERT INTO records VALUES (?, ?, ?, ?)
ON CONFLICT (owner, slot) DO UPDATE SET body = excluded.body, crc = excluded.crc
"""
_PUT_AT = "INSERT INTO records (rowid, owner, slot, body, crc) VALUES (?, ?, ?, ?, ?)"
# Each statement gives up the interpreter lock and must win it back, so rows go many to a statement.
_ROWS_PER_STATEMENT = 200
_CACHE_KIB = 8192  # A result deletes its rollout's steps, whose pages would otherwise be read back one by one.
# Some thousand rows of a copy. One large sync at its end would hold up the journal's commits on the same disk.
_INSTRUCTIONS_PER_SYNC = 10_000
_FILE_HEADER = struct.Struct(">18xB49xI")  # Of SQLite's: how the file is written, and the application's id.
_WITHOUT_A_LOG = 1
_DUMPED_VERSION = struct.Struct("<I")
_DUMPED_RECORD = struct.Struct("<qIIII")  # Its rowid and checksum, and the sizes of its owner, slot and body.


class DamagedJournalError(StorageError):
    code = "journal_damaged"


class JournalSnapshot:
    """A journal as it was at one moment, until `close`."""

    def __init__(self, source: sqlite3.Connection) -> None:
        self._source: sqlite3.Connection | None = source
        self._writing = threading.Lock()

    def write_to(self, path: Path) -> str:
        """Write a new file with only the records, and none of the deleted ones' pages. Returns its SHA-256."""
        with self._writing:
            if self._source is None:
                raise StorageError(f"The journal was closed before it was copied to {path}. Take another checkpoint.")
            with reporting(path):
                path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(path) as file:
                self._source.set_progress_handler(lambda: os.fsync(file.fileno()), _INSTRUCTIONS_PER_SYNC)
                try:
                    self._source.execute("VACUUM INTO ?", (_uri(Path(file.name)),))
                except sqlite3.Error as error:
                    raise StorageError(
                        f"Cannot copy the journal to {path}: {error}. Check that the disk is not full, and try again."
                    ) from None
        sync_folders_of(path)
        with reporting(path), path.open("rb") as written:
            return hashlib.file_digest(written, "sha256").hexdigest()

    def close(self) -> None:
        """Stop a copy that is under way. After this, nothing more is read or written."""
        if source := self._source:
            source.interrupt()
            with self._writing:
                self._source = None
                source.close()


class Database:
    """Holds an exclusive lock from opening to closing. Without a path it lives in memory."""

    _APPLICATION_ID = _JOURNAL_ID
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
            if (put := batch.only_put) and not put[1].startswith(SHARED):
                self._sqlite.execute(_PUT, (*put, _checksum(*put)))  # One statement is a synced transaction by itself.
                return
            with self._sqlite:
                self._sqlite.execute("BEGIN")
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
                source = _open_copy(self.path)
            self._snapshot = JournalSnapshot(source)
            return self._snapshot

    def thaw(self) -> None:
        with self._guarded():
            self._close_snapshot()
            self._sqlite.execute(f"PRAGMA wal_autocheckpoint = {LOG_PAGES}")

    def replace_with(self, copy: Path) -> None:
        with self._guarded(), closing(_open_copy(copy)) as source, self._sqlite:
            version = _checked_version(source, JOURNAL, copy)
            self._sqlite.execute("BEGIN")
            self._sqlite.execute("DELETE FROM records")
            # With their rowids, so that the next checkpoint in a bucket finds its records unchanged.
            rows = source.execute("SELECT rowid, owner, slot, body, crc FROM records ORDER BY rowid")
            self._sqlite.executemany(_PUT_AT, rows)
            self._upgrade_from(version)
            self._may_have_shared_parts = shared_parts.any_in(self._sqlite)

    def read(self, owner: str) -> dict[str, bytes]:
        """Shared parts come without their contents."""
        return {slot: body for _, _, slot, body in self._select("owner = ?", owner)}

    def read_whole(self, owner: str) -> dict[str, bytes]:
        return self._with_contents(self.read(owner), owner)

    def read_kept_parts(self, places: Sequence[tuple[str, str]], known: int) -> dict[str, bytes]:
        """What the changes at these places of a history add up to, or add to those at the first `known` places."""
        changes = [body for place in places[known:] for *_, body in self._select("owner = ? AND slot = ?", *place)]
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
        name = _uri(self.path) if self.path else ":memory:"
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
                self._sqlite.execute(_SCHEMA)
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
            rows = [(owner, each.slot, each.body, _checksum(owner, each.slot, each.body)) for each in new]
            self._sqlite.executemany(_PUT_IN_PLACE, rows)
        self._stamp()

    def _stored_version(self) -> int:
        return _checked_version(self._sqlite, self._FORMAT, self.path)

    def _stamp(self) -> None:
        self._sqlite.execute(f"PRAGMA user_version = {self._FORMAT.version}")

    def _apply(self, batch: Batch) -> None:
        records = batch.puts
        self._may_have_shared_parts |= any(slot.startswith(SHARED) for _, slot, _ in records)
        if self._may_have_shared_parts:
            batch = shared_parts.with_contents_apart(batch, self._sqlite)
            records = batch.puts
        puts = [(owner, slot, body, _checksum(owner, slot, body)) for owner, slot, body in records]
        self._execute_rows("DELETE FROM records WHERE owner IN (VALUES {})", [(o,) for o in batch.cleared])
        self._sqlite.executemany(_DELETE, batch.deleted)
        self._execute_rows("INSERT OR REPLACE INTO records VALUES {}", puts)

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
            if not _is_intact(owner, slot, body, crc):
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


def is_copy(path: Path) -> bool:
    """Whether it is a journal as a checkpoint writes one. One that a run has opened has a write-ahead log."""
    with suppress(OSError, struct.error), path.open("rb") as file:
        return _FILE_HEADER.unpack(file.read(_FILE_HEADER.size)) == (_WITHOUT_A_LOG, _JOURNAL_ID)
    return False


def read_from_copy(copy: Path, owner: str, slot: str) -> bytes | None:
    """One record of a checkpoint's journal, in the newest format. The copy stays as it is."""
    try:
        with closing(_open_copy(copy)) as source:
            version = _checked_version(source, JOURNAL, copy)
            rows = source.execute("SELECT owner, slot, body FROM records WHERE owner = ? ORDER BY rowid", (owner,))
            stored = [Put(*row) for row in rows]
    except sqlite3.Error as error:
        raise DamagedJournalError(f"{copy} cannot be read: {error}. Use another checkpoint.") from None
    records = JOURNAL.upgraded(stored, version, str(copy), StorageError) if stored else []
    return next((each.body for each in records if each.slot == slot), None)


def damage_in(copy: Path) -> str | None:
    """What is wrong inside a checkpoint's journal. Its digest only shows that it is as it was written."""
    try:
        with closing(_open_copy(copy)) as source:
            _checked_version(source, JOURNAL, copy)
            [verdict] = source.execute("PRAGMA integrity_check(1)").fetchone()
            if verdict != "ok":
                return " ".join(verdict.split())
            for owner, slot, body, crc in source.execute("SELECT owner, slot, body, crc FROM records"):
                if not _is_intact(owner, slot, body, crc):
                    return f"the record {owner}/{slot} fails its checksum"
    except sqlite3.Error as error:
        return str(error)
    return None


def dump(copy: Path) -> Iterator[tuple[str | None, bytes]]:
    """A checkpoint's journal without its pages: the version, and then each record, with its owner."""
    try:
        with closing(_open_copy(copy)) as source:
            yield None, _DUMPED_VERSION.pack(_checked_version(source, JOURNAL, copy))
            rows = source.execute("SELECT rowid, owner, slot, body, crc FROM records ORDER BY owner, rowid")
            for rowid, owner, slot, body, crc in rows:
                fields = (owner.encode(), slot.encode(), body)
                yield owner, b"".join([_DUMPED_RECORD.pack(rowid, crc, *map(len, fields)), *fields])
    except sqlite3.Error as error:
        raise DamagedJournalError(f"{copy} cannot be read: {error}. Use another checkpoint.") from None


def build_from_dump(dumped: BinaryIO, copy: Path) -> None:
    """A temporary copy, which is not synced."""

    def rows() -> Iterator[tuple[int, str, str, bytes, int]]:
        while header := dumped.read(_DUMPED_RECORD.size):
            rowid, crc, *sizes = _DUMPED_RECORD.unpack(header)
            owner, slot, body = map(dumped.read, sizes)
            yield rowid, owner.decode(), slot.decode(), body, crc

    try:
        [version] = _DUMPED_VERSION.unpack(dumped.read(_DUMPED_VERSION.size))
        with closing(sqlite3.connect(_uri(copy), uri=True)) as target, target:
            target.executescript(f"PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF; {_SCHEMA}")
            target.execute(f"PRAGMA application_id = {_JOURNAL_ID}")
            target.execute(f"PRAGMA user_version = {version}")
            target.executemany(_PUT_AT, rows())
    except (struct.error, UnicodeDecodeError, sqlite3.IntegrityError):
        raise damaged(f"{copy.name} holds something other than records") from None
    except sqlite3.Error as error:
        raise StorageError(f"Cannot write {copy}: {error}. Check that the disk is not full, and try again.") from None


def _uri(path: Path) -> str:
    return f"{path.resolve().as_uri()}?vfs=unix-none"  # SQLite takes no locks: see locks.py.


def _open_copy(copy: Path) -> sqlite3.Connection:
    return sqlite3.connect(f"{_uri(copy)}&immutable=1", uri=True, check_same_thread=False)


def _checked_version(connection: sqlite3.Connection, stored_as: RecordFormat, path: Path | None) -> int:
    version: int = connection.execute("PRAGMA user_version").fetchone()[0]
    if version < 1:
        raise sqlite3.DatabaseError("it has no format version")
    stored_as.check(version, str(path), StorageError)
    return version


def _is_intact(owner: str, slot: str, body: object, crc: object) -> bool:
    return isinstance(body, bytes) and crc == _checksum(owner, slot, body)


def _checksum(owner: str, slot: str, body: bytes) -> int:
    return zlib.crc32(body, zlib.crc32(f"{owner}\0{slot}".encode()))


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
