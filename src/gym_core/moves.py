"""Reading an action out of a model's reply, for environments that take JSON values."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from gym_core import strict_json

_FENCED_AT_THE_END = re.compile(r"```[a-z]*\n([^`]*)```\Z")
_LABEL = re.compile(r"\A(?:final |my |next )?(?:action|answer|move)\W{0,3}?[:=]", re.IGNORECASE)
_BOXED = re.compile(r"\\boxed\{(.*)\}\Z")
_DECORATION = " \t*`$"
_COLOURED = re.compile(r"((?:\x1b\[[0-9;]*m)+)([^\x1b]*)(?:\x1b\[0m)+")
_COLOURS = ("gray", "red", "green", "yellow", "blue", "magenta", "cyan", "white")


class UnreadableAction(ValueError):
    """Its text goes back to the model."""


def action_in(reply: str) -> Any:
    """The JSON value that ends the reply. A number within a sentence may be one that the model decided against."""
    for text in _candidates(reply.strip()):
        with suppress(ValueError):
            return strict_json.loads(text)
    raise UnreadableAction("its last line is no JSON value")


def _candidates(reply: str) -> Iterator[str]:
    yield reply
    if fenced := _FENCED_AT_THE_END.search(reply):
        yield fenced[1]
    line = _LABEL.sub("", reply.rpartition("\n")[2].strip(_DECORATION))
    line = line.rstrip(".").strip(_DECORATION)
    yield boxed[1] if (boxed := _BOXED.search(line)) else line
    if (start := reply.rfind("\n{\n")) >= 0:  # An object on several lines.
        yield reply[start:]


def with_colours_named(text: str) -> str:
    """Text renderings mark the player by a terminal's colours, which would be noise to a model."""

    def named(match: re.Match[str]) -> str:
        codes = [int(code) for code in re.findall(r"[0-9]+", match[1])]
        colours = [_COLOURS[code % 10] for code in codes if code // 10 in (3, 4) and code % 10 < len(_COLOURS)]
        return f"[{' '.join(colours)}:{match[2]}]" if colours else match[2]

    return re.sub(r"\x1b\[[0-9;]*m", "", _COLOURED.sub(named, text))
