"""What a collection knows of ended rollouts, kept out of memory. The journal can always give it again."""

import sqlite3
import weakref
from collections.abc import Iterator, MutableMapping, Sequence
from itertools import chain
from typing import Any

from gym_core import StorageError

_ROWS_AT_ONCE = 400


class _Scratch:
    """SQLite holds 2 MB in memory and the rest in a temporary file without a name, so a kill leaves nothing behind."""

    _TABLE: str

    def __init__(self) -> None:
        self._sqlite = sqlite3.connect("", isolation_level=None, check_same_thread=False)
        self._sqlite.executescript(f"PRAGMA journal_mode = OFF; CREATE TABLE kept {self._TABLE}")
        weakref.finalize(self, self._sqlite.close)

    def _rows(self, statement: str, values: Sequence[object] = (), at_once: int = _ROWS_AT_ONCE) -> Iterator[Any]:
        try:
            cursor = self._sqlite.execute(statement, values)
            while rows := cursor.fetchmany(at_once):
                yield from rows
        except sqlite3.OperationalError as error:
            raise StorageError(
                f"Cannot write a temporary file: {error}. Set TMPDIR to a folder with free space, and run again; "
                "what was saved is safe."
            ) from None

    def _run(self, statement: str, *values: object) -> list[Any]:
        return list(self._rows(statement, values))


class DiskDict(_Scratch, MutableMapping[str, bytes]):
    _TABLE = "(key PRIMARY KEY, value) WITHOUT ROWID"

    def __getitem__(self, key: str) -> bytes:
        if found := self._run("SELECT value FROM kept WHERE key = ?", key):
            return bytes(found[0][0])
        raise KeyError(key)

    def __setitem__(self, key: str, value: bytes) -> None:
        self._run("INSERT OR REPLACE INTO kept VALUES (?, ?)", key, value)

    def __delitem__(self, key: str) -> None:
        self._run("DELETE FROM kept WHERE key = ?", key)

    def __iter__(self) -> Iterator[str]:
        return (key for (key,) in self._rows("SELECT key FROM kept"))

    def __len__(self) -> int:
        return int(self._run("SELECT count(*) FROM kept")[0][0])


class DiskRecords(_Scratch):
    """Records in the order of their keys. With `most`, only that many are kept: those with the lowest keys."""

    _TABLE = "(key, record); CREATE INDEX by_key ON kept (key)"

    def __init__(self, most: int | None = None) -> None:
        super().__init__()
        self._most, self._count = most, 0
        self._highest: bytes | None = None
        """Of the keys, once it is full."""

    def has_room_for(self, key: bytes) -> bool:
        return self._highest is None or key < self._highest

    def add(self, key: bytes, record: bytes) -> None:
        self._run("INSERT INTO kept VALUES (?, ?)", key, record)
        if self._count == self._most:
            self._run("DELETE FROM kept WHERE rowid = (SELECT rowid FROM kept ORDER BY key DESC LIMIT 1)")
        else:
            self._count += 1
        if self._count == self._most:
            [(self._highest,)] = self._run("SELECT max(key) FROM kept")

    def __iter__(self) -> Iterator[bytes]:
        # One at a time, since a record may be large.
        return (record for (record,) in self._rows("SELECT record FROM kept ORDER BY key, rowid", at_once=1))

    def __len__(self) -> int:
        return self._count


class DiskSorter(_Scratch):
    _TABLE = "(key, value)"

    def __init__(self) -> None:
        super().__init__()
        self._unwritten: list[tuple[Any, float]] = []

    def add(self, key: Any, value: float) -> None:
        # SQLite's text cannot hold half of a surrogate pair.
        self._unwritten.append((key.encode(errors="surrogatepass") if isinstance(key, str) else key, value))
        if len(self._unwritten) >= _ROWS_AT_ONCE:
            self._write()

    def ascending(self) -> Iterator[tuple[Any, float]]:
        self._write()
        for key, value in self._rows("SELECT key, value FROM kept ORDER BY key, value"):
            yield key.decode(errors="surrogatepass") if isinstance(key, bytes) else key, value

    def _write(self) -> None:
        if rows := self._unwritten:
            self._run(f"INSERT INTO kept VALUES {','.join(['(?, ?)'] * len(rows))}", *chain.from_iterable(rows))
            rows.clear()
