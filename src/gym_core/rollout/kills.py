"""When a step runs again because one of its child processes was killed.

A verifier whose grader was killed from outside returns a false 0. But the model's own program may be the cause, by a
limit on its time or memory. That comes again, so a kind of step is repeated once in a rollout, and its next result
stands. The repeat must not become a second chance: tools that are replayed from the seed may answer otherwise, and the
model is then sampled anew. So the kills that are mostly the model's own are doubted only where that cannot happen.
"""

from collections.abc import Collection
from enum import StrEnum
from functools import lru_cache

from gym_core.rollout.excuses import ChildKilled
from gym_core.rollout.outcome import FailureKind
from gym_core.rollout.step import StepKind

HEADER = "x-gym-doubts-kills"
"""In it, a caller names the kinds of kill after which it would run this step again."""

_CAUSE = "Something may have killed a child process of the step, as when memory runs out, so it must run again."


class Kill(StrEnum):
    SENT = "sent"
    """By a signal that schedulers send to a whole job, and that seldom ends a process otherwise."""
    FORCED = "forced"
    """By a signal that limits and the model's own commands send too, or for lack of memory."""


class Repeats:
    """Of one rollout."""

    def __init__(self) -> None:
        self._made: set[StepKind] = set()

    def doubted_in(self, kind: StepKind, *, may_sample_anew: bool) -> tuple[Kill, ...]:
        if kind in self._made:
            return ()
        return (Kill.SENT,) if may_sample_anew else (Kill.SENT, Kill.FORCED)

    def note(self, kind: StepKind) -> None:
        self._made.add(kind)


def check_kills(seen: Collection[Kill], doubted: Collection[Kill]) -> None:
    if seen and any(kill in doubted for kill in seen):
        raise ChildKilled(FailureKind.SESSION_LOST, _CAUSE)


@lru_cache(maxsize=8)
def doubted_by(header: str | None) -> tuple[Kill, ...]:
    """Any other caller would drop the rollout, and so never score a kill that is the model's own doing."""
    return tuple(kill for kill in Kill if kill in header.split(",")) if header else ()
