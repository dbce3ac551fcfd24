"""Where live sandboxes keep their files, and how nothing of them outlasts this process.

Nothing here is needed for a recovery. Each process has a folder, on which it holds a lock. Its janitor, which is this
module run as a program, waits for that lock, so it wakes however the process ends. It then kills the commands that
carry the folder's mark, and removes the folder. If the janitor was killed too, the next process does the same.
"""

import atexit
import fcntl
import os
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from functools import cache
from pathlib import Path

from gym_adapters import processes
from gym_adapters.sandboxes.folders import remove_tree
from gym_core.errors import SetupError

MARK = "GYM_SANDBOX_OF"
ROOT_VARIABLE = "GYM_SANDBOX_DIR"

_STARTING = "starting"
_making = threading.Lock()
_own_folders: dict[str, Path] = {}


def own_folder() -> Path:
    """A new one, if a cleaner has removed the last."""
    parent = _chosen_parent()
    with _making:
        if not (parent in _own_folders and _own_folders[parent].is_dir()):
            _own_folders[parent] = _new_own_folder(parent)
        return _own_folders[parent]


def new_folder() -> Path:
    """Forks share their parent's folder, so they also clear up after those of them that were killed."""
    parent = own_folder()
    for name in os.listdir(parent):  # noqa: PTH208  Every session lists it, and paths cost more.
        pid = name.partition("-")[0]
        if pid.isdecimal() and pid != str(os.getpid()) and not Path("/proc", pid).exists() and sys.platform == "linux":
            with suppress(OSError):
                remove_tree(parent / name)
    return Path(tempfile.mkdtemp(prefix=f"{os.getpid()}-", dir=parent))


def full_disk_error() -> SetupError:
    remedy = f"Make room, or set ${ROOT_VARIABLE} to a folder on another disk, and run again."
    return SetupError(f"The disk of {_chosen_parent()} is full, or your quota there is used up. {remedy}")


@cache
def starting_lock(folder: Path) -> int:
    """An empty file, locked. A child that has it open is waited for, since it shows no mark before its exec."""
    (folder / _STARTING).touch()
    return _lock(folder / _STARTING, fcntl.LOCK_SH)


def _chosen_parent() -> str:
    return os.environ.get(ROOT_VARIABLE) or tempfile.gettempdir()


def _new_own_folder(parent: str) -> Path:
    root = Path(parent, f"gym-sandboxes-{os.getuid()}").absolute()
    try:
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise SetupError(f"Cannot make {root}: {error.strerror}. Set ${ROOT_VARIABLE} to a local folder.") from None
    if root.is_symlink() or root.stat().st_uid != os.getuid():
        raise SetupError(f"{root} belongs to another user. Set ${ROOT_VARIABLE} to a folder of your own.")
    root_lock = _lock(root, fcntl.LOCK_EX)  # Or another process could find our folder before it is locked.
    try:
        others = list(root.iterdir())
        folder = Path(tempfile.mkdtemp(prefix="", dir=root)).resolve()
        _lock(folder, fcntl.LOCK_EX)
    finally:
        os.close(root_lock)
    for other in others:
        _sweep_once_free(other, fcntl.LOCK_EX | fcntl.LOCK_NB)
    quiet = subprocess.DEVNULL
    janitor = subprocess.Popen(
        [sys.executable, "-P", "-m", __name__, folder],
        stdin=quiet,
        stdout=quiet,
        stderr=quiet,
        env={**os.environ, processes.MARK: ""},  # It is no session's child, and is meant to outlive this process.
        start_new_session=True,
    )
    atexit.register(_sweep_at_exit, folder, os.getpid(), janitor)
    return folder


def _lock(folder: Path, how: int) -> int:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, how)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


def _sweep(folder: Path) -> None:
    for _ in range(2):  # One may fork and end between the listing of processes and the look at it.
        processes.end_marked(str(folder.resolve()), MARK)
    remove_tree(folder)


def _sweep_once_free(folder: Path, how: int) -> None:
    with suppress(OSError):  # It is in use, or someone else has swept it.
        descriptor = _lock(folder, how)
        try:
            with suppress(FileNotFoundError):
                os.close(_lock(folder / _STARTING, how))
            _sweep(folder)
        finally:
            os.close(descriptor)


def _sweep_at_exit(folder: Path, pid: int, janitor: "subprocess.Popen[bytes]") -> None:
    if os.getpid() == pid:  # Not in a forked child.
        with suppress(OSError):
            _sweep(folder)
            janitor.kill()
            janitor.wait()


if __name__ == "__main__":
    _sweep_once_free(Path(sys.argv[1]), fcntl.LOCK_EX)
