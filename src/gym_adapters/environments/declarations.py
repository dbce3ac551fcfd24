"""Checks that run when an author's class is defined."""

from collections.abc import Sequence

from gym_core import DeclarationError
from gym_core.errors import closest


def refuse_near_misses(cls: type, settings: Sequence[str]) -> None:
    """A misspelt setting would otherwise be an ordinary attribute, and the default would apply in silence."""
    for name in vars(cls):
        if name not in settings and (meant := closest(name, settings, cutoff=0.88)):
            raise DeclarationError(f"{cls.__name__}.{name} is not a setting. Did you mean {meant!r}?")
