"""The journal as a store sees it: opaque records, named by an owner and a slot.

The core hands out changes in order. A store applies each batch whole or not at all, and never
lets a later batch survive without an earlier one. The layout is in docs/storage.md.
"""

from collections.abc import Iterable

from attrs import define, field, frozen


@frozen
class Put:
    """A change that stores a record."""

    owner: str
    slot: str
    body: bytes

    def __reduce__(self) -> tuple[type["Put"], tuple[str, str, bytes]]:
        """Workers send several for each step, and the owner loads this form in half the time."""
        return Put, (self.owner, self.slot, self.body)


@frozen
class Delete:
    """A change that removes a record."""

    owner: str
    slot: str | None = None
    """None deletes all the owner's records."""


Change = Put | Delete

Place = tuple[str, str]
"""A record's owner and slot."""


@define
class Batch:
    """Changes folded into their net effect: clear the owners, delete the slots, then put the records."""

    cleared: set[str] = field(factory=set)
    _slots: dict[str, dict[str, bytes | None]] = field(factory=dict)

    def add(self, changes: Iterable[Change]) -> None:
        for change in changes:
            if change.slot is None:
                self.cleared.add(change.owner)
                self._slots.pop(change.owner, None)
            else:
                self._slots.setdefault(change.owner, {})[change.slot] = change.body if isinstance(change, Put) else None

    @property
    def deleted(self) -> list[tuple[str, str]]:
        return [(owner, slot) for owner, slots in self._slots.items() for slot, body in slots.items() if body is None]

    @property
    def puts(self) -> list[tuple[str, str, bytes]]:
        return [(o, slot, body) for o, slots in self._slots.items() for slot, body in slots.items() if body is not None]

    def __len__(self) -> int:
        return len(self.cleared) + sum(map(len, self._slots.values()))


def records_left_by(changes: Iterable[Change]) -> list[Put]:
    batch = Batch()
    batch.add(changes)
    return [Put(*put) for put in batch.puts]
