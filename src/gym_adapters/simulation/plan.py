"""What a seed stands for."""

import random
from typing import Self

from attrs import frozen

from gym_core.rollout.weights import OnStale

_FOUR = ("resources", "model", "agent", "environment")
SERVERS = {"in process": (), "served": ("resources",), "legacy": _FOUR, "typed": _FOUR}
_SHARES = (94, 4, 1, 1)  # Of each set-up. Four servers cost four times as much as none.
_TURNS = {"in process": 160, "served": 295, "legacy": 565, "typed": 760}  # Of the event loop, in a calm schedule.
_TROUBLES = ("kill", "cancel the block", "cancel the call", "cancel a group", "update", "outage")
_HAZARDS = ("slow disk", "slow model", "slow tool", "lost", "delayed", "repeated")


@frozen(kw_only=True)
class Plan:
    setup: str = "in process"
    runs: int = 1
    groups: int = 1
    group_size: int = 1
    tool_calls: int = 1
    is_exported: bool = True
    has_judge: bool = False
    max_attempts: int = 3
    group_timeout: float | None = None
    on_stale: OnStale | None = None
    has_stages: bool = False  # They add turns of the event loop, which a plan that aims at one moment does without.
    hazards: tuple[str, ...] = ()  # They may strike at each chance for them, as the loss of a message does.
    troubles: tuple[tuple[int, str], ...] = ()  # Each comes so many turns of the event loop after the one before it.

    @property
    def has_episode_server(self) -> bool:
        return "environment" in SERVERS[self.setup]

    @property
    def controls_servers(self) -> bool:
        """Servers have one controller, so two runs that share them do not checkpoint them."""
        return self.runs == 1 and self.setup != "in process"

    @classmethod
    def of(cls, seed: int) -> Self:
        """Each seed has its own few kinds of fault, since all at once would hide the rare ones."""
        rng = random.Random(f"plan {seed}")
        [setup] = rng.choices(list(SERVERS), _SHARES)
        is_served = setup != "in process"
        runs = 2 if is_served and rng.random() < 0.25 else 1
        groups, group_size = rng.choice([(1, 2), (2, 1)]) if runs == 1 and rng.random() < 0.1 else (1, 1)
        kinds = rng.sample((*_TROUBLES, "kill a server", "replace the trainer") if is_served else _TROUBLES, 3)
        if rng.random() < (0.8 if is_served else 0.2):
            kinds.append(rng.choice(["checkpoint", "checkpoint", "crash"]))
        gaps = [int(rng.triangular(0, _TURNS[setup]))]
        gaps += [rng.randint(1, _TURNS[setup] // rng.choice([2, 8])) for _ in range(rng.randint(1, 3))]
        return cls(
            setup=setup,
            runs=runs,
            groups=groups,
            group_size=group_size,
            tool_calls=rng.choices([0, 1, 2], [3, 6, 1])[0],
            is_exported=rng.random() < 0.8,
            has_judge=rng.random() < 0.3,
            max_attempts=rng.choice([1, 3, 3]),
            group_timeout=rng.uniform(0.05, 1.0) if rng.random() < 0.15 else None,
            on_stale=None if SERVERS[setup] == _FOUR else rng.choice([None, "mask", "restart"]),
            hazards=tuple(hazard for hazard in _HAZARDS if rng.random() < 0.2),
            troubles=tuple((gap, rng.choice(kinds)) for gap in gaps),
            has_stages=rng.random() < 0.5,
        )
