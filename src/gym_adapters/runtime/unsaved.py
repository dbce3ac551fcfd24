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


def digests_of(instance: Resources, original_task: object) -> Digests:
    cls: Any = type(instance)
    values = {name: getattr(cls, name) for name in _containers_of(cls)} | _attributes_of(instance)
    skipped = ("state", "task", "_gym_step", *cls.transient)
    digests = {name: _digest(value) for name, value in values.items() if name not in skipped}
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


def _digest(value: object) -> str | None:
    try:
        in_order = sorted(value, key=repr) if isinstance(value, set | frozenset) else value
        return hashlib.sha256(pickle.dumps(in_order, protocol=5)).hexdigest()[:16]  # It is never loaded.
    except Exception:
        return None


def _is_equal(one: object, other: object) -> bool:
    try:
        return bool(one == other)
    except ValueError:  # Arrays refuse to say.
        return _digest(one) is not None and _digest(one) == _digest(other)
