"""Reading rows from a file as people save them: JSON Lines or a JSON array, in any Unicode encoding."""

import io
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TextIO

from gym_adapters.limits import max_bytes, too_large, too_many_values
from gym_core import strict_json, unicode
from gym_core.errors import InputError
from gym_core.rollout.results import as_written

_MOST_FAULTS_SHOWN = 10
_CHARACTERS_SHOWN = 12  # On each side of a syntax error: enough to show a comment, a fence or a stray comma.


class BadLine(InputError):
    def __init__(self, path: Path, line: int | None, cause: str) -> None:
        super().__init__(f"{path}, line {line}: {cause}" if line else f"{path}: {cause}")
        self.line = line
        self.cause = cause[0].upper() + cause[1:]


def read_rows(path: Path, *, keep_going: bool = False) -> Iterator[tuple[int, Any]]:
    """Each row with the number of its line, or in an array with its own number. JSON Lines are streamed.

    With `keep_going`, a line that is not JSON is yielded as its `BadLine`.
    """
    if path.exists() and not path.is_file():
        raise InputError(
            f"{path} is not a regular file. Rows are read again when a run continues, so save them to one."
        )
    try:
        with _as_text(path) as file:
            if _holds_an_array(file):
                yield from enumerate(_array(path, file), 1)
            else:
                yield from _lines(path, file, keep_going)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not valid {error.encoding} text. Save it as UTF-8.") from None


def read_results(path: Path, *, keep_going: bool = False) -> Iterator[tuple[int, Any]]:
    """Like `read_rows`, for a run's outputs, which may have been through a table since."""
    return ((line, as_written(row)) for line, row in read_rows(path, keep_going=keep_going))


def check_rows(path: Path, check: Callable[[Any], object]) -> int:
    """Run `check` on every row and count them. One error names all the first faults."""
    count, faults = 0, []
    try:
        for number, row in read_rows(path):
            count += 1
            try:
                check(row)
            except InputError as error:
                faults.append(f"{place_of_row(path, number)}: {error}")
            if len(faults) == _MOST_FAULTS_SHOWN:
                faults.append("Later rows were not checked.")
                break
    except InputError as error:
        faults.append(str(error))
    if faults:
        raise InputError("\n".join(faults))
    if not count:
        raise InputError(f"{path} has no rows. Put one JSON object on each line.")
    return count


def place_of_row(path: Path, number: int) -> str:
    """For a message about the row that `read_rows` gave this number."""
    with _as_text(path) as file:
        return f"{path}, {'row' if _holds_an_array(file) else 'line'} {number}"


def _as_text(path: Path) -> TextIO:
    """A bad byte becomes half of a surrogate pair, so that it spoils only its own line."""
    raw = path.open("rb")
    return io.TextIOWrapper(raw, json.detect_encoding(raw.peek(4)[:4]), errors="surrogateescape")


def _holds_an_array(file: TextIO) -> bool:
    start = file.read(io.DEFAULT_BUFFER_SIZE)
    file.seek(0)
    return start.lstrip().startswith("[")


def _array(path: Path, file: TextIO) -> Any:
    limit = max_bytes()
    text = file.read(limit + 1)
    if len(text) > limit:
        raise BadLine(path, None, f"the array is {too_large(limit)}. Put each row on a line of its own.")
    return _parsed(path, None, text)


def _lines(path: Path, file: TextIO, keep_going: bool) -> Iterator[tuple[int, Any]]:
    limit = max_bytes()
    for number, line in enumerate(iter(lambda: file.readline(limit + 1), ""), 1):
        if len(line) > limit:
            raise BadLine(path, number, f"{too_large(limit)}. Put each row on a line.")
        text = line.lstrip("\ufeff").strip()  # Joined files have a byte order mark in the middle.
        if not text:
            continue
        try:
            row = _parsed(path, number, text)
        except BadLine as error:
            if not keep_going:
                raise
            row = error
        yield number, row


def _parsed(path: Path, line: int | None, text: str) -> Any:
    """`text` is this line, or with None the whole file."""
    if not unicode.is_valid(text):
        raise BadLine(path, line, "not valid UTF-8. Save the file as UTF-8.")
    if cause := too_many_values(text, max_bytes()):
        raise BadLine(path, line, f"{cause}. Put each row on a line of its own, or make the row smaller.")
    try:
        return strict_json.loads(text)
    except json.JSONDecodeError as error:
        line = line or error.lineno
        near = text[max(error.pos - _CHARACTERS_SHOWN, 0) : error.pos + _CHARACTERS_SHOWN]
        cause = f"{error.msg.removesuffix(' at')} at column {error.colno}, near {near!r}"
    except ValueError as error:
        cause = str(error)
    raise BadLine(path, line, f"not valid JSON ({cause}). Write one JSON object on each line, or one array of them.")
