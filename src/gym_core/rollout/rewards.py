"""When two rewards are the same, and when one is a pass."""

import math
import struct
from collections.abc import Iterable
from typing import Any, Self

from attrs import frozen

_RELATIVE_NOISE = 1e-12
_ABSOLUTE_NOISE = 1e-14
"""What is left when doubles near 1 cancel."""
_WRITTEN_DIGITS = 9
_ROUNDINGS = 16
_MAX_COARSE_NOISE = 1e-6
_RELATIVE_FLOAT32_NOISE = 2.5e-7


def are_same(one: float, other: float) -> bool:
    """Whether rounding alone explains the gap between two rewards."""
    return one == other or abs(one - other) <= max(_noise_in(one), _noise_in(other))


def levelled(rewards: Iterable[float]) -> list[float]:
    """The rewards in their order. Those that differ only by rounding all get the plainest of their values."""
    rewards = list(rewards)
    levels: list[list[float]] = []
    for reward in sorted(set(rewards)):
        # Compared with the level's lowest, so that many small steps cannot join two rewards that are far apart.
        if levels and are_same(levels[-1][0], reward):
            levels[-1].append(reward)
        else:
            levels.append([reward])
    plain: dict[float, float] = {}
    for level in levels:
        plain |= dict.fromkeys(level, min(level, key=lambda reward: len(repr(reward))))
    return [plain[reward] for reward in rewards]


def _noise_in(reward: float) -> float:
    """How far rounding may have moved a reward.

    One tolerance cannot tell float32's 0.3 from 0.3 and also keep 1,000,000.01 apart from 1,000,000. But a number
    shows how it was made: float32, or a cancellation of larger terms, leaves many decimal digits and few binary ones,
    and the last binary one is the step in which it was rounded.
    """
    reward = float(reward)
    if not math.isfinite(reward):
        return 0.0
    if reward.is_integer():  # A count is exact for as long as a double can hold it.
        return _ABSOLUTE_NOISE if math.ulp(reward) <= 1 else _RELATIVE_NOISE * abs(reward)
    noise = max(_ABSOLUTE_NOISE, _RELATIVE_NOISE * abs(reward))
    if float(f"{reward:.{_WRITTEN_DIGITS}g}") == reward:
        return noise
    most = _MAX_COARSE_NOISE
    if struct.unpack("f", struct.pack("f", reward))[0] == reward:
        most = max(most, _RELATIVE_FLOAT32_NOISE * abs(reward))
    _, steps_in_one = reward.as_integer_ratio()
    return max(noise, min(_ROUNDINGS / steps_in_one, most))


@frozen
class PassRule:
    """What counts as a pass. With no threshold, nobody has said."""

    threshold: float | None = None
    higher_is_better: bool = True

    @classmethod
    def of_scale(cls, lowest: float, highest: float, higher_is_better: bool) -> Self:
        """Only the best reward of a declared scale passes."""
        return cls(highest if higher_is_better else lowest, higher_is_better)

    @classmethod
    def from_json(cls, stored: Any) -> Self:
        match stored:
            case {"threshold": None | int() | float() as threshold, "higher_is_better": bool(higher_is_better)}:
                return cls(threshold, higher_is_better)
        return cls()

    def with_threshold(self, threshold: float | None) -> Self:
        """The user's threshold, if any, in this rule's direction."""
        return self if threshold is None else type(self)(threshold, self.higher_is_better)

    def can_judge(self, reward: float) -> bool:
        """That 1 passes is assumed only of rewards from 0 to 1."""
        return self.threshold is not None or (_reaches(reward, 0.0) and _reaches(1.0, reward))

    def passes(self, reward: float) -> bool:
        return _reaches(reward, self._bar) if self.higher_is_better else _reaches(self._bar, reward)

    def __str__(self) -> str:
        return f"a reward of {self._bar:.15g} or {'more' if self.higher_is_better else 'less'} passes"

    @property
    def _bar(self) -> float:
        return 1.0 if self.threshold is None else self.threshold


def _reaches(value: float, bar: float) -> bool:
    return value >= bar or are_same(value, bar)
