"""JSON that any parser reads and that keeps large integers exact.

No fast library takes half of a surrogate pair, which an engine emits when it cuts a reply inside an emoji, and orjson
takes no integer beyond 64 bits. Journals hold both. The standard library takes everything, but alone it adds about a
tenth to an in-process turn and reads token ids and logprobs four times as slowly. So it gets only what they refuse.
"""

import json
from collections.abc import Mapping
from typing import Any, NoReturn

import orjson
from pydantic_core import from_json

JsonObject = dict[str, Any]

_TOO_DEEP = "nested more than 200 levels deep"  # The limit of the fast decoder.


# The bytes of memory that a parsed value and one copy of it take, by the mark that comes with it.
_COSTS = {b",": 48, b"[": 256, b"{": 384}
_STRING_COST = 64
_MAX_PER_BYTE = max(_COSTS.values()) + 1
_PIECE_BYTES = 2**20


def dumps(value: object, *, sort_keys: bool = False) -> bytes:
    """Encode `value` compactly. NaN and infinities become null, and NumPy's values become plain ones."""
    try:
        text = orjson.dumps(value, default=plain, option=orjson.OPT_SORT_KEYS if sort_keys else 0)
    except TypeError:
        return dumps_slowly(value, sort_keys=sort_keys)
    # A copy, since orjson's result holds on to a buffer of up to 16 times its size.
    return memoryview(text).tobytes()


def dumps_slowly(value: object, *, sort_keys: bool) -> bytes:
    """For what orjson refuses."""
    finite = json.loads(json.dumps(value, default=plain), parse_constant=lambda _: None)
    return json.dumps(finite, sort_keys=sort_keys, separators=(",", ":")).encode()


def plain(value: Any) -> Any:
    """What stands in JSON for a value of another type."""
    if hasattr(value, "tolist"):  # NumPy, pandas and torch values.
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(f"a {type(value).__name__} is not JSON serializable; use plain values")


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


def fits_in_memory(text: bytes | str, budget: int) -> bool:
    """Whether `text` would take at most about `budget` bytes once parsed. `[],` takes 20 times its own size."""
    if len(text) * _MAX_PER_BYTE <= budget:
        return True
    content = text.encode(errors="replace") if isinstance(text, str) else text
    cost = len(content) + content.count(b'"') // 2 * _STRING_COST + _cost_of_marks(content)
    if cost <= budget or b"\0" in content:  # In UTF-16, a byte that looks like a quote may be none.
        return cost <= budget
    # Marks within strings cost nothing. With the escapes gone, every quote begins or ends a string.
    unescaped = content.replace(b"\\\\", b"").replace(b'\\"', b"")
    cost, quotes = len(content), 0
    for start in range(0, len(unescaped), _PIECE_BYTES):
        parts = unescaped[start : start + _PIECE_BYTES].split(b'"')
        cost += _cost_of_marks(b"".join(parts[quotes % 2 :: 2]))
        quotes += len(parts) - 1
        if cost + quotes // 2 * _STRING_COST > budget:
            return False
    return True


def _cost_of_marks(text: bytes) -> int:
    return sum(text.count(mark) * cost for mark, cost in _COSTS.items())


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a JSON value; write null or a number")


def with_attachment(text: bytes, attachment: bytes) -> bytes:
    """JSON followed by binary data. JSON holds no zero byte, so one can part them."""
    return text + b"\0" + attachment if attachment else text


def split_attachment(record: bytes) -> tuple[bytes, bytes]:
    text, _, attachment = record.partition(b"\0")
    return text, attachment
