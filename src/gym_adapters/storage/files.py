"""Writing files so that a crash leaves the old content or the new."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from gym_core import StorageError


@contextmanager
def reporting(path: Path) -> Iterator[None]:
    """Turn the system's errors about `path` into ours."""
    try:
        yield
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        remedy = (
            "Free some space and run again; what was saved is safe" if full else "Check the path and its permissions"
        )
        raise StorageError(f"Cannot write {path}: {error.strerror or error}. {remedy}.") from None


@contextmanager
def replacing(path: Path, *, sync: bool = True) -> Iterator[BinaryIO]:
    """Write a file that takes the place of `path` when the block ends well."""
    target = path.resolve()
    draft = target.with_name(f".{target.name}.draft")
    try:
        with reporting(path):
            with draft.open("wb") as file:
                yield file
                if sync:
                    file.flush()
                    os.fsync(file.fileno())
            draft.replace(target)
    finally:
        with suppress(OSError):
            draft.unlink()
