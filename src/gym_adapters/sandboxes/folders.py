"""Between a folder on disk and a `FileTree`.

A command may have left anything there: links to the host's files, modes that shut out their owner, pipes, endless
nesting. So nothing here follows a link or opens a special file, and it runs only while no command does.
"""

import itertools
import os
import stat
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from gym_core.parts import Parts
from gym_core.sandbox.stacking import OPAQUE
from gym_core.sandbox.tree import PIECE_BYTES, FileTree, Node

LONGEST_PATH = 2048
"""With the folder's own path, it stays under what the system takes."""

Likeness = Callable[[os.stat_result, Node], bool]

_ZEROS = bytes(PIECE_BYTES)


def walk(root: bytes, *, unlock: bool) -> Iterator[tuple[bytes, os.stat_result]]:
    """Each path under `root`, a folder before what it holds. To `unlock` opens up folders that shut out their owner.

    Without that it changes nothing, and may run beside a command.
    """
    folders = [b""]
    while folders:
        prefix = folders.pop()
        try:
            with os.scandir(root + b"/" + prefix) as entries:
                found = [(prefix + each.name, each.stat(follow_symlinks=False)) for each in entries]
        except OSError:
            if unlock:
                raise
            continue
        for path, status in found:
            yield path, status
            if stat.S_ISDIR(status.st_mode) and len(path) <= LONGEST_PATH:
                if unlock:
                    grant(root + b"/" + path, status.st_mode, stat.S_IRWXU)
                folders.append(path + b"/")


def grant(path: bytes, mode: int, needed: int) -> None:
    if mode & needed != needed:
        os.chmod(path, stat.S_IMODE(mode) | needed)


def size_of(status: os.stat_result) -> int:
    return status.st_size if stat.S_ISREG(status.st_mode) else 0


def attributes_of(path: bytes) -> tuple[tuple[bytes, bytes], ...]:
    """Those that a command can have set, and the one of an overlay's own that has a meaning in a lower layer."""
    names = sorted(map(os.fsencode, os.listxattr(path, follow_symlinks=False))) if hasattr(os, "listxattr") else []
    kept = [name for name in names if name.startswith(b"user.") and not name.startswith(b"user.overlay.")]
    if OPAQUE[0] in names:
        kept.append(OPAQUE[0])
    return tuple((name, os.getxattr(path, name, follow_symlinks=False)) for name in kept)


def node_of(path: bytes, status: os.stat_result, tree: FileTree) -> Node:
    """A file's content goes to `tree`."""
    node = Node(status.st_mode, status.st_mtime_ns)
    if stat.S_ISLNK(node.mode):
        return node._replace(target=os.readlink(path))
    if node.is_folder:
        return node._replace(attributes=attributes_of(path))
    if not stat.S_ISREG(node.mode):
        return node
    grant(path, node.mode, stat.S_IRUSR)
    with open(path, "rb") as file:
        pieces = tuple(tree.piece_for(piece) for piece in iter(lambda: file.read(PIECE_BYTES), b""))
    attributes = attributes_of(path)
    if not node.mode & stat.S_IRUSR:
        os.chmod(path, stat.S_IMODE(node.mode))
    inode = status.st_ino if status.st_nlink > 1 else 0
    return node._replace(size=status.st_size, pieces=pieces, attributes=attributes, inode=inode)


def set_metadata(path: bytes, node: Node) -> None:
    if node.is_folder:
        for name, _ in set(attributes_of(path)).difference(node.attributes):
            os.removexattr(path, name)
    for name, value in node.attributes:
        os.setxattr(path, name, value)
    os.utime(path, ns=(node.mtime_ns, node.mtime_ns), follow_symlinks=False)
    if not stat.S_ISLNK(node.mode):
        os.chmod(path, stat.S_IMODE(node.mode))


def write_tree(root: bytes, nodes: Mapping[bytes, Node], contents: Parts) -> None:
    """Into an empty folder."""
    first_names: dict[Node, bytes] = {}
    made = []
    for path in sorted(nodes):
        node, full = nodes[path], root + b"/" + path
        if node.inode and node in first_names:
            os.link(first_names[node], full)
            continue
        if node.is_folder:
            os.mkdir(full, stat.S_IRWXU)
        elif stat.S_ISLNK(node.mode):
            os.symlink(node.target, full)
        elif stat.S_ISREG(node.mode):
            _write_file(full, node, contents)
            first_names[node] = full
        else:
            os.mknod(full, node.mode)
        made.append((full, node))
    for full, node in reversed(made):  # A folder's time and mode come after all that it holds.
        set_metadata(full, node)


def _write_file(path: bytes, node: Node, contents: Parts) -> None:
    with open(path, "xb") as file:
        for piece in node.pieces:
            if contents[piece] == _ZEROS:
                file.seek(PIECE_BYTES, os.SEEK_CUR)
            else:
                file.write(contents[piece])
        if node.pieces and contents[node.pieces[-1]] == _ZEROS:
            file.truncate(node.size)


class Comparison(NamedTuple):
    is_as_saved: bool
    out_of_reach: list[bytes]
    """The paths that passed because we may not look at them."""


def compare(root: bytes, nodes: Mapping[bytes, Node], paths: Iterable[bytes], is_as_saved: Likeness) -> Comparison:
    out_of_reach = []
    for path in paths:
        try:
            status = os.lstat(root + b"/" + path)
        except PermissionError:  # A command has shut us out of its folder.
            out_of_reach.append(path)
            continue
        except OSError:
            return Comparison(False, out_of_reach)
        if not is_as_saved(status, nodes[path]):
            return Comparison(False, out_of_reach)
    return Comparison(True, out_of_reach)


def set_bait(folder: Path) -> None:
    """A file that is older by each of its times than any later one, so a cleaner that takes one takes it too."""
    (folder / "bait").touch()
    os.utime(folder / "bait", (0, 0))


def has_bait(folder: Path) -> bool:
    return (folder / "bait").exists()


def remove_tree(folder: Path | bytes) -> None:
    """Inner folders are moved to the top first, so that no path gets too long."""
    root = os.fsencode(folder)
    if not os.path.lexists(root):  # A cleaner has been there first.
        return
    os.chmod(root, stat.S_IRWXU)
    spare_names = (b"%s/%s-%d" % (root, os.urandom(8).hex().encode(), number) for number in itertools.count())
    folders = [root]
    while folders:
        current = folders.pop()
        with os.scandir(current) as scan:
            entries = list(scan)
        for entry in entries:
            if entry.is_dir(follow_symlinks=False):
                os.chmod(entry.path, stat.S_IRWXU)
                folders.append(next(spare_names))
                os.rename(entry.path, folders[-1])
            else:
                with suppress(FileNotFoundError):
                    os.unlink(entry.path)
        if current != root:
            os.rmdir(current)
    os.rmdir(root)
