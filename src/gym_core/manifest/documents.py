"""YAML, read into dicts and lists that remember where each entry was written.

They are built from the parser's events and not by a stock loader, which would lose the lines, let a repeated key
win, and follow aliases and nesting without bound.
"""

import re
from collections.abc import Iterable
from typing import Any, NamedTuple, NoReturn

import yaml

from gym_core.manifest.faults import Fault, ManifestError, Place

MAX_BYTES = 2**20
MAX_NODES = 100_000
MAX_DEPTH = 100

_TAG = "tag:yaml.org,2002:"
_LOADER: Any = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_PATTERNS = yaml.SafeLoader.yaml_implicit_resolvers
_SCALARS = yaml.constructor.SafeConstructor()
_EXPONENT = re.compile(r"[-+]?[0-9][0-9_]*(\.[0-9_]*)?[eE][-+]?[0-9]+")
_HINTS = {
    "nesting depth": "It is nested more than it may be. Flatten it.",
    "mapping values are not allowed": "Put quotes around a value that holds ': ', and check the indentation.",
    "cannot start any token": "Put quotes around a value that starts with @, ` or %, and indent with spaces, not tabs.",
    "tab character": "Indent with spaces, not tabs.",
    "unknown escape": "Use single quotes around text with backslashes.",
}


def _hint(problem: str, text: str) -> str:
    if text.lstrip().startswith("```"):
        return "Remove the Markdown fence (```) around it."
    if line := next((n for n, each in enumerate(text.splitlines(), 1) if ":\xa0" in each or each[:1] == "\xa0"), None):
        return f"Line {line} has a non-breaking space. Replace it with a plain one."
    return next((hint for cause, hint in _HINTS.items() if cause in problem), "Check its indentation and quotes.")


class Timestamp(NamedTuple):
    """What YAML 1.1 takes for a date. It may not be one."""

    text: str


class _Located:
    place: Place
    places: dict[Any, Place]
    spellings: dict[Any, str]
    """The source text of entries that were not read as strings."""

    def at(self, place: Place) -> Any:
        self.place, self.places, self.spellings = place, {}, {}
        return self


class Map(dict[str, Any], _Located):
    def put(self, key: str, value: Any, source: Any) -> None:
        """Set an entry, as written where `source` has that key."""
        self[key], self.places[key] = value, place_of(source, [key])


class Seq(list[Any], _Located):
    pass


def located(value: Any, place: Place) -> Any:
    """Plain data as if it were written at `place`."""
    if isinstance(value, dict):
        return Map({key: located(each, place) for key, each in value.items()}).at(place)
    return Seq(located(each, place) for each in value).at(place) if isinstance(value, list) else value


def plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: plain(each) for key, each in value.items()}
    return list(map(plain, value)) if isinstance(value, list) else value


def dotted(path: Iterable[Any]) -> str:
    return ".".join(map(str, path))


def place_of(node: Any, path: Iterable[Any] = ()) -> Place:
    """Where the entry at `path` is, or the nearest one above it that exists."""
    place: Place = node.place
    for key in path:
        if not isinstance(node, _Located):
            break
        place = node.places.get(key, place)
        node = child_of(node, key)
    return place


def child_of(node: Any, *path: Any) -> Any:
    for key in path:
        if isinstance(node, dict):
            node = node.get(key)
        else:
            node = node[key] if isinstance(node, list) and isinstance(key, int) and key < len(node) else None
    return node


def read_mapping(text: str, file: str, *, is_config: bool = False, mebibytes: int = 1) -> Map:
    """In a config, as in OmegaConf, `1e3` is a number and a date is a string. An empty config is an empty mapping.

    `mebibytes` is the limit on the file's size, and the limit on nodes grows with it.
    """
    document = _Builder(text, file, is_config, MAX_NODES * mebibytes).document()
    if document is None and is_config:
        document = Map().at(Place(file, 1))
    if not isinstance(document, Map):
        found = {type(None): "is empty", Seq: "holds a list"}.get(type(document), "holds bare text")
        raise ManifestError(
            [Fault(Place(file, 1), f"The file {found}. It must be a mapping, with `key: value` lines.")]
        )
    return document


class _Dumper(yaml.SafeDumper):
    def represent_scalar(self, tag: str, value: Any, style: str | None = None) -> Any:
        # Only escapes bring every kind of line break back unchanged.
        return super().represent_scalar(tag, value, style if value.isprintable() else '"')


def written(value: Any, *, flow: bool = False) -> str:
    """`value` as YAML, with a final newline."""
    text: str = yaml.dump(
        value, Dumper=_Dumper, sort_keys=False, allow_unicode=True, default_flow_style=flow, width=2**30
    )
    return text.removesuffix("...\n")


