"""Rows from one file, in the format that its name gives."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

from gym_adapters.rows import delimited, json_rows
from gym_core.rollout.prompt_rows import PARAMS, PROMPT_FIELDS
from gym_core.rollout.results import as_written

Values = Literal["json", "table", "text"]
"""What rows are made of: JSON as it was written, a table's typed cells, or cells that are all text."""

_SEPARATORS = {".csv": ",", ".tsv": "\t"}
_PARQUET = (".parquet", ".pq")
KNOWN_SUFFIXES = (".jsonl", ".ndjson", ".json", *_SEPARATORS, *_PARQUET)


def read_rows(path: Path, *, keep_going: bool = False, prompt_field: str | None = None) -> Iterator[tuple[int, Any]]:
    """Each row with the number of its line, or in an array or Parquet with its own number.

    With `keep_going`, a line that is not JSON is yielded as its `BadLine`. `prompt_field` helps to find a header.
    """
    suffix = suffix_of(path)
    if suffix in _PARQUET:
        from gym_adapters.rows.arrow import read_parquet

        return read_parquet(path)
    if suffix in _SEPARATORS:
        return delimited.read(path, _SEPARATORS[suffix], [prompt_field] if prompt_field else [*PROMPT_FIELDS, PARAMS])
    return json_rows.read(path, keep_going=keep_going)


def read_results(path: Path, *, keep_going: bool = False) -> Iterator[tuple[int, Any]]:
    """A run's outputs, which are JSON under any name, and may have been through a table since."""
    return ((line, as_written(row)) for line, row in json_rows.read(path, keep_going=keep_going))


def place_of_row(path: Path, number: int) -> str:
    """For a message about the row that `read_rows` gave this number."""
    return f"{path}, {unit_of(path)} {number}"


def unit_of(path: Path) -> str:
    values = values_in(path)
    return "row" if values == "table" or (values == "json" and json_rows.is_an_array(path)) else "line"


def values_in(path: Path) -> Values:
    suffix = suffix_of(path)
    if suffix in _PARQUET:
        return "table"
    return "text" if suffix in _SEPARATORS else "json"


def suffix_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix
