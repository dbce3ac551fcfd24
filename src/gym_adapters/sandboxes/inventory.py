"""What a layer's folder should hold, and the check that the host has not harmed it."""

import os
import stat
import time
from collections.abc import Collection, Mapping
from pathlib import Path

from gym_adapters.sandboxes.folders import has_all, size_of
from gym_core.sandbox.stacking import outline_of
from gym_core.sandbox.tree import Node

_FEW_FILES = 1000  # A millisecond or two for each command.
_TRUSTED_SECONDS = 30.0


class Inventory:
    def __init__(self, nodes: Mapping[bytes, Node]) -> None:
        """Whoever changes `nodes` keeps the `outline` up to date."""
        self.nodes = nodes
        self.outline = outline_of(nodes)
        self._checked_at = time.monotonic()

    def is_in(self, folder: Path, paths: Collection[bytes] | None, *, quickly: bool) -> bool:
        """Whether the folder still has these files, or all, as they were saved.

        For a while after a full check, the outline of a large layer will do `quickly`. A removed file shows there, in
        the time of its folder.
        """
        root, nodes, now = os.fsencode(folder), self.nodes, time.monotonic()
        if paths is not None:
            return has_all(root, nodes, [path for path in paths if path in nodes], _is_unwritten)
        outline_will_do = quickly and len(nodes) > _FEW_FILES and now - self._checked_at < _TRUSTED_SECONDS
        if outline_will_do and has_all(root, nodes, self.outline, _is_untouched):
            return True
        if not has_all(root, nodes, nodes, _is_unwritten):
            return False
        self._checked_at = now
        return True


def _is_unwritten(status: os.stat_result, node: Node) -> bool:
    """An earlier time is no sign of a write, since some file systems round the times that they are given."""
    is_newer = stat.S_ISREG(node.mode) and status.st_mtime_ns > node.mtime_ns
    return size_of(status) == node.size and not is_newer


def _is_untouched(status: os.stat_result, node: Node) -> bool:
    return size_of(status) == node.size and status.st_mtime_ns == node.mtime_ns
