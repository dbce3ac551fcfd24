"""JSON Lines, or one JSON array."""

import io
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from gym_adapters.limits import max_bytes, too_large, too_many_values
from gym_adapters.rows.text import BadLine, lines_of, opened_as_text
from gym_core import strict_json, unicode

_CHARACTERS_SHOWN = 12  # On each side of a syntax error: enough to show a comment, a fence or a stray comma.


def read(path: Path, *, keep_going: bool = False) -> Iterator[tuple[int, Any]]:
    """Each row with the number of its line, or in an array with its own number. JSON Lines are streamed."""
    with opened_as_text(path) as file:
        if _holds_an_array(file):
            yield from enumerate(_array(path, file), 1)
        else:
            yield from _lines(path, file, keep_going)


def is_an_array(path: Path) -> bool:
    with opened_as_text(path) as file:
        return _holds_an_array(file)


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
    for number, line in lines_of(path, file):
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
