"""A folder of journals, one for each group, that all of a trainer's worker processes share.

A restarted job gives a task to any worker under any id, so a journal is found by what stays the same: the weights and
the task. A task that comes twice gets a second journal. A process keeps its claim on a journal until it moves on to
other weights, so that one job never gets the same rollouts twice, and loses it when it dies.

The claims are locks on single bytes of one file, which cost one descriptor however many there are. Each set of weights
has a region of that file. All who use its journals share the lock on its first byte, which keeps them from deletion.
"""

import errno
import fcntl
import itertools
import os
import re
import threading
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import cache
from pathlib import Path

from attrs import frozen

from gym_adapters.storage.files import reporting, sync_folders_of
from gym_adapters.threads import in_thread
from gym_core.identity import derive_seed

_REGION_BYTES, _REGIONS = 2**40, 2**22
_WEIGHTS_FOLDER = re.compile(r"weights-\d+-[0-9a-f]{32}")
_OUR_FILE = re.compile(r"\.?[0-9a-f]{32}-\d+\.(journal|mixed).*|\.lock-test-.*")


@frozen
class GroupJournal:
    path: Path

    @property
    def is_mixed(self) -> bool:
        """Whether it may hold tokens from other weights than those that it is filed under."""
        return self._marker.exists()

    def mark_mixed(self) -> None:
        """Durable when it returns, so call it before such tokens are saved."""
        with reporting(self._marker):
            self._marker.touch()
        sync_folders_of(self._marker)

    def clear_mark(self) -> None:
        with reporting(self._marker):
            self._marker.unlink(missing_ok=True)

    @property
    def _marker(self) -> Path:
        return self.path.with_suffix(".mixed")


class GroupJournals:
    """Get one from `journals_in`. A process loses its locks when it closes any descriptor of their file."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._descriptor: int | None = None
        self._changing = threading.Lock()
        self._claimed: dict[Path, set[str]] = {}
        """The journals' names, by the folder of their weights. A process's own locks do not keep it out."""
        self._running: Counter[Path] = Counter()

    @asynccontextmanager
    async def claim(self, version: int, weights: str, task: str) -> AsyncIterator[GroupJournal]:
        """The first journal of this task and these weights that no living process has had. Both are digests."""
        folder = self._root / f"weights-{version}-{weights}"
        self._running[folder] += 1
        try:
            yield await in_thread(self._claim, folder, task)
        finally:
            self._running[folder] -= 1

    def _claim(self, folder: Path, task: str) -> GroupJournal:
        with self._changing, reporting(self._root):
            if folder not in self._claimed:
                self._move_to(folder)
            for name in (f"{task}-{count}" for count in itertools.count()):
                byte = _region_of(folder) + 1 + derive_seed(name) % (_REGION_BYTES - 1)
                if name not in self._claimed[folder] and self._try_lock(byte):
                    break
            self._claimed[folder].add(name)
            return GroupJournal(folder / f"{name}.journal")

    def _move_to(self, folder: Path) -> None:
        """Let go of other weights' journals, and delete those that no process uses."""
        fcntl.lockf(self._claims_file(), fcntl.LOCK_SH, 1, _region_of(folder))
        self._claimed[folder] = set()
        folder.mkdir(exist_ok=True)
        for other in self._root.iterdir():
            if not _WEIGHTS_FOLDER.fullmatch(other.name) or self._running[other] or other == folder:
                continue
            if self._try_lock(_region_of(other)):
                _delete(other)
            fcntl.lockf(self._claims_file(), fcntl.LOCK_UN, _REGION_BYTES, _region_of(other))
            self._claimed.pop(other, None)

    def _try_lock(self, byte: int) -> bool:
        try:
            fcntl.lockf(self._claims_file(), fcntl.LOCK_EX | fcntl.LOCK_NB, 1, byte)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):
                return False
            raise
        return True

    def _claims_file(self) -> int:
        if self._descriptor is None:
            self._root.mkdir(parents=True, exist_ok=True)
            self._descriptor = os.open(self._root / "claims", os.O_RDWR | os.O_CREAT, 0o644)
        return self._descriptor


def journals_in(root: Path) -> GroupJournals:
    return _of_this_process(root.resolve(), os.getpid())


@cache
def _of_this_process(root: Path, pid: int) -> GroupJournals:
    return GroupJournals(root)


def _region_of(folder: Path) -> int:
    return derive_seed(folder.name) % _REGIONS * _REGION_BYTES


def _delete(folder: Path) -> None:
    """Only the files that we wrote. A mark goes after its journal, in case this is cut short."""
    with suppress(OSError):
        for file in sorted(folder.iterdir(), key=lambda file: file.suffix == ".mixed"):
            if _OUR_FILE.fullmatch(file.name):
                file.unlink()
        folder.rmdir()
