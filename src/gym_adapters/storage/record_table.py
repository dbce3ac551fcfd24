"""The SQLite table of records, and the index that finds them by owner and slot.

A commit writes each page that it has touched, and in a stored index every rollout's step touches another one. That is
over a third of what it writes. So a journal stores no index: it is built in SQLite's temporary database whenever the
file is opened. A file that has one of its own keeps using that, as it must if several processes write to it.
"""

import sqlite3
from collections.abc import Collection, Iterator, Sequence
from itertools import chain
from typing import Any

Row = tuple[str, str, bytes, int]
"""A record's owner, slot, body and checksum."""

# With NOT NULL, each insert would first copy the pages that it changes to a temporary file.
SCHEMA = "CREATE TABLE records (owner TEXT, slot TEXT, body BLOB, crc INTEGER)"
INDEX = "CREATE UNIQUE INDEX names ON records (owner, slot)"
PUT_AT = "INSERT INTO records (rowid, owner, slot, body, crc) VALUES (?, ?, ?, ?, ?)"

# Each statement gives up the interpreter lock and must win it back, so rows go many to a statement.
_ROWS_PER_STATEMENT = 200
_INDEX_CACHE_KIB = 16384  # Some 200,000 records. The rest of the index goes to a file with no name.

_STORED_PLACES = "CREATE TEMP VIEW places AS SELECT owner, slot, rowid AS id FROM records"
_OWN_PLACES = "CREATE TEMP TABLE places (owner TEXT, slot TEXT, id INTEGER, PRIMARY KEY (owner, slot)) WITHOUT ROWID"
_BY_NAME = """
CREATE TEMP VIEW by_name AS SELECT id, places.owner, places.slot, body, crc
FROM places CROSS JOIN records ON records.rowid = id
"""
_DELETE_REPLACED = """
DELETE FROM records WHERE rowid IN
    (SELECT id FROM records AS added CROSS JOIN places USING (owner, slot) WHERE added.rowid > ?)
"""
_NOTE_ADDED = "INSERT OR REPLACE INTO places SELECT owner, slot, rowid FROM records WHERE rowid > ?"


class RecordTable:
    """Change it within a transaction. Queries read `places(owner, slot, id)`, or `by_name` for whole records."""

    def __init__(self, sqlite: sqlite3.Connection) -> None:
        self._sqlite = sqlite
        self._keeps_the_index = not sqlite.execute("PRAGMA main.index_list(records)").fetchall()
        sqlite.execute(_OWN_PLACES if self._keeps_the_index else _STORED_PLACES)
        sqlite.execute(_BY_NAME)
        self.index_anew()

    @staticmethod
    def prepare(sqlite: sqlite3.Connection) -> None:
        """Call it first, outside a transaction."""
        sqlite.execute("PRAGMA temp.journal_mode = MEMORY")
        sqlite.execute(f"PRAGMA temp.cache_size = -{_INDEX_CACHE_KIB}")

    def index_anew(self) -> None:
        if self._keeps_the_index:
            self._sqlite.execute("DELETE FROM places")
            self._sqlite.execute("INSERT INTO places SELECT owner, slot, rowid FROM records ORDER BY owner, slot")

    def put(self, rows: Sequence[Row]) -> None:
        """No two may have the same name. Each goes to the end of the table, even if it replaces a record."""
        for chunk in chunks_of(rows):
            added = self._sqlite.execute(f"INSERT OR REPLACE INTO records {_values(chunk)}", _flat(chunk))
            if self._keeps_the_index:
                assert added.lastrowid
                last_before = [added.lastrowid - len(chunk)]
                self._sqlite.execute(_DELETE_REPLACED, last_before)
                self._sqlite.execute(_NOTE_ADDED, last_before)

    def rewrite(self, rowid: int, row: Row) -> None:
        """The record keeps its name, and its place in a scan."""
        self._sqlite.execute("UPDATE records SET body = ?, crc = ? WHERE rowid = ?", (*row[2:], rowid))

    def delete(self, names: Sequence[tuple[str, str]]) -> None:
        for chunk in chunks_of(names):
            # SQLite would go through the whole index for a bare VALUES.
            self.delete_where(f"(owner, slot) IN (SELECT * FROM ({_values(chunk)}))", _flat(chunk))

    def clear(self, owners: Collection[str]) -> None:
        for chunk in chunks_of(list(owners)):
            self.delete_where(f"owner IN ({marks(chunk)})", chunk)

    def delete_where(self, condition: str, values: Sequence[object]) -> None:
        self._sqlite.execute(f"DELETE FROM records WHERE rowid IN (SELECT id FROM places WHERE {condition})", values)
        if self._keeps_the_index:
            self._sqlite.execute(f"DELETE FROM places WHERE {condition}", values)


def chunks_of(rows: Sequence[Any]) -> Iterator[Sequence[Any]]:
    for start in range(0, len(rows), _ROWS_PER_STATEMENT):
        yield rows[start : start + _ROWS_PER_STATEMENT]


def marks(values: Sequence[object]) -> str:
    return ",".join("?" * len(values))


def _values(rows: Sequence[Sequence[object]]) -> str:
    return "VALUES " + ",".join([f"({marks(rows[0])})"] * len(rows))


def _flat(rows: Sequence[Sequence[object]]) -> list[object]:
    return list(chain.from_iterable(rows))
