"""Writing rows as a Parquet or CSV file, a few at a time."""

import csv
import io
import logging
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

from gym_core import InputError, strict_json
from gym_core.seeing import spreadsheet
from gym_core.seeing.table import Kind, as_text
from gym_core.strict_json import JsonObject

_log = logging.getLogger(__name__)

Writer = Callable[[BinaryIO, dict[str, Kind], Iterable[bytes]], None]
"""It takes the columns, and each row as JSON."""

_ROW_GROUP_BYTES = 8 * 2**20


def writer_for(path: Path) -> Writer:
    suffix = path.suffix.lower()
    if suffix == ".parquet":
        import gym_adapters.rows.arrow  # noqa: F401  It names the extra now, before a long run is read.

        return _write_parquet
    if suffix == ".csv":
        return _write_csv
    raise InputError(f"{path} is no name for a table. Give a file that ends in .parquet or .csv.")


def _write_csv(file: BinaryIO, kinds: dict[str, Kind], records: Iterable[bytes]) -> None:
    text = io.TextIOWrapper(file, "utf-8-sig", newline="")  # Excel takes a file without the mark for a legacy encoding.
    writer = csv.writer(text)
    writer.writerow(map(spreadsheet.cell_of, kinds))
    long_cells = 0
    for row in map(_row_in, records):
        cells = [spreadsheet.cell_of(row.get(name)) for name in kinds]
        long_cells += sum(len(cell) > spreadsheet.MOST_CHARACTERS for cell in cells)
        writer.writerow(cells)
    text.detach()
    if long_cells:
        _log.warning(
            "Excel holds %d characters in a cell, and would break up the %d that are longer. Read those as Parquet.",
            *(spreadsheet.MOST_CHARACTERS, long_cells),
        )


def _write_parquet(file: BinaryIO, kinds: dict[str, Kind], records: Iterable[bytes]) -> None:
    import pyarrow as pa
    from pyarrow import parquet

    types = {
        Kind.TRUTH: pa.bool_(),
        Kind.INTEGER: pa.int64(),
        Kind.LONG_INTEGER: pa.int64(),
        Kind.NUMBER: pa.float64(),
        Kind.TEXT: pa.string(),
        Kind.EMPTY_LIST: pa.list_(pa.int64()),
        Kind.INTEGERS: pa.list_(pa.int64()),
        Kind.NUMBERS: pa.list_(pa.float64()),
    }
    schema = pa.schema([(as_text(name), types[kind]) for name, kind in kinds.items()])
    with parquet.ParquetWriter(file, schema, compression="zstd") as writer:
        for columns in _row_groups(kinds, records):
            writer.write_table(pa.table(columns, schema=schema))


def _row_groups(kinds: dict[str, Kind], records: Iterable[bytes]) -> Iterator[list[list[Any]]]:
    columns: list[list[Any]] = [[] for _ in kinds]
    size = 0
    for record in records:
        row = _row_in(record)
        for column, (name, kind) in zip(columns, kinds.items(), strict=True):
            value = row.get(name)
            column.append(as_text(value) if kind is Kind.TEXT and value is not None else value)
        size += len(record) + len(kinds)
        if size >= _ROW_GROUP_BYTES:
            yield columns
            columns, size = [[] for _ in kinds], 0
    if size:
        yield columns


def _row_in(record: bytes) -> JsonObject:
    row: JsonObject = strict_json.loads(record, any_depth=True)
    return row
