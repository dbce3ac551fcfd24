"""Reads a run of one-token events without parsing each of them.

Nearly all events of a stream differ only in their numbers and in a few strings. So one that was parsed, and said
nothing but its token, serves as a pattern. All else in it must be there letter for letter: each key, each null, each
version. An event with anything more to say, such as an error, an end or a second id, does not match and is parsed.

All that comes before an event's first value is its *head*, and that is the same throughout a reply. So the pattern
skips it, which takes no time, and the heads are compared with one another afterwards.
"""

import re
from collections.abc import Iterator
from itertools import compress, count, pairwise
from typing import Any, NamedTuple

import orjson
from attrs import frozen

Path = tuple[str | int, ...]

_UNESCAPED = rb"[ !#-\[\]-\xff]*+"  # Any byte but a quote, a backslash or a control character.
_IN_A_STRING = rb"%b(?:\\.%b)*+" % (_UNESCAPED, _UNESCAPED)
_STRING = b'"%b"' % _IN_A_STRING
_GROUP = b"((?#value)"
"""Opens a group, in a way that can be found again in a pattern."""
_WHOLE_NUMBER = rb"[0-9]++"
_NUMBER = rb"[-+.0-9eE]++"
_FREE_TEXT = {"id", "request_id", "text", "tokens", "top_logprobs"}
"""The keys whose strings may differ from event to event."""
_VERSION_KEY = "weight_version"
"""The one number that may not."""
_LONGEST_SAMPLE = 2048


class Places(NamedTuple):
    """Where a server's event has its token."""

    id: Path
    logprob: Path
    text: Path
    total: Path


class Run(NamedTuple):
    """Events in a row, each with one token, and with a count that is one higher than the last."""

    sample: Any
    """An event that says all else that they do."""
    ids: list[int]
    logprobs: list[float]
    text: str
    total: int


@frozen
class Shape:
    _sample: Any
    _head: re.Pattern[bytes]
    _pattern: re.Pattern[bytes]
    """Its first group takes any head of the sample's length."""
    _groups: tuple[int, ...]
    """The pattern's group for each of the `Places`."""

    @classmethod
    def of(cls, text: bytes, places: Places) -> "Shape | None":
        """None unless the event has one value in each place, and is spelled in the usual compact way."""
        if len(text) > _LONGEST_SAMPLE:
            return None
        sample = orjson.loads(text)
        if not all(_is_alone_at(sample, path) for path in places):
            return None
        found: list[Path] = []
        head, _, rest = (b"data: " + _pattern_of(sample, (), places, found) + b"\n\n").partition(_GROUP)
        if not (matched := re.fullmatch(head + _GROUP + rest, b"data: " + text + b"\n\n")):
            return None
        pattern = re.compile(b"(data: (?s:.{%d}))" % (matched.start(1) - len(b"data: ")) + _GROUP + rest)
        return cls(sample, re.compile(head), pattern, tuple(found.index(path) + 2 for path in places))

    def split(self, lines: bytes) -> list[bytes | Run]:
        """The runs among these lines, and the lines between them, in order."""
        try:
            return list(self._split(lines))
        except ValueError:  # Parsing them one by one finds what is wrong, and keeps the tokens before it.
            return [lines]

    def _split(self, lines: bytes) -> Iterator[bytes | Run]:
        parts = self._pattern.split(lines)
        stride = len(self._groups) + 2  # Before each event's groups comes what lies between it and the last.
        others = parts[::stride]
        start = 0
        for number in compress(count(), others):
            if not others[number].endswith(b"\n"):
                raise ValueError("an event begins within a line")
            if number > start:
                yield self._run(parts[start * stride : number * stride], stride)
            yield others[number]
            start = number
        if start < len(others) - 1:
            yield self._run(parts[start * stride : -1], stride)

    def _run(self, parts: list[bytes], stride: int) -> Run:
        heads = parts[1::stride]
        if heads.count(heads[0]) != len(heads) or not self._head.fullmatch(heads[0]):
            raise ValueError("an event has another head")
        ids, logprobs, texts, totals = [parts[group::stride] for group in self._groups]
        text = orjson.loads(b'"%b"' % b"".join(texts))
        return Run(self._sample, _numbers_in(ids), _numbers_in(logprobs), text, _last_in_step(_numbers_in(totals)))


def _numbers_in(column: list[bytes]) -> list[Any]:
    numbers: list[Any] = orjson.loads(b"[%b]" % b",".join(column))
    return numbers


def _last_in_step(totals: list[int]) -> int:
    if totals != list(range(int(totals[0]), int(totals[0]) + len(totals))):
        raise ValueError("a count is out of step")
    return totals[-1]


def _pattern_of(value: Any, path: Path, places: Places, found: list[Path]) -> bytes:
    """Adds the path of each group to `found`."""
    if path in places:
        found.append(path)
        if path == places.text:
            return b'"%b%b)"' % (_GROUP, _IN_A_STRING)
        return b"%b%b)" % (_GROUP, _NUMBER if path == places.logprob else _WHOLE_NUMBER)
    if isinstance(value, list):
        members = [_pattern_of(each, (*path, index), places, found) for index, each in enumerate(value)]
        return rb"\[%b\]" % b",".join(members)
    if isinstance(value, dict):
        members = [
            _text_pattern(key, path) + b":" + _pattern_of(each, (*path, key), places, found)
            for key, each in value.items()
        ]
        return rb"\{%b\}" % b",".join(members)
    if isinstance(value, str):
        return _text_pattern(value, path)
    if value is None or isinstance(value, bool) or _VERSION_KEY in path:
        return re.escape(orjson.dumps(value))
    return _NUMBER


def _text_pattern(text: str, path: Path) -> bytes:
    return re.escape(orjson.dumps(text)) if _FREE_TEXT.isdisjoint(path) else _STRING


def _is_alone_at(value: Any, path: Path) -> bool:
    """Whether there is a value at `path`, and each key on the way to it names a list of one, if any."""
    try:
        for before, step in pairwise(("", *path)):
            if isinstance(before, str) and isinstance(step, int) and len(value) != 1:
                return False
            value = value[step]
    except (LookupError, TypeError):
        return False
    return True
