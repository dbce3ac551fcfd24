"""NeMo Gym's typed flow, as two programs on an HTTP session.

An environment server runs `typed_flow`: it seeds a session, grants it to an agent server, and scores it. That agent
server runs `activation`: it plays on the session that it was granted, and hands back the response and the cookies.
"""

import uuid
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from attrs import asdict

from gym_adapters import peer
from gym_adapters.connections import Reply
from gym_adapters.control.client import takes_checkpoints
from gym_adapters.environments.episode_server import check_is_an_answer
from gym_adapters.environments.http_session import HttpSession
from gym_adapters.environments.remote import ResourcesServer
from gym_adapters.http import Server, json_of
from gym_adapters.peer import RolloutClient
from gym_adapters.runtime.episode import ModelTurns
from gym_adapters.runtime.play import run_agent, verify
from gym_adapters.runtime.steps import Steps
from gym_adapters.timeouts import Clock, time_to_close
from gym_adapters.waits import Waits
from gym_core import FailureKind, Response, SetupError, StepType
from gym_core.answers import with_reasoning_apart
from gym_core.checkpoint import wire
from gym_core.identity import digest
from gym_core.rollout import extras
from gym_core.rollout.actions import Seed, StepResult, Verify
from gym_core.rollout.outcome import StepFailed
from gym_core.rollout.step import Step, StepKind
from gym_core.strict_json import JsonObject

COOKIES = "resources_cookies"

_CLOSE_SECONDS = 2.0


async def activation(resources: ResourcesServer, steps: Steps) -> None:
    grant = steps.job.grant
    assert grant
    session = resources.session(steps.task, steps.seeds, steps.job.caller)
    session.borrow(grant.cookies, grant.headers)
    # Also during a step: our server answers its repeat from the saved reply, and with another it is a restart.
    session.save_rule = lambda running: True

    async def begin(step: Step, clock: Clock) -> StepResult:
        if steps.is_retry or not grant.is_untouched:
            raise StepFailed(FailureKind.SESSION_LOST, "This activation cannot go on from its session's state.")
        return StepResult(None)

    async def hand_back(step: Step, clock: Clock) -> None:
        steps.finish({"response": response, COOKIES: session.client.cookies})

    await steps.open(session, resources)
    await steps.take(Seed.kind, digest, Seed.label, begin)
    response = await run_agent(steps, ModelTurns(steps, resources))
    await steps.take_unsaved(Verify.kind, Verify.label, StepType.REPLAY, hand_back)


class ResourcesWithAgent(ResourcesServer):
    """A resources server, and the agent server that plays on its sessions."""

    may_be_starting = True

    def __init__(self, resources_url: str, agent_url: str, *, closes_with_agent: bool) -> None:
        super().__init__(resources_url, control_token="")
        self.agent = Server(agent_url, use_proxy=False)
        self.agent_takes_checkpoints = False
        # Prepared in the agent's own stage, it must not wait for a close that the agent is holding back.
        self.close_step_type = StepType.REPLAY if closes_with_agent else StepType.WAIT

    async def open(self, *, watched: bool = True) -> Mapping[str, Any]:
        if await peer.about(self.agent, "agent", patient=True):
            self.ours.append(self.agent)
        self.agent_takes_checkpoints = await takes_checkpoints(self.agent.address)
        settings = await super().open(watched=watched)
        if self.style == "turns":  # The agent would never send it a turn, and nothing would earn a reward.
            raise SetupError(
                f"{self.server.address} has no /seed_session. Run it with --resources-url and no agent URL."
            )
        return settings

    async def aclose(self) -> None:
        await super().aclose()
        await self.agent.aclose()

    def wait_out_outages(self, waits: Waits) -> None:
        super().wait_out_outages(waits)
        self.agent.waits = waits


