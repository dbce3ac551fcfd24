"""Keeping numbers under keys, in memory or on a disk."""

from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import groupby
from operator import itemgetter
from typing import Any, Protocol


class Sorter(Protocol):
    """Numbers under keys. Medians and figures by task need them all, and a run may have more than fit in memory."""

    def add(self, key: Any, value: float) -> None: ...

    def ascending(self) -> Iterable[tuple[Any, float]]: ...


class MemorySorter:
    def __init__(self) -> None:
        self._values: defaultdict[Any, array[float]] = defaultdict(lambda: array("d"))

    def add(self, key: Any, value: float) -> None:
        self._values[key].append(value)

    def ascending(self) -> Iterable[tuple[Any, float]]:
        return ((key, value) for key in sorted(self._values) for value in sorted(self._values[key]))


def by_key(sorter: Sorter) -> Iterator[tuple[Any, Iterator[float]]]:
    return ((key, map(itemgetter(1), pairs)) for key, pairs in groupby(sorter.ascending(), itemgetter(0)))
