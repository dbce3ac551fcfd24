"""What all the rollouts of one `Rollouts` or one server share."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING

import anyio
from attrs import define, field

from gym_adapters.engines.base import Engine
from gym_adapters.engines.generation import Generations
from gym_adapters.engines.outages import Outages
from gym_adapters.environments.judging import patient_judges
from gym_adapters.environments.session import Environment
from gym_adapters.runtime.suspects import Suspects
from gym_adapters.tasks import Signal
from gym_adapters.timeouts import Timeouts
from gym_adapters.waits import Waits
from gym_core import StepType
from gym_core.backoff import OUTAGE_TIMEOUT
from gym_core.strict_json import JsonObject

if TYPE_CHECKING:
    from gym_adapters.runtime.agent import Agent


CATCH_UP_SECONDS = 10.0


@define
class TurnCounts:
    new_turns: int = 0
    reused_turns: int = 0
    reused_tokens: int = 0


@define
class Shutdown:
    """A planned stop: no step starts, running `wait` steps may finish, and then sessions close."""

    begun: bool = False
    interrupted: bool = False
    """A signal may have hit the steps' child processes too, so nothing that they return is to be believed."""
    _wait_steps: int = 0
    _changed: Signal = field(factory=Signal)
    _cleanups: set[anyio.CancelScope] = field(factory=set)
    _cleanup_deadline: float = math.inf

    @property
    def is_stopping(self) -> bool:
        return self.begun or self.interrupted

    def count(self, step_type: StepType, more: int) -> None:
        """Steps that begin, or with -1 end."""
        if step_type is StepType.WAIT:
            self._wait_steps += more
            self._changed.notify()

    @contextmanager
    def cleanup(self, seconds: float) -> Iterator[anyio.CancelScope]:
        """Shields a block from cancellation, until its own deadline or that of the stop."""
        deadline = min(anyio.current_time() + seconds, self._cleanup_deadline)
        with anyio.CancelScope(shield=True, deadline=deadline) as scope:
            self._cleanups.add(scope)
            try:
                yield scope
            finally:
                self._cleanups.discard(scope)

    async def drain(self, seconds: float) -> None:
        """Give running steps two thirds of `seconds`, and cleanups the rest."""
        self.begun = True
        self._cleanup_deadline = anyio.current_time() + seconds
        for scope in self._cleanups:
            scope.deadline = min(scope.deadline, self._cleanup_deadline)
        with anyio.move_on_after(seconds * 2 / 3, shield=True):
            await self._changed.until(lambda: self.interrupted or not self._wait_steps)


@define
class Settings:
    environment: Environment
    agent: "type[Agent]"
    engine: Engine
    judges: Mapping[str, Engine]
    sampling: JsonObject
    seed: int
    max_steps: int | None
    step_timeout: float
    catch_up_timeout: float
    max_attempts: int
    outage_timeout: float = OUTAGE_TIMEOUT
    timeouts: Timeouts = field(factory=Timeouts)
    """Of `replay` steps. They stand still in a pause, and in a checkpoint, when a reply may be held back."""
    work_timeouts: Timeouts = field(factory=Timeouts)
    """All others. They stand still in a pause, when the trainer may block the event loop."""
    turns: TurnCounts = field(factory=TurnCounts)
    shutdown: Shutdown = field(factory=Shutdown)
    suspects: Suspects = field(factory=Suspects)
    waits: Waits = field()
    generations: Generations = field()
    patient_judges: Mapping[str, Outages] = field()

    @waits.default
    def _new_waits(self) -> Waits:
        return Waits(self.timeouts, self.work_timeouts, timeout=self.outage_timeout)

    @generations.default
    def _new_generations(self) -> Generations:
        return Generations(self.engine, self.timeouts, self.step_timeout, self.waits)

    @patient_judges.default
    def _new_judges(self) -> Mapping[str, Outages]:
        return patient_judges(self.judges, self.waits)
