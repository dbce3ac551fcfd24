"""The small record of what one step did to a sandbox's files. It has paths and sizes, and no content."""

import stat
from collections.abc import Mapping

from gym_core.sandbox.tree import Node, parents_of
from gym_core.strict_json import JsonObject

_MOST_PATHS = 20
_LONGEST_PATH = 200


def record_of(before: Mapping[bytes, Node | None], nodes: Mapping[bytes, Node], root: str, workdir: str) -> JsonObject:
    """Empty if nothing has changed. `before` has the paths that were touched, and `root` is where the tree begins."""
    touched = {path for path, earlier in before.items() if _content_of(earlier) != _content_of(nodes.get(path))}
    removed = {path for path in touched if _is_absent(nodes.get(path))}
    sizes: dict[bytes, int | None] = {path: None for path in removed if removed.isdisjoint(parents_of(path))}
    # A folder is also noted when a file is written under it, so only its removal is news.
    sizes |= {path: nodes[path].size for path in touched - removed if not nodes[path].is_folder}
    named = {_name_of(path, root, workdir): size for path, size in sizes.items()}
    # The working folder's own files come first, since caches elsewhere may fill the list.
    listed = sorted(named, key=lambda name: (name.startswith(("/", ".")), name))[:_MOST_PATHS]
    record = {
        "written": {name: named[name] for name in listed if named[name] is not None},
        "removed": [name for name in listed if named[name] is None],
        "more": len(sizes) - len(listed),
    }
    return {key: value for key, value in record.items() if value}


def _is_absent(node: Node | None) -> bool:
    """An overlay marks a removed file of its base with a character device."""
    return node is None or stat.S_ISCHR(node.mode)


def _content_of(node: Node | None) -> tuple[object, ...] | None:
    """A new time alone is no change."""
    return node and (node.mode, node.pieces, node.target)


def _name_of(path: bytes, root: str, workdir: str) -> str:
    name = _as_folder(root) + path.decode(errors="backslashreplace")
    name = name.removeprefix(_as_folder(workdir))
    return name if len(name) <= _LONGEST_PATH else f"{name[: _LONGEST_PATH // 2]}…{name[-_LONGEST_PATH // 2 :]}"


def _as_folder(path: str) -> str:
    return path.rstrip("/") + "/"
