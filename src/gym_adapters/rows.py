"""Reading rows from a file as people save them: JSON Lines or a JSON array, in any Unicode encoding."""

import io
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from gym_adapters.limits import max_bytes, too_large, too_many_values
from gym_core import strict_json
from gym_core.errors import InputError
from gym_core.rollout.results import as_written

_BETWEEN_VALUES = re.compile(r"[\s,]*")
_UNDECODED = re.compile("[\udc80-\udcff]")
_MOST_FAULTS_SHOWN = 10


class BadLine(InputError):
    def __init__(self, path: Path, line: int, cause: str) -> None:
        super().__init__(f"{path}, line {line}: {cause}")
        self.line, self.cause = line, cause[0].upper() + cause[1:]


def read_rows(path: Path, *, keep_going: bool = False) -> Iterator[tuple[int, Any]]:
    """Each row with the number of the line where it starts. JSON Lines are streamed.

    With `keep_going`, a line that is not JSON is yielded as its `BadLine`.
    """
    if path.exists() and not path.is_file():
        raise InputError(
            f"{path} is not a regular file. Rows are read again when a run continues, so save them to one."
        )
    try:
        with path.open("rb") as raw:
            encoding = json.detect_encoding(raw.peek(4)[:4])
            with io.TextIOWrapper(raw, encoding, errors="surrogateescape") as file:
                yield from _rows(path, file, keep_going)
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
        for line, row in read_rows(path):
            count += 1
            try:
                check(row)
            except InputError as error:
                faults.append(f"{path}, line {line}: {error}")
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


def _rows(path: Path, file: io.TextIOWrapper, keep_going: bool) -> Iterator[tuple[int, Any]]:
    is_first, limit = True, max_bytes()
    for number, line in enumerate(iter(lambda: file.readline(limit + 1), ""), 1):
        if len(line) > limit:
            raise BadLine(path, number, f"{too_large(limit)}. Put each row on a line.")
        text = line.lstrip("\ufeff").strip()  # Joined files have a byte order mark in the middle.
        if is_first and (text.startswith("[") or text == "{"):
            yield from _document_rows(path, "\n" * (number - 1) + text + "\n" + file.read())
            return
        if text:
            is_first = False
            try:
                row = _parsed(path, number, text)
            except BadLine as error:
                if not keep_going:
                    raise
                row = error
            yield number, row


def _document_rows(path: Path, text: str) -> Iterator[tuple[int, Any]]:
    """The members of an array, or the indented objects that `jq` writes one after another."""
    position, line, counted = len(text) - len(text.lstrip()), 1, 0
    closing = "]" if text[position] == "[" else ""
    position += len(closing)
    while True:
        gap = _BETWEEN_VALUES.match(text, position)
        position = gap.end() if gap else position
        line, counted = line + text.count("\n", counted, position), position
        if text[position : position + 1] == closing:
            break
        try:
            end = json.JSONDecoder().raw_decode(text, position)[1]
        except (ValueError, RecursionError) as error:
            raise _not_json(path, getattr(error, "lineno", line), error) from None
        yield line, _parsed(path, line, text[position:end])
        position = end
    if text[position + 1 :].strip():
        raise BadLine(path, line, "text follows the array. Use one array, or one object on each line.")


def _parsed(path: Path, line: int, text: str) -> Any:
    if not text.isascii() and _UNDECODED.search(text):
        raise BadLine(path, line, "not valid UTF-8. Save the file as UTF-8.")
    if cause := too_many_values(text, max_bytes()):
        raise BadLine(path, line, f"{cause}. Make the row smaller.")
    try:
        return strict_json.loads(text)
    except ValueError as error:
        raise _not_json(path, line, error) from None


def _not_json(path: Path, line: int, error: Exception) -> InputError:
    cause = (
        f"{error.msg.removesuffix(' at')} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
    )
    return BadLine(path, line, f"not valid JSON ({cause}). Each row is one JSON object.")
