"""A resources server, ours or NeMo Gym's, driven over HTTP."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import anyio

from gym_adapters import peer
from gym_adapters.control.client import token_from
from gym_adapters.environments.gymnasium import GymnasiumSession
from gym_adapters.environments.http_session import HttpSession
from gym_adapters.environments.watch import WatchedServer
from gym_adapters.http import Unreachable, json_of
from gym_core import Caller, FailureKind
from gym_core.capabilities import Component
from gym_core.rollout.recording import Style
from gym_core.rollout.seeds import Seeds
from gym_core.rollout.task import Task
from gym_core.strict_json import JsonObject

_EXPLAIN_SECONDS = 120.0


class ResourcesServer(WatchedServer):
    """The resources server at `url`. docs/serving.md says how much of a session survives with each kind.

    `show_tool_errors` gives a tool's 500 to the model, for a server that answers bad arguments so.
    """

    name = "resources_server"
    timeout_kind = FailureKind.RESOURCES_ERROR
    runs_in_this_process = False
    takes_tool_calls = True
    may_be_starting = False
    """Then `open` waits for it, as it must where servers are started together."""

    def __init__(self, url: str, *, control_token: str | None = None, show_tool_errors: bool = False) -> None:
        super().__init__(url)
        self.show_tool_errors = show_tool_errors
        self.tools: list[JsonObject] = []
        self.style: Style = "tools"
        self.is_ours = self.wants_prefix = self.has_state_hooks = self.takes_any_tool_name = False
        self.state_key = peer.state_key(token_from(control_token))
        self.component = Component("resources", self.server.address)

    def session(self, task: Task, seeds: Seeds, caller: Caller) -> HttpSession:
        kind = GymnasiumSession if self.style == "turns" else HttpSession
        return kind(self, task, seeds, caller)

    async def open(self, *, watched: bool = True) -> Mapping[str, Any]:
        about = await peer.about(self.server, "resources", patient=self.may_be_starting)
        if about:
            self.tools, self.style = about["tools"], "game" if about["is_game"] else "tools"
            self.is_ours = self.wants_prefix = True
            self.has_state_hooks = about.get("has_state_hooks", True)
            self.takes_any_tool_name = about.get("has_tools_by_schema", False)
            self.ours.append(self.server)
            self.component = self.component._replace(name=about["name"]).declaring(about)
        elif watched:  # Ours refuse a session that they have lost.
            if await self.server.has_route("/step", but_not="/seed_session"):
                self.style = "turns"
            await self.watches.add(self.server)
        await self.watch_called()
        return {"environment": about["name"] if about else self.name}

    async def explains_timeout(self) -> bool:
        """Whether a judge of its own answers nobody."""
        with anyio.move_on_after(_EXPLAIN_SECONDS), suppress(Unreachable):
            if self.is_ours:
                reply = await self.server.call("POST", peer.JUDGES_HANG, {}, resend=False)
                if (code := peer.error_in(reply).get("code")) in peer.STOPS_THE_RUN:
                    raise peer.STOPS_THE_RUN[code](self.server.quote(reply))
                return json_of(reply) is True
        return False

    async def reverify_mode(self) -> str:
        if self.style == "turns":  # Its rewards come with its turns.
            return "unsupported"
        reply = await self.server.probe("/reverify_mode")
        return str(json_of(reply)) if reply.is_success else "unknown"
