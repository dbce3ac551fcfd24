"""From a config and the files that it includes to one tree: merging, `_inherit_from`, `_copy` and `_delete_key`.

Nothing here changes a tree that it is given, so files can be read once and shared.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from gym_core.errors import did_you_mean
from gym_core.manifest.documents import MAX_BYTES, MAX_DEPTH, MAX_NODES, Map, Seq, child_of, dotted, place_of, plain
from gym_core.manifest.faults import Fault, ManifestError, Place

MISSING = "???"

Include = Callable[[str, Place], Map]
"""Reads the file that an entry of `config_paths` names."""

_WHOLE_VALUE = re.compile(r"\$\{(inherit_from|copy):\s*([^}]*?)\s*\}")
_NAMED = re.compile(r"\$\{\s*(?:oc\.select:\s*[\"']?)?([\w.-]+)")
_DIRECTIVES = ("_inherit_from", "_copy", "_delete_key")
_MAX_FILES = 1000


def with_includes(config: Map, include: Include, faults: list[Fault]) -> Map:
    """A file beats what it includes, and a later sibling an earlier one. A file that is named again is skipped."""
    children: dict[str, list[Map]] = {config.place.file: []}
    pending: list[tuple[Map, tuple[str, ...]]] = [(config, (config.place.file,))]
    for file, ancestors in pending:
        for entry, place in _includes_of(file, faults):
            try:
                child = include(entry, place)
            except ManifestError as error:
                faults += error.faults
                continue
            if (name := child.place.file) in ancestors:
                faults.append(Fault(place, f"{entry} includes this file in turn. Break the cycle.", "config_paths"))
            elif len(ancestors) > MAX_DEPTH or len(pending) > _MAX_FILES:
                raise ManifestError([Fault(place, "Too many files are included. Flatten them.", "config_paths")])
            elif name not in children:
                children[name] = []
                children[file.place.file].append(child)
                pending.append((child, (*ancestors, name)))

    def in_post_order(file: Map) -> Iterator[Map]:
        for child in children[file.place.file]:
            yield from in_post_order(child)
        yield file

    tree: Map = Map().at(config.place)
    for file in in_post_order(config):
        tree = merged(tree, file, faults)
    return tree


def _includes_of(file: Map, faults: list[Fault]) -> list[tuple[str, Place]]:
    entries = file.get("config_paths") or []
    if isinstance(entries, list) and all(isinstance(entry, str) for entry in entries):
        return [(entry, place_of(entries, [index])) for index, entry in enumerate(entries)]
    example = entries if isinstance(entries, str) else "a.yaml, b.yaml"
    message = f"It must be a list of paths. Write [{example:.200}]."
    faults.append(Fault(place_of(file, ["config_paths"]), message, "config_paths"))
    return []


def merged(base: Map, over: Map, faults: list[Fault], path: str = "") -> Map:
    result: Map = Map(base).at(over.place)
    result.places.update(base.places)
    for key, value in over.items():
        old = base.get(key)
        if isinstance(old, Map) and isinstance(value, Map):
            value = merged(old, value, faults, f"{path}{key}.")
        elif isinstance(old, Map | Seq) and isinstance(value, Map | Seq) and type(old) is not type(value):
            message = (
                f"A list and a mapping cannot be merged; the other is at {place_of(base, [key])}. Make them alike."
            )
            faults.append(Fault(place_of(over, [key]), message, path + key))
        elif key in base and value == MISSING:
            continue
        result.put(key, value, over)
    return result


def leaves(tree: Any, path: tuple[Any, ...] = ()) -> list[tuple[tuple[Any, ...], Any]]:
    """Every scalar with its path. Copies share their source, so only here does it show how large a tree is."""
    found = []
    pending = [(path, tree)]
    seen: set[int] = set()
    copied = 0
    while pending:
        path, node = pending.pop()
        if copied > MAX_NODES or len(path) > MAX_DEPTH:
            message = f"Copies give the config more than {MAX_NODES:,} nodes or {MAX_DEPTH} levels. Use fewer."
            raise ManifestError([Fault(tree.place, message)])
        if isinstance(node, dict | list):
            if id(node) in seen:
                copied += len(node)
            seen.add(id(node))
            entries = node.items() if isinstance(node, dict) else enumerate(node)
            pending += reversed([((*path, key), child) for key, child in entries])
        else:
            found.append((path, node))
    return found


class Directives:
    """A source may be an heir itself: chains are followed."""

    def __init__(self, tree: Map, faults: list[Fault]) -> None:
        self.heirs: dict[tuple[str, ...], list[tuple[Any, ...]]] = {}
        """Where each inherited source has moved to."""
        self._tree, self._faults = tree, faults
        self._done: dict[tuple[Any, ...], Any] = {}
        self._under_way: set[tuple[Any, ...]] = set()

    def applied(self) -> Map:
        try:
            tree: Map = self._expanded(self._tree, ())
        except RecursionError:
            raise ManifestError([Fault(self._tree.place, "A chain of heirs is too long. Shorten it.")]) from None
        for source in self.heirs:
            tree = _without(tree, source)
        return tree

    def _expanded(self, node: Any, path: tuple[Any, ...]) -> Any:
        if isinstance(node, str) and node.startswith("${") and (whole := _WHOLE_VALUE.fullmatch(node)):
            return self._source(f"_{whole[1]}", whole[2], path)
        if not isinstance(node, Map | Seq):
            return node
        if path not in self._done:
            self._done[path] = self._mapping(node, path) if isinstance(node, Map) else self._sequence(node, path)
        return self._done[path]

    def _sequence(self, node: Seq, path: tuple[Any, ...]) -> Seq:
        items: Seq = Seq(self._expanded(each, (*path, index)) for index, each in enumerate(node)).at(node.place)
        items.places = node.places
        return items

    def _mapping(self, node: Map, path: tuple[Any, ...]) -> Any:
        dropped = [name.strip() for name in str(node.get("_delete_key") or "").split(",") if name.strip()]
        own: Map = Map().at(node.place)
        own.places, own.spellings = node.places, node.spellings
        for key, value in node.items():
            if key not in _DIRECTIVES and key not in dropped:
                own[key] = self._expanded(value, (*path, key))
        directive = next((name for name in _DIRECTIVES[:2] if name in node), None)
        if directive is None:
            return own
        base = self._source(directive, node[directive], path)
        if not isinstance(base, Map):
            if own and base not in (None, MISSING):
                self._fault((*path, directive), f"{node[directive]} is not a mapping, so no keys can be added to it.")
            return own if base is None else base
        leaves(base)
        for name in dropped:
            if name not in node and name not in base:
                self._fault((*path, "_delete_key"), f"There is no {name!r} to delete.{did_you_mean(name, base)}")
            base = base if name in node else _without(base, [name])
        return merged(base, own, self._faults, "".join(f"{key}." for key in path))

    def _source(self, directive: str, name: Any, heir: tuple[Any, ...]) -> Any:
        if heir in self._under_way:
            return self._fault((*heir, directive), f"{name} leads back to this entry. Break the cycle.")
        self._under_way.add(heir)
        try:
            path, is_expanded = tuple(str(name).split(".")), False
            node: Any = self._tree
            for depth, key in enumerate(path):
                if node == MISSING:
                    break
                if not isinstance(node, Map) or key not in node:
                    hint = (
                        did_you_mean(key, node if isinstance(node, Map) else ()) or " Include its file in config_paths."
                    )
                    return self._fault((*heir, directive), f"There is no {name!r:.200} in the config.{hint}")
                node, so_far = node[key], path[: depth + 1]
                is_heir = not isinstance(node, Map) or any(each in node for each in _DIRECTIVES[:2])
                if not is_expanded and (so_far == path or (is_heir and so_far != heir[: depth + 1])):
                    node, is_expanded = self._expanded(node, so_far), True
        finally:
            self._under_way.remove(heir)
        if directive == "_inherit_from" and heir not in self.heirs.setdefault(path, []):
            self.heirs[path].append(heir)
        return node

    def _fault(self, path: Sequence[Any], message: str) -> None:
        self._faults.append(Fault(place_of(self._tree, path), message, dotted(path)))


def reached_from(tree: Map, paths: Sequence[tuple[Any, ...]]) -> dict[str, Any]:
    """As plain data, the top-level entries that filling in these values can touch. It refuses a text that explodes."""
    keys: set[str] = set()
    sizes: dict[str, int] = {}

    def size_of(value: Any, depth: int) -> int:
        texts = [str(each) for _, each in leaves(value)] if isinstance(value, Map | Seq) else [str(value)]
        size = sum(map(len, texts))
        for name in (name for text in texts if "${" in text for name in _NAMED.findall(text)):
            if name not in sizes and (target := child_of(tree, *name.split("."))) is not None:
                sizes[name] = 0  # A cycle is for the interpolation to report.
                sizes[name] = size_of(target, depth + 1) if depth < MAX_DEPTH else MAX_BYTES
            size += sizes.get(name, 0) + 1
            keys.update(tree.keys() & {name.partition(".")[0]} if name[0] != "." else tree)
        keys.update(tree if any("${${" in text or "${." in text for text in texts) else ())
        return size

    for path in paths:
        keys.add(path[0])
        if size_of(child_of(tree, *path), 0) > MAX_BYTES:
            message = f"It grows past {MAX_BYTES >> 20} MiB when ${{...}} is filled in. Use fewer references."
            raise ManifestError([Fault(place_of(tree, path), message, dotted(path))])
    return {key: plain(value) for key, value in tree.items() if key in keys}


def simple_values_in(text: str, tree: Map) -> dict[str, Any] | None:
    """The top-level values that `text` may refer to, if they are all that filling it in can need."""
    named = {word: tree[word] for word in re.findall(r"[\w-]+", text) if word in tree}
    is_relative = re.search(r"\$\{\s*(oc\.select:\s*)?\.", text)
    is_deep = any(isinstance(value, dict | list) or "${" in str(value) for value in named.values())
    is_nested = text.count("${") > 1 or "oc.decode" in text
    return None if is_relative or is_deep or is_nested else named


def replaced(tree: Any, path: Sequence[Any], value: Any) -> Any:
    if not path:
        return value
    copy = type(tree)(tree).at(tree.place)
    copy.places.update(tree.places)
    copy[path[0]] = replaced(tree[path[0]], path[1:], value) if path[1:] else value
    return copy


def _without(tree: Any, path: Sequence[str]) -> Any:
    if not isinstance(tree, Map) or path[0] not in tree:
        return tree
    copy = replaced(tree, path[:1], _without(tree[path[0]], path[1:]) if path[1:] else None)
    if not path[1:]:
        del copy[path[0]]
    return copy
