"""One laid-out copy of a saved tree, for all the sessions that start from it. It is a lower layer of their overlays."""

import os
import threading
from collections.abc import Hashable
from contextlib import suppress
from pathlib import Path

import anyio

from gym_adapters.sandboxes import folders, scratch
from gym_core.parts import Parts
from gym_core.sandbox.tree import FileTree

_in_use: dict[Hashable, "SharedLayer"] = {}
_counting = threading.RLock()


class SharedLayer:
    """Once it is laid out, neither its folder nor its tree changes."""

    folder: Path
    tree: FileTree

    def __init__(self, key: Hashable) -> None:
        self.is_laid_out = False
        self.turn = anyio.Lock()
        """Held while a session restores, so that only the first has to read the parts."""
        self._key = key
        self.users = 0
        self._laying_out = threading.Lock()  # A session that is cancelled gives up its turn, but its thread runs on.

    @classmethod
    def take(cls, key: Hashable) -> "SharedLayer":
        """Equal keys stand for equal trees. Call `release` once for each call of this."""
        with _counting:
            layer = _in_use[key] = _in_use.get(key) or cls(key)
            layer.users += 1
            return layer

    def lay_out(self, parts: Parts) -> None:
        with self._laying_out:
            if self.is_laid_out:
                return
            self.tree, self.folder = FileTree.from_parts(parts), scratch.new_folder()
            try:
                folders.write_tree(os.fsencode(self.folder), self.tree, parts)
            except BaseException:
                folders.remove_tree(self.folder)
                raise
            self.is_laid_out = True

    def withdraw(self) -> None:
        """No further session gets it."""
        with _counting:
            if _in_use.get(self._key) is self:
                del _in_use[self._key]

    def release(self) -> None:
        with _counting:
            self.users -= 1
            if self.users:
                return
            self.withdraw()
        if self.is_laid_out:
            with suppress(FileNotFoundError):
                folders.remove_tree(self.folder)
