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
    planes: bytes
    """End to end, without the high ones that are all zero."""

    @property
    def last(self) -> int:
        return int.from_bytes(self.planes[self.length - 1 :: self.length], "little")

    @classmethod
    def from_planes(cls, planes: list[bytes], length: int) -> Self:
        if any(len(plane) != length for plane in planes):
            raise InputError("A call's ids are cut short.")
        return cls(length, b"".join(without_zero_planes(planes)))


NO_TOKENS = PackedIds(0, b"")


def packed_ids(ids: Iterable[int] | PackedIds) -> PackedIds:
    if isinstance(ids, PackedIds):
        return ids
    checked = checked_ids(ids)
    return PackedIds(len(checked), b"".join(planes_of(little_endian(checked).tobytes(), 4)))


def joined_planes(parts: Sequence[PackedIds]) -> list[bytes]:
    # A prompt has two parts for each turn, so nothing is called for each part.
    held = [(part.planes, part.length) for part in parts if part.length]
    width = max([len(planes) // length for planes, length in held], default=0)
    return [
        b"".join([planes[number * length : (number + 1) * length] or bytes(length) for planes, length in held])
        for number in range(width)
    ]


def unpacked(*parts: PackedIds) -> Ids:
    length = sum([part.length for part in parts])
    return little_endian(array("I", from_planes(joined_planes(parts), length, 4)))
