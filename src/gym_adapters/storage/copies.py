"""A checkpoint's copy of a journal: how it is written, checked and read, and taken apart for a bucket."""

import hashlib
import os
import sqlite3
import struct
import threading
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import BinaryIO

from gym_adapters.storage.files import replacing, reporting, sync_folders_of
from gym_adapters.storage.layout import (
    JOURNAL_ID,
    PUT_AT,
    SCHEMA,
    DamagedJournalError,
    checked_version,
    is_intact,
    open_copy,
    uri,
)
from gym_core import StorageError
from gym_core.checkpoint.files import damaged
from gym_core.migrations import JOURNAL
from gym_core.records import Put

# Some thousand rows of a copy. One large sync at its end would hold up the journal's commits on the same disk.
_INSTRUCTIONS_PER_SYNC = 10_000
_FILE_HEADER = struct.Struct(">18xB49xI")  # Of SQLite's: how the file is written, and the application's id.
_WITHOUT_A_LOG = 1
_DUMPED_VERSION = struct.Struct("<I")
_DUMPED_RECORD = struct.Struct("<qIIII")  # Its rowid and checksum, and the sizes of its owner, slot and body.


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
                    self._source.execute("VACUUM INTO ?", (uri(Path(file.name)),))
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


def is_copy(path: Path) -> bool:
    """Whether it is a journal as a checkpoint writes one. One that a run has opened has a write-ahead log."""
    with suppress(OSError, struct.error), path.open("rb") as file:
        return _FILE_HEADER.unpack(file.read(_FILE_HEADER.size)) == (_WITHOUT_A_LOG, JOURNAL_ID)
    return False


def read_from_copy(copy: Path, owner: str, slot: str) -> bytes | None:
    """One record of a checkpoint's journal, in the newest format. The copy stays as it is."""
    try:
        with closing(open_copy(copy)) as source:
            version = checked_version(source, JOURNAL, copy)
            rows = source.execute("SELECT owner, slot, body FROM records WHERE owner = ? ORDER BY rowid", (owner,))
            stored = [Put(*row) for row in rows]
    except sqlite3.Error as error:
        raise DamagedJournalError(f"{copy} cannot be read: {error}. Use another checkpoint.") from None
    records = JOURNAL.upgraded(stored, version, str(copy), StorageError) if stored else []
    return next((each.body for each in records if each.slot == slot), None)


def damage_in(copy: Path) -> str | None:
    """What is wrong inside a checkpoint's journal. Its digest only shows that it is as it was written."""
    try:
        with closing(open_copy(copy)) as source:
            checked_version(source, JOURNAL, copy)
            [verdict] = source.execute("PRAGMA integrity_check(1)").fetchone()
            if verdict != "ok":
                return " ".join(verdict.split())
            for owner, slot, body, crc in source.execute("SELECT owner, slot, body, crc FROM records"):
                if not is_intact(owner, slot, body, crc):
                    return f"the record {owner}/{slot} fails its checksum"
    except sqlite3.Error as error:
        return str(error)
    return None


def dump(copy: Path) -> Iterator[tuple[str | None, bytes]]:
    """A checkpoint's journal without its pages: the version, and then each record, with its owner."""
    try:
        with closing(open_copy(copy)) as source:
            yield None, _DUMPED_VERSION.pack(checked_version(source, JOURNAL, copy))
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
        with closing(sqlite3.connect(uri(copy), uri=True)) as target, target:
            target.executescript(f"PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF; {SCHEMA}")
            target.execute(f"PRAGMA application_id = {JOURNAL_ID}")
            target.execute(f"PRAGMA user_version = {version}")
            target.executemany(PUT_AT, rows())
    except (struct.error, UnicodeDecodeError, sqlite3.IntegrityError):
        raise damaged(f"{copy.name} holds something other than records") from None
    except sqlite3.Error as error:
        raise StorageError(f"Cannot write {copy}: {error}. Check that the disk is not full, and try again.") from None
