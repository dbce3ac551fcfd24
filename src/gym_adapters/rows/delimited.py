"""CSV and TSV, as spreadsheets save them and people type them. Cells stay text."""

import csv
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import NamedTuple

from gym_adapters.limits import max_bytes, too_large
from gym_adapters.rows.text import BadLine, lines_of, opened_as_text
from gym_core import unicode
from gym_core.errors import InputError
from gym_core.rollout import cells
from gym_core.strict_json import JsonObject

_SEPARATORS = ",;\t|"
_LINES_SEARCHED = 20  # For the header, which may be below a title and notes.


class _Header(NamedTuple):
    line: int
    separator: str
    cells: list[str]

    @property
    def width(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)


def read(path: Path, usual_separator: str, prompt_columns: Collection[str]) -> Iterator[tuple[int, JsonObject]]:
    """Each row with the number of its first line."""
    csv.field_size_limit(max(csv.field_size_limit(), min(max_bytes(), 2**31 - 1)))
    with opened_as_text(path) as file:
        lines = (_checked(path, number, line) for number, line in lines_of(path, file))
        first_lines = list(islice(lines, _LINES_SEARCHED))
        if (header := _header_in(first_lines, usual_separator, prompt_columns)) is None:
            return
        records = _records(path, header, chain(first_lines[header.line - 1 :], lines))
        names = [cell.strip() for cell in next(records)[1]]
        _check_names(path, header.line, names)
        first = None
        for line, record in records:
            stripped = [cell.strip() for cell in record]
            if not any(stripped) or stripped == names:  # Joined files repeat their header.
                continue
            first = first or (line, len(record))
            try:
                _check_is_one_row(record, header.separator)
                row = _row_of(record, names, header)
                _check_is_not_shifted(len(record), len(names), *first)
            except InputError as error:
                raise BadLine(path, line, str(error)) from None
            yield line, row


def _checked(path: Path, number: int, line: str) -> str:
    if not unicode.is_valid(line):
        raise BadLine(path, number, "not valid UTF-8. Save the file as UTF-8; a spreadsheet calls that CSV UTF-8.")
    return line.removeprefix("\ufeff")


def _header_in(lines: list[str], usual_separator: str, prompt_columns: Collection[str]) -> _Header | None:
    """The first line with something on it, unless a wider one below names the prompt's column."""
    wanted = set(map(cells.plain_name, prompt_columns))
    above: list[_Header] = []
    for number, line in enumerate(lines, 1):
        if line.strip().strip('"').lower().startswith("sep="):  # A hint for Excel.
            continue
        splits = [_Header(number, each, _cells_in(line, each)) for each in usual_separator + _SEPARATORS]
        if not all(split.width for split in splits):
            continue
        naming = [split for split in splits if wanted.intersection(map(cells.plain_name, split.cells))]
        widest = max(naming or splits, key=lambda split: split.width)
        if naming and all(widest.width > _as_split(lines, each, widest.separator).width for each in above):
            return widest
        above.append(widest)
    return above[0] if above else None


def _as_split(lines: list[str], header: _Header, separator: str) -> _Header:
    return _Header(header.line, separator, _cells_in(lines[header.line - 1], separator))


def _cells_in(line: str, separator: str) -> list[str]:
    with suppress(csv.Error):
        return next(csv.reader([line.replace(f'{separator} "', f'{separator}"')], delimiter=separator), [])
    return [line]


def _records(path: Path, header: _Header, lines: Iterable[str]) -> Iterator[tuple[int, list[str]]]:
    # A space after a separator is the cell's own, unless the header has one after each too.
    others = header.cells[1:]
    is_spaced = bool(others) and all(cell.startswith(" ") for cell in others)
    reader = csv.reader(lines, delimiter=header.separator, skipinitialspace=is_spaced, strict=True)
    line = header.line
    try:
        for record in reader:
            yield line, record
            line = header.line + reader.line_num
    except csv.Error as error:
        cause = f"a cell is {too_large(max_bytes())}" if "field limit" in str(error) else "a quote is out of place"
        remedy = 'Put a cell that has a quote between quotes, and double each one inside it, as in "a ""b"" c".'
        raise BadLine(path, line, f"{cause} ({error}). {remedy}") from None


def _check_names(path: Path, line: int, names: list[str]) -> None:
    for name, count in Counter(filter(None, names)).items():
        if count > 1:
            raise BadLine(path, line, f"{count} columns are named {name!r:.60}. Give each a name of its own.")


def _row_of(record: list[str], names: list[str], header: _Header) -> JsonObject:
    if len(record) == 1 < header.width:
        raise InputError(
            f"it has one cell, {record[0]!r:.60}, and the header on line {header.line} has {header.width}. "
            f"Remove it if it is a note. Otherwise part its cells with {header.separator!r}."
        )
    row: JsonObject = {}
    for column, (name, cell) in enumerate(zip_longest(names, record, fillvalue=""), 1):
        if name:
            row[name] = cells.object_in(name, cell) if name in cells.OBJECT_COLUMNS else cell
        elif cell.strip() and column > 1:  # pandas and R write their index as a first column with no name.
            raise InputError(
                f"column {column} holds {cell!r:.60}, but has no name in the header on line {header.line}. Name it, "
                f"remove any title above the header, or put quotes around a cell that holds {header.separator!r}."
            )
    return row


def _check_is_one_row(record: list[str], separator: str) -> None:
    """Programs that write TSV often leave quotes as they are, and two of those would join all the rows between them."""
    lines = separator.join(record).split("\n")
    if separator == "\t" and len(lines) > 1 and all(line.count(separator) == len(record) - 1 > 0 for line in lines):
        raise InputError(
            f"a quote begins a cell that would take in {len(lines) - 1} more lines, though each looks like a row. "
            'Put a cell that has a quote between quotes, and double each one inside it, as in "a ""b"" c".'
        )


def _check_is_not_shifted(count: int, named: int, first_line: int, first_count: int) -> None:
    """All rows may end in a spare separator. If only some do, one inside a cell has pushed an empty cell out."""
    if max(count, named) != max(first_count, named):
        raise InputError(
            f"it has {count} cells, and line {first_line} has {first_count}. "
            "In the longer, put quotes around a cell that holds the separator, or remove the spare one at its end."
        )
