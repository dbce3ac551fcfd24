"""What is known of each group, in little memory: a collection keeps millions that have ended."""

import re
import struct
from collections.abc import Iterator, MutableMapping

from attrs import define

_PACKED = struct.Struct("<16sQII")
_INDEX = re.compile(r"0|[1-9][0-9]{0,9}")
_WIDEST_GAP = 2**20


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
    """A packed entry is read as a copy, so put it back before you change it."""

    def __init__(self) -> None:
        self._whole: dict[str, GroupEntry] = {}
        self._packed = bytearray()

    def pack(self, group_id: str) -> None:
        """For a group that has ended. Only a plain one whose id is a task's index fits."""
        entry, at = self._whole[group_id], _offset(group_id)
        if (
            at is not None
            and at - len(self._packed) < _WIDEST_GAP * _PACKED.size
            and not (entry.environment or entry.timeout)
        ):
            self._packed += bytes(max(at + _PACKED.size - len(self._packed), 0))
            _PACKED.pack_into(
                self._packed, at, bytes.fromhex(entry.row_digest), entry.submission, entry.size, entry.failed
            )
            del self._whole[group_id]

    def __getitem__(self, group_id: str) -> GroupEntry:
        if entry := self._whole.get(group_id):
            return entry
        if (at := _offset(group_id)) is not None and at < len(self._packed):
            row_digest, submission, size, failed = _PACKED.unpack_from(self._packed, at)
            if size:
                return GroupEntry(row_digest.hex(), submission, size=size, failed=failed)
        raise KeyError(group_id)

    def __setitem__(self, group_id: str, entry: GroupEntry) -> None:
        self._clear_packed(group_id)
        self._whole[group_id] = entry

    def __delitem__(self, group_id: str) -> None:
        self._clear_packed(group_id)
        self._whole.pop(group_id, None)

    def __iter__(self) -> Iterator[str]:
        yield from (
            str(index) for index, (_, _, size, _) in enumerate(_PACKED.iter_unpack(bytes(self._packed))) if size
        )
        yield from self._whole

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def _clear_packed(self, group_id: str) -> None:
        if (at := _offset(group_id)) is not None and at < len(self._packed):
            self._packed[at : at + _PACKED.size] = bytes(_PACKED.size)


def _offset(group_id: str) -> int | None:
    return int(group_id) * _PACKED.size if _INDEX.fullmatch(group_id) else None
