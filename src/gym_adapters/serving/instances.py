"""The instances of a served `Resources` class. This is the part that runs in workers."""

from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from typing import Any

from gym_adapters.by_reference import ByReference
from gym_adapters.engines.base import Engine, checked_engine
from gym_adapters.engines.outages import Outages
from gym_adapters.environments.judging import Judging, patient_judges
from gym_adapters.environments.local import LocalEnvironment, LocalSession
from gym_adapters.environments.resources import Resources
from gym_adapters.environments.session import SessionStep
from gym_adapters.tracebacks import USER_ERRORS, describe
from gym_adapters.waits import Waits
from gym_core import Conversation, FailureKind, SetupError
from gym_core.backoff import OUTAGE_TIMEOUT
from gym_core.rollout.outcome import StepFailed
from gym_core.rollout.seeds import Seeds
from gym_core.rollout.task import Task
from gym_core.strict_json import JsonObject


def task_of(row: JsonObject) -> Task:
    """A session sees the row's own fields and not the prompt, so it needs none."""
    return Task(row, Conversation(), {})


class Instances:
    def __init__(
        self, resources: type[Resources], judges: Mapping[str, Engine], outage_timeout: float = OUTAGE_TIMEOUT
    ) -> None:
        self._environment, self._waits = LocalEnvironment(resources), Waits(timeout=outage_timeout)
        self._judges = patient_judges({name: checked_engine(judge) for name, judge in judges.items()}, self._waits)

    @asynccontextmanager
    async def opened(self) -> AsyncIterator[JsonObject]:
        async with AsyncExitStack() as stack:
            await self._environment.open()
            for judge in self._judges.values():
                stack.push_async_callback(judge.engine.aclose)
                await judge.engine.open()
            yield {}

    async def make(self, *args: Any) -> "Instance":
        row, notice = args
        self._waits.on_change = notice.give
        return Instance(LocalSession(self._environment, task_of(row)), self._judges)

    def hold_timeouts(self, held: bool) -> None:
        """No gate holds up a session's own work."""


class Instance(ByReference):
    def __init__(self, session: LocalSession, judges: Mapping[str, Outages]) -> None:
        self._session = session
        self._judges = judges

    async def step(
        self, method: str, seeds: Seeds, steps_so_far: int, idempotency_key: str, *args: Any
    ) -> tuple[Any, bytes | None, float]:
        """The reply of `seed`, `call_tool`, `respond` or `verify`, the state after it, and the session's `doubt`."""
        judging = Judging(self._judges, "", partial(seeds.for_served_judge, steps_so_far), pins_model=False)
        label = f"The tool {args[0]}" if method == "call_tool" else method
        async with _blamed(label):
            with judging.watched():
                step = SessionStep(partial(seeds.for_session, steps_so_far), lambda: idempotency_key, judging.ask)
                reply = await getattr(self._session, method)(step, *args)
            return reply, None if method == "verify" else await self._session.export(), self._session.doubt

    async def snapshot(self, checkpoint_id: str) -> bytes | None:
        async with _blamed("export_snapshot"):
            taken = await self._session.snapshot(checkpoint_id, None)
        return taken.state if taken else None

    async def restore(self, state: bytes) -> None:
        async with _blamed("Restoring"):
            await self._session.restore(state)

    async def close(self) -> None:
        async with _blamed("close"):
            await self._session.close()


@asynccontextmanager
async def _blamed(label: str) -> AsyncIterator[None]:
    try:
        yield
    except (StepFailed, SetupError):
        raise
    except USER_ERRORS as error:
        raise StepFailed(FailureKind.ENVIRONMENT_ERROR, f"{label} raised {describe(error)}") from None
