"""Reads a client's requests at the cost of what each adds.

A client sends its whole conversation with every call, so a body is mostly the one before it, byte for byte, with more
entries at the end of one list. Then only those are parsed. Any other body is parsed whole, and the value is the same
either way. It shares its older parts with the earlier values, so none of them may be changed.
"""

from bisect import bisect_left
from typing import Any, NamedTuple

from gym_core import strict_json

_LISTS = ("input", "messages")


class Body(NamedTuple):
    text: bytes
    value: Any
    growing: str | None = None
    """The name of the list that has been seen to grow."""
    end: int = 0
    """Where in the text its closing bracket is."""


def read_after(earlier: Body | None, text: bytes) -> Body:
    """Raises `ValueError` if `text` is not JSON."""
    if earlier and earlier.growing and (added := _entries_added(earlier.text, earlier.end, text)):
        name = earlier.growing
        value = earlier.value | {name: earlier.value[name] + added}
        return Body(text, value, name, earlier.end + len(text) - len(earlier.text))
    body = Body(text, strict_json.loads(text))
    return _with_its_growth(earlier, body) if earlier else body


def _with_its_growth(earlier: Body, body: Body) -> Body:
    """A bracket may close any list, or stand in a string. The two whole values show which list has got the entries."""
    if not (isinstance(earlier.value, dict) and isinstance(body.value, dict)):
        return body
    end = _first_difference(earlier.text, body.text)
    if added := _entries_added(earlier.text, end, body.text):
        for name in _LISTS:
            before = earlier.value.get(name)
            if isinstance(before, list) and body.value.get(name) == before + added:
                return body._replace(growing=name, end=end + len(body.text) - len(earlier.text))
    return body


def _entries_added(old: bytes, end: int, new: bytes) -> list[Any] | None:
    """If `new` is `old` with a comma and more entries before the bracket at `end`."""
    new_end = end + len(new) - len(old)
    if new_end <= end or old[end : end + 1] != b"]" or new[end] != ord(","):
        return None
    view = memoryview(old)
    if not (new.startswith(view[:end]) and new.endswith(view[end:])):
        return None
    entries = new[end + 1 : new_end]
    try:
        nested = strict_json.loads(b"[[" + entries + b"]]")  # As deep as they are in the body.
    except ValueError:
        return None
    return nested[0] if len(nested) == 1 else None


def _first_difference(old: bytes, new: bytes) -> int:
    view = memoryview(old)
    return bisect_left(range(len(old)), True, key=lambda place: not new.startswith(view[: place + 1]))
