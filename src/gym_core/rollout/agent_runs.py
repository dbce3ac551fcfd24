"""The verdict on an episode that another library has played and scored, as several runs of its agents."""

from collections import Counter
from collections.abc import Mapping, Sequence
from statistics import fmean

from attrs import define, field, frozen

from gym_core.rollout.outcome import FailureKind, StepFailed
from gym_core.rollout.turns import SEAT_REWARDS
from gym_core.strict_json import JsonObject, finite


@frozen(kw_only=True)
class AgentRun:
    seat: str
    is_trained: bool
    rewards: Mapping[str, float | None] = field(factory=dict)
    """Weighted. None is one that was not worked out."""
    metrics: Mapping[str, float | None] = field(factory=dict)


@define
class Seats:
    """A role that runs again in one episode, as in best-of-n, has a new seat and its own reward each time."""

    _runs: Counter[str] = field(factory=Counter)

    def next_for(self, role: str) -> str:
        self._runs[role] += 1
        return role if self._runs[role] == 1 else f"{role}#{self._runs[role]}"


def verdict_on(runs: Sequence[AgentRun]) -> JsonObject:
    """The rollout's reward is the mean over the seats that are trained. No reward at all is not a 0."""
    totals = {run.seat: _total(run) for run in runs}
    scored = [total for total in totals.values() if total is not None]
    if not scored:
        message = "The episode ended with no reward for any agent that is trained. Check the taskset's rewards."
        raise StepFailed(FailureKind.INVALID_REWARD, message)
    if len(runs) > 1:
        metrics = {run.seat: dict(run.metrics) for run in runs}
        return {"reward": fmean(scored), SEAT_REWARDS: totals, "metrics": metrics}
    return {"reward": scored[0], "reward_components": dict(runs[0].rewards), "metrics": dict(runs[0].metrics)}


def _total(run: AgentRun) -> float | None:
    if not (run.is_trained and run.rewards):
        return None
    total = 0.0
    for name, reward in run.rewards.items():
        if (number := finite(reward)) is None:
            raise StepFailed(FailureKind.INVALID_REWARD, f"The reward {name} of {run.seat} is {reward}, not a number.")
        total += number
    return total
