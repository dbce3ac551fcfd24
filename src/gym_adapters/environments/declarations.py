"""What runs when an author's class is defined."""

from collections.abc import Sequence
from typing import Any

from gym_core import DeclarationError
from gym_core.errors import closest


def refuse_near_misses(cls: type, settings: Sequence[str]) -> None:
    """A misspelt setting would otherwise be an ordinary attribute, and the default would apply in silence."""
    for name in vars(cls):
        if name not in settings and (meant := closest(name, settings, cutoff=0.88)):
            raise DeclarationError(f"{cls.__name__}.{name} is not a setting. Did you mean {meant!r}?")


def note_as_defined(cls: Any) -> None:
    """So that what a script sets on it later can be told apart, and sent to workers."""
    cls.__gym_as_defined__ = {name: value for name, value in vars(cls).items() if not name.startswith("__")}
