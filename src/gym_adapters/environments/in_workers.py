"""Environments whose sessions run in workers.

The loop, the engine and the journal stay with the trainer. So a worker writes nothing, a lost one is a lost session
like any other, and a checkpoint knows nothing of workers.
"""

from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from functools import partial
from typing import Any, Protocol

from gym_adapters.by_reference import ByReference
from gym_adapters.environments.local import LocalEnvironment, LocalSession
from gym_adapters.environments.resources import Resources
from gym_adapters.environments.session import Environment, SessionStep, Snapshot
from gym_adapters.tracebacks import USER_ERRORS, describe
from gym_adapters.workers.pool import Backend, Pool
from gym_core import FailureKind, InputError, Response, SetupError, StepType, WorkerLostError
from gym_core.rollout.excuses import Disturbed
from gym_core.rollout.job import Job
from gym_core.rollout.outcome import StepFailed
from gym_core.rollout.seeds import Seeds
from gym_core.rollout.task import Task
from gym_core.strict_json import JsonObject

_RESTORE_TRIES = 3


class Executor(Protocol):
    def backend(self, build: Callable[[], Backend]) -> Backend: ...


class Workers:
    def __init__(self, executor: Executor, environments: Mapping[str, Environment]) -> None:
        classes = {name: each.resources for name, each in environments.items() if isinstance(each, LocalEnvironment)}
        if not hasattr(executor, "backend"):
            raise InputError(f"{executor!r:.60} is not an executor. Pass a ProcessExecutor or a RayExecutor.")
        if not classes:
            raise InputError("An executor runs Resources classes, and this run has only servers. Leave it out.")
        self._backend = executor.backend(partial(_Sessions, classes))
        spread = {name: _Spread(each, name, self._backend) for name, each in classes.items()}
        self.environments: dict[str, Environment] = {**environments, **spread}

    def opened(self) -> AbstractAsyncContextManager[JsonObject]:
        return self._backend.opened()


class _Spread(LocalEnvironment):
    def __init__(self, resources: type[Resources], key: str, backend: Backend) -> None:
        super().__init__(resources)
        self._key, self._backend = key, backend

    def session(self, job: Job, task: Task, seeds: Seeds) -> Any:
        return _FarSession(
            partial(self._backend.make, self._key, task.row), self.verify_step_type, isinstance(self._backend, Pool)
        )


class _FarSession:
    is_restart = False

    def __init__(self, make: Callable[[], Awaitable[Any]], verify_step_type: StepType, shares_a_worker: bool) -> None:
        self.verify_step_type, self._make, self._shares_a_worker = verify_step_type, make, shares_a_worker
        self._far: Any = None
        self.doubt = 0.0

    async def seed(self, step: SessionStep) -> Any:
        return await self._step("seed", step)

    async def call_tool(self, step: SessionStep, name: str, arguments: JsonObject) -> Any:
        return await self._step("call_tool", step, name, arguments)

    async def respond(self, step: SessionStep, message: str) -> Any:
        return await self._step("respond", step, message)

    async def verify(self, step: SessionStep, response: Response) -> Any:
        return await self._step("verify", step, response)

    async def export(self) -> Any:
        return await self._call("export")

    async def restore(self, state: bytes) -> None:
        for _ in range(_RESTORE_TRIES - 1):  # A node's workers die one by one, and a failed restore drops the state.
            with suppress(WorkerLostError):
                self._far = await self._make()
                await self._far.call("restore", state)
                return
        self._far = None
        await self._call("restore", state)

    async def snapshot(self, checkpoint_id: str, running: StepType | None) -> Snapshot | None:
        with suppress(WorkerLostError):
            return (await self._far.call("snapshot", checkpoint_id, running))[0] if self._far else None
        return None

    async def close(self) -> None:
        with suppress(WorkerLostError):
            if self._far:
                await self._far.call("close")

    def _step(self, method: str, step: SessionStep, *args: Any) -> Awaitable[Any]:
        return self._call(method, step._replace(judge=partial(_ask, _Judge(step.judge))), *args)

    async def _call(self, method: str, *args: Any) -> Any:
        try:
            self._far = self._far or await self._make()
            reply, self.doubt = await self._far.call(method, *args)
            return reply
        except WorkerLostError as lost:
            if self._shares_a_worker:
                raise Disturbed.by(lost) from None
            raise StepFailed(FailureKind.SESSION_LOST, f"The process that held its session died in {method}.") from None


class _Judge(ByReference):
    def __init__(self, judge: Callable[..., Awaitable[str]]) -> None:
        self._judge = judge

    def ask(self, args: tuple[Any, ...], options: dict[str, Any]) -> Awaitable[str]:
        return self._judge(*args, **options)


async def _ask(judge: _Judge, /, *args: Any, **options: Any) -> str:
    return await judge.ask(args, options)


class _Sessions:
    """The worker's side."""

    def __init__(self, classes: Mapping[str, type[Resources]]) -> None:
        self._environments = {name: LocalEnvironment(each) for name, each in classes.items()}
        self.keeps_outside_state = any(each.has_state_hooks for each in self._environments.values())

    def leave_children_to_the_template(self) -> None:
        for environment in self._environments.values():
            environment.marks_children = False

    @asynccontextmanager
    async def opened(self) -> AsyncIterator[JsonObject]:
        for environment in self._environments.values():
            await environment.open()
        yield {}

    async def make(self, *args: Any) -> "_Held":
        name, row = args
        return _Held(LocalSession(self._environments[name], Task.from_row(row)))

    def hold_timeouts(self, held: bool) -> None:
        """Timeouts run with the loop."""


class _Held(ByReference):
    def __init__(self, session: LocalSession) -> None:
        self._session = session

    async def call(self, method: str, *args: Any) -> tuple[Any, float]:
        try:
            return await getattr(self._session, method)(*args), self._session.doubt
        except (StepFailed, SetupError):
            raise
        except USER_ERRORS as error:  # Its traceback does not cross the link.
            raise StepFailed(FailureKind.ENVIRONMENT_ERROR, f"{method} raised {describe(error)}") from None
