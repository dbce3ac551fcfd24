"""Opening a file of rows as text, in any Unicode encoding, gzipped or not."""

import gzip
import io
import json
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, TextIO

from gym_adapters.limits import max_bytes, too_large
from gym_core.errors import InputError

_GZIP = b"\x1f\x8b"
_UNPACK = "Unpack it, or compress it with gzip"
_NOT_TEXT = {
    b"PAR1\x15": "a Parquet file. Give it a name that ends in .parquet",
    b"PK\x03\x04": "a workbook or a zip archive. Save the sheet as CSV UTF-8, or unpack the archive",
    b"\xd0\xcf\x11\xe0": "a workbook. Save the sheet as CSV UTF-8",
    b"\x28\xb5\x2f\xfd": f"compressed with Zstandard. {_UNPACK}",
    b"\xfd7zXZ": f"compressed with xz. {_UNPACK}",
    b"BZh91AY": f"compressed with bzip2. {_UNPACK}",
    b"\xff\xff\xff\xff": "an Arrow file. Give the folder of its dataset, or save it as Parquet",
    b"version https://git-lfs": "a pointer of Git LFS, not the data. Run `git lfs pull`",
}


class BadLine(InputError):
    def __init__(self, path: Path, line: int | None, cause: str) -> None:
        super().__init__(f"{path}, line {line}: {cause}" if line else f"{path}: {cause}")
        self.line = line
        self.cause = cause[0].upper() + cause[1:]


@contextmanager
def opened(path: Path) -> Iterator[io.BufferedReader]:
    if path.exists() and not path.is_file():
        raise InputError(
            f"{path} is not a regular file. Rows are read again when a run continues, so save them to one."
        )
    try:
        with path.open("rb") as file:
            yield file
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None


@contextmanager
def opened_as_text(path: Path) -> Iterator[TextIO]:
    """A bad byte becomes half of a surrogate pair, so that it spoils only its own line."""
    with ExitStack() as stack:
        raw: Any = stack.enter_context(opened(path))
        try:
            if raw.peek(2).startswith(_GZIP):
                raw = stack.enter_context(gzip.open(raw))
            start = raw.peek(32)
            for mark, what in _NOT_TEXT.items():
                if start.startswith(mark):
                    raise InputError(f"{path} is {what}.")
            yield io.TextIOWrapper(raw, json.detect_encoding(start[:4]), errors="surrogateescape")
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise InputError(f"{path} is a gzip file that is cut short or damaged ({error}). Copy it again.") from None
        except UnicodeDecodeError as error:
            raise InputError(f"{path} is not valid {error.encoding} text. Save it as UTF-8.") from None


def lines_of(path: Path, file: TextIO) -> Iterator[tuple[int, str]]:
    """Each with its number."""
    limit = max_bytes()
    for number, line in enumerate(iter(lambda: file.readline(limit + 1), ""), 1):
        if len(line) > limit:
            raise BadLine(path, number, f"{too_large(limit)}. Put each row on a line.")
        yield number, line
