"""What a rollout needs of an environment, wherever that runs. A new kind of environment implements these two."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

from gym_core import Caller, FailureKind, StepType
from gym_core.capabilities import Component
from gym_core.parts import Parts
from gym_core.rollout.actions import Action, SavedState, StepContext, StepResult
from gym_core.rollout.recording import Style
from gym_core.rollout.seeds import Seeds
from gym_core.rollout.task import Task
from gym_core.strict_json import JsonObject

if TYPE_CHECKING:
    from gym_adapters.environments.driver import SessionDriver

PROTOCOL_ROUTES = ("seed_session", "verify", "close_session", "aggregate_metrics", "reverify_mode", "mcp")
"""A served tool is a route, so none can have one of these names."""


class Session(Protocol):
    """One attempt's use of an environment. Steps come one at a time, and one that fails raises `StepFailed`."""

    @property
    def verify_step_type(self) -> StepType: ...

    @property
    def is_restart(self) -> bool:
        """Whether a server has said that no checkpoint can save it."""

    @abstractmethod
    async def step(self, action: Action, context: StepContext, driver: "SessionDriver") -> StepResult:
        """The `driver` is there to be asked for judges."""

    async def save(self, checkpoint_id: str, running: StepType | None) -> SavedState | None:
        """A state that is saved only at checkpoints. `running` is the type of a step that is under way."""

    @abstractmethod
    async def restore(self, state: bytes, parts: Parts) -> None: ...

    async def close(self) -> None: ...


@runtime_checkable
class Environment(Protocol):
    name: str
    tools: list[JsonObject]
    """Offered to the model when a row lists none."""
    style: Style
    """Whether the model acts through "tools", by the moves of a "game", or by whole "turns"."""
    timeout_kind: FailureKind
    """The failure of a step that takes too long."""
    runs_in_this_process: bool
    component: Component
    """What it provides and needs. It is whole once the environment is open."""

    def check(self, task: Task) -> None:
        """Raise `InputError` for a task that can never run."""

    @abstractmethod
    def session(self, task: Task, seeds: Seeds, caller: Caller) -> Session:
        """It does nothing before its first step."""

    async def explains_timeout(self) -> bool:
        """Whether a step that took too long was held up by an outage. It then costs its rollout no attempt."""
        return False

    async def open(self) -> Mapping[str, Any]:
        """Returns the settings that must not change during a run."""

    async def aclose(self) -> None: ...


def forks_can_share_state(environment: object) -> bool:
    """What `export_state` gives may only name a sandbox, which a fork would then share with its parent."""
    return not getattr(environment, "has_state_hooks", False)
