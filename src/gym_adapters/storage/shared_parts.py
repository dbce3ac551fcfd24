"""Keeps the content of a shared part once, however many journals hold it, and frees it with the last.

A journal's own record of such a part is empty. The part is an owner too, under its own name: it has the content, and
an empty record for each holder.
"""

import sqlite3

from gym_core.parts import SHARED
from gym_core.records import Batch, Change, Delete, Put

CONTENT, _HOLDER = "content", "holder/"


def any_in(sqlite: sqlite3.Connection) -> bool:
    query = f"SELECT 1 FROM records WHERE owner GLOB '{SHARED}*' LIMIT 1"
    return sqlite.execute(query).fetchone() is not None


def with_contents_apart(batch: Batch, sqlite: sqlite3.Connection) -> Batch:
    """What to apply in place of `batch`. Call it within the transaction."""
    released = [(owner, slot) for owner, slot in batch.deleted if slot.startswith(SHARED)]
    for owner in batch.cleared:
        released += sqlite.execute(
            f"SELECT owner, slot FROM records WHERE owner = ? AND slot GLOB '{SHARED}*'", [owner]
        )
    leaving: dict[str, set[str]] = {}
    for owner, part in released:
        leaving.setdefault(part, set()).add(_HOLDER + owner)
    arriving = [Put(*put) for put in batch.puts if put[1].startswith(SHARED)]

    changes: list[Change] = [Delete(part, holder) for part, holders in leaving.items() for holder in holders]
    for put in arriving:
        changes += [Put(put.owner, put.slot, b""), Put(put.slot, _HOLDER + put.owner, b"")]
        if not _slots_of(put.slot, 1, sqlite):
            changes.append(Put(put.slot, CONTENT, put.body))
    for part in leaving.keys() - {put.slot for put in arriving}:
        going = {CONTENT, *leaving[part]}
        if going.issuperset(_slots_of(part, len(going) + 1, sqlite)):
            changes.append(Delete(part))
    batch.add(changes)
    return batch


def _slots_of(part: str, most: int, sqlite: sqlite3.Connection) -> list[str]:
    return [slot for (slot,) in sqlite.execute("SELECT slot FROM records WHERE owner = ? LIMIT ?", [part, most])]