class _Builder:
    def __init__(self, text: str, file: str, is_config: bool, max_nodes: int) -> None:
        self._text, self._file, self._is_config, self._max_nodes = text, file, is_config, max_nodes
        self._anchors: dict[str, tuple[Any, int]] = {}
        self._nodes = 0
        self._faults: list[Fault] = []

    def document(self) -> Any:
        try:
            self._next = _LOADER(self._text).get_event
            self._next()
            if isinstance(self._next(), yaml.StreamEndEvent):
                return None
            document = self._node(self._next(), 0)
            self._next()
            while not isinstance(event := self._next(), yaml.StreamEndEvent):
                if getattr(event, "value", "") or isinstance(event, yaml.CollectionStartEvent):
                    self._refuse(event, "A second document begins. Remove the `---` above it.")
        except yaml.YAMLError as error:
            mark = getattr(error, "problem_mark", None)
            problem = getattr(error, "problem", None) or str(error)
            message = f"This is not valid YAML: {problem.splitlines()[0]}. {_hint(problem, self._text)}"
            self._faults.append(Fault(Place(self._file, mark.line + 1 if mark else None), message))
        if self._faults:
            raise ManifestError(self._faults)
        return document

    def _node(self, event: Any, depth: int) -> Any:
        before, kind = self._nodes, type(event)
        self._nodes += 1
        if kind is yaml.AliasEvent:
            if event.anchor not in self._anchors:
                self._refuse(event, f"*{event.anchor} names no finished anchor. Define it above, or quote the text.")
            value, size = self._anchors[event.anchor]
            self._nodes += size
        elif event.tag not in (None, "!") and event.tag.removeprefix(_TAG) not in _KNOWN_TAGS:
            self._refuse(
                event, f"The tag {event.tag} is not supported. Write the value out, in quotes if it has a `!`."
            )
        elif kind is yaml.ScalarEvent:
            value = self._scalar(event)
        elif depth == MAX_DEPTH:
            self._refuse(event, f"It is nested more than {MAX_DEPTH} levels deep. Flatten it.")
        else:
            value = (self._mapping if kind is yaml.MappingStartEvent else self._sequence)(event, depth + 1)
        if self._nodes > self._max_nodes:
            message = f"It has more than {self._max_nodes:,} nodes once aliases are expanded."
            self._refuse(event, f"{message} Use fewer, or raise $GYM_MAX_YAML_MIB.")
        if event.anchor and kind is not yaml.AliasEvent:
            self._anchors[event.anchor] = value, self._nodes - before
        return value

    def _scalar(self, event: Any) -> Any:
        text, tag = event.value, event.tag
        if event.implicit[0]:
            if self._is_config and text[:1] in "+-0123456789" and _EXPONENT.fullmatch(text):
                return float(text.replace("_", ""))
            for tag, pattern in _PATTERNS.get(text[:1], ()):  # noqa: B007
                if pattern.match(text):
                    break
            else:
                return text
        name = (tag or "").removeprefix(_TAG)
        if name == "timestamp" and not self._is_config:
            return Timestamp(text)
        if name not in ("null", "bool", "int", "float"):
            return text
        try:
            return getattr(_SCALARS, f"construct_yaml_{name}")(yaml.ScalarNode(tag, text))
        except (ValueError, KeyError, IndexError):
            self._refuse(event, f"{text!r:.60} is not a valid {name}. Put it in quotes if it is text.")

    def _sequence(self, start: Any, depth: int) -> Seq:
        items: Seq = Seq().at(self._place(start))
        while type(event := self._next()) is not yaml.SequenceEndEvent:
            items.places[len(items)] = self._place(event)
            value = self._node(event, depth)
            if type(event) is yaml.ScalarEvent and type(value) is not str:
                items.spellings[len(items)] = event.value
            items.append(value)
        return items

    def _mapping(self, start: Any, depth: int) -> Map:
        entries: Map = Map().at(self._place(start))
        merged: list[Any] = []
        while type(named := self._next()) is not yaml.MappingEndEvent:
            if type(named) is not yaml.ScalarEvent:
                self._refuse(named, "A key must be plain text. Put quotes around a value that starts with { or [.")
            key, event = named.value, self._next()
            value = self._node(event, depth)
            if key == "<<" and named.implicit[0]:
                merged += value if isinstance(value, list) else [value]
                continue
            if key in entries:
                message = f"The key is repeated; line {entries.places[key].line} has it too. Keep one."
                self._faults.append(Fault(self._place(named), message, key))
            entries[key], entries.places[key] = value, self._place(named)
            if type(event) is yaml.ScalarEvent and type(value) is not str:
                entries.spellings[key] = event.value
        for source in merged:
            if not isinstance(source, Map):
                self._refuse(start, "`<<` merges only mappings. Give it an alias of one.")
            for key in source:
                if key not in entries:
                    entries.put(key, source[key], source)
        return entries

    def _place(self, event: Any) -> Place:
        return Place(self._file, event.start_mark.line + 1)

    def _refuse(self, event: Any, message: str) -> NoReturn:
        raise ManifestError([*self._faults, Fault(self._place(event), message)])


_KNOWN_TAGS = ("str", "int", "float", "bool", "null", "timestamp", "map", "seq")
