"""The shard of an agent or environment server. This is the part that runs in workers."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from typing import Any

from gym_adapters.engines.policy import policy_server_of
from gym_adapters.environments.parts import Target, open_parts
from gym_adapters.environments.remote import ResourcesServer
from gym_adapters.environments.session import Environment
from gym_adapters.runtime.runner import Program, Runner
from gym_adapters.runtime.services import Settings
from gym_adapters.runtime.shard import Shard
from gym_adapters.serving.typed_flow import ResourcesWithAgent, activation, typed_flow
from gym_core import FailureKind, SetupError
from gym_core.rollout.outcome import StepFailed
from gym_core.rollout.task import Task
from gym_core.strict_json import JsonObject

_MOST_GRANTING_SERVERS = 256


class NoResources(ResourcesServer):
    """Stands where an agent has no resources server of its own, or is granted none."""

    takes_tool_calls = False

    def __init__(self) -> None:
        super().__init__("http://resources.invalid", control_token="")

    def check(self, task: Task) -> None:
        raise SetupError("This agent has no resources of its own. Start it with some, or use an environment server.")

    async def open(self, *, watched: bool = True) -> JsonObject:
        return {}


class ServerShard(Shard):
    def __init__(self, settings: Settings, environment: Environment, *, show_tool_errors: bool = False) -> None:
        super().__init__(settings, {"": environment})
        self._environment = environment
        self._show_tool_errors = show_tool_errors
        self._granting: dict[str | None, ResourcesServer] = {None: NoResources()}

    @asynccontextmanager
    async def opened(self) -> AsyncIterator[JsonObject]:
        """It also yields the kinds of server that it calls."""
        async with super().opened() as about:
            calls = {
                "model": policy_server_of(self.services.settings.engine),
                "agent": getattr(self._environment, "agent_takes_checkpoints", False),
                "resources": getattr(self._environment, "is_ours", False),
            }
            yield about | {"calls": [kind for kind, is_called in calls.items() if is_called]}

    async def open_parts(self, stack: AsyncExitStack) -> JsonObject:
        """A caller's journal is bound to these too, beside its own seed and limit."""
        settings = self.services.settings
        stack.push_async_callback(self._close_granting)
        own = {"agent": settings.agent.__name__, "server seed": settings.seed, "server max_steps": settings.max_steps}
        judges = [(f"{name} ", judge) for name, judge in settings.judges.items()]
        return own | await open_parts(stack, [("", self._environment), ("", settings.engine), *judges])

    async def make(self, *args: Any) -> Runner:
        permit, job, waiting_for = args
        self.services.waits.on_change = waiting_for.give
        if job.grant:
            return Runner(self.services, permit, job, partial(activation, await self._server_at(job.grant.url)))
        self._environment.check(Task.from_row(job.row))
        return await super().make(*args)

    def program_for(self, target: Target) -> Program:
        return partial(typed_flow, target) if isinstance(target, ResourcesWithAgent) else super().program_for(target)

    async def _server_at(self, url: str | None) -> ResourcesServer:
        if url is not None and url not in self._granting:
            resources = ResourcesServer(url, control_token="", show_tool_errors=self._show_tool_errors)
            resources.may_be_starting = resources.wants_prefix = True
            try:
                await resources.open(watched=False)  # The server that seeded the session watches it.
            except SetupError as error:
                await resources.aclose()
                raise StepFailed(FailureKind.RESOURCES_ERROR, str(error)) from None
            if len(self._granting) > _MOST_GRANTING_SERVERS:
                return resources
            if self._granting.setdefault(url, resources) is not resources:
                await resources.aclose()
        return self._granting[url]

    async def _close_granting(self) -> None:
        for resources in self._granting.values():
            await resources.aclose()
