"""The typed flow as two runners. An environment's seeds and scores; an agent's plays on the session it is granted."""

import uuid
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import anyio
from attrs import asdict

from gym_adapters import peer
from gym_adapters.connections import Reply
from gym_adapters.control.client import takes_checkpoints
from gym_adapters.environments.http_session import RemoteSession
from gym_adapters.environments.remote import ResourcesServer
from gym_adapters.environments.session import SessionStep, Snapshot
from gym_adapters.environments.tools import error_output
from gym_adapters.http import Server, json_of
from gym_adapters.peer import RolloutClient
from gym_adapters.runtime.attempt import AttemptRun
from gym_adapters.runtime.runner import Runner
from gym_adapters.runtime.steps import Steps
from gym_adapters.waits import Waits
from gym_core import Conversation, FailureKind, Response, StepType
from gym_core.answers import with_reasoning_apart
from gym_core.checkpoint import wire
from gym_core.model_call import is_blank_at_limit
from gym_core.rollout import extras
from gym_core.rollout.job import Job
from gym_core.rollout.outcome import StepFailed
from gym_core.rollout.seeds import Seeds
from gym_core.rollout.step import StepKind
from gym_core.rollout.task import Task
from gym_core.rollout.transcript import NEVER_FITTED
from gym_core.strict_json import JsonObject

COOKIES = "resources_cookies"

_CLOSE_SECONDS = 2.0


class GrantedResources(ResourcesServer):
    def session(self, job: Job, task: Task, seeds: Seeds) -> "GrantedSession":
        return GrantedSession(self, job, task, seeds)


class GrantedSession(RemoteSession):
    """Its "verdict" is the cookies that the environment needs to go on."""

    carries_state = False

    def __init__(self, resources: ResourcesServer, job: Job, task: Task, seeds: Seeds) -> None:
        super().__init__(resources, job, task, seeds)
        assert job.grant
        self._grant = job.grant
        self._line.cookies, self._line.headers = dict(job.grant.cookies), job.grant.headers | self._line.headers

    @property
    def verify_step_type(self) -> StepType:
        return StepType.REPLAY

    async def seed(self, step: SessionStep) -> None:
        if not self._grant.is_untouched:
            raise StepFailed(FailureKind.SESSION_LOST, "This activation cannot go on from its session's state.")

    async def call_tool(self, step: SessionStep, name: str, arguments: JsonObject) -> str:
        if self._grant.url is None:
            return error_output(f"Unknown tool {name!r}.")
        return await super().call_tool(step, name, arguments)

    async def verify(self, step: SessionStep, response: Response) -> JsonObject:
        return {"reward": 0.0, COOKIES: self._line.cookies}

    async def snapshot(self, checkpoint_id: str, running: StepType | None) -> Snapshot:
        """Also during a step: our server answers its repeat from the saved reply, and with another it is a restart."""
        return self._reference()

    async def close(self) -> None:
        return


class DelegatedResources(ResourcesServer):
    """A resources server, and the agent server that plays on its sessions."""

    def __init__(self, resources_url: str, agent_url: str, *, closes_with_agent: bool) -> None:
        super().__init__(resources_url, control_token="")
        self.agent = Server(agent_url, use_proxy=False)
        self.agent_takes_checkpoints = False
        # Prepared in the agent's own stage, it must not wait for a close that the agent is holding back.
        self.close_step_type = StepType.REPLAY if closes_with_agent else StepType.WAIT

    def session(self, job: Job, task: Task, seeds: Seeds) -> "DelegatedSession":
        return DelegatedSession(self, job, task, seeds)

    async def open(self, *, patient: bool = True, watched: bool = True) -> Mapping[str, Any]:
        self._stack.push_async_callback(self.agent.aclose)
        if await peer.about(self.agent, "agent", patient=patient):
            self.ours.append(self.agent)
        self.agent_takes_checkpoints = await takes_checkpoints(self.agent.address)
        return await super().open(patient=patient, watched=watched)

    def wait_out_outages(self, waits: Waits) -> None:
        super().wait_out_outages(waits)
        self.agent.waits = waits


