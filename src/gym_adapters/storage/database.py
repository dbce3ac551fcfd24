"""The journal's SQLite file: blocking calls, one owner, a checksum on every record."""

import hashlib
import os
import sqlite3
import tempfile
import threading
import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from itertools import chain
from pathlib import Path

from gym_adapters.storage.files import replacing, reporting, sync_folders_of
from gym_adapters.storage.locks import locked
from gym_core import StorageError, strict_json
from gym_core.records import FORMAT_VERSION, Batch

_SCHEMA = """
BEGIN EXCLUSIVE;
CREATE TABLE IF NOT EXISTS records (owner TEXT NOT NULL, slot TEXT NOT NULL, body BLOB NOT NULL, crc INTEGER NOT NULL,
                                    PRIMARY KEY (owner, slot));
PRAGMA application_id = {application};
PRAGMA user_version = {version};
COMMIT;
"""
# Each statement gives up the interpreter lock and must win it back, so rows go many to a statement.
_ROWS_PER_STATEMENT = 200
# Some thousand rows of a copy. One large sync at its end would hold up the journal's commits on the same disk.
_INSTRUCTIONS_PER_SYNC = 10_000


class DamagedJournalError(StorageError):
    code = "journal_damaged"


def status_path(journal: Path) -> Path:
    return journal.with_name(f"{journal.name}.status")


class Snapshot:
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

    _APPLICATION_ID, _WHAT, _BUSY_SECONDS = 0x67796D6A, "journal", 0.5  # "gymj"

    def __init__(self, path: Path | None) -> None:
        self.path = path
        self._snapshot: Snapshot | None = None
        self._lock = threading.RLock()  # A call abandoned by a cancel may still be running.
        if path:
            with reporting(path):
                path.parent.mkdir(parents=True, exist_ok=True)
                _check_locks_work(path)
            sync_folders_of(path)
        with self._guarded(), ExitStack() as opened:
            self._claim(opened)
            self._opened = opened.pop_all()

    def commit(self, batch: Batch) -> None:
        with self._guarded(), self._sqlite:
            self._sqlite.execute("BEGIN")
            self._apply(batch)

    def clear(self, keep: Sequence[str]) -> None:
        with self._guarded():
            self._sqlite.execute(f"DELETE FROM records WHERE owner NOT IN ({','.join('?' * len(keep))})", keep)

    def freeze(self) -> Snapshot:
        """The records as they are now. Until `thaw`, commits go on in the write-ahead log and leave the file alone."""
        with self._guarded():
            if self.path is None:
                source = sqlite3.connect(":memory:", uri=True, check_same_thread=False)
                self._sqlite.backup(source)
            else:
                self._sqlite.execute("PRAGMA wal_checkpoint(TRUNCATE)")
                self._sqlite.execute("PRAGMA wal_autocheckpoint = 0")
                source = _open_copy(self.path)
            self._snapshot = Snapshot(source)
            return self._snapshot

    def thaw(self) -> None:
        with self._guarded():
            self._close_snapshot()
            self._sqlite.execute("PRAGMA wal_autocheckpoint = 1000")

    def replace_with(self, copy: Path) -> None:
        with self._guarded(), closing(_open_copy(copy)) as source, self._sqlite:
            self._sqlite.execute("BEGIN")
            self._sqlite.execute("DELETE FROM records")
            rows = source.execute("SELECT owner, slot, body, crc FROM records ORDER BY rowid")
            self._sqlite.executemany("INSERT INTO records VALUES (?, ?, ?, ?)", rows)

    def read(self, owner: str) -> dict[str, bytes]:
        return {slot: body for _, _, slot, body in self._select("owner = ?", owner)}

    def read_slot(self, owners: Sequence[str], slot: str) -> dict[str, bytes]:
        """By owner."""
        chunks = (owners[start : start + _ROWS_PER_STATEMENT] for start in range(0, len(owners), _ROWS_PER_STATEMENT))
        pages = (self._select(f"slot = ? AND owner IN ({','.join('?' * len(each))})", slot, *each) for each in chunks)
        return {owner: body for page in pages for _, owner, _, body in page}

    def scan(self, slot: str, after: int, limit: int) -> list[tuple[int, str, bytes]]:
        """One page of every owner's record in `slot`, in the order of writing, each with its cursor."""
        rows = self._select("slot = ? AND rowid > ? ORDER BY rowid LIMIT ?", slot, after, limit)
        return [(cursor, owner, body) for cursor, owner, _, body in rows]

    def close(self) -> None:
        with self._lock:
            self._close_snapshot()
            self._opened.close()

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
        application, version, tables = self._sqlite.execute(
            "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
        ).fetchone()
        if tables and application != self._APPLICATION_ID:
            raise StorageError(f"{self.path} is another program's database, not a {self._WHAT}. Choose another path.")
        _check_version(self.path, version)
        self._sqlite.execute(f"PRAGMA journal_mode = {journal_mode}")
        self._sqlite.execute("PRAGMA synchronous = FULL")
        self._sqlite.execute("PRAGMA fullfsync = ON")
        schema = _SCHEMA.format(application=self._APPLICATION_ID, version=FORMAT_VERSION)
        self._sqlite.executescript("BEGIN EXCLUSIVE; COMMIT;" if tables else schema)

    def _apply(self, batch: Batch) -> None:
        puts = [(owner, slot, body, _checksum(owner, slot, body)) for owner, slot, body in batch.puts]
        self._execute_rows("DELETE FROM records WHERE owner IN (VALUES {})", [(o,) for o in batch.cleared])
        self._sqlite.executemany("DELETE FROM records WHERE owner = ? AND slot = ?", batch.deleted)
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
            with suppress(OSError, ValueError, KeyError, TypeError):
                status = strict_json.loads(status_path(self.path).read_bytes())
                return f"process {status['pid']} on {status['host']}"
        return "another process"


def read_from_copy(copy: Path, owner: str, slot: str) -> bytes | None:
    """One record of a checkpoint's journal."""
    try:
        with closing(_open_copy(copy)) as source:
            found = source.execute("SELECT body FROM records WHERE owner = ? AND slot = ?", (owner, slot)).fetchone()
    except sqlite3.Error as error:
        raise DamagedJournalError(f"{copy} cannot be read: {error}. Use another checkpoint.") from None
    return found[0] if found else None


def damage_in(copy: Path) -> str | None:
    """What is wrong inside a checkpoint's journal. Its digest only shows that it is as it was written."""
    try:
        with closing(_open_copy(copy)) as source:
            [verdict] = source.execute("PRAGMA integrity_check(1)").fetchone()
            if verdict != "ok":
                return " ".join(verdict.split())
            for owner, slot, body, crc in source.execute("SELECT owner, slot, body, crc FROM records"):
                if not _is_intact(owner, slot, body, crc):
                    return f"the record {owner}/{slot} fails its checksum"
    except sqlite3.Error as error:
        return str(error)
    return None


def _uri(path: Path) -> str:
    return f"{path.resolve().as_uri()}?vfs=unix-none"  # SQLite takes no locks: see locks.py.


def _open_copy(copy: Path) -> sqlite3.Connection:
    source = sqlite3.connect(f"{_uri(copy)}&immutable=1", uri=True, check_same_thread=False)
    _check_version(copy, source.execute("PRAGMA user_version").fetchone()[0])
    return source


def _check_version(path: Path | None, version: int) -> None:
    if version > FORMAT_VERSION:
        raise StorageError(
            f"{path} has format version {version}, and this gym-core reads up to {FORMAT_VERSION}. Upgrade gym-core."
        )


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
