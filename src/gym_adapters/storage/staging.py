"""The local folder in which a checkpoint lies on its way to or from a bucket."""

import shutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from gym_adapters.storage.files import reporting
from gym_adapters.storage.locks import locked

_PREFIX = ".gym-staging-"
_LOCK = "lock"


@contextmanager
def staging_in(parent: Path | None) -> Iterator[Path]:
    """A new folder, which is gone afterwards. Without a parent it is private, and among the temporary files."""
    above = parent or Path(tempfile.gettempdir())
    folder = above / f"{_PREFIX}{uuid.uuid4().hex}"
    with ExitStack() as stack:
        with reporting(above):
            _remove_abandoned(above)
            folder.mkdir(0o777 if parent else 0o700, parents=True)
            stack.enter_context(locked(folder / "draft", 0))
            stack.callback(shutil.rmtree, folder, ignore_errors=True)
            (folder / "draft").rename(folder / _LOCK)  # So nobody ever finds it unlocked.
        yield folder


def _remove_abandoned(parent: Path) -> None:
    """A kill leaves the folder, and frees its lock."""
    for lock in list(parent.glob(f"{_PREFIX}{'[0-9a-f]' * 32}/{_LOCK}")):
        if not (lock.is_symlink() or lock.parent.is_symlink()):
            with suppress(OSError), locked(lock, 0):
                shutil.rmtree(lock.parent)
