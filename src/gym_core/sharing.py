"""Copies of JSON values that share their strings, so that a text is in memory once.

A reply is held by the agent and by its conversation, and neither may see the other's changes. Strings cannot
change, so only the lists and dicts around them need copying. Large or unusual values go through JSON instead.

Those lists and dicts take more room than a short text does, so a value that is seldom read can be kept *folded*.
"""

import math
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any, TypeAlias

import orjson

from gym_core import strict_json
from gym_core.strict_json import JsonObject

_MOST_DEPTH, _MOST_MEMBERS = 8, 32
_LEAST_SHARED_TEXT = 20  # Ids are longer, and the words that every reply has, such as "output_text", are shorter.
_UNCHANGED = frozenset((str, int, bool, type(None)))

Folded: TypeAlias = tuple[Any, ...]
"""A value's JSON with a 0 for each number and each longer string, followed by those. Like values share that outline."""


class _UnusualError(Exception):
    pass


def copied(value: Any) -> Any:
    """What `value` is once it has been through JSON."""
    try:
        # It refuses all keys but strings, and the halves of surrogate pairs, which JSON would join.
        orjson.dumps(value)
        return value if type(value) in _UNCHANGED else _copied(value, _MOST_DEPTH)
    except (_UnusualError, TypeError):
        return strict_json.loads(strict_json.dumps(value))


def folded(value: JsonObject) -> Folded | None:
    """`value` has been through JSON. None if it is large or deep."""
    leaves: list[Any] = []
    try:
        outline = _outline_of(value, leaves, _MOST_DEPTH)
    except _UnusualError:
        return None
    return _shared(strict_json.dumps(outline)), *leaves


def unfolded(value: Folded) -> Any:
    outline, *leaves = value
    return _filled(strict_json.loads(outline, any_depth=True), iter(leaves))


@lru_cache(maxsize=256)
def _shared(outline: bytes) -> bytes:
    return outline


def _copied(value: Any, depth: int) -> Any:
    """Of anything but the `_UNCHANGED`, which need no call."""
    kind = type(value)
    if kind is float and math.isfinite(value):
        return value
    copy: Any
    members: Iterable[tuple[Any, Any]]
    if isinstance(value, dict):
        copy = dict(value)
        members = value.items()
    elif kind is list or kind is tuple:
        copy = list(value)
        members = enumerate(value)
    else:
        raise _UnusualError
    if not depth or len(copy) > _MOST_MEMBERS:
        raise _UnusualError
    for place, each in members:
        if type(each) not in _UNCHANGED:
            copy[place] = _copied(each, depth - 1)
    return copy


def _outline_of(value: Any, leaves: list[Any], depth: int) -> Any:
    """Of a list or a dict."""
    if not depth or len(value) > _MOST_MEMBERS:
        raise _UnusualError
    outline = value.copy()
    for place, each in value.items() if type(value) is dict else enumerate(value):
        kind = type(each)
        if (kind is str and len(each) >= _LEAST_SHARED_TEXT) or kind is int or kind is float:
            leaves.append(each)
            outline[place] = 0
        elif kind is dict or kind is list:
            outline[place] = _outline_of(each, leaves, depth - 1)
    return outline


def _filled(outline: Any, leaves: Iterator[Any]) -> Any:
    if isinstance(outline, dict):
        return {key: _filled(each, leaves) for key, each in outline.items()}
    if isinstance(outline, list):
        return [_filled(each, leaves) for each in outline]
    return next(leaves) if type(outline) is int else outline
