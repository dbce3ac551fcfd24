"""What an episode needs of an environment, wherever that runs."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Any, NamedTuple, Protocol

from gym_core import FailureKind, Response, StepType
from gym_core.capabilities import Component
from gym_core.rollout.job import Job
from gym_core.rollout.seeds import Seeds
from gym_core.rollout.task import Task
from gym_core.strict_json import JsonObject

PROTOCOL_ROUTES = ("seed_session", "verify", "close_session", "aggregate_metrics", "reverify_mode", "mcp")
"""A served tool is a route, so none can have one of these names."""


class SessionStep(NamedTuple):
    """Identifies a step to the session that runs it. Most steps need neither digest, so they are made on demand."""

    rng_seed: Callable[[], int]
    idempotency_key: Callable[[], str]
    judge: Callable[..., Awaitable[str]]


class Snapshot(NamedTuple):
    state: bytes
    is_reference: bool = False
    """It only names a session, whose state the server puts into the same checkpoint."""


class Session(Protocol):
    """One attempt's use of an environment. Calls come one at a time; a failure is a `StepFailed` or any exception."""

    @property
    def verify_step_type(self) -> StepType: ...

    @property
    def is_restart(self) -> bool:
        """Whether a server has said that no checkpoint can save it."""

    @property
    def doubt(self) -> float | None:
        """Seconds to wait for a signal before the last step is believed. None where no signal of ours reaches."""

    async def seed(self, step: SessionStep) -> str | None: ...

    async def call_tool(self, step: SessionStep, name: str, arguments: JsonObject) -> str: ...

    async def respond(self, step: SessionStep, message: str) -> tuple[str, bool]: ...

    async def verify(self, step: SessionStep, response: Response) -> JsonObject: ...

    async def export(self) -> bytes | None:
        """The state now, or None if it is not saved with each step."""

    async def snapshot(self, checkpoint_id: str, running: StepType | None) -> Snapshot | None:
        """A state that is saved only at checkpoints. `running` is the type of a step that is under way."""

    async def restore(self, state: bytes) -> None: ...

    async def close(self) -> None: ...


class Environment(Protocol):
    name: str
    tools: list[JsonObject]
    """Offered to the model when a row lists none."""
    is_game: bool
    timeout_kind: FailureKind
    component: Component
    """Whole once it is open."""

    def check(self, task: Task) -> None:
        """Raise `InputError` for a task that can never run."""

    def session(self, job: Job, task: Task, seeds: Seeds) -> Session: ...

    async def open(self) -> Mapping[str, Any]: ...

    async def aclose(self) -> None: ...
