"""Attempts that end for something that is none of their rollout's doing."""

from typing import NamedTuple

from gym_core.rollout.outcome import Failure, StepFailed


class Disturbed(StepFailed):
    """Raised in a step for a signal, or for a server that went down while the rollout was elsewhere."""


class Excused(NamedTuple):
    """The rollout recovers, and spends no attempt. If that keeps happening, `failure` counts after all."""

    failure: Failure
