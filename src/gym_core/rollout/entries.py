"""What is known of each group. A collection keeps millions that have ended, so those can go on a shelf."""

from collections.abc import Iterator, MutableMapping

from attrs import astuple, define

from gym_core import strict_json


@define
class GroupEntry:
    row_digest: str
    submission: int
    environment: str = ""
    timeout: float | None = None
    size: int = 0
    unended: int = 0
    failed: int = 0


class Entries(MutableMapping[str, GroupEntry]):
    """A shelved entry is read as a copy, so put it back before you change it."""

    def __init__(self, shelf: MutableMapping[str, bytes] | None = None) -> None:
        self.has_shelf = shelf is not None
        self._at_hand: dict[str, GroupEntry] = {}
        self._shelf = {} if shelf is None else shelf

    def shelve(self, group_id: str) -> None:
        self._shelf[group_id] = strict_json.dumps(astuple(self._at_hand[group_id], recurse=False))
        del self._at_hand[group_id]

    def __getitem__(self, group_id: str) -> GroupEntry:
        return self._at_hand.get(group_id) or GroupEntry(*strict_json.loads(self._shelf[group_id]))

    def __setitem__(self, group_id: str, entry: GroupEntry) -> None:
        if group_id not in self._at_hand:
            self._shelf.pop(group_id, None)
        self._at_hand[group_id] = entry

    def __delitem__(self, group_id: str) -> None:
        del (self._at_hand if group_id in self._at_hand else self._shelf)[group_id]

    def __iter__(self) -> Iterator[str]:
        yield from self._shelf
        yield from self._at_hand

    def __len__(self) -> int:
        return len(self._shelf) + len(self._at_hand)
