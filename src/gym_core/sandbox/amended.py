"""A mapping that shares most of its entries with others."""

from collections.abc import Iterator, Mapping, MutableMapping
from typing import TypeVar

_Key = TypeVar("_Key")
_Value = TypeVar("_Value")


class Amended(MutableMapping[_Key, _Value]):
    """It holds only its changes to `base`, which must never change. No value may be None."""

    def __init__(self, base: Mapping[_Key, _Value]) -> None:
        self._base = base
        self._changes: dict[_Key, _Value | None] = {}
        self._length = len(base)

    def copy(self) -> "Amended[_Key, _Value]":
        other = Amended(self._base)
        other._changes, other._length = self._changes.copy(), self._length
        return other

    def __contains__(self, key: object) -> bool:
        return self._changes[key] is not None if key in self._changes else key in self._base

    def __getitem__(self, key: _Key) -> _Value:
        value = self._changes[key] if key in self._changes else self._base[key]
        if value is None:
            raise KeyError(key)
        return value

    def __setitem__(self, key: _Key, value: _Value) -> None:
        if key not in self:
            self._length += 1
        self._changes[key] = value

    def __delitem__(self, key: _Key) -> None:
        if key not in self:
            raise KeyError(key)
        self._length -= 1
        if key in self._base:
            self._changes[key] = None
        else:
            del self._changes[key]

    def __iter__(self) -> Iterator[_Key]:
        yield from (key for key in self._base if key not in self._changes)
        yield from (key for key, value in self._changes.items() if value is not None)

    def __len__(self) -> int:
        return self._length
