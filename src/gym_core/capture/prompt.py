"""The ids that a model is sent, with no copy of those that earlier calls hold already."""

from collections.abc import Iterable, Iterator, Sequence
from typing import overload

from gym_core.capture.packed_ids import Ids, PackedIds, packed_ids, unpacked


class Prompt(Sequence[int]):
    """Each way to read it unpacks the ids anew, so take `to_array` once to read many."""

    __slots__ = ("_length", "_parts")

    def __init__(self, parts: Iterable[PackedIds]) -> None:
        self._parts = tuple(parts)
        self._length = sum([part.length for part in self._parts])

    def followed_by(self, more: Ids) -> "Prompt":
        return Prompt([*self._parts, packed_ids(more)]) if more else self

    def to_array(self) -> Ids:
        return unpacked(*self._parts)

    def tolist(self) -> list[int]:
        return self.to_array().tolist()

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[int]:
        return iter(self.to_array())

    @overload
    def __getitem__(self, index: int) -> int: ...
    @overload
    def __getitem__(self, index: slice) -> Ids: ...
    def __getitem__(self, index: int | slice) -> "int | Ids":
        if isinstance(index, slice) and index.stop is index.step is None:
            return self._last(len(range(self._length)[index]))
        return self.to_array()[index]

    def _last(self, count: int) -> Ids:
        """Only the parts that hold them are unpacked."""
        first, held = len(self._parts), 0
        while held < count:
            first -= 1
            held += self._parts[first].length
        return unpacked(*self._parts[first:])[held - count :]
