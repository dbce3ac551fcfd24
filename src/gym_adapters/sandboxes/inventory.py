"""What a layer's folder should hold, and the check that the host has not harmed it."""

import os
import stat
import time
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

from gym_adapters.sandboxes.folders import compare, size_of
from gym_adapters.sandboxes.suspects import EVERYTHING, Suspects, Watch
from gym_core.sandbox.tree import Node

_FEW_FILES = 1000  # A few milliseconds for each command.
_SET_IDS = stat.S_ISUID | stat.S_ISGID  # The system may refuse or inherit these by itself.
_TRUSTED_SECONDS = 30.0  # A few kinds of write give no event.


class Inventory:
    """The sessions that share a layer check it from their own threads. Harm that one has found is final for all."""

    def __init__(self, nodes: Mapping[bytes, Node]) -> None:
        """Whoever changes `nodes` calls `note_going` and `note_written`."""
        self.nodes = nodes
        self._watch = Watch(nodes)
        self._is_harmed = False
        self._compared_at = time.monotonic()

    def is_in(self, folder: Path, paths: Collection[bytes] | None, *, quickly: bool) -> bool:
        """Whether the folder still has these files, or all, as they were saved.

        In a large layer, for a while after a full check, the paths that its watch suspects will do `quickly`.
        """
        root, now = os.fsencode(folder), time.monotonic()
        is_trusted = quickly and now - self._compared_at < _TRUSTED_SECONDS
        if paths is not None:
            self._compare(root, self._held_among(paths))
        elif is_trusted and (suspects := self._suspects(root)) is not None:
            self._settle(root, suspects)
        else:
            self._compare(root, self.nodes)
            self._compared_at = now
        return not self._is_harmed

    def note_going(self, paths: Iterable[bytes]) -> None:
        """Before they are removed from the folder."""
        self._watch.leave_out(paths)

    def note_written(self, folder: Path, paths: Iterable[bytes]) -> None:
        """The writer pays for comparing them, so that no fork's member has to. The next check tells of any harm."""
        root = os.fsencode(folder)
        self._watch.take_in(root, self._held_among(paths))
        if suspects := self._suspects(root):
            self._settle(root, suspects)

    def close(self) -> None:
        """Before the folder is removed, which would flood the queue of events."""
        self._watch.close()

    def _suspects(self, root: bytes) -> Suspects | None:
        if len(self.nodes) > _FEW_FILES:
            return self._watch.suspects(root)
        self._watch.close()  # It may have been larger.
        return None

    def _settle(self, root: bytes, suspects: Suspects) -> None:
        out_of_reach = self._compare(root, self.nodes if EVERYTHING in suspects else self._held_among(suspects))
        self._watch.clear(suspects, but=out_of_reach)

    def _compare(self, root: bytes, paths: Iterable[bytes]) -> list[bytes]:
        """Returns those that it may not look at. A later command may open their folder again."""
        is_as_saved, out_of_reach = compare(root, self.nodes, paths, _is_unwritten)
        if not is_as_saved:
            self._is_harmed = True
        return out_of_reach

    def _held_among(self, paths: Iterable[bytes]) -> list[bytes]:
        return [path for path in paths if path in self.nodes]


def _is_unwritten(status: os.stat_result, node: Node) -> bool:
    """An earlier time is no sign of a write, since some file systems round the times that they are given."""
    is_newer = stat.S_ISREG(node.mode) and status.st_mtime_ns > node.mtime_ns
    has_its_mode = not (status.st_mode ^ node.mode) & ~_SET_IDS
    return size_of(status) == node.size and has_its_mode and not is_newer
