"""Kinds of participant, `checkpoint_mode` and step types."""

from collections.abc import Iterable
from enum import StrEnum
from typing import TypeVar

from gym_core.errors import DeclarationError, did_you_mean

_Choice = TypeVar("_Choice", bound=StrEnum)


class Kind(StrEnum):
    ENVIRONMENT = "environment"
    MODEL = "model"
    AGENT = "agent"
    RESOURCES = "resources"


class CheckpointMode(StrEnum):
    RESTART_ONLY = "restart_only"
    STATELESS = "stateless"
    EXPORTED = "exported"

    @property
    def reverify_mode(self) -> str:
        """NeMo Gym's word on whether a response can be scored with no session behind it."""
        return {"stateless": "stateless", "exported": "unsupported"}.get(self, "unknown")


class StepType(StrEnum):
    """Whether a planned stop waits for a running step, or drops it to run it again later."""

    WAIT = "wait"
    REPLAY = "replay"


LOOP_OWNERS = (Kind.ENVIRONMENT, Kind.AGENT)
AGENT_MODES = (CheckpointMode.RESTART_ONLY, CheckpointMode.EXPORTED)


def declared(setting: str, value: object, allowed: Iterable[_Choice]) -> _Choice:
    """The member of `allowed` that `value` names."""
    choices = {choice.value: choice for choice in allowed}
    if isinstance(value, str) and value in choices:
        return choices[value]
    raise DeclarationError(
        f"{setting} is {value!r}; it must be one of {', '.join(map(repr, choices))}.{did_you_mean(str(value), choices)}"
    )
