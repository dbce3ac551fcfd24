"""Failures in groups. Two are in one group if they have the same kind, and their messages differ only in details."""

import re

from attrs import define, field

_KEPT = r"\([^()]*, line \d+\)|(?:HTTP|status|status code|answered|code) \d{1,3}\b"
"""Another line of code or another status is another fault."""
_DETAILS = (
    r"\b[a-z][a-z0-9+.-]{1,20}://[^\s'\"<>()]*[^\s'\"<>().,:;]",
    r"(?<![\w/])/[\w.+-]+(?:/[\w.+-]+)+",
    r"\b[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}\b",
    r"\b(?=[A-Za-z_]{0,40}\d)(?!\w{1,60}(?:Error|Exception)\b)\w{12,}",
    r"(?<![A-Za-z0-9])-?\d\w*(?:[.,:-]\d\w*)*",
    r"(?<=[A-Za-z])\d+\b",
)
_QUOTED = r"(?<!\w)'[^'\n]{0,200}'"
_IN_ANY = re.compile(f"{_KEPT}|({'|'.join(_DETAILS)})")
_AT_A_LINE = re.compile(f"{_KEPT}|({'|'.join((_QUOTED, *_DETAILS))})")
_ENDS_WITH_A_LINE = re.compile(r", line \d+\)\Z")
_LONGEST = 2000
_MOST_GROUPS = 1000
_OTHERS = "(other messages)"


@define
class FailureGroup:
    number: int
    kind: str
    _fixed: tuple[str, ...]
    _details: list[str | None]
    """Those between the fixed pieces. None where the group's messages differ."""
    count: int = 0

    @property
    def message(self) -> str:
        details = ("…" if each is None else each for each in self._details)
        return "".join(text + detail for text, detail in zip(self._fixed, (*details, ""), strict=True))

    def add(self, details: list[str]) -> None:
        self.count += 1
        self._details = [old if old == new else None for old, new in zip(self._details, details, strict=True)]


@define
class FailureGroups:
    _groups: dict[tuple[str, tuple[str, ...]], FailureGroup] = field(factory=dict)

    def add(self, kind: str, message: str) -> FailureGroup:
        fixed, details = _taken_apart(message[:_LONGEST])
        if (kind, fixed) not in self._groups and len(self._groups) >= _MOST_GROUPS:  # Messages may quote a model.
            fixed, details = (_OTHERS,), []
        if (kind, fixed) not in self._groups:
            self._groups[kind, fixed] = FailureGroup(len(self._groups), kind, fixed, list(details))
        group = self._groups[kind, fixed]
        group.add(details)
        return group

    @property
    def total(self) -> int:
        return sum(group.count for group in self._groups.values())

    def largest_first(self) -> list[FailureGroup]:
        return sorted(self._groups.values(), key=lambda group: -group.count)


def _taken_apart(message: str) -> tuple[tuple[str, ...], list[str]]:
    """Where a message names the line that raised it, what it quotes is a detail too, as in a `KeyError`."""
    pattern = _AT_A_LINE if _ENDS_WITH_A_LINE.search(message) else _IN_ANY
    fixed, details, at = [], [], 0
    for found in pattern.finditer(message):
        if found[1] is not None:
            fixed.append(message[at : found.start()])
            details.append(found[1])
            at = found.end()
    return (*fixed, message[at:]), details
