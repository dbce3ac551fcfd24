"""An agent or environment server, which runs whole rollouts. It has no sessions that we could step."""

from collections.abc import Mapping
from typing import Any

from gym_adapters import peer
from gym_adapters.connections import Reply
from gym_adapters.environments.http_session import checked_verdict
from gym_adapters.environments.watch import WatchedServer
from gym_adapters.http import Server, json_of
from gym_core import FailureKind, SetupError
from gym_core.capabilities import Component
from gym_core.model_call import is_blank_at_limit, usage
from gym_core.rollout.outcome import StepFailed
from gym_core.rollout.transcript import NEVER_FITTED
from gym_core.strict_json import JsonObject


class EpisodeServer(WatchedServer):
    """The agent or environment server at `url`, which runs whole rollouts. `timeout` bounds one, in seconds.

    Behind one of NeMo Gym's agents, name the `resources_url` too, so that a session which it loses is not scored.
    """

    name = "episode_server"
    component = Component("resources", name)

    def __init__(self, url: str, *, timeout: float = 21600.0, resources_url: str | None = None) -> None:
        super().__init__(url, [] if resources_url is None else [resources_url])
        self.timeout = timeout

    async def open(self) -> Mapping[str, Any]:
        about = await peer.about(self.server, "agent or environment", patient=False) or {}
        if about:
            self.ours.append(self.server)
        if not about.get("settings"):  # Our own runners watch for themselves.
            await self.watch_called()
        return {"environment": self.name, **about.get("settings", {})}

    def result_in(self, reply: Reply) -> JsonObject:
        """Of a `/run`. A failure is raised."""
        server = self.server
        if reply.status_code in (401, 403, 404, 405):
            raise SetupError(f"{server.quote(reply)}. Check that this server takes /run, and how it was started.")
        if not reply.is_success:
            failed = peer.failure_in(server, reply, FailureKind.SERVER_ERROR, FailureKind.SERVER_ERROR)
            if reply.status_code == 409:  # The refusal of a gate is of this attempt only.
                failed.terminal = False
            failed.stage = peer.error_in(reply).get("stage")
            raise failed
        result = json_of(reply)
        if isinstance(result, dict) and "_ng_failure_message" in result:
            kind = next((each for each in FailureKind if each == result.get("failure_kind")), FailureKind.SERVER_ERROR)
            failed = StepFailed(kind, str(result["_ng_failure_message"]), result.get("_ng_failure_terminal") is True)
            failed.stage = result.get("_ng_failure_stage")
            raise failed
        if not (isinstance(result, dict) and isinstance(result.get("response"), dict)):
            raise StepFailed(FailureKind.SERVER_ERROR, f"The reply is no result. {server.quote(reply)}")
        check_is_an_answer(server, result["response"])
        result["response"]["usage"] = result["response"].get("usage") or usage(0, 0)
        return checked_verdict(server, result)


def check_is_an_answer(agent: Server, response: JsonObject) -> None:
    """Someone else's agent passes on whatever its model server gave it."""
    if response.get("error") or response.get("status") == "failed":
        raise StepFailed(FailureKind.MODEL_ERROR, f"{agent.address} gave up: {response.get('error')}")
    if is_blank_at_limit(response):
        raise StepFailed(FailureKind.PROMPT_TOO_LONG, NEVER_FITTED)
