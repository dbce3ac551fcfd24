"""Writing files so that a crash leaves the old content or the new."""

import errno
import hashlib
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from gym_core.errors import StorageError

_MOST_UNSYNCED_BYTES = 4 * 2**20  # One large sync at the end would hold up the journal's commits on the same disk.


@contextmanager
def reporting(path: Path) -> Iterator[None]:
    """Turn the system's errors about `path` into ours."""
    try:
        yield
    except OSError as error:
        remedy = "Check the path and its permissions"
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            remedy = "Free some space and run again; what was saved is safe"
        raise StorageError(f"Cannot write {path}: {error.strerror or error}. {remedy}.") from None


@contextmanager
def replacing(path: Path, *, sync: bool = True) -> Iterator[BinaryIO]:
    """Write a file that takes the place of `path` when the block ends well."""
    target = path.resolve()
    draft = target.with_name(f".{target.name}.draft")
    try:
        with reporting(path):
            draft.unlink(missing_ok=True)  # It may be a link that leads elsewhere.
            with draft.open("xb+") as file:
                yield file
                if sync:
                    file.flush()
                    os.fsync(file.fileno())
            draft.replace(target)
    finally:
        with suppress(OSError):
            draft.unlink()


def write_durably(path: Path, chunks: Iterable[bytes]) -> str:
    """Write a file, and sync it and the way to it. Returns its SHA-256."""
    with reporting(path):
        path.parent.mkdir(parents=True, exist_ok=True)
    content = hashlib.sha256()
    synced = 0
    with replacing(path) as file:
        for chunk in chunks:
            if file.tell() - synced >= _MOST_UNSYNCED_BYTES:
                os.fsync(file.fileno())
                synced = file.tell()
            content.update(chunk)
            file.write(chunk)
    sync_folders_of(path)
    return content.hexdigest()


def sync_folders_of(path: Path) -> None:
    """All of them, since whoever made one may not have synced it, and a file lasts only as long as its path."""
    with reporting(path):
        own, *above = path.resolve().parents
        _sync(own)
        for folder in above:
            try:
                _sync(folder)
            except OSError as error:
                if error.errno not in (errno.EACCES, errno.EPERM, errno.EINVAL, errno.EROFS, errno.ENOTSUP):
                    raise


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
