"""What a session keeps on `self` beside `state`, and would lose in a recovery.

A digest of each such attribute is saved with the state. The state is installed only in a new instance whose own
attributes are the same. Otherwise the session is recovered from its seed, which builds them up again.
"""

import hashlib
import pickle
from collections import deque
from collections.abc import Mapping
from functools import cache
from typing import Any

from gym_adapters.runtime.resources import Resources

Digests = dict[str, str | None]
"""By attribute. None stands for a value that cannot be compared, and is equal to nothing."""

_CONTAINERS = (list, dict, set, deque, bytearray)
_MOST_BYTES = 2**16
_too_large: set[tuple[type, str]] = set()


def digests_of(instance: Resources, original_task: object) -> Digests:
    cls: Any = type(instance)
    own = _attributes_of(instance)
    values = {name: getattr(cls, name) for name in _containers_of(cls)} | own
    digests: Digests = {}
    for name in values.keys() - {"state", "task", "_gym_step", *cls.transient}:
        try:
            digests[name] = _digest(values[name], (cls, name))
        except _TooLarge:  # On the class, that is a table which all sessions read.
            digests[name] = None if name in own else f"{len(values[name])} entries"
    if "task" not in cls.transient and not _is_equal(instance.task, original_task):
        digests["task"] = None
    return digests


def differing(before: Mapping[str, str | None], after: Mapping[str, str | None]) -> list[str]:
    return [name for name in {**before, **after} if before.get(name) is None or before[name] != after.get(name)]


@cache
def _containers_of(cls: type) -> list[str]:
    """Those on the class, which `self.items.append` changes too. A name in capitals says that one is constant."""
    names = dict.fromkeys(name for base in cls.__mro__ for name in vars(base))
    own = [name for name in names if not (hasattr(Resources, name) or name.isupper() or name.startswith("__"))]
    return [name for name in own if isinstance(getattr(cls, name, None), _CONTAINERS)]


def _attributes_of(instance: object) -> dict[str, Any]:
    match object.__getstate__(instance):
        case (_, dict(slots)):
            return vars(instance) | slots
    return vars(instance)


class _TooLarge(Exception):
    """Comparing it after every step would slow all rollouts down."""


class _Hashing:
    def __init__(self) -> None:
        self.hash, self._size = hashlib.sha256(), 0

    def write(self, data: Any) -> None:
        self._size += memoryview(data).nbytes
        if self._size > _MOST_BYTES:
            raise _TooLarge
        self.hash.update(data)


def _digest(value: object, place: tuple[type, str]) -> str | None:
    if place in _too_large:
        raise _TooLarge
    try:
        in_order = sorted(value, key=repr) if isinstance(value, set | frozenset) else value
        pickle.dump(in_order, hashing := _Hashing(), protocol=4)  # It is never loaded.
    except _TooLarge:
        _too_large.add(place)
        raise
    except Exception:
        return None
    return hashing.hash.hexdigest()[:16]


def _is_equal(one: object, other: object) -> bool:
    try:
        return bool(one == other)
    except ValueError:  # Arrays refuse to say.
        return False
