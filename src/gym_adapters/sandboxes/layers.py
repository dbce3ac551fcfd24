"""The files of a sandbox on an overlay.

A command sees the base, under the *saved* layer, under an empty *fresh* layer that takes its writes. So afterwards the
fresh layer is exactly what it changed, and nothing has to be compared. That is moved into the saved layer, by the
overlay's own rules. So layers do not pile up, however long the episode.

Under the saved layer there may be a few *shared* ones, which never change: the files that a fork's member began with,
and earlier saved layers that were sealed for forks. The tree, which is what the journal gets, is all of them together.

An overlay marks a deletion with a character device (a whiteout), and a folder that was made anew as opaque.
"""

import os
import stat
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from gym_adapters.sandboxes import folders
from gym_adapters.sandboxes.folders import LONGEST_PATH
from gym_adapters.sandboxes.inventory import Inventory
from gym_adapters.sandboxes.shared import SharedLayer
from gym_core import FailureKind
from gym_core.parts import Parts
from gym_core.rollout.excuses import Spoilt
from gym_core.sandbox.stacking import OPAQUE, is_under_opaque, is_worth_sealing
from gym_core.sandbox.tree import FileTree, Node, at_or_under, room_for


class Layers:
    def __init__(self, folder: Path, bases: Sequence[Path], tree: FileTree, source: Parts | SharedLayer) -> None:
        """The files of `tree` are in a shared layer already, or are written from the parts."""
        self.saved, self.fresh, self.work = folder / "saved", folder / "fresh", folder / "work"
        self._saved, self._fresh = os.fsencode(self.saved), os.fsencode(self.fresh)
        self._bases = [os.fsencode(each) for each in bases]
        self._tree = tree
        self._folder = folder
        self._shared = source if isinstance(source, SharedLayer) else None
        self._held = {} if self._shared else dict(tree.nodes)
        """What the saved layer holds."""
        self._inventory = Inventory(self._held)
        for each in (self.saved, self.fresh, self.work):
            each.mkdir()
        self.fresh.chmod(0o755)
        if not isinstance(source, SharedLayer):
            folders.write_tree(self._saved, tree.nodes, source)
            self._inventory.note_written(self.saved, self._held)

    @property
    def lower(self) -> list[Path]:
        """Those between the base and the fresh one, from the bottom."""
        return [*(each.folder for each in self._stack), self.saved]

    @property
    def _stack(self) -> list[SharedLayer]:
        return self._shared.stack if self._shared else []

    def seal(self) -> SharedLayer | None:
        """Make the saved layer a shared one, if it holds enough, and begin an empty one. The caller releases it."""
        if not is_worth_sealing(self._held, len(self._stack)):
            return None
        try:
            self._shared = SharedLayer.sealed(self.saved, self._inventory, self._tree, self._shared)
        except OSError:  # Forks do without it, and the next command finds any harm.
            return None
        self._held = {}
        self._inventory = Inventory(self._held)
        with suppress(OSError):  # The next command then fails to start, and the session is recovered.
            self.saved.mkdir()
        return self._shared

    def set_bait(self) -> None:
        """Before a command, and out of its reach. Nothing else shows who has removed a fresh file."""
        try:
            folders.set_bait(self._folder)
        except FileNotFoundError:
            raise self._spoilt() from None

    def check_bait(self) -> None:
        if not (folders.has_bait(self._folder) and all(each.folder.is_dir() for each in self._stack)):
            raise self._spoilt()

    def fresh_room(self) -> int:
        """It may be asked while a command runs."""
        return sum(room_for(folders.size_of(status)) for _, status in folders.walk(self._fresh, unlock=False))

    def keep_fresh(self, most_room: int) -> bool:
        """False, with nothing kept, if the files would then take more room than that."""
        self.fresh.chmod(0o755)  # It is the sandbox's root, whose mode is not saved.
        found = dict(folders.walk(self._fresh, unlock=True))
        if any(len(path) > LONGEST_PATH for path in found):
            return False
        tree, held = self._tree, self._held
        going, going_from_layer = self._replaced_in(tree.nodes, found), self._replaced_in(held, found)
        outdated = going.union(path for path in found if path in tree.nodes)
        self.check_intact(outdated | going_from_layer)  # Afterwards, harm would pass for the command's own change.
        freed = sum(room_for(tree.nodes[path].size) for path in outdated)
        taken = sum(room_for(folders.size_of(status)) for status in found.values())
        if taken > freed and tree.room - freed + taken > most_room:
            return False

        hiding, hiding_in_layer = _hiding_in(tree.nodes, found), _hiding_in(held, found)
        for path in going:
            tree.remove(path)
        self._inventory.note_going(going_from_layer)
        for path in going_from_layer:
            del held[path]
        for path, status in found.items():
            if path in going_from_layer:
                _remove(self._saved + b"/" + path)
            node = folders.node_of(self._fresh + b"/" + path, status, tree)
            if node.is_folder:
                self._open_folder(path)
                tree.put(path, _opaque(node) if path in hiding else node)
                held[path] = _opaque(node) if path in hiding_in_layer else node
            else:
                self._keep_other(path, node)
        for path, status in reversed(found.items()):
            if stat.S_ISDIR(status.st_mode):
                folders.set_metadata(self._saved + b"/" + path, held[path])
                os.rmdir(self._fresh + b"/" + path)
        self._inventory.note_written(self.saved, found)
        return True

    def check_intact(self, paths: Collection[bytes] | None = None, *, quickly: bool = False) -> None:
        """That the lower layers still have these files, or all."""
        inventories = [*(each.inventory for each in self._stack), self._inventory]
        for folder, inventory in zip(self.lower, inventories, strict=True):
            if not inventory.is_in(folder, paths, quickly=quickly):
                raise self._spoilt()

    def drop_fresh(self) -> None:
        folders.remove_tree(self.fresh)
        self.fresh.mkdir()
        self.fresh.chmod(0o755)

    def close(self) -> None:
        self._inventory.close()
        folders.remove_tree(self._folder)

    def _spoilt(self) -> Spoilt:
        if self._shared:
            self._shared.distrust()
        return Spoilt(FailureKind.SESSION_LOST, f"Something outside the sandbox changed its files in {self.saved}.")

    def _replaced_in(self, nodes: Mapping[bytes, Node], found: Mapping[bytes, os.stat_result]) -> set[bytes]:
        """The nodes that go, because fresh ones cover them or a folder above them."""
        replaced = [path for path in found if path in nodes and not self._merges(path, found[path], nodes[path])]
        return set(at_or_under(replaced, nodes))

    def _merges(self, path: bytes, status: os.stat_result, earlier: Node) -> bool:
        """Whether the earlier node stays, as a folder under the fresh one."""
        are_folders = stat.S_ISDIR(status.st_mode) and earlier.is_folder
        return are_folders and OPAQUE not in folders.attributes_of(self._fresh + b"/" + path)

    def _open_folder(self, path: bytes) -> None:
        if earlier := self._held.get(path):
            folders.grant(self._saved + b"/" + path, earlier.mode, stat.S_IRWXU)
        else:
            os.mkdir(self._saved + b"/" + path, stat.S_IRWXU)

    def _keep_other(self, path: bytes, node: Node) -> None:
        fresh = self._fresh + b"/" + path
        if not stat.S_ISCHR(node.mode) or self._shows_in_base(path):
            self._tree.put(path, node)
        elif not self._shows_in_shared(path):
            os.unlink(fresh)  # A whiteout with nothing beneath it would be listed as a broken file.
            return
        self._held[path] = node
        os.rename(fresh, self._saved + b"/" + path)

    def _shows_in_base(self, path: bytes) -> bool:
        is_in_base = any(os.path.lexists(base + b"/" + path) for base in self._bases)
        return is_in_base and not is_under_opaque(path, self._tree.nodes)

    def _shows_in_shared(self, path: bytes) -> bool:
        is_in_shared = self._shared is not None and self._shared.node_at(path) is not None
        return is_in_shared and not is_under_opaque(path, self._held)


def _hiding_in(nodes: Mapping[bytes, Node], paths: Iterable[bytes]) -> set[bytes]:
    """The paths at which these nodes hide all that is beneath them. A folder in their place must go on doing so."""
    present = [path for path in paths if path in nodes]
    return {path for path in present if not nodes[path].is_folder or OPAQUE in nodes[path].attributes}


def _opaque(folder: Node) -> Node:
    return folder if OPAQUE in folder.attributes else folder._replace(attributes=(*folder.attributes, OPAQUE))


def _remove(path: bytes) -> None:
    """It may have gone with a folder above it."""
    if not os.path.lexists(path):
        return
    if stat.S_ISDIR(os.lstat(path).st_mode):
        folders.remove_tree(path)
    else:
        os.unlink(path)
