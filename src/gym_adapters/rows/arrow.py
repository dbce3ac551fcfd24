"""Parquet files and Arrow's batches, as rows of JSON values."""

import math
import struct
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from gym_adapters.rows.text import opened
from gym_core import strict_json
from gym_core.errors import InputError, SetupError
from gym_core.strict_json import JsonObject

try:
    import pyarrow as pa
    from pyarrow import parquet, types
except ImportError:
    raise SetupError(
        'Parquet needs pyarrow. Install gym-core with its `parquet` extra (in a clone: pip install ".[parquet]").'
    ) from None

ROWS_AT_ONCE = 64  # Few, since a row may be a long conversation.
_BUFFER_BYTES = 2**16  # Without a buffer, pyarrow reads a column's whole row group, which may be all of the file.

_Converter = Callable[[Any], Any]


def read_parquet(path: Path) -> Iterator[tuple[int, JsonObject]]:
    with opened(path) as file:
        try:
            table = parquet.ParquetFile(
                file, buffer_size=_BUFFER_BYTES, pre_buffer=False, page_checksum_verification=True
            )
            yield from rows_in(table.iter_batches(ROWS_AT_ONCE, use_threads=False), str(path))
        except (pa.ArrowException, OSError) as error:
            cause = str(error).strip().rstrip(".")
            raise InputError(f"{path} cannot be read as Parquet ({cause}). Copy or write it again.") from None


def rows_in(batches: Iterable[Any], where: str) -> Iterator[tuple[int, JsonObject]]:
    """Each row with its number, from 1."""
    number, converters = 0, None
    for batch in batches:
        if converters is None:
            converters = _converters_of(batch.schema, where)
        columns = [_values_of(batch, name, where) for name in batch.schema.names]
        for values in zip(*columns, strict=True):
            number += 1
            row = dict(zip(batch.schema.names, values, strict=True))
            for name, convert in converters.items():
                try:
                    row[name] = convert(row[name])
                except ValueError as error:
                    raise InputError(f"{where}, row {number}: {name}: {error}.") from None
            yield number, row


def _converters_of(schema: Any, where: str) -> dict[str, _Converter]:
    for name, count in Counter(schema.names).items():
        if count > 1:
            raise InputError(f"{where}: {count} columns are named {name!r:.60}. Give each a name of its own.")
    return _for_members(schema)


def _values_of(batch: Any, name: str, where: str) -> list[Any]:
    column = batch.column(name)
    if types.is_timestamp(column.type):  # Python has no nanoseconds.
        column = column.cast(pa.timestamp("us", column.type.tz), safe=False)
    try:
        return list(column.to_pylist())
    except (ValueError, OverflowError) as error:
        raise InputError(f"{where}: {name}: Python cannot hold its values ({error}). Store them as text.") from None


def _for_members(fields: Iterable[Any]) -> dict[str, _Converter]:
    return {field.name: convert for field in fields if (convert := _converter_of(field.type))}


def _converter_of(kind: Any) -> _Converter | None:
    """None where the values are JSON's already, as nearly all are."""
    convert = _for_container(kind) if types.is_nested(kind) else _for_single(kind)
    return convert and (lambda value: None if value is None else convert(value))


def _for_container(kind: Any) -> _Converter | None:
    if types.is_struct(kind):
        if not (members := _for_members(kind)):
            return None
        return lambda value: value | {name: convert(value[name]) for name, convert in members.items()}
    if types.is_map(kind):
        of_key, of_item = (_converter_of(each) or _same for each in (kind.key_type, kind.item_type))
        return lambda pairs: {str(of_key(key)): of_item(item) for key, item in pairs}
    if types.is_union(kind):
        return _refuse
    of_each = _converter_of(kind.value_type)
    return of_each and (lambda values: [of_each(each) for each in values])


def _for_single(kind: Any) -> _Converter | None:
    if isinstance(kind, pa.BaseExtensionType):
        known: dict[str, _Converter] = {"arrow.json": strict_json.loads, "arrow.uuid": str}
        return known.get(kind.extension_name) or _converter_of(kind.storage_type)
    if types.is_dictionary(kind):
        return _converter_of(kind.value_type)
    if types.is_floating(kind):
        return _single_precision if types.is_float32(kind) else _finite
    if types.is_decimal(kind):  # As text, which loses no digit.
        return int if kind.scale <= 0 else "{:f}".format
    if types.is_duration(kind):
        return lambda value: value.total_seconds()
    if types.is_temporal(kind):
        return lambda value: value.isoformat()
    return _text_of if "binary" in str(kind) else None


def _finite(number: float) -> float | None:
    if math.isinf(number):
        raise ValueError("it is infinite, which JSON cannot say. Store a null, a number or text")
    return None if math.isnan(number) else float(number)  # pandas writes NaN for a missing value.


def _single_precision(number: float) -> float | None:
    """With the fewest digits that give it back: 0.1, where Python would see 0.10000000149011612."""
    if _finite(number) is None:
        return None
    stored = struct.pack("f", number)
    shortened = (float(f"{number:.{digits}g}") for digits in (6, 7, 8))
    return next((each for each in shortened if struct.pack("f", each) == stored), number)


def _text_of(content: bytes) -> str:
    try:
        return content.decode()
    except UnicodeDecodeError:
        raise ValueError(
            "it holds bytes that are not text, such as an image. Remove the column, or store it in Base64"
        ) from None


def _refuse(value: Any) -> Any:
    raise ValueError("it is a union of types. Store it as JSON text")


def _same(value: Any) -> Any:
    return value