class DelegatedSession(RemoteSession):
    carries_state = False

    def __init__(self, resources: DelegatedResources, job: Job, task: Task, seeds: Seeds) -> None:
        super().__init__(resources, job, task, seeds)
        self._agent = RolloutClient(resources.agent, self._line.caller)
        self.close_step_type = resources.close_step_type
        self._can_refer = resources.agent_takes_checkpoints
        self._task_id = task.row.get("_ng_task_id") or {"taskset": "default", "task_id": job.rollout_id}
        self._handles |= {"session_id": uuid.uuid4().hex, "agent_session_id": uuid.uuid4().hex, "agent_is_open": False}

    @property
    def is_restart(self) -> bool:
        return super().is_restart or bool(self._handles.get("agent_is_restart"))

    async def seed(self, step: SessionStep) -> str | None:
        body = {"resources_session_id": self._handles["session_id"], "task_data": self._task.fields}
        return await self._start("/seed_session", body | self._identity(), step)

    async def seed_agent(self, step: SessionStep) -> None:
        prefix = self._line.caller.prefix if self._resources.wants_prefix else ""
        grant = {"kind": "direct_http", "name": "resources.direct_http", "required": True, "headers": {}}
        grant |= {"base_url": f"{self._server.address}{prefix}/", "cookies": self._line.cookies}
        body = {"agent_session_id": self._handles["agent_session_id"], "tool_accesses": [grant], "sandbox_access": None}
        self._handles["agent_is_open"] = True
        response = await self._ask_agent("/v1/agent_sessions", body | self._identity(), prefixed=False)
        self._handles["agent_is_restart"] = wire.RESTART_HEADER in response.headers

    async def invoke_agent(self, step: SessionStep, params: JsonObject) -> JsonObject:
        headers = {wire.ACTIVATION_HEADER: "1", peer.RESOURCES_HEADER: self._server.address}
        response = await self._ask_agent("/v1/responses", params, headers)
        if not (isinstance(reply := json_of(response), dict) and isinstance(reply.get("output"), list)):
            raise StepFailed(
                FailureKind.SERVER_ERROR, f"The reply is no response. {self._agent.server.quote(response)}"
            )
        if reply.get("status") == "failed":
            raise StepFailed(FailureKind.MODEL_ERROR, f"{self._agent.server.address} gave up: {reply.get('error')}")
        if is_blank_at_limit(reply):
            raise StepFailed(FailureKind.PROMPT_TOO_LONG, NEVER_FITTED)
        return reply

    async def close_agent(self, step: SessionStep | None) -> None:
        body = {"agent_session_id": self._handles["agent_session_id"], "episode_id": asdict(self._episode)}
        closed = json_of(await self._ask_agent("/v1/agent_sessions/close", body, prefixed=False))
        self._line.cookies |= (closed.get(COOKIES) if isinstance(closed, dict) else None) or {}
        self._handles["agent_is_open"] = False

    async def snapshot(self, checkpoint_id: str, running: StepType | None) -> Snapshot | None:
        """Also during a step: closing twice is harmless, and our server saves the state from before a verify."""
        self._handles["agent_cookies"] = self._agent.cookies
        return self._reference() if self._can_refer and wire.can_be_continued(self._handles["seed_headers"]) else None

    async def restore(self, state: bytes) -> None:
        await super().restore(state)
        self._agent.cookies = self._handles["agent_cookies"]

    async def close(self) -> None:
        if self._handles["agent_is_open"]:
            with anyio.move_on_after(_CLOSE_SECONDS), suppress(StepFailed):
                await self.close_agent(None)
        await super().close()

    def _identity(self) -> JsonObject:
        return {"episode_id": asdict(self._episode), "task_id": self._task_id}

    async def _ask_agent(
        self, route: str, body: JsonObject, headers: Mapping[str, str] | None = None, *, prefixed: bool = True
    ) -> Reply:
        response = await self._agent.post(route, body, headers, prefixed=prefixed)
        if not response.is_success:
            raise peer.failure_in(self._agent.server, response, FailureKind.SERVER_ERROR, FailureKind.SERVER_ERROR)
        return response


class DelegatingRunner(Runner):
    """The agent changes the session, so its part is made of session steps, and recovers by the same rule."""

    async def _play(self, run: AttemptRun, steps: Steps) -> Response | None:
        session = run.session
        assert isinstance(session, DelegatedSession)
        opening = Conversation(await run.seed() or ())
        params = {"input": [*run.task.input, *opening], **extras.portable(run.params)}
        await run.session_step(StepKind.TOOL, "seed", session.seed_agent, step_type=StepType.REPLAY)
        response = await run.session_step(
            StepKind.TOOL, "invoke_agent", session.invoke_agent, params, step_type=StepType.REPLAY
        )
        await run.session_step(StepKind.TOOL, "close_agent", session.close_agent, step_type=session.close_step_type)
        return Response(response | {"output": [*opening, *with_reasoning_apart(response["output"])]})
