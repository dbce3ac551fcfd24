"""The runners of an agent or environment server. This is the part that runs in workers."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any

from attrs import evolve

from gym_adapters.engines.policy import policy_server_of
from gym_adapters.environments.notices import share_outages
from gym_adapters.environments.remote import ResourcesServer
from gym_adapters.runtime.parts import open_parts
from gym_adapters.runtime.runner import Runner
from gym_adapters.runtime.settings import Settings
from gym_adapters.runtime.typed_flow import DelegatedResources, DelegatingRunner, GrantedResources
from gym_adapters.tasks import background_tasks
from gym_core import FailureKind, SetupError
from gym_core.rollout.job import Job
from gym_core.rollout.outcome import StepFailed
from gym_core.rollout.task import Task
from gym_core.strict_json import JsonObject

_MOST_GRANTING_SERVERS = 256


class NoResources(GrantedResources):
    """Stands where an agent has no resources server of its own, or is granted none."""

    def __init__(self) -> None:
        super().__init__("http://resources.invalid", control_token="")

    def check(self, task: Task) -> None:
        raise SetupError("This agent has no resources of its own. Start it with some, or use an environment server.")

    async def open(self, *, patient: bool = False, watched: bool = True) -> JsonObject:
        return {}


class Runners:
    def __init__(self, settings: Settings, *, show_tool_errors: bool = False) -> None:
        self._settings, self._show_tool_errors = settings, show_tool_errors
        self._granted: dict[str | None, ResourcesServer] = {None: NoResources()}

    @asynccontextmanager
    async def opened(self) -> AsyncIterator[JsonObject]:
        """Yields the settings that journals are bound to, and the kinds of server that it calls, once they are up."""
        settings, environment = self._settings, self._settings.environment
        async with AsyncExitStack() as stack:
            stack.push_async_callback(self._close_granted)
            bound = {
                "agent": settings.agent.__name__,
                "server seed": settings.seed,
                "server max_steps": settings.max_steps,
            }
            stack.push_async_callback(environment.aclose)
            bound |= await (
                environment.open(patient=True) if isinstance(environment, ResourcesServer) else environment.open()
            )
            engines = {"": settings.engine, **settings.judges}
            bound |= await open_parts(stack, [(name and f"{name} ", each) for name, each in engines.items()])
            tasks = await stack.enter_async_context(background_tasks())
            tasks.start_soon(settings.generations.cut_regularly)
            share_outages(tasks, [environment], settings.waits)
            calls = {
                "model": policy_server_of(settings.engine),
                "agent": getattr(environment, "agent_takes_checkpoints", False),
                "resources": getattr(environment, "is_ours", False),
            }
            yield {"settings": bound, "calls": [kind for kind, is_called in calls.items() if is_called]}

    async def make(self, *args: Any) -> Runner:
        seat, job, notice = args
        self._settings.waits.on_change = notice.give
        assert isinstance(job, Job)
        if job.grant:  # Only the environment can seed again, so it does the retrying.
            return Runner(evolve(self._settings, environment=await self._grant(job.grant.url), max_attempts=1), seat)
        self._settings.environment.check(Task.from_row(job.row))
        is_delegated = isinstance(self._settings.environment, DelegatedResources)
        return (DelegatingRunner if is_delegated else Runner)(self._settings, seat)

    def hold_timeouts(self, held: bool) -> None:
        self._settings.timeouts.hold(held)

    async def _grant(self, url: str | None) -> ResourcesServer:
        if url is not None and url not in self._granted:
            resources = GrantedResources(url, control_token="", show_tool_errors=self._show_tool_errors)
            try:
                await resources.open(patient=True, watched=False)  # The server that seeded the session watches it.
            except SetupError as error:
                await resources.aclose()
                raise StepFailed(FailureKind.RESOURCES_ERROR, str(error)) from None
            resources.wants_prefix = True
            if len(self._granted) > _MOST_GRANTING_SERVERS:
                return resources
            if self._granted.setdefault(url, resources) is not resources:
                await resources.aclose()
        return self._granted[url]

    async def _close_granted(self) -> None:
        for resources in self._granted.values():
            await resources.aclose()
