"""Which of a layer's paths may have changed since they were last compared with its nodes.

An event proves no harm, since our own writes give events too. It only makes a path a *suspect*. A path stays one until
somebody has compared it and says so, so each of the sessions that share a layer sees it until then. It has a stamp,
so that a comparison does not clear a suspicion that came after it began. When events may have been missed, the watch
begins anew, with `EVERYTHING` as its suspect.

The process has one inotify instance, since a user may have only a few. Whoever asks reads the events of all layers.
"""

import errno
import itertools
import logging
import os
import threading
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from functools import cache

from gym_adapters.sandboxes import inotify
from gym_core.sandbox.tree import Node

EVERYTHING = b""
"""The path of the layer itself."""

Suspects = Mapping[bytes, int]
"""Paths with their stamps."""

_SHARE_OF_WATCHES = 16  # The limit is the user's, who also has other workers and other programs.
_CHECKS_BETWEEN_TRIES = 20  # A try that fails late costs about as much as a full check.
_REMOVALS_BETWEEN_READS = 256

_LIMITS: dict[int | None, str] = {errno.ENOSPC: "max_user_watches", errno.EMFILE: "max_user_instances"}

_log = logging.getLogger(__name__)
_lock = threading.Lock()
_stamps = itertools.count()


class Watch:
    """On all the folders of one layer, or on none. Any thread may call it."""

    def __init__(self, nodes: Mapping[bytes, Node]) -> None:
        self._nodes = nodes
        self._numbers: dict[bytes, int] = {}
        self._suspects: dict[bytes, int] = {}
        self._vouches_for: tuple[int, int] | None = None
        """The device and inode of the layer's folder, which a rename keeps."""
        self._checks_until_next_try = 0

    def suspects(self, root: bytes) -> Suspects | None:
        """None if the layer cannot be watched."""
        with _lock:
            if self._checks_until_next_try:
                self._checks_until_next_try -= 1
                return None
            try:
                _instance.read_events()
                if self._vouches_for != _identity_of(root):
                    self._begin(root)
            except OSError as error:
                self._give_up(error)
                return None
            return dict(self._suspects)

    def clear(self, compared: Suspects, *, but: Iterable[bytes]) -> None:
        with _lock:
            self._suspects = {path: stamp for path, stamp in self._suspects.items() if compared.get(path) != stamp}
            self._suspect(but)

    def take_in(self, root: bytes, written: Collection[bytes]) -> None:
        """These nodes are new. What was put in a new folder gave no event, so all of them are suspects."""
        with _lock:
            if self._vouches_for is None:
                return
            try:
                _instance.read_events()  # The removal of an earlier folder must not pass for that of a new one.
                self._add(root, [path for path in self._folders_among(written) if path not in self._numbers])
            except OSError as error:
                self._give_up(error)
            else:
                self._suspect(written)

    def leave_out(self, going: Iterable[bytes]) -> None:
        """Before we remove these paths ourselves."""
        with _lock:
            self._remove([path for path in going if path in self._numbers])

    def close(self) -> None:
        with _lock:
            self._end()

    def hear(self, folder: bytes, event: inotify.Event) -> None:
        path = os.path.join(folder, event.name)  # noqa: PTH118  Paths are bytes here.
        if event.ends_the_watch or (event.changes_the_entry and path in self._numbers):
            self.lose_track()
        elif event.name:
            self._suspect([path])

    def lose_track(self) -> None:
        self._vouches_for = None

    def _begin(self, root: bytes) -> None:
        self._end()
        identity = _identity_of(root)
        if not inotify.reports_all_changes(root):
            raise OSError(errno.ENOTSUP, "The file system may change without an event")
        # A folder comes before those in it, so that none can be swapped unheard once it has its watch.
        self._add(root, [EVERYTHING, *self._folders_among(self._nodes)])
        self._suspects = {EVERYTHING: next(_stamps)}
        self._vouches_for = identity

    def _give_up(self, error: OSError) -> None:
        if error.errno in _LIMITS:
            _warn_of_limit(_LIMITS[error.errno])
        self._end()
        self._checks_until_next_try = _CHECKS_BETWEEN_TRIES

    def _end(self) -> None:
        self.lose_track()
        self._remove(list(self._numbers))
        self._suspects = {}

    def _suspect(self, paths: Iterable[bytes]) -> None:
        for path in paths:
            if path in self._nodes:
                self._suspects[path] = next(_stamps)

    def _folders_among(self, paths: Iterable[bytes]) -> list[bytes]:
        return sorted(path for path in paths if self._nodes[path].is_folder)

    def _add(self, root: bytes, folders: Collection[bytes]) -> None:
        if folders and not _instance.has_room_for(len(folders)):
            raise OSError(errno.ENOSPC, "This process has used its share of the watches")
        for folder in folders:
            self._numbers[folder] = _instance.add(root, folder, self)

    def _remove(self, folders: Iterable[bytes]) -> None:
        for count, folder in enumerate(folders, 1):
            _instance.remove(self._numbers.pop(folder), self)
            if count % _REMOVALS_BETWEEN_READS == 0:  # Each gives an event, and an overflow costs all layers.
                _instance.read_events()


class _Instance:
    """It is opened for the first watch, and is used only under the lock."""

    def __init__(self) -> None:
        self._inotify: inotify.Inotify | None = None
        self._owners: dict[int, tuple[Watch, bytes]] = {}

    def has_room_for(self, count: int) -> bool:
        return len(self._owners) + count <= inotify.most_watches() // _SHARE_OF_WATCHES

    def add(self, root: bytes, folder: bytes, owner: Watch) -> int:
        self._inotify = self._inotify or inotify.Inotify()
        number = self._inotify.add(root + b"/" + folder)
        self._owners[number] = owner, folder
        return number

    def remove(self, number: int, owner: Watch) -> None:
        """After a fork, a number from the parent's instance may be another layer's."""
        if self._inotify and number in self._owners and self._owners[number][0] is owner:
            del self._owners[number]
            with suppress(OSError):  # It has gone with its folder.
                self._inotify.remove(number)

    def read_events(self) -> None:
        if self._inotify is None:
            return
        try:
            for event in self._inotify.events():
                if event.is_overflow:
                    self._lose_track()
                elif event.number in self._owners:
                    owner, folder = self._owners[event.number]
                    owner.hear(folder, event)
        except BaseException:
            self._lose_track()  # The rest of what was read is gone.
            raise

    def leave_to_the_parent(self) -> None:
        """A forked child would take the parent's events, and remove its watches."""
        self._lose_track()
        if self._inotify:
            self._inotify.close()
        self._inotify, self._owners = None, {}

    def _lose_track(self) -> None:
        for owner, _ in self._owners.values():
            owner.lose_track()


@cache
def _warn_of_limit(setting: str) -> None:
    _log.warning(
        "Not all of the sandboxes' folders can be watched, so their files are checked in full after each command, "
        "which is slower. Raise fs.inotify.%s with sysctl.",
        setting,
    )


def _identity_of(folder: bytes) -> tuple[int, int]:
    status = os.lstat(folder)
    return status.st_dev, status.st_ino


def _after_a_fork() -> None:
    try:
        _instance.leave_to_the_parent()
    finally:
        _lock.release()


_instance = _Instance()
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_after_a_fork)
