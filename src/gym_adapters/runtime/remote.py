"""A resources server, ours or NeMo Gym's, driven over HTTP."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import AsyncExitStack
from typing import Any, Self

from gym_adapters.control.client import token_from
from gym_adapters.http import Server, json_of
from gym_adapters.runtime import peer
from gym_adapters.runtime.gymnasium import GymnasiumSession
from gym_adapters.runtime.job import Job
from gym_adapters.runtime.remote_session import RemoteSession
from gym_adapters.runtime.watch import Watches
from gym_core import FailureKind
from gym_core.capabilities import Component
from gym_core.rollout.recording import Style
from gym_core.rollout.seeds import Seeds
from gym_core.rollout.task import Task
from gym_core.strict_json import JsonObject


class ResourcesServer:
    """The resources server at `url`. docs/serving.md says how much of a session survives with each kind."""

    name = "resources_server"
    timeout_kind = FailureKind.RESOURCES_ERROR

    def __init__(self, url: str, *, control_token: str | None = None) -> None:
        self.tools: list[JsonObject] = []
        self.is_game = self.is_ours = self.wants_prefix = self._is_gymnasium = False
        self.server = Server(url, use_proxy=False)  # A proxy would hide a restart.
        self.state_key = peer.state_key(token_from(control_token))
        self.watches = Watches()
        self.component = Component("resources", self.server.address)
        self._helpers: list[Server] = []
        self._stack = AsyncExitStack()

    def _supervised(self, is_coming_back: Callable[[], bool], helper_urls: Iterable[str]) -> Self:
        """This process restarts it, and the servers that it calls. A verifier may take a dead judge for a 0."""
        self._helpers = [Server(url, use_proxy=False) for url in helper_urls]
        for server in (self.server, *self._helpers):
            server.is_coming_back = is_coming_back
        return self

    def check(self, task: Task) -> None:
        """Only the server knows its task fields."""

    def session(self, job: Job, task: Task, seeds: Seeds) -> RemoteSession:
        return (GymnasiumSession if self._is_gymnasium else RemoteSession)(self, job, task, seeds)

    async def open(self, *, patient: bool = False, watched: bool = True) -> Mapping[str, Any]:
        self._stack.push_async_callback(self.server.aclose)
        if about := await peer.about(self.server, "resources", patient=patient):
            self.tools, self.is_game, self.is_ours, self.wants_prefix = about["tools"], about["is_game"], True, True
            self.component = self.component._replace(name=about["name"]).declaring(about)
        elif watched:  # Ours refuse a session that they have lost.
            self.is_game = self._is_gymnasium = await self.server.has_route("/step", but_not="/seed_session")
            await self.watches.add(self.server, self._stack)
        for helper in self._helpers:
            await self.watches.add(helper, self._stack)
        return {"environment": about["name"] if about else self.name}

    async def replay_terms(self) -> tuple[Style, str]:
        """What it answers, and its `ReverifyMode`."""
        if self._is_gymnasium:  # Its rewards come with its turns.
            return "turns", "unsupported"
        reply = await self.server.probe("/reverify_mode")
        return "game" if self.is_game else "tools", str(json_of(reply)) if reply.is_success else "unknown"

    async def aclose(self) -> None:
        await self._stack.aclose()
