"""Keeps what sessions have laid out of their parts for as long as their steps are kept, so that forks start from it.

All of it is in the journal too. So whatever is let go early costs only time.
"""

import shutil
import threading
from collections import Counter, deque
from collections.abc import AsyncIterator, Callable, Hashable, Iterable, Mapping
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import anyio

from gym_adapters.tasks import background_tasks
from gym_adapters.threads import in_thread

_MOST_ROOM = 2 << 30
_MOST_OF_THE_FREE_DISK = 0.25


class Hold(NamedTuple):
    folders: Mapping[Path, int]
    """Those that it keeps on the disk, with their room. Several holds may keep the same one."""
    release: Callable[[], None]
    """It blocks."""


class KeptParts:
    def __init__(self) -> None:
        self._journal = object()
        """Stands for the journal, until a restore replaces that."""
        self._holds: dict[str, list[Hold]] = {}
        """By the owner of the parts in the journal, oldest first."""
        self._uses: Counter[Path] = Counter()
        self._room = 0
        self._unwanted: deque[Hold] = deque()
        self._releasing = threading.Lock()

    @asynccontextmanager
    async def opened(self) -> AsyncIterator[None]:
        try:
            async with background_tasks() as self._tasks:
                yield
        finally:
            self._drop(list(self._holds))
            if self._unwanted or self._releasing.locked():
                with anyio.CancelScope(shield=True):
                    await in_thread(self._release_unwanted)

    def key_of(self, place: tuple[str, str]) -> Hashable:
        """For the parts as they were after the step that a history has at this place, which never changes."""
        return self._journal, place

    def add(self, owner: str, hold: Hold) -> None:
        """The oldest make room for it, unless it would not fit even alone."""
        most = 0.0
        with suppress(OSError):
            most = min(_MOST_ROOM, _MOST_OF_THE_FREE_DISK * shutil.disk_usage(next(iter(hold.folders))).free)
        self._holds.setdefault(owner, []).append(hold)
        self._room += sum(room for folder, room in hold.folders.items() if folder not in self._uses)
        self._uses.update(hold.folders.keys())
        if sum(hold.folders.values()) > most:
            self.forget([owner])
        while self._holds and self._room > most:
            self.forget([next(iter(self._holds))])

    def forget(self, owners: Iterable[str] | None) -> None:
        """None is for all, when the journal is replaced and its places get another meaning."""
        if owners is None:
            self._journal, owners = object(), list(self._holds)
        self._drop(owners)
        if self._unwanted:
            self._tasks.start_soon(in_thread, self._release_unwanted)

    def _drop(self, owners: Iterable[str]) -> None:
        for hold in [hold for owner in owners for hold in self._holds.pop(owner, ())]:
            self._unwanted.append(hold)
            for folder, room in hold.folders.items():
                self._uses[folder] -= 1
                if not self._uses[folder]:
                    del self._uses[folder]
                    self._room -= room

    def _release_unwanted(self) -> None:
        with self._releasing:
            while self._unwanted:
                with suppress(OSError):  # What stays goes when the process ends.
                    self._unwanted.popleft().release()
