"""The table of records and their checksums, as both a live journal and a checkpoint's copy have them."""

import sqlite3
import zlib
from pathlib import Path

from gym_core import StorageError
from gym_core.migrations import RecordFormat

JOURNAL_ID = 0x67796D6A  # "gymj"
SCHEMA = """
CREATE TABLE records (owner TEXT NOT NULL, slot TEXT NOT NULL, body BLOB NOT NULL, crc INTEGER NOT NULL,
                      PRIMARY KEY (owner, slot))
"""
PUT_AT = "INSERT INTO records (rowid, owner, slot, body, crc) VALUES (?, ?, ?, ?, ?)"


class DamagedJournalError(StorageError):
    code = "journal_damaged"


def uri(path: Path) -> str:
    return f"{path.resolve().as_uri()}?vfs=unix-none"  # SQLite takes no locks: see locks.py.


def open_copy(copy: Path) -> sqlite3.Connection:
    return sqlite3.connect(f"{uri(copy)}&immutable=1", uri=True, check_same_thread=False)


def checked_version(connection: sqlite3.Connection, stored_as: RecordFormat, path: Path | None) -> int:
    version: int = connection.execute("PRAGMA user_version").fetchone()[0]
    if version < 1:
        raise sqlite3.DatabaseError("it has no format version")
    stored_as.check(version, str(path), StorageError)
    return version


def is_intact(owner: str, slot: str, body: object, crc: object) -> bool:
    return isinstance(body, bytes) and crc == checksum(owner, slot, body)


def checksum(owner: str, slot: str, body: bytes) -> int:
    return zlib.crc32(body, zlib.crc32(f"{owner}\0{slot}".encode()))
