"""Copies of JSON values that share their strings, so that a text is in memory once.

A reply is held by the agent, by its conversation and by the journal, and none may see another's changes. Strings cannot
change, so only the lists and dicts around them need copying. Large or unusual values go through JSON instead.

Those lists and dicts take more room than a short text does, so a value that is seldom read can be kept *folded*.
"""

import math
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, TypeAlias

from gym_core import strict_json, unicode

_MOST_DEPTH, _MOST_MEMBERS = 8, 32
_LEAST_SHARED_TEXT = 20  # Ids are longer, and the words that every reply has, such as "output_text", are shorter.

Folded: TypeAlias = tuple[Any, ...]
"""A value's JSON with a 0 for each number and each longer string, followed by those. Like values share that outline."""


class _UnusualError(Exception):
    pass


def copied(value: Any, *, any_depth: bool = False) -> Any:
    """What `value` is once it has been through JSON."""
    try:
        return _copied(value, _MOST_DEPTH)
    except _UnusualError:
        return strict_json.loads(strict_json.dumps(value), any_depth=any_depth)


def folded(value: Any) -> Folded | None:
    """`value` has been through JSON. None if it is large or deep."""
    leaves: list[Any] = []
    try:
        outline = strict_json.dumps(_outline_of(value, leaves, _MOST_DEPTH))
    except _UnusualError:
        return None
    return _shared(outline), *leaves


def unfolded(value: Folded) -> Any:
    outline, *leaves = value
    return _filled(strict_json.loads(outline, any_depth=True), iter(leaves))


@lru_cache(maxsize=256)
def _shared(outline: bytes) -> bytes:
    return outline


def _copied(value: Any, depth: int) -> Any:
    kind = type(value)
    if kind is str:
        if value.isascii() or unicode.is_valid(value):  # JSON would join the halves of a surrogate pair.
            return value
    elif value is None or kind is int or kind is bool or (kind is float and math.isfinite(value)):
        return value
    elif (kind is list or kind is tuple) and depth and len(value) <= _MOST_MEMBERS:
        return [_copied(each, depth - 1) for each in value]
    elif isinstance(value, dict) and depth and len(value) <= _MOST_MEMBERS and _has_plain_keys(value):
        return {key: _copied(each, depth - 1) for key, each in value.items()}
    raise _UnusualError


def _has_plain_keys(value: dict[Any, Any]) -> bool:
    return set(map(type, value)) <= {str} and "".join(value).isascii()


def _outline_of(value: Any, leaves: list[Any], depth: int) -> Any:
    kind = type(value)
    if kind is dict or kind is list:
        if not depth or len(value) > _MOST_MEMBERS:
            raise _UnusualError
        if kind is list:
            return [_outline_of(each, leaves, depth - 1) for each in value]
        return {key: _outline_of(each, leaves, depth - 1) for key, each in value.items()}
    if kind is int or kind is float or (kind is str and len(value) >= _LEAST_SHARED_TEXT):
        leaves.append(value)
        return 0
    return value


def _filled(outline: Any, leaves: Iterator[Any]) -> Any:
    if isinstance(outline, dict):
        return {key: _filled(each, leaves) for key, each in outline.items()}
    if isinstance(outline, list):
        return [_filled(each, leaves) for each in outline]
    return next(leaves) if type(outline) is int else outline
