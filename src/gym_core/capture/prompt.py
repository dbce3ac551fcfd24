"""The ids that a model is sent, with no copy of those that earlier calls hold already."""

from array import array
from collections.abc import Iterable, Iterator, Sequence
from typing import overload

from gym_core.capture.call import Ids


class Prompt(Sequence[int]):
    """Each way to read it joins the parts anew, so take `packed` once to read many ids."""

    __slots__ = ("_length", "_parts")

    def __init__(self, parts: Iterable[Ids]) -> None:
        """They must not change."""
        self._parts = tuple(parts)
        self._length = sum(map(len, self._parts))

    def followed_by(self, more: Ids) -> "Prompt":
        return Prompt([*self._parts, more]) if more else self

    def packed(self) -> Ids:
        return array("I", b"".join(self._parts))

    def tolist(self) -> list[int]:
        return self.packed().tolist()

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[int]:
        return iter(self.packed())

    @overload
    def __getitem__(self, index: int) -> int: ...
    @overload
    def __getitem__(self, index: slice) -> Ids: ...
    def __getitem__(self, index: int | slice) -> "int | Ids":
        return self.packed()[index]
