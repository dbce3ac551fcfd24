"""A lock on a database file that belongs to one open descriptor.

SQLite's own locks belong to the process, which loses them all when any of its code closes that file, as a copy does.
So SQLite is told to take none. This lock covers the same bytes, and keeps other SQLite programs out too.
"""

import fcntl
import os
import struct
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_RETRY_SECONDS = 0.002

_held: dict[object, int] = {}
_changing = threading.RLock()  # No fork may fall between opening a descriptor and listing it.


@contextmanager
def locked(path: Path, seconds: float) -> Iterator[None]:
    """Create `path` if need be, and hold its lock. Raises `TimeoutError` if another keeps it for `seconds`."""
    holder = object()
    deadline = time.monotonic() + seconds
    with _changing:
        descriptor = _held[holder] = os.open(path, os.O_RDWR | os.O_CREAT, 0o644)
    try:
        while not _try_lock(descriptor):
            if time.monotonic() > deadline:
                raise TimeoutError
            time.sleep(_RETRY_SECONDS)
        yield
    finally:
        with _changing:
            if _held.pop(holder, None) is not None:
                os.close(descriptor)


def _try_lock(descriptor: int) -> bool:
    try:
        if sys.platform == "linux":
            whole_file = struct.pack("hhqqi4x", fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0)
            fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, whole_file)
        else:  # On macOS and the BSDs, this is the same kind of lock.
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return False
    return True


def _close_in_child() -> None:
    """A forked child shares its parent's descriptors, and would keep their locks after the parent is killed."""
    while _held:
        os.close(_held.popitem()[1])
    _changing.release()


os.register_at_fork(before=_changing.acquire, after_in_parent=_changing.release, after_in_child=_close_in_child)
