"""Seats, and rewards for single turns.

A turn is a model call that was answered. The agent may give it a *seat*: the player or the sub-agent that made it. A
verdict can then reward each seat apart, and each has its own training rows and its own baseline.

A tool or a move may reward the turn that asked for it. That reward is part of the step's reply, so it is saved, sent
and inherited by forks with the reply, and each attempt collects it again.

A response lists its turns only if one has a seat or a reward.
"""

from collections.abc import Mapping
from typing import Any

from attrs import asdict, define

from gym_core.strict_json import JsonObject, finite

TURNS = "_gym_turns"
"""In a response."""
TURN_REWARDS, SEAT_REWARDS = "turn_rewards", "seat_rewards"
"""In a verdict."""


@define(weakref_slot=False)
class ModelTurn:
    id: str
    """Its response's, and so its call's."""
    seat: str | None = None
    reward: float | None = None

    def add_reward(self, reward: float) -> None:
        self.reward = (self.reward or 0.0) + reward

    def to_json(self) -> JsonObject:
        return asdict(self, filter=lambda _, value: value is not None)


def turns_in(response: Mapping[str, Any]) -> list[ModelTurn]:
    return [ModelTurn(each["id"], each.get("seat"), each.get("reward")) for each in response.get(TURNS) or ()]


def seat_rewards_in(result: JsonObject) -> dict[str, float | None]:
    """For each seat that played, if the verdict rewards seats apart. None is a seat that is not to be trained."""
    rewards = result.get(SEAT_REWARDS)
    if not isinstance(rewards, dict):
        return {}
    seats = (turn.seat for turn in turns_in(result.get("response") or {}))
    return {seat: finite(rewards.get(seat)) for seat in seats if seat is not None}
