"""A resources server, ours or NeMo Gym's, driven over HTTP."""

from collections.abc import Mapping
from typing import Any

from gym_adapters import peer
from gym_adapters.control.client import token_from
from gym_adapters.environments.gymnasium import GymnasiumSession
from gym_adapters.environments.http_session import RemoteSession
from gym_adapters.environments.watch import WatchedServer
from gym_adapters.http import json_of
from gym_core import FailureKind
from gym_core.capabilities import Component
from gym_core.rollout.job import Job
from gym_core.rollout.recording import Style
from gym_core.rollout.seeds import Seeds
from gym_core.rollout.task import Task
from gym_core.strict_json import JsonObject


class ResourcesServer(WatchedServer):
    """The resources server at `url`. docs/serving.md says how much of a session survives with each kind.

    `show_tool_errors` gives a tool's 500 to the model, for a server that answers bad arguments so.
    """

    name = "resources_server"
    timeout_kind = FailureKind.RESOURCES_ERROR

    def __init__(self, url: str, *, control_token: str | None = None, show_tool_errors: bool = False) -> None:
        self.show_tool_errors = show_tool_errors
        self.tools: list[JsonObject] = []
        self.is_game = self.is_ours = self.wants_prefix = self._is_gymnasium = False
        super().__init__(url)
        self.state_key = peer.state_key(token_from(control_token))
        self.component = Component("resources", self.server.address)

    def session(self, job: Job, task: Task, seeds: Seeds) -> RemoteSession:
        return (GymnasiumSession if self._is_gymnasium else RemoteSession)(self, job, task, seeds)

    async def open(self, *, patient: bool = False, watched: bool = True) -> Mapping[str, Any]:
        if about := await peer.about(self.server, "resources", patient=patient):
            self.tools, self.is_game, self.is_ours, self.wants_prefix = about["tools"], about["is_game"], True, True
            self.ours.append(self.server)
            self.component = self.component._replace(name=about["name"]).declaring(about)
        elif watched:  # Ours refuse a session that they have lost.
            self.is_game = self._is_gymnasium = await self.server.has_route("/step", but_not="/seed_session")
            await self.watches.add(self.server, self._stack)
        for helper in self._called:
            await self._watch(helper)
        return {"environment": about["name"] if about else self.name}

    async def replay_terms(self) -> tuple[Style, str]:
        """What it answers, and its `ReverifyMode`."""
        if self._is_gymnasium:  # Its rewards come with its turns.
            return "turns", "unsupported"
        reply = await self.server.probe("/reverify_mode")
        return "game" if self.is_game else "tools", str(json_of(reply)) if reply.is_success else "unknown"
