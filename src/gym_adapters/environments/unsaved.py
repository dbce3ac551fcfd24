"""What a session would lose in a recovery: above all, what it keeps on `self` beside `state`.

A digest of each such attribute is saved with the state. The state is installed only in a new instance whose own
attributes are the same. Otherwise the session is recovered from its seed, which builds them up again.
"""

import hashlib
import inspect
import pickle
import re
from collections import deque
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cache
from typing import Any

from pydantic import BaseModel

from gym_adapters.environments import tagged
from gym_adapters.environments.resources import Resources
from gym_adapters.environments.values import fields_of

Digests = dict[str, str | None]
"""By attribute. None stands for a value that cannot be compared, and is equal to nothing."""

_CONTAINERS = (list, dict, set, deque, bytearray)
_SCALARS = frozenset((str, int, float, bool, bytes, type(None)))
_ASSIGNMENT = re.compile(r"\bself\.(\w+) *[-+*/|&^%]*=(?!=)")
_MOST_BYTES = 2**16
_too_large: set[tuple[type, str]] = set()


def digests_of(instance: Resources, original_task: object) -> Digests:
    cls: Any = type(instance)
    own = _attributes_of(instance)
    unwatched = {"state", "task", "__gym_step__", "__gym_sandbox__", *cls.transient}
    # A state of format 1 may have no digests. These keep it out of a class that could have had more on `self`.
    digests: Digests = dict.fromkeys(_assigned_by(cls) - unwatched, "unset")
    for name in {*_containers_of(cls), *own} - unwatched:
        value = own[name] if name in own else getattr(cls, name)
        try:
            digests[name] = _digest(value, (cls, name))
        except _TooLarge:  # On the class, that is a table which all sessions read.
            digests[name] = None if name in own else f"{len(value)} entries"
    if "task" not in cls.transient and not _is_equal(instance.task, original_task):
        digests["task"] = None
    return digests


def differing(before: Mapping[str, str | None], after: Mapping[str, str | None]) -> list[str]:
    return [name for name in {**before, **after} if before.get(name) is None or before[name] != after.get(name)]


def flaw_in_copy(state: object, restored: object) -> str | None:
    """What `==` does not see: a saved state keeps neither shared objects nor the classes of its containers."""
    if isinstance(state, BaseModel) and _SCALARS.issuperset(map(type, _members_of(state))):
        return None
    seen: set[int] = set()
    pairs: list[tuple[Any, Any]] = [(state, restored)]
    while pairs:
        value, copied = pairs.pop()
        if isinstance(value, _CONTAINERS) and type(value) is not type(copied):
            return f"a {type(value).__name__} that would come back as a {type(copied).__name__}"
        if (identity := _identity_of(value)) is not None:
            if identity in seen:
                return f"one {type(value).__name__} in two places"
            seen.add(identity)
        if type(value) is type(copied):
            members = zip(_members_of(value), _members_of(copied), strict=False)
            pairs += [pair for pair in members if type(pair[0]) not in _SCALARS]
    return None


def _identity_of(value: Any) -> int | None:
    """Of what can be changed in place. The views of an array share that of its memory."""
    if tagged.is_numpy(value) and hasattr(value, "__setitem__"):
        return id(value if value.base is None else value.base)
    is_frozen = getattr(value, "model_config", {}).get("frozen")
    return id(value) if isinstance(value, _CONTAINERS) or (fields_of(value) and not is_frozen) else None


def _members_of(value: Any) -> Iterable[Any]:
    if isinstance(value, (list, tuple, deque)):
        return value
    return (value if isinstance(value, dict) else fields_of(value) or {}).values()


@cache
def _containers_of(cls: type) -> list[str]:
    """Those on the class, which `self.items.append` changes too. A name in capitals says that one is constant."""
    names = dict.fromkeys(name for base in cls.__mro__ for name in vars(base))
    own = [name for name in names if not (hasattr(Resources, name) or name.isupper() or name.startswith("__"))]
    return [name for name in own if isinstance(getattr(cls, name, None), _CONTAINERS)]


@cache
def _assigned_by(cls: type) -> set[str]:
    """The attributes of `self` that its methods assign to."""
    names: set[str] = set()
    for base in set(cls.__mro__) - set(Resources.__mro__):
        with suppress(OSError, TypeError):  # It has no source.
            names.update(_ASSIGNMENT.findall(inspect.getsource(base)))
    return names


def _attributes_of(instance: object) -> dict[str, Any]:
    state = object.__getstate__(instance)
    return vars(instance) | state[1] if isinstance(state, tuple) else vars(instance)  # The second holds its slots.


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
