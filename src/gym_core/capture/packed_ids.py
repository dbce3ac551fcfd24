"""Token ids as a call holds them: in the two or three bytes each that they need, and not in four."""

from array import array
from collections.abc import Iterable, Sequence
from typing import Self, TypeAlias

from attrs import frozen

from gym_core.capture.planes import from_planes, little_endian, planes_of, without_zero_planes
from gym_core.errors import InputError

Ids: TypeAlias = "array[int]"


def checked_ids(ids: Iterable[int]) -> Ids:
    try:
        if not isinstance(ids, list | bytes | bytearray):
            return array("I", ids)
        checked = array("I")
        checked.fromlist(ids if isinstance(ids, list) else list(ids))  # Almost twice as quick as the constructor.
        return checked
    except (TypeError, OverflowError) as error:
        raise InputError(f"Token ids are whole numbers from 0 to 2**32 - 1: {error}.") from None


@frozen(weakref_slot=False)
class PackedIds:
    length: int
    _planes: bytes
    """End to end, without the high ones that are all zero."""

    @classmethod
    def from_planes(cls, planes: list[bytes], length: int) -> Self:
        if any(len(plane) != length for plane in planes):
            raise InputError("A call's ids are cut short.")
        return cls(length, b"".join(without_zero_planes(planes)))

    @property
    def width(self) -> int:
        """The bytes that each takes."""
        return len(self._planes) // (self.length or 1)

    def plane(self, number: int) -> bytes:
        return self._planes[number * self.length : (number + 1) * self.length] or bytes(self.length)


NO_TOKENS = PackedIds(0, b"")


def packed_ids(ids: Iterable[int] | PackedIds) -> PackedIds:
    if isinstance(ids, PackedIds):
        return ids
    checked = checked_ids(ids)
    return PackedIds(len(checked), b"".join(planes_of(little_endian(checked).tobytes(), 4)))


def joined_planes(parts: Sequence[PackedIds]) -> list[bytes]:
    width = max([part.width for part in parts], default=0)
    return [b"".join([part.plane(number) for part in parts]) for number in range(width)]


def unpacked(*parts: PackedIds) -> Ids:
    length = sum([part.length for part in parts])
    return little_endian(array("I", from_planes(joined_planes(parts), length, 4)))
