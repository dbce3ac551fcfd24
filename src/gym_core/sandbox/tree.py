"""A sandbox's files as the parts of a state: one part for each path, and a shared one for each piece of content."""

import stat
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import NamedTuple, Self

from gym_core import strict_json
from gym_core.parts import OWN, ChangedParts, Parts, shared_name
from gym_core.sandbox.amended import Amended

PIECE_BYTES = 1 << 20
"""A file is saved in pieces of this size, so appending to a large one stores only its end again."""

_BLOCK_BYTES = 4096
_FILE = OWN + "file/"
_ANY_BYTES = "latin-1"  # Paths need not be text, and this keeps each byte.


class Node(NamedTuple):
    """A file, folder, link or special file. A path is relative, and in bytes."""

    mode: int
    """As `stat` gives it, with the type."""
    mtime_ns: int
    size: int = 0
    pieces: tuple[str, ...] = ()
    target: bytes = b""
    attributes: tuple[tuple[bytes, bytes], ...] = ()
    """Extended attributes."""
    inode: int = 0
    """Not 0 for a file with several names. Equal nodes are then one file."""

    @property
    def is_folder(self) -> bool:
        return stat.S_ISDIR(self.mode)

    def to_bytes(self) -> bytes:
        attributes = [[name.decode(_ANY_BYTES), value.decode(_ANY_BYTES)] for name, value in self.attributes]
        target = self.target.decode(_ANY_BYTES)
        return strict_json.dumps(
            [self.mode, str(self.mtime_ns), self.size, self.pieces, target, attributes, self.inode]
        )

    @classmethod
    def from_bytes(cls, record: bytes) -> Self:
        mode, mtime_ns, size, pieces, target, attributes, inode = strict_json.loads(record)
        pairs = tuple((name.encode(_ANY_BYTES), value.encode(_ANY_BYTES)) for name, value in attributes)
        return cls(mode, int(mtime_ns), size, tuple(pieces), target.encode(_ANY_BYTES), pairs, inode)


ChangedNodes = Mapping[bytes, Node | None]
"""None removes a path."""


def changed_nodes(parts: Parts) -> ChangedNodes:
    """An empty part is that of a removed path."""
    files = {name.removeprefix(_FILE): body for name, body in parts.items() if name.startswith(_FILE)}
    return {name.encode(_ANY_BYTES): Node.from_bytes(body) if body else None for name, body in files.items()}


def pieces_in(parts: Parts) -> set[str]:
    """The shared parts that these files are made of."""
    return {piece for node in changed_nodes(parts).values() if node for piece in node.pieces}


def check_place(path: bytes, is_folder: Callable[[bytes], bool]) -> None:
    """A checkpoint may come from anywhere, so no path may lead out of the sandbox or through a link."""
    parent, _, last = path.rpartition(b"/")
    if not (path == last or is_folder(parent)) or last in (b"", b".", b".."):
        raise ValueError(f"the saved path {path!r:.100} is not in a saved folder")


def room_for(size: int) -> int:
    """What counts against the limit on disk. An empty file takes a block too, which bounds their number."""
    return max(1, -(-size // _BLOCK_BYTES)) * _BLOCK_BYTES


def parents_of(path: bytes) -> Iterator[bytes]:
    while path := path.rpartition(b"/")[0]:
        yield path


def at_or_under(paths: Collection[bytes], nodes: Mapping[bytes, Node]) -> list[bytes]:
    found = [path for path in paths if path in nodes]
    folders = {path for path in found if nodes[path].is_folder}
    if not folders:
        return found
    first_words = tuple({path.partition(b"/")[0] for path in folders})
    nearby = (path for path in nodes if path.startswith(first_words))
    return list({*found, *(path for path in nearby if not folders.isdisjoint(parents_of(path)))})


class FileTree:
    """It holds no content, except what has not been saved yet."""

    def __init__(self) -> None:
        self.nodes: dict[bytes, Node] | Amended[bytes, Node] = {}
        self.room = 0
        self._uses: dict[str, int] | Amended[str, int] = {}
        self._saved_pieces: dict[str, bool] | Amended[str, bool] = {}
        self._changed: dict[str, bytes | None] = {}
        self._earlier: dict[bytes, Node | None] = {}

    @classmethod
    def from_parts(cls, parts: Parts) -> Self:
        tree, saved = cls(), changed_nodes(parts)
        tree.take_up(saved)
        if len(tree.nodes) < len(saved):
            raise ValueError("the record of a saved path is empty")
        for path in tree.nodes:
            check_place(path, lambda parent: parent in tree.nodes and tree.nodes[parent].is_folder)
        return tree

    @property
    def is_saved(self) -> bool:
        return not self._changed

    def take_up(self, saved: ChangedNodes) -> None:
        """Changes that the journal has already."""
        for path, node in saved.items():
            if node:
                self.put(path, node)
                self._saved_pieces.update(dict.fromkeys(node.pieces, True))
            else:
                self.remove(path)
        for name in self._changed:
            if name not in self._uses:
                self._saved_pieces.pop(name, None)
        self._changed, self._earlier = {}, {}

    def copy(self) -> "FileTree":
        tree = FileTree()
        tree.nodes, tree.room, tree._uses = self.nodes.copy(), self.room, self._uses.copy()
        tree._saved_pieces, tree._changed = self._saved_pieces.copy(), self._changed.copy()
        return tree

    def branch(self) -> "FileTree":
        """A copy that takes no time, however many the files. This tree must never change again."""
        tree = FileTree()
        tree.nodes, tree.room, tree._uses = Amended(self.nodes), self.room, Amended(self._uses)
        tree._saved_pieces, tree._changed = Amended(self._saved_pieces), self._changed.copy()
        return tree

    def piece_for(self, content: bytes) -> str:
        """Its name. Put the node that holds it next."""
        name = shared_name(content)
        if name in self._saved_pieces:
            self._changed.pop(name, None)  # It may have been about to go, with the file's earlier version.
        else:
            self._changed[name] = content
        return name

    def put(self, path: bytes, node: Node) -> None:
        if self.nodes.get(path) == node:
            return
        for piece in node.pieces:
            self._uses[piece] = self._uses.get(piece, 0) + 1
        self.remove(path)
        self.nodes[path] = node
        self.room += room_for(node.size)
        self._changed[_FILE + path.decode(_ANY_BYTES)] = node.to_bytes()

    def remove(self, path: bytes) -> None:
        """Only this path. `at_or_under` finds what a folder holds."""
        node = self.nodes.pop(path, None)
        self._earlier.setdefault(path, node)
        if node is None:
            return
        self.room -= room_for(node.size)
        self._changed[_FILE + path.decode(_ANY_BYTES)] = None
        for piece in node.pieces:
            self._uses[piece] -= 1
            if not self._uses[piece]:
                del self._uses[piece]
                self._changed[piece] = None

    def take_earlier_nodes(self) -> dict[bytes, Node | None]:
        """What was at each path that has been touched since the last call."""
        earlier, self._earlier = self._earlier, {}
        return earlier

    def take_changes(self) -> ChangedParts:
        changed, self._changed = self._changed, {}
        for name, content in changed.items():
            if content is None:
                self._saved_pieces.pop(name, None)
            elif name in self._uses:
                self._saved_pieces[name] = True
        return changed
