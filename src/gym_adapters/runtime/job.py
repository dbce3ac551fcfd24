"""What a runner is given, and what it asks of the process that owns its journal."""

from collections.abc import Awaitable, Iterable
from typing import Protocol

from gym_adapters.storage.store import Commit
from gym_core import StepType
from gym_core.records import Change


class Owner(Protocol):
    def write(self, changes: Iterable[Change]) -> Commit: ...

    def begin_step(self, ticket: int, name: str, step_type: StepType) -> Awaitable[None]:
        """Parks while a checkpoint is open."""

    def end_step(self, ticket: int) -> object: ...

    def wait_until_open(self) -> Awaitable[None]: ...

    def mark_restart(self) -> object: ...
