"""JSON that any parser reads and that keeps large integers exact.

Journals hold integers beyond 64 bits, and halves of surrogate pairs, which a hosted model emits when it cuts a reply
inside an emoji. Only the standard library reads both. orjson is several times as fast and writes NaN as null, so it
reads and writes all the rest. The digests of format 1 depend on that too.
"""

import gc
import json
import math
from collections.abc import Mapping
from typing import Any, NoReturn

import orjson

JsonObject = dict[str, Any]

_MAX_DEPTH = 200
_DIGITS_AS_ZEROS = bytes.maketrans(b"123456789", b"000000000")
_LONG_NUMBER = b"0" * 19  # It may not fit in 64 bits.
_TOO_DEEP = f"nested more than {_MAX_DEPTH} levels deep"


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


def dumps_and_copy(value: object) -> tuple[bytes, Any]:
    """The JSON of `value`, and what that reads back as, at any depth."""
    try:
        text = memoryview(orjson.dumps(value, default=plain)).tobytes()
    except TypeError:
        text = dumps_slowly(value, sort_keys=False)
        return text, _loads_slowly(text)
    if type(value) is str:  # It cannot change, and the original may be in memory anyway.
        return text, value
    # orjson writes no integer that it would round, so the text need not be searched for one.
    return text, orjson.loads(text) if len(text) <= _PIECE_BYTES else _loads_slowly(text)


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
    content = text.encode(errors="surrogatepass") if isinstance(text, str) else text
    try:
        value = orjson.loads(content) if _suits_orjson(content) else _loads_slowly(text)
    except orjson.JSONDecodeError:
        value = _loads_slowly(text)
    if not any_depth and len(text) > 2 * _MAX_DEPTH and _is_too_deep(value):
        raise ValueError(_TOO_DEEP)
    return value


def _suits_orjson(content: object) -> bool:
    """It would round a large integer, and takes much memory for a large text."""
    if not isinstance(content, bytes) or len(content) > _PIECE_BYTES:
        return False
    return _LONG_NUMBER not in content.translate(_DIGITS_AS_ZEROS)


def _loads_slowly(text: bytes | str) -> Any:
    text = text if isinstance(text, str) else str(text, "utf-8")
    try:
        return _DECODER.decode(text.removeprefix("\ufeff"))
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None


def _is_too_deep(value: object) -> bool:
    level = [value]
    for _ in range(_MAX_DEPTH + 1):
        level = gc.get_referents(*level)  # All that its lists and dicts hold, with no loop in Python over token ids.
        if not level:
            return False
    return True


def fits_in_memory(text: bytes | str, budget: int) -> bool:
    """Whether `text` would take at most about `budget` bytes once parsed. `[],` takes 20 times its own size."""
    if len(text) * _MAX_PER_BYTE <= budget:
        return True
    content = text.encode(errors="replace") if isinstance(text, str) else text
    cost = len(content) + content.count(b'"') // 2 * _STRING_COST + _cost_of_marks(content)
    if cost <= budget:
        return True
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


def _finite(text: str) -> float:
    if math.isinf(number := float(text)):
        raise ValueError(f"{text:.30} is too large for a float; write it as a string")
    return number


_DECODER = json.JSONDecoder(parse_constant=_refuse_constant, parse_float=_finite)


def with_attachment(text: bytes, attachment: bytes) -> bytes:
    """JSON followed by binary data. JSON holds no zero byte, so one can part them."""
    return text + b"\0" + attachment if attachment else text


def split_attachment(record: bytes) -> tuple[bytes, bytes]:
    text, _, attachment = record.partition(b"\0")
    return text, attachment


def finite(number: Any) -> float | None:
    """None for all that is not a finite number."""
    try:
        value = math.nan if isinstance(number, str | bytes) else float(number)
    except (TypeError, ValueError, OverflowError):
        return None
    return value if math.isfinite(value) else None
