"""Where a run's rows come from."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from itertools import count, islice
from pathlib import Path
from typing import Any

from gym_adapters.rows.files import Values, read_rows, unit_of, values_in
from gym_core.errors import InputError
from gym_core.strict_json import JsonObject

_MOST_FAULTS_SHOWN = 10


class RowSource(ABC):
    """It gives the same rows each time that it is read, and holds few of them at once."""

    name: str
    values: Values = "json"
    paths: Sequence[Path] = ()
    """The files that it reads."""
    folder: Path | None = None
    """Where it looks for files, so that a run's outputs there would become rows."""
    is_endless = False
    """Then a run is bound to `name`, and not to the rows."""

    @abstractmethod
    def __iter__(self) -> Iterator[tuple[str, Any]]:
        """Each row, after its place for a message."""


class FileRows(RowSource):
    """Of files in one format, one after the other."""

    def __init__(self, paths: Sequence[Path], prompt_field: str | None = None) -> None:
        self.name, self.values, self.paths = str(paths[0]), values_in(paths[0]), paths
        self._prompt_field = prompt_field

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        for path in self.paths:
            place = f"{path}, {unit_of(path)}"
            for number, row in read_rows(path, prompt_field=self._prompt_field):
                yield f"{place} {number}", row


class GeneratedRows(RowSource):
    """`row_at(0)`, `row_at(1)` and so on without end. Rows that differ need another name."""

    is_endless = True

    def __init__(self, name: str, row_at: Callable[[int], JsonObject]) -> None:
        self.name, self._row_at = name, row_at

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        return ((f"{self.name}, row {index}", self._row_at(index)) for index in count())


def check_rows(rows: Path | RowSource, check: Callable[[Any], object], most: int | None = None) -> int:
    """Run `check` on every row, or on the first `most`, and count them. One error names all the first faults."""
    source = FileRows([rows]) if isinstance(rows, Path) else rows
    checked, faults = 0, []
    try:
        for place, row in islice(source, most):
            checked += 1
            try:
                check(row)
            except InputError as error:
                faults.append(f"{place}: {error}")
            if len(faults) == _MOST_FAULTS_SHOWN:
                faults.append("Later rows were not checked.")
                break
    except InputError as error:
        faults.append(str(error))
    if faults:
        raise InputError("\n".join(faults))
    if not checked:
        remedies = {"json": "Put one JSON object on each line.", "text": "Put one on each line below a header."}
        raise InputError(f"{source.name} has no rows. {remedies.get(source.values, 'Give a dataset that has some.')}")
    return checked
