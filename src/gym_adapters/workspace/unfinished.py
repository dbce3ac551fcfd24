"""Guards a dataset's file while a script writes it.

Scripts write in place, and half of a file of rows is a valid file. So a hidden folder stands beside it from before the
script starts until the file is whole and synced. The folder also keeps the earlier file, for a failure to put back.
"""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from gym_adapters.storage.files import reporting, sync_folders_of
from gym_core.errors import InputError


def is_prepared(path: Path) -> bool:
    return os.path.exists(path) and not is_unfinished(path)


def is_unfinished(path: Path) -> bool:
    return os.path.exists(_mark_of(path))


@contextmanager
def guarded(path: Path) -> Iterator[None]:
    """The block may write `path`. If it fails or writes none, the earlier file stands."""
    mark = _mark_of(path)
    earlier, begun = mark / "earlier", mark / "begun"
    with reporting(path):
        mark.mkdir(parents=True, exist_ok=True)
        lock = (mark / "lock").open("w")
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"Another process is preparing {path}. Wait for it to end.") from None
        with reporting(path):
            if begun.exists():  # What is there is a killed script's.
                path.unlink(missing_ok=True)
            elif path.exists():
                path.replace(earlier)
            begun.touch()
            sync_folders_of(begun)
        is_whole = False
        try:
            yield
            is_whole = _synced(path)
        finally:
            with reporting(path):
                if not is_whole:
                    path.unlink(missing_ok=True)
                begun.unlink()
                if earlier.exists() and not is_whole:
                    earlier.replace(path)
                earlier.unlink(missing_ok=True)
                (mark / "lock").unlink()
                mark.rmdir()


def _synced(path: Path) -> bool:
    if not path.exists():
        return False
    with reporting(path), path.open("rb") as file:
        os.fsync(file.fileno())
    return True


def _mark_of(path: Path) -> Path:
    return path.with_name(f".{path.name}.unfinished")
