"""Steps, and the names that they keep across attempts."""

from enum import StrEnum
from typing import NamedTuple, Self

from gym_core.checkpoint.declarations import StepType
from gym_core.rollout.outcome import Failure, FailureKind


class StepKind(StrEnum):
    SEED = "seed"
    TOOL = "tool"
    RESPOND = "respond"
    VERIFY = "verify"
    MODEL = "model"
    AGENT = "agent"
    RUN = "run"
    """A whole rollout that another server runs."""

    def __init__(self, value: str) -> None:
        self.in_session = value not in ("model", "agent", "run")
        """A plain attribute, since each step asks for it many times."""

    @property
    def step_type(self) -> StepType:
        """A verify step has the type that its environment declares."""
        return _STEP_TYPES[self]

    def blame(self, *, timed_out: bool) -> FailureKind:
        """The kind of a failure that the step itself does not name."""
        if self is StepKind.RUN:
            return FailureKind.SERVER_ERROR
        party = "environment" if self.in_session else self.value
        return FailureKind(f"{party}_{'timeout' if timed_out else 'error'}")


_STEP_TYPES = dict.fromkeys(StepKind, StepType.WAIT) | dict.fromkeys((StepKind.MODEL, StepKind.SEED), StepType.REPLAY)


class Step(NamedTuple):
    """The `occurrence`-th request of an attempt with this kind and digest."""

    kind: StepKind
    digest: str
    occurrence: int

    @property
    def key(self) -> str:
        kind, digest, occurrence = self
        return "/run" if kind == "run" else kind + f"/{digest}/{occurrence}"  # Formatting an enum is slow.

    def failure(self, kind: FailureKind, message: str, terminal: bool = False) -> Failure:
        stage = {StepKind.SEED: "seed", StepKind.VERIFY: "verification"}.get(self.kind, "agent")
        return Failure(kind, message, stage, self.key, terminal)

    @classmethod
    def from_key(cls, key: str) -> Self:
        kind, digest, occurrence = key.split("/")
        return cls(StepKind(kind), digest, int(occurrence))
