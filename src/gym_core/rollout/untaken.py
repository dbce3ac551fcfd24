"""Outcomes that have not been taken yet, held so that they need not be read back from the store."""

from attrs import define, field

from gym_core.rollout.outcome import Outcome

_MOST_BYTES = 64 << 20  # As they are stored. In memory they take about twice that.


@define
class Untaken:
    """Those that find no room stay only in the store. The earlier ones are the next to be taken."""

    _outcomes: dict[str, Outcome] = field(factory=dict)
    _bytes: int = 0

    def hold(self, outcome: Outcome) -> None:
        assert outcome.rollout_id not in self._outcomes
        if self._bytes + outcome.stored_size <= _MOST_BYTES:
            self._outcomes[outcome.rollout_id] = outcome
            self._bytes += outcome.stored_size

    def pop(self, rollout_id: str) -> Outcome | None:
        """Each is given out once, since whoever gets it may change its result."""
        if outcome := self._outcomes.pop(rollout_id, None):
            self._bytes -= outcome.stored_size
        return outcome
