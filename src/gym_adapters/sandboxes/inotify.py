"""Linux's inotify, which the standard library lacks. Whatever it refuses, or cannot do here, is an `OSError`."""

import ctypes
import errno
import os
import struct
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

_MODIFY, _ATTRIB, _CLOSE_WRITE, _MOVED_FROM, _MOVED_TO, _DELETE = 0x2, 0x4, 0x8, 0x40, 0x80, 0x200
_UNMOUNT, _OVERFLOW, _IGNORED = 0x2000, 0x4000, 0x8000
_ONLY_FOLDER, _DONT_FOLLOW, _ONLY_NEW = 0x1000000, 0x2000000, 0x10000000

_ENTRY_CHANGES = _MOVED_FROM | _MOVED_TO | _DELETE
# A write through a memory map gives no event, but the closing of its file does.
_CHANGES = _MODIFY | _ATTRIB | _CLOSE_WRITE | _ENTRY_CHANGES

_HEADER = struct.Struct("iIII")
_READ_BYTES = 1 << 16
_STATFS_WORDS = 64  # More than the structure has on any machine.
_LOCAL_FILE_SYSTEMS = {
    0xEF53: "ext4",
    0x58465342: "XFS",
    0x9123683E: "Btrfs",
    0x01021994: "tmpfs",
    0xF2F52010: "F2FS",
    0x2FC12FC1: "ZFS",
}


class Event(NamedTuple):
    number: int
    """Of the watch on the folder."""
    mask: int
    name: bytes
    """Empty if it is about the folder itself."""

    @property
    def is_overflow(self) -> bool:
        return bool(self.mask & _OVERFLOW)

    @property
    def ends_the_watch(self) -> bool:
        return bool(self.mask & (_IGNORED | _UNMOUNT))

    @property
    def changes_the_entry(self) -> bool:
        """Whether the name now leads to something else, or to nothing."""
        return bool(self.mask & _ENTRY_CHANGES)


class Inotify:
    def __init__(self) -> None:
        self._descriptor = _call("inotify_init1", os.O_NONBLOCK | os.O_CLOEXEC)

    def add(self, folder: bytes) -> int:
        """The number of a new watch. A folder that has one already is refused, so no number has two owners."""
        return _call("inotify_add_watch", self._descriptor, folder, _CHANGES | _ONLY_FOLDER | _DONT_FOLLOW | _ONLY_NEW)

    def remove(self, number: int) -> None:
        _call("inotify_rm_watch", self._descriptor, number)

    def events(self) -> Iterator[Event]:
        """All that are queued. It does not wait for more."""
        while True:
            try:
                data = os.read(self._descriptor, _READ_BYTES)
            except BlockingIOError:
                return
            end = 0
            while end < len(data):
                number, mask, _, length = _HEADER.unpack_from(data, end)
                start = end + _HEADER.size
                end = start + length
                yield Event(number, mask, data[start:end].rstrip(b"\0"))

    def close(self) -> None:
        os.close(self._descriptor)


def most_watches() -> int:
    """For all the programs of this user together."""
    return int(Path("/proc/sys/fs/inotify/max_user_watches").read_text())


def reports_all_changes(folder: bytes) -> bool:
    """On NFS, Lustre or FUSE a watch can be added, but hears nothing of what is changed from elsewhere."""
    status = (ctypes.c_ulong * _STATFS_WORDS)()
    _call("statfs", folder, status)
    return status[0] in _LOCAL_FILE_SYSTEMS


@cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)


def _call(name: str, *arguments: object) -> int:
    if not hasattr(_libc(), name):
        raise OSError(errno.ENOSYS, f"This system has no {name}")
    result: int = getattr(_libc(), name)(*arguments)
    if result < 0:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))
    return result
