"""Laid-out files that no longer change, for all the sessions that start from them. They are lower layers of overlays.

A layer lies on the one `below` it, if any, and has only what differs from that. It is either *sealed*, from what a
session had saved, or laid out from the journal by a fork's first member.
"""

import os
import threading
from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import anyio

from gym_adapters.sandboxes import folders, scratch
from gym_adapters.sandboxes.inventory import Inventory
from gym_core.parts import Parts
from gym_core.sandbox.stacking import MOST_LAYERS, layer_for, room_of
from gym_core.sandbox.tree import ChangedNodes, FileTree, Node, changed_nodes

_ROOM_OF_AN_ENTRY = 1024  # So that a bound on room also bounds the memory of the trees.

_in_use: dict[Hashable, "SharedLayer"] = {}
_counting = threading.RLock()


class SharedLayer:
    """Once it is laid out, neither its folder nor its tree changes."""

    inventory: Inventory
    """What its own folder has."""
    room: int
    _home: Path

    def __init__(self) -> None:
        self.is_laid_out = False
        self.below: SharedLayer | None = None
        self.turn = anyio.Lock()
        """Held while a session restores, so that only the first has to read the parts."""
        self._tree: FileTree | None = None
        self._changes: ChangedNodes = {}
        """To the tree below, where it has none of its own."""
        self._key: Hashable = None
        self._users = 1
        self._is_distrusted = False
        self._laying_out = threading.Lock()  # A session that is cancelled gives up its turn, but its thread runs on.

    @classmethod
    def take(cls, key: Hashable) -> "SharedLayer":
        """Equal keys stand for equal trees. Call `release` once for each layer that a class method has given."""
        with _counting:
            layer = _in_use.get(key)
            if layer and (layer.is_sound() or not layer.is_laid_out):
                return layer.retained()
            layer = cls()
            layer.offer_as(key)
            return layer

    @classmethod
    def take_to_build_on(cls, key: Hashable) -> "SharedLayer | None":
        with _counting:
            layer = _in_use.get(key)
            return layer.retained() if layer and layer.is_sound() and len(layer.stack) < MOST_LAYERS else None

    @classmethod
    def sealed(cls, folder: Path, inventory: Inventory, tree: FileTree, below: "SharedLayer | None") -> "SharedLayer":
        """It takes `folder` away, which is one rename however much that holds."""
        layer = cls()
        with layer._filling(inventory, tree.copy(), below):
            folder.rename(layer.folder)
        return layer

    @property
    def folder(self) -> Path:
        return self._home / "files"

    @property
    def stack(self) -> list["SharedLayer"]:
        """From the bottom up to this one."""
        return [*(self.below.stack if self.below else ()), self]

    def lay_out(self, parts: Parts, below: "SharedLayer | None" = None) -> None:
        """On top of another, the `parts` are those that have changed since."""
        with self._laying_out:
            if self.is_laid_out:
                return
            held: Mapping[bytes, Node]
            if below:
                tree, self._changes = None, changed_nodes(parts)
                held = layer_for(self._changes, below.node_at)
            else:
                tree = FileTree.from_parts(parts)
                held = tree.nodes
            with self._filling(Inventory(held), tree, below):
                self.folder.mkdir()
                folders.write_tree(os.fsencode(self.folder), held, parts)
            self.inventory.note_written(self.folder, held)

    def node_at(self, path: bytes) -> Node | None:
        if self._tree:
            return self._tree.nodes.get(path)
        assert self.below
        return self._changes[path] if path in self._changes else self.below.node_at(path)

    def new_tree(self) -> FileTree:
        """For a session to change."""
        if self._tree:
            return self._tree.branch()
        assert self.below
        tree = self.below.new_tree()
        tree.take_up(self._changes)
        return tree

    def offer_as(self, key: Hashable) -> None:
        with _counting:
            self._key, _in_use[key] = key, self

    def is_sound(self) -> bool:
        """It may have lain unused for hours. If a cleaner has been there, the journal still has the files."""
        if not self.is_laid_out or self._is_distrusted:
            return False
        return folders.has_bait(self._home) and self.folder.is_dir() and (not self.below or self.below.is_sound())

    def distrust(self) -> None:
        """No further session gets any layer of its stack, or one that lies on them."""
        self._is_distrusted = True
        if self.below:
            self.below.distrust()

    def retained(self) -> "SharedLayer":
        with _counting:
            self._users += 1
        return self

    def release(self) -> None:
        with _counting:
            self._users -= 1
            if self._users:
                return
            if _in_use.get(self._key) is self:
                del _in_use[self._key]
        try:
            if self.is_laid_out:
                self.inventory.close()
                with suppress(FileNotFoundError):  # A cleaner may be at work there too.
                    folders.remove_tree(self._home)
        finally:
            if self.below:
                self.below.release()

    @contextmanager
    def _filling(self, inventory: Inventory, tree: FileTree | None, below: "SharedLayer | None") -> Iterator[None]:
        self._home = scratch.new_folder()
        try:
            folders.set_bait(self._home)
            yield
        except BaseException:
            folders.remove_tree(self._home)
            raise
        self.inventory = inventory
        self._tree, self.below = tree, below and below.retained()
        self.room = room_of(inventory.nodes.values()) + _ROOM_OF_AN_ENTRY * len(tree.nodes if tree else ())
        self.is_laid_out = True
