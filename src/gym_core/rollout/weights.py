"""The trainer's weight version, and how far behind it a token may be."""

from typing import Literal, Self, get_args

from attrs import asdict, evolve, frozen

from gym_core import strict_json
from gym_core.errors import InputError, RunChangedError
from gym_core.records import Put

OWNER, SLOT = "run", "weights"

OnStale = Literal["mask", "restart"]


@frozen
class Weights:
    """None stands for what the trainer has not said."""

    version: int | None = None
    max_staleness: int | None = None
    on_stale: OnStale | None = None

    def __attrs_post_init__(self) -> None:
        for name, number in (("version", self.version), ("max_staleness", self.max_staleness)):
            if number is not None and (type(number) is not int or number < 0):
                raise InputError(f"{name} must be a whole number from 0, not {number!r:.60}.")
        if self.on_stale not in (None, *get_args(OnStale)):
            raise InputError(f"on_stale is {self.on_stale!r:.60}; it must be 'mask' or 'restart'.")

    @classmethod
    def from_record(cls, record: bytes | None) -> Self:
        return cls(**strict_json.loads(record or "{}"))

    @property
    def oldest(self) -> int | None:
        """The oldest version whose tokens may be trained on."""
        return None if self.version is None or self.max_staleness is None else self.version - self.max_staleness

    @property
    def restarts(self) -> bool:
        return self.on_stale == "restart" and self.oldest is not None

    def continuing(self, record: bytes | None) -> Self:
        """These, with a journal's in place of what was not said. A journal that is ahead is refused."""
        stored = self.from_record(record)
        if self.version is not None and (stored.version or 0) > self.version:
            raise RunChangedError(
                f"The rollouts have reached weight version {stored.version}, but the trainer is at {self.version}. "
                "Restore the checkpoint that was saved with these weights, or start again with overwrite=True."
            )
        merged = evolve(self, **{name: value for name, value in asdict(stored).items() if getattr(self, name) is None})
        if merged.on_stale and merged.max_staleness is None:
            raise InputError("on_stale has no effect without a limit. Give max_staleness too.")
        if merged.version is None and merged.max_staleness is not None:
            raise InputError("max_staleness counts back from the trainer's weights. Give their version too.")
        return merged

    def advanced(self, version: int) -> Self:
        if type(version) is not int:
            raise InputError(f"A weight version is a whole number, not {version!r:.60}.")
        if version < (self.version or 0):
            raise InputError(
                f"The weight version is {self.version}, and cannot go back to {version}. "
                "Open a new Rollouts at that version, and restore its checkpoint."
            )
        return evolve(self, version=version)

    def record(self) -> Put:
        return Put(OWNER, SLOT, strict_json.dumps(asdict(self)))