async def typed_flow(resources: ResourcesWithAgent, steps: Steps) -> None:
    """The agent changes the session, so its part is made of session steps, and recovers by the same rule."""

    async def agent_step(label: str, step_type: StepType, work: Callable[..., Awaitable[Any]], *args: Any) -> Any:
        async def perform(step: Step, clock: Clock) -> StepResult:
            return StepResult(await work(*args))

        return await steps.take(StepKind.TOOL, partial(digest, *args), label, perform, step_type)

    session = resources.session(steps.task, steps.seeds, steps.job.caller)
    session.handles |= {"session_id": uuid.uuid4().hex, "agent_session_id": uuid.uuid4().hex, "agent_is_open": False}
    # Also during a step: closing twice is harmless, and our server saves the state from before a verify.
    session.save_rule = lambda running: resources.agent_takes_checkpoints and session.can_be_continued
    await steps.open(session, resources)
    agent = _RemoteAgent(resources, session, steps)
    steps.cleanups.append(agent.close_if_open)
    session.seed_body = {"resources_session_id": session.handles["session_id"], "task_data": steps.task.fields}
    session.seed_body |= agent.identity

    turns = ModelTurns(steps, resources, await steps.act(Seed()))
    if turns.first_seat is not None:
        raise SetupError("The typed flow cannot tell an agent whose turn it is. Play this game with --resources-url.")
    params = {"input": [*steps.task.input, *turns.opening], **extras.portable(turns.params)}
    await agent_step("seed", StepType.REPLAY, agent.seed)
    response = await agent_step("invoke_agent", StepType.REPLAY, agent.invoke, params)
    await agent_step("close_agent", resources.close_step_type, agent.close)
    output = [*turns.opening, *with_reasoning_apart(response["output"])]
    await verify(steps, turns.transcript, Response(response | {"output": output}))


class _RemoteAgent:
    """One session of an agent server. What it needs to go on is among the `handles` of the resources session."""

    def __init__(self, resources: ResourcesWithAgent, session: HttpSession, steps: Steps) -> None:
        task_id = steps.task.row.get("_ng_task_id") or {"taskset": "default", "task_id": steps.job.rollout_id}
        self.identity = {"episode_id": asdict(session.episode), "task_id": task_id}
        self._session = session
        self._handles = session.handles
        self._permit = steps.permit
        self._sampling = steps.task.call_sampling.segment if steps.task.call_sampling else ""
        self._attempt = f"{steps.job.run_id}/{steps.attempt.id.attempt}"
        self._client = RolloutClient(resources.agent, session.client.caller)
        self._client.cookies = self._handles.setdefault("agent_cookies", {})

    async def seed(self) -> None:
        session = self._session
        prefix = session.client.caller.prefix if session.resources.wants_prefix else ""
        grant = {
            "kind": "direct_http",
            "name": "resources.direct_http",
            "required": True,
            "headers": {},
            "base_url": f"{session.server.address}{prefix}/",
            "cookies": session.client.cookies,
        }
        body = {"agent_session_id": self._handles["agent_session_id"], "tool_accesses": [grant], "sandbox_access": None}
        self._handles["agent_is_open"] = True
        reply = await self._post("/v1/agent_sessions", body | self.identity, prefixed=False)
        if wire.RESTART_HEADER in reply.headers:
            self._permit.mark_restart()

    async def invoke(self, params: JsonObject) -> JsonObject:
        headers = {wire.ACTIVATION_HEADER: "1", peer.RESOURCES_HEADER: self._session.server.address}
        headers[peer.ATTEMPT_HEADER] = self._attempt
        reply = await self._post(f"{self._sampling}/v1/responses", params, headers)
        response = json_of(reply)
        if not (isinstance(response, dict) and isinstance(response.get("output"), list)):
            raise StepFailed(FailureKind.SERVER_ERROR, f"The reply is no response. {self._client.server.quote(reply)}")
        check_is_an_answer(self._client.server, response)
        return response

    async def close(self) -> None:
        body = {"agent_session_id": self._handles["agent_session_id"], "episode_id": self.identity["episode_id"]}
        closed = json_of(await self._post("/v1/agent_sessions/close", body, prefixed=False))
        if isinstance(closed, dict):
            self._session.client.cookies |= closed.get(COOKIES) or {}
        self._handles["agent_is_open"] = False

    async def close_if_open(self) -> None:
        if self._handles["agent_is_open"]:
            with time_to_close(_CLOSE_SECONDS), suppress(StepFailed):
                await self.close()

    async def _post(
        self, route: str, body: JsonObject, headers: Mapping[str, str] | None = None, *, prefixed: bool = True
    ) -> Reply:
        reply = await self._client.post(route, body, headers, prefixed=prefixed)
        self._handles["agent_cookies"] = self._client.cookies
        if not reply.is_success:
            raise peer.failure_in(self._client.server, reply, FailureKind.SERVER_ERROR, FailureKind.SERVER_ERROR)
        return reply
