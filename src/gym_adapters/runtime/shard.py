"""The unit that runs whole rollouts: engines, environments and runners, with no journal of its own.

All that it gets from the owner is a plain `Job` and a `Permit`, so it can be in the owner's process or in a worker.
"""

from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from typing import Any

from gym_adapters.environments.episode_server import EpisodeServer
from gym_adapters.environments.notices import share_outages
from gym_adapters.environments.parts import Target, judge_parts, open_parts
from gym_adapters.garbage import paced_collections
from gym_adapters.runtime.play import play
from gym_adapters.runtime.remote_run import remote_run
from gym_adapters.runtime.runner import Program, Runner
from gym_adapters.runtime.services import Services, Settings
from gym_adapters.tasks import background_tasks
from gym_adapters.workers.pool import Backend
from gym_core import SetupError
from gym_core.strict_json import JsonObject


class Shard:
    """`workers` hold the sessions of those environments that were moved out of this process."""

    def __init__(self, settings: Settings, environments: Mapping[str, Target], workers: Backend | None = None) -> None:
        self.services = Services(settings)
        self.environments = environments
        self.on_error: Callable[[SetupError], None] = lambda error: None
        """Hears of a server's fault that should stop the run."""
        self._workers = workers

    @asynccontextmanager
    async def opened(self) -> AsyncIterator[JsonObject]:
        """Yields, under "settings", all that must not change during a run."""
        async with AsyncExitStack() as stack:
            stack.enter_context(paced_collections())
            if self._workers:
                await stack.enter_async_context(self._workers.opened())
            settings = await self.open_parts(stack)
            await stack.enter_async_context(self.services.kept_parts.opened())
            tasks = await stack.enter_async_context(background_tasks())
            tasks.start_soon(self.services.generations.cut_regularly)
            share_outages(tasks, self.environments.values(), self.services.waits, self.on_error)
            yield {"settings": settings}

    async def open_parts(self, stack: AsyncExitStack) -> JsonObject:
        """Journals are bound to the names that this returns."""
        settings = self.services.settings
        environments = [(f"{name} " if name else "", each) for name, each in self.environments.items()]
        own = {"seed": settings.seed, "agent": settings.agent.__name__, "max_steps": settings.max_steps}
        return own | await open_parts(stack, [*environments, ("", settings.engine), *judge_parts(settings.judges)])

    async def make(self, *args: Any) -> Runner:
        permit, job, _ = args
        return Runner(self.services, permit, job, self.program_for(self.environments[job.environment]))

    def program_for(self, target: Target) -> Program:
        return partial(remote_run, target) if isinstance(target, EpisodeServer) else partial(play, target)

    def hold_timeouts(self, held: bool) -> None:
        self.services.timeouts.hold(held)
