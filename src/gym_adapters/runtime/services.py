"""What all the rollouts of one shard share: their settings, and the objects that serve them."""

from collections import defaultdict
from collections.abc import Mapping
from typing import TYPE_CHECKING

import anyio
from attrs import define, field, frozen

from gym_adapters.engines.base import Engine, NoEngine
from gym_adapters.engines.generation import Generations
from gym_adapters.environments.driver import patient_judges
from gym_adapters.environments.kept_parts import KeptParts
from gym_adapters.limits import check_positive
from gym_adapters.runtime.line import Line
from gym_adapters.timeouts import Timeouts
from gym_adapters.waits import Waits
from gym_adapters.workers.suspects import Suspects
from gym_core import StepType
from gym_core.backoff import OUTAGE_TIMEOUT
from gym_core.checkpoint.declarations import CheckpointMode
from gym_core.checkpoint.settings import Switches
from gym_core.strict_json import JsonObject

if TYPE_CHECKING:
    from gym_adapters.runtime.agent import Agent

CATCH_UP_SECONDS = 10.0
_MOST_LARGE_RESTORES = 4  # Each holds all the parts of its state in memory.


@frozen(kw_only=True)
class Settings:
    agent: "type[Agent]"
    engine: Engine = field(factory=NoEngine)
    judges: Mapping[str, Engine] = field(factory=dict)
    sampling: JsonObject = field(factory=dict)
    seed: int
    max_steps: int | None = None
    max_attempts: int
    step_timeout: float
    catch_up_timeout: float = CATCH_UP_SECONDS
    outage_timeout: float = OUTAGE_TIMEOUT
    switches: Switches = field(factory=Switches)
    has_participants: bool = False
    needs_token_ids: bool = False
    can_be_paused: bool = False
    """Whether a trainer can stop its model calls here. An agent server's are stopped at the model server."""
    has_budget: bool = False
    """Only then does the owner hear of each call's tokens, which costs a worker a message."""
    pins_model: bool = False
    """Whether the model must stay the same while it has no version. A server outlives its weights."""

    def __attrs_post_init__(self) -> None:
        check_positive(max_attempts=self.max_attempts, step_timeout=self.step_timeout)
        check_positive(catch_up_timeout=self.catch_up_timeout, outage_timeout=self.outage_timeout)
        if self.max_steps is not None:
            check_positive(max_steps=self.max_steps)

    @property
    def saves_state(self) -> bool:
        """A state is of use only to an agent that repeats itself when it is given the same replies."""
        return self.agent.checkpoint_mode == CheckpointMode.EXPORTED


@define
class TurnCounts:
    new_turns: int = 0
    new_tokens: int = 0
    reused_turns: int = 0
    reused_tokens: int = 0


class Services:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.timeouts = Timeouts()
        """Of `replay` steps. They stand still in a pause, and in a checkpoint, when a reply may be held back."""
        self.work_timeouts = Timeouts()
        """All others. They stand still in a pause, when the trainer may block the event loop."""
        self.waits = Waits(self.timeouts, self.work_timeouts, timeout=settings.outage_timeout)
        self.generations = Generations(settings.engine, self.waits, can_be_paused=settings.can_be_paused)
        self.generations.needs_ids, self.generations.pins_model = settings.needs_token_ids, settings.pins_model
        self.judges = patient_judges(settings.judges, self.waits)
        self.turns = TurnCounts()
        self.suspects = Suspects()
        self.lines: defaultdict[str, Line] = defaultdict(lambda: Line(self.waits))
        """By environment."""
        self.known_to_vary: set[str] = set()
        """The environments that have been seen to answer the same step otherwise."""
        self.large_restores = anyio.Semaphore(_MOST_LARGE_RESTORES)
        self.kept_parts = KeptParts()

    @property
    def waiting_for(self) -> str | None:
        return self.waits.cause or next(filter(None, (line.waiting_for for line in self.lines.values())), None)

    def timeouts_of(self, step_type: StepType) -> Timeouts:
        return self.timeouts if step_type is StepType.REPLAY else self.work_timeouts
