"""Putting new values into a manifest's text. Every other byte, and every comment, stays."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import yaml

from gym_core.manifest.documents import read_mapping, written
from gym_core.manifest.faults import Fault, ManifestError, Place

_Edit = tuple[int, int, str]


def with_values(text: str, file: str, values: Mapping[str, Any]) -> str:
    """`text` must have been read already. A None in a dataset leaves its key out."""
    wanted = {key: _without_nulls(value) for key, value in values.items()}
    newline = "\r\n" if "\r\n" in text else "\n"
    old, edits = read_mapping(text, file), list[_Edit]()
    message = (
        f"Its layout or anchors keep --sync from editing it safely. Set these by hand:\n{written(wanted).rstrip()}"
    )
    by_hand = ManifestError([Fault(Place(file), message)])
    try:
        root: Any = yaml.compose(text, yaml.SafeLoader)
    except yaml.YAMLError:  # Tabs and a trailing `---`, which the reader takes.
        raise by_hand from None
    entries = {key.value: (key, value) for key, value in root.value}
    for name, value in wanted.items():
        if name in entries:
            edits += _edits(text, *entries[name], old[name], value, root.flow_style)
        else:
            edits.append(_insertion(text, root, name, value))
    edited = text
    for start, end, new in sorted(edits, key=lambda edit: edit[0])[::-1]:
        edited = edited[:start] + new.replace("\n", newline) + edited[end:]
    try:
        if read_mapping(edited, file) == {**old, **wanted}:
            return edited
    except ManifestError:
        pass
    raise by_hand


def _edits(text: str, key: Any, node: Any, old: Any, new: Any, in_flow: bool) -> Iterator[_Edit]:
    start = text.index(":", key.end_mark.index) + 1
    is_alias = node.start_mark.index < start
    if old == new:
        return
    if (
        isinstance(node, yaml.ScalarNode)
        and node.value
        and not (is_alias or node.style in ("|", ">") or isinstance(new, list))
    ):
        yield node.start_mark.index, node.end_mark.index, _inline(new)
    elif not is_alias and _has_the_same_shape(node, old, new):
        for item, was, now in zip(node.value, old, new, strict=True):
            for name, value in item.value:
                yield from _edits(text, name, value, was[name.value], now.get(name.value), True)
            yield from (_insertion(text, item, name, now[name]) for name in now if name not in was)
    else:
        end = _alias_end(text, start) if is_alias else max(_end_of(text, node), start)
        comments = "".join(f"\n{comment}" for comment in _comments(text, start, end))
        is_block = isinstance(new, list) and not in_flow
        yield start, end, f"{comments}\n{written(new).rstrip()}" if is_block else f" {_inline(new)}{comments}"


def _has_the_same_shape(node: Any, old: Any, new: Any) -> bool:
    """Then single values can be edited, and comments stay beside theirs."""
    if not (isinstance(node, yaml.SequenceNode) and isinstance(new, list) and len(old) == len(new)):
        return False
    return all(
        isinstance(was, dict) and [key.value for key, _ in item.value] == list(was) and was.keys() <= now.keys()
        for item, was, now in zip(node.value, old, new, strict=True)
    )


def _insertion(text: str, mapping: Any, name: str, value: Any) -> _Edit:
    end = _end_of(text, mapping.value[-1][1], mapping.value[-1][0])
    if mapping.flow_style:
        return end, end, f", {name}: {_inline(value)}"
    end += len(re.split("[\r\n]", text[end:], maxsplit=1)[0])
    indent = "\n" + " " * mapping.value[0][0].start_mark.column
    return end, end, indent + written({name: value}).rstrip().replace("\n", indent)


def _end_of(text: str, node: Any, key: Any = None) -> int:
    """A block's own end mark lies past the comments that follow it."""
    while isinstance(node, yaml.CollectionNode) and node.value and not node.flow_style:
        key, node = node.value[-1] if isinstance(node, yaml.MappingNode) else (None, node.value[-1])
    if key and node.start_mark.index < key.end_mark.index:
        return _alias_end(text, key.end_mark.index)
    return len(text[: node.end_mark.index].rstrip())


def _alias_end(text: str, start: int) -> int:
    found = re.compile(r"\*[\w-]+").search(text, start)
    return found.end() if found else start


def _comments(text: str, start: int, end: int) -> list[str]:
    bare = list(text)
    for token in yaml.scan(text, yaml.SafeLoader):
        if isinstance(token, yaml.ScalarToken):
            bare[token.start_mark.index : token.end_mark.index] = " " * (token.end_mark.index - token.start_mark.index)
    return re.findall(r"#[^\r\n]*", "".join(bare[start:end]))


def _inline(value: Any) -> str:
    return written([value], flow=True).strip()[1:-1]


def _without_nulls(value: Any) -> Any:
    if not isinstance(value, list):
        return value
    return [{key: each for key, each in item.items() if each is not None} for item in value]
