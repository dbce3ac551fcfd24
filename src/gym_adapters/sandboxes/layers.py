"""The files of a sandbox on an overlay.

A command sees the base, under the *saved* layer, under an empty *fresh* layer that takes its writes. So afterwards the
fresh layer is exactly what it changed, and nothing has to be compared. That is moved into the saved layer, by the
overlay's own rules. There are never more layers than these, however long the episode.

An overlay marks a deletion with a character device (a whiteout), and a folder that was made anew as opaque.
"""

import os
import stat
from collections.abc import Iterable, Sequence
from pathlib import Path

from gym_adapters.sandboxes import folders
from gym_adapters.sandboxes.folders import LONGEST_PATH, OPAQUE
from gym_core import FailureKind
from gym_core.parts import Parts
from gym_core.rollout.excuses import Spoilt
from gym_core.sandbox.tree import FileTree, Node, parents_of, room_for


class Layers:
    def __init__(self, folder: Path, bases: Sequence[Path], tree: FileTree, contents: Parts) -> None:
        self.saved, self.fresh, self.work = folder / "saved", folder / "fresh", folder / "work"
        self._saved, self._fresh = os.fsencode(self.saved), os.fsencode(self.fresh)
        self._bases = [os.fsencode(each) for each in bases]
        self._tree = tree
        self._bait = folder / "bait"
        for each in (self.saved, self.fresh, self.work):
            each.mkdir()
        self.fresh.chmod(0o755)
        folders.write_tree(self._saved, tree, contents)

    def set_bait(self) -> None:
        """A file that is older by each of its times than any that the next command writes, and out of its reach.

        Nothing shows who has removed a fresh file. But a cleaner that takes one takes this too.
        """
        try:
            self._bait.touch()
            os.utime(self._bait, (0, 0))
        except FileNotFoundError:
            raise self._spoilt() from None

    def check_bait(self) -> None:
        if not self._bait.exists():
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
        tree = self._tree
        replaced = {path for path, status in found.items() if path in tree.nodes and not self._merges(path, status)}
        going = tree.at_or_under(replaced)
        overwritten = found.keys() & tree.nodes.keys()
        outdated = overwritten.union(going)
        self.check_intact(outdated)  # Afterwards, harm to them would pass for the command's own change.
        freed = sum(room_for(tree.nodes[path].size) for path in outdated)
        taken = sum(room_for(folders.size_of(status)) for status in found.values())
        if taken > freed and tree.room - freed + taken > most_room:
            return False

        were_no_folders = {path for path in replaced if not tree.nodes[path].is_folder}
        for path in going:
            tree.remove(path)
        kept_folders = []
        for path, status in found.items():
            if path in replaced:
                _remove(self._saved + b"/" + path)
            if stat.S_ISDIR(status.st_mode):
                kept_folders.append((path, self._keep_folder(path, status, hides=path in were_no_folders)))
            else:
                self._keep_other(path, status)
        for path, node in reversed(kept_folders):
            folders.set_metadata(self._saved + b"/" + path, node)
            os.rmdir(self._fresh + b"/" + path)
        return True

    def check_intact(self, paths: Iterable[bytes] | None = None) -> None:
        """That the saved layer still has these files, or all, at their sizes."""
        for path in self._tree.nodes if paths is None else paths:
            try:
                size = folders.size_of(os.lstat(self._saved + b"/" + path))
            except PermissionError:  # A command has shut us out of its folder.
                continue
            except OSError:
                size = None
            if size != self._tree.nodes[path].size:
                raise self._spoilt()

    def drop_fresh(self) -> None:
        folders.remove_tree(self.fresh)
        self.fresh.mkdir()
        self.fresh.chmod(0o755)

    def _spoilt(self) -> Spoilt:
        return Spoilt(FailureKind.SESSION_LOST, f"Something outside the sandbox changed its files in {self.saved}.")

    def _merges(self, path: bytes, status: os.stat_result) -> bool:
        """Whether the saved node stays, as a folder under the fresh one."""
        are_folders = stat.S_ISDIR(status.st_mode) and self._tree.nodes[path].is_folder
        return are_folders and OPAQUE not in folders.attributes_of(self._fresh + b"/" + path)

    def _keep_folder(self, path: bytes, status: os.stat_result, *, hides: bool) -> Node:
        """`hides` says that it stands where something else has hidden the base."""
        node = folders.node_of(self._fresh + b"/" + path, status, self._tree)
        if earlier := self._tree.nodes.get(path):
            folders.grant(self._saved + b"/" + path, earlier.mode, stat.S_IRWXU)
            hides = OPAQUE in earlier.attributes
        else:
            os.mkdir(self._saved + b"/" + path, stat.S_IRWXU)
        if hides and OPAQUE not in node.attributes:
            node = node._replace(attributes=(*node.attributes, OPAQUE))
        self._tree.put(path, node)
        return node

    def _keep_other(self, path: bytes, status: os.stat_result) -> None:
        fresh = self._fresh + b"/" + path
        if stat.S_ISCHR(status.st_mode) and not self._shows_in_base(path):
            os.unlink(fresh)  # A whiteout with nothing beneath it would be listed as a broken file.
            return
        self._tree.put(path, folders.node_of(fresh, status, self._tree))
        os.rename(fresh, self._saved + b"/" + path)

    def _shows_in_base(self, path: bytes) -> bool:
        if any(OPAQUE in self._tree.nodes[parent].attributes for parent in parents_of(path)):
            return False
        return any(os.path.lexists(base + b"/" + path) for base in self._bases)


def _remove(path: bytes) -> None:
    """It may have gone with a folder above it."""
    if not os.path.lexists(path):
        return
    if stat.S_ISDIR(os.lstat(path).st_mode):
        folders.remove_tree(path)
    else:
        os.unlink(path)
