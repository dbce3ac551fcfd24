"""Text that UTF-8 can carry.

A Python string may hold half of a surrogate pair: from a file name in another encoding, or a reply that was cut
inside an emoji. Tokenizers and strict servers refuse it.
"""

import re
from typing import Any, TypeVar, cast

import orjson

_T = TypeVar("_T")

_SURROGATE = re.compile("[\ud800-\udfff]")


def is_valid(text: str) -> bool:
    return text.isascii() or not _SURROGATE.search(text)


def valid(text: str | bytes | bytearray) -> str:
    """With U+FFFD for each part that is not a character."""
    if not isinstance(text, str):
        return text.decode(errors="replace")
    return text if is_valid(text) else text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")


def valid_throughout(value: _T) -> _T:
    """A JSON value with every string valid. It is the same object if they all are."""
    try:
        orjson.dumps(value)  # The quickest way to look at each string.
    except TypeError:  # It also refuses large integers and great depth.
        return value if _is_valid_throughout([value]) else cast(_T, _repaired(value))
    return value


def _is_valid_throughout(pending: list[Any]) -> bool:
    for value in pending:  # It grows as containers are opened.
        if isinstance(value, str):
            if not is_valid(value):
                return False
        elif isinstance(value, dict):
            pending += value
            pending += value.values()
        elif isinstance(value, list):
            pending += value
    return True


def _repaired(value: Any) -> Any:
    if isinstance(value, dict):
        return {valid(key): _repaired(each) for key, each in value.items()}
    if isinstance(value, list):
        return [_repaired(each) for each in value]
    return valid(value) if isinstance(value, str) else value
