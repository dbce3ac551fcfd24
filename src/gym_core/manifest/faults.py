"""What is wrong, and where."""

from collections.abc import Iterable
from typing import NamedTuple

from gym_core.errors import InputError


class Place(NamedTuple):
    file: str
    line: int | None = None

    def __str__(self) -> str:
        return self.file if self.line is None else f"{self.file}:{self.line}"


class Fault(NamedTuple):
    place: Place
    message: str
    """The cause and the remedy."""
    field: str = ""
    """A dotted path, such as `reward.range.1`."""
    is_warning: bool = False
    left_open: str = ""
    """The value or the model that the config leaves to whoever runs it, if that is all that is wrong."""

    def __str__(self) -> str:
        return ": ".join(filter(None, (str(self.place), self.field, self.message)))


class ManifestError(InputError):
    """A manifest, or a file that it leads to, is wrong. `faults` lists all that was found."""

    code = "invalid_manifest"

    def __init__(self, faults: Iterable[Fault]) -> None:
        self.faults = list(dict.fromkeys(faults))
        super().__init__(self.faults)

    def __str__(self) -> str:
        return "\n".join(map(str, self.faults))


def warning(place: Place, message: str, field: str = "") -> Fault:
    return Fault(place, message, field, is_warning=True)


def raise_errors(faults: Iterable[Fault]) -> None:
    if errors := [fault for fault in faults if not fault.is_warning]:
        raise ManifestError(errors)
