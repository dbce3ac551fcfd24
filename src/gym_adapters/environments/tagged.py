"""An exact JSON form for values that plain JSON would change or refuse: NumPy's, bytes, and text that is not valid.

Numbers, booleans, null and valid strings stand for themselves. All else is an array that begins with its kind.
Reading it runs no code of the writer's choosing.
"""

import base64
import io
import math
from collections import deque
from collections.abc import Iterable
from importlib import import_module
from itertools import chain
from pathlib import PurePath
from typing import Any

from pydantic_core import to_jsonable_python

from gym_core import unicode

_NUMBERS = frozenset((int, float, bool, type(None)))
_COLLECTIONS: dict[str, Any] = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset, "deque": deque}
_COLLECTION_TYPES = tuple(_COLLECTIONS.values())


def is_numpy(value: object) -> bool:
    return type(value).__module__.partition(".")[0] == "numpy"


def any_needs_tags(values: Iterable[Any]) -> bool:
    for value in values:
        if type(value) in _NUMBERS:
            continue
        if type(value) is str:
            needs = not unicode.is_valid(value)
        elif isinstance(value, dict):
            needs = any_needs_tags(value) or any_needs_tags(value.values())
        elif isinstance(value, _COLLECTION_TYPES):
            needs = any_needs_tags(value)
        elif isinstance(value, PurePath):
            needs = not unicode.is_valid(str(value))
        else:
            needs = isinstance(value, bytes | bytearray) or is_numpy(value)
        if needs:
            return True
    return False


def encode(value: Any) -> Any:
    """Values of other types, such as dates, take pydantic's JSON form, and only a model gives them back."""
    if is_numpy(value):
        return _encode_numpy(value)
    if type(value) is float and not math.isfinite(value):
        return ["float", repr(value)]
    if type(value) in _NUMBERS:
        return value
    if type(value) is str or isinstance(value, PurePath):
        text = str(value)
        return text if unicode.is_valid(text) else ["str", _base64(text.encode(errors="surrogatepass"))]
    if isinstance(value, bytes | bytearray):
        return ["bytes" if isinstance(value, bytes) else "bytearray", _base64(value)]
    if isinstance(value, dict):
        return ["dict", *map(encode, chain.from_iterable(value.items()))]
    for kind, collection in _COLLECTIONS.items():
        if isinstance(value, collection):
            return [kind, *map(encode, value)]
    return encode(to_jsonable_python(value))


def decode(encoded: Any) -> Any:
    if not isinstance(encoded, list):
        return encoded
    match encoded:
        case ["float", text]:
            return float(text)
        case ["str", text]:
            return base64.b64decode(text).decode(errors="surrogatepass")
        case ["bytes", text]:
            return base64.b64decode(text)
        case ["bytearray", text]:
            return bytearray(base64.b64decode(text))
        case ["dict", *members]:
            return dict(zip(map(decode, members[::2]), map(decode, members[1::2]), strict=True))
        case [kind, *members] if kind in _COLLECTIONS:
            return _COLLECTIONS[kind](map(decode, members))
    return _decode_numpy(encoded)


def with_plain_numbers(encoded: Any) -> Any:
    """The encoded value with Python's numbers in place of NumPy's."""
    match encoded:
        case ["numpy.number", _, _]:
            return encode(decode(encoded).item())
        case list():
            return [with_plain_numbers(each) for each in encoded]
    return encoded


def _encode_numpy(value: Any) -> list[Any]:
    numpy = import_module("numpy")
    if isinstance(value, numpy.number | numpy.bool_):  # Far smaller and quicker than a file for each.
        return ["numpy.number", value.dtype.str, _base64(value.tobytes())]
    is_scalar = isinstance(value, numpy.generic)
    if not (is_scalar or type(value) is numpy.ndarray):
        raise TypeError(f"of NumPy's types only scalars and plain arrays are saved, not a {type(value).__name__}")
    if value.dtype == object:
        return ["numpy.objects", value.shape, *map(encode, value.flat)]
    file = io.BytesIO()
    numpy.save(file, value, allow_pickle=False)
    return ["numpy.scalar" if is_scalar else "numpy.array", _base64(file.getvalue())]


def _decode_numpy(encoded: list[Any]) -> Any:
    numpy = import_module("numpy")
    match encoded:
        case ["numpy.number", dtype, text]:
            return numpy.frombuffer(base64.b64decode(text), dtype)[0]
        case ["numpy.objects", shape, *members]:
            return numpy.fromiter(map(decode, members), object, len(members)).reshape(shape)
        case ["numpy.scalar" | "numpy.array" as kind, text]:
            array = numpy.load(io.BytesIO(base64.b64decode(text)), allow_pickle=False)
            return array[()] if kind == "numpy.scalar" else array
    raise ValueError(f"{encoded!r:.60} is not a saved value")


def _base64(content: bytes | bytearray) -> str:
    return base64.b64encode(content).decode()
