"""Environments whose sessions run in worker processes.

The loop, the engine, the judges and the journal stay where they are. So a worker writes nothing, a lost one is a lost
session like any other, and a checkpoint knows nothing of workers.
"""

import os
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any, Protocol

from gym_adapters.environments.driver import SessionDriver
from gym_adapters.environments.local import LocalEnvironment, LocalSession
from gym_adapters.environments.resources import Resources
from gym_adapters.environments.session import Session
from gym_adapters.workers.pool import Backend, Pool
from gym_adapters.workers.same_code import check_late_imports
from gym_core import Caller, FailureKind, StepType, WorkerLostError
from gym_core.parts import Parts
from gym_core.rollout.actions import Action, SavedState, StepContext, StepResult
from gym_core.rollout.excuses import Disturbed
from gym_core.rollout.outcome import StepFailed
from gym_core.rollout.seeds import Seeds
from gym_core.rollout.task import Task
from gym_core.strict_json import JsonObject

_RESTORE_TRIES = 3


class Executor(Protocol):
    def backend(self, build: Callable[[], Backend]) -> Backend: ...


class WorkerEnvironment(LocalEnvironment):
    """`workers` are built from a `SessionMaker` that has the same class under `key`."""

    runs_in_this_process = False

    def __init__(self, resources: type[Resources], workers: Backend, key: str = "") -> None:
        super().__init__(resources)
        self.workers, self._key = workers, key

    def session(self, task: Task, seeds: Seeds, caller: Caller) -> Session:
        make = partial(self.workers.make, self._key, task.row)
        return WorkerSession(make, self.verify_step_type, shares_its_worker=isinstance(self.workers, Pool))


class WorkerSession:
    is_restart = False

    def __init__(self, make: Callable[[], Awaitable[Any]], verify_step_type: StepType, shares_its_worker: bool) -> None:
        self.verify_step_type = verify_step_type
        self._make, self._shares_its_worker = make, shares_its_worker
        self._far: Session | None = None

    async def step(self, action: Action, context: StepContext, driver: SessionDriver) -> StepResult:
        try:
            far = self._far = self._far or await self._make()
            return await far.step(action, context, driver)
        except WorkerLostError as lost:
            if self._shares_its_worker:
                raise Disturbed.by(lost) from None
            message = f"{action.label} did not finish: the process that held its session died."
            raise StepFailed(FailureKind.SESSION_LOST, message) from None

    async def save(self, checkpoint_id: str, running: StepType | None) -> SavedState | None:
        with suppress(WorkerLostError):
            if self._far:
                return await self._far.save(checkpoint_id, running)
        return None

    async def restore(self, state: bytes, parts: Parts) -> None:
        for tries_left in reversed(range(_RESTORE_TRIES)):
            try:
                far = self._far = await self._make()
                await far.restore(state, parts)
                return
            except WorkerLostError as lost:  # A node's workers die one by one, and a failed restore drops the state.
                if tries_left:
                    continue
                if self._shares_its_worker:
                    raise Disturbed.by(lost) from None
                raise

    async def close(self) -> None:
        with suppress(WorkerLostError):
            if self._far:
                await self._far.close()


class SessionMaker:
    """The worker's side."""

    def __init__(self, classes: Mapping[str, type[Resources]]) -> None:
        self._environments = {key: LocalEnvironment(each) for key, each in classes.items()}
        for environment in self._environments.values():
            environment.prepare_process()  # Here, so that forks share what it starts.
        self._made_in = os.getpid()
        self.keeps_outside_state = any(each.has_state_hooks for each in self._environments.values())

    def leave_children_to_the_template(self) -> None:
        for environment in self._environments.values():
            environment.marks_children = False

    @asynccontextmanager
    async def opened(self) -> AsyncIterator[JsonObject]:
        for environment in self._environments.values():
            await environment.open()
        yield {}

    async def make(self, *args: Any) -> LocalSession:
        key, row = args
        if os.getpid() != self._made_in:  # An isolated session.
            check_late_imports()
        return LocalSession(self._environments[key], Task.without_prompt(row))

    def hold_timeouts(self, held: bool) -> None:
        """Timeouts run with the driver."""
