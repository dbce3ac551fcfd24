"""JSON that any parser reads and that keeps large integers exact.

The fast paths cover nearly all values. The standard library takes the rest: integers beyond 64 bits,
and half of a surrogate pair, which an engine emits when it cuts a reply inside an emoji.
"""

import json
from typing import Any, NoReturn

import orjson
from pydantic_core import from_json

JsonObject = dict[str, Any]

_TOO_DEEP = "nested more than 200 levels deep"  # The limit of the fast decoder.


def dumps(value: object, *, sort_keys: bool = False) -> bytes:
    """Encode `value` compactly. NaN and infinities become null."""
    # A copy, since orjson's result holds on to a buffer of up to 16 times its size.
    return memoryview(dumps_briefly(value, sort_keys)).tobytes()


def dumps_briefly(value: object, sort_keys: bool = False) -> bytes:
    """For a text that is not kept."""
    try:
        return orjson.dumps(value, option=orjson.OPT_SORT_KEYS if sort_keys else 0)
    except TypeError:
        finite = json.loads(json.dumps(value), parse_constant=lambda _: None)
        return json.dumps(finite, sort_keys=sort_keys, separators=(",", ":")).encode()


def loads(text: bytes | str, *, any_depth: bool = False) -> Any:
    """Decode `text`, or raise `ValueError` (a `json.JSONDecodeError` where there is a position).

    `any_depth` is for our own records, which wrap input that may already be at the limit.
    """
    try:
        return from_json(text, allow_inf_nan=False)
    except (ValueError, TypeError) as error:
        if "recursion limit" in str(error) and not any_depth:
            raise ValueError(_TOO_DEEP) from None
    try:
        return json.loads(text, parse_constant=_refuse_constant)
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a JSON value; write null or a number")


def with_attachment(text: bytes, attachment: bytes) -> bytes:
    """JSON followed by binary data. JSON holds no zero byte, so one can part them."""
    return text + b"\0" + attachment if attachment else text


def split_attachment(record: bytes) -> tuple[bytes, bytes]:
    text, _, attachment = record.partition(b"\0")
    return text, attachment
