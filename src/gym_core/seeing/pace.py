"""How fast a run goes, where its rollouts spend their time, and whether our own processes are what holds it back."""

from collections import deque
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

from attrs import field, frozen

from gym_core.rollout.actions import MODEL_CALL, Verify

PLACES = ("model", "tools", "verifier", "queue")

_PLACE_OF_STEP = {MODEL_CALL: "model", Verify.label: "verifier"}
_WINDOW_SECONDS = 30.0  # Tokens count when their turn ends, so a short window would jump about.
_SATURATED = 0.9


@frozen(kw_only=True)
class Pace:
    """The speed of a run in this process. The rates are those of the last half minute."""

    tokens_per_second: float = 0.0
    turns_per_second: float = 0.0
    seconds: Mapping[str, float] = field(factory=lambda: dict.fromkeys(PLACES, 0.0))
    """Summed over all rollouts since the run was opened: in the `model`, `tools`, the `verifier` and the `queue`."""
    busy: float = 0.0
    """The share of a core that the event loop of the journal's owner uses."""
    workers_busy: Sequence[float] = ()
    """The same for each worker."""

    @property
    def limited_by(self) -> Literal["owner", "workers"] | None:
        """None while gym-core's own processes have time to spare."""
        if self.busy >= _SATURATED:
            return "owner"
        if self.workers_busy and sum(self.workers_busy) >= _SATURATED * len(self.workers_busy):
            return "workers"
        return None


def place_of(step_name: str) -> str:
    """A seed, a move and an agent's own step count as tools."""
    return _PLACE_OF_STEP.get(step_name, "tools")


class _Reading(NamedTuple):
    time: float
    total: float


class Rate:
    """How fast a total has grown of late."""

    def __init__(self) -> None:
        self._readings: deque[_Reading] = deque()

    def after(self, time: float, total: float) -> float:
        """Per second, with this reading as the newest."""
        readings = self._readings
        readings.append(_Reading(time, total))
        while len(readings) > 2 and time - readings[1].time >= _WINDOW_SECONDS:
            readings.popleft()
        oldest = readings[0]
        return (total - oldest.total) / (time - oldest.time) if time > oldest.time else 0.0
