"""The agent server: an `Agent` under NeMo Gym's routes, in the legacy flow and in the typed one."""

import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote, unquote

from attrs import define
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import Response

from gym_adapters.asgi.common import PathLike, hosting, optional_path, posts, server_app
from gym_adapters.asgi.hang_ups import while_connected
from gym_adapters.asgi.wire import (
    Refusal,
    caller_of,
    headers_of,
    is_cookie,
    json_response,
    read_object,
    segments_of,
    set_cookie,
)
from gym_adapters.engines.base import Engine, checked_engine
from gym_adapters.engines.policy import PolicyEngine
from gym_adapters.environments.local import LocalEnvironment
from gym_adapters.environments.remote import ResourcesServer
from gym_adapters.environments.resources import Resources
from gym_adapters.environments.session import Environment
from gym_adapters.http import Server
from gym_adapters.limits import check_positive
from gym_adapters.peer import ATTEMPT_HEADER, RESOURCES_HEADER
from gym_adapters.runtime.agent import Agent, StockAgent, checked_agent
from gym_adapters.runtime.services import Settings
from gym_adapters.serving.agent_sessions import AgentSession, AgentSessions
from gym_adapters.serving.shards import NoResources, ServerShard
from gym_adapters.serving.typed_flow import COOKIES
from gym_adapters.workers.pool import Pool
from gym_core import Activations, CheckpointError, DeclarationError, InputError, Outcome
from gym_core.backoff import OUTAGE_TIMEOUT
from gym_core.checkpoint import wire
from gym_core.checkpoint.data_plane import AgentClose, AgentSeed, DirectGrant, task_digest
from gym_core.checkpoint.messages import parsed
from gym_core.identity import digest
from gym_core.rollout.job import EnvironmentAttempt
from gym_core.rollout.results import with_mask_for_nemo_rl
from gym_core.rollout.task import PARAMS
from gym_core.strict_json import JsonObject


def agent_app(
    model: Engine | str | ServerShard | Pool,
    resources: type[Resources] | str | None = None,
    *,
    agent: type[Agent] = StockAgent,
    instance: str = "agent",
    control_token: str | None = None,
    checkpoint_root: PathLike | None = None,
    store: PathLike | None = None,
    run_id: str = "",
    judges: Mapping[str, Engine] | None = None,
    seed: int = 0,
    max_steps: int | None = None,
    step_timeout: float = 600.0,
    outage_timeout: float = OUTAGE_TIMEOUT,
    show_tool_errors: bool = False,
    max_attempts: int = 3,
    lease_grace: float = 600.0,
    session_timeout: float = 21600.0,
) -> Starlette:
    """`model` is an engine or a model server's URL, and `resources` a class or a server's URL. See docs/serving.md."""
    check_positive(session_timeout=session_timeout)
    token, hosted = hosting(control_token, checkpoint_root, lease_grace)
    hosted |= {"mode": checked_agent(agent).checkpoint_mode, "session_timeout": session_timeout}
    if isinstance(model, str):
        model = PolicyEngine(model, must_be_gated=checkpoint_root is not None)
    if not isinstance(model, ServerShard | Pool):  # `gym serve` makes these, since each worker loads its own parts.
        limits = {"seed": seed, "max_steps": max_steps, "step_timeout": step_timeout, "max_attempts": max_attempts}
        limits |= {"outage_timeout": outage_timeout, "show_tool_errors": show_tool_errors}
        model = agent_shard(model, resources, control_token, agent=agent, judges=judges or {}, **limits)
    sessions = AgentSessions(instance, model, optional_path(store), run_id, **hosted)
    server = _AgentRoutes(sessions, f"gym-agent-{instance}", resources if isinstance(resources, str) else None)
    endpoints = {
        "/run": server.run,
        "/v1/responses": server.activate,
        "/v1/agent_sessions": server.seed,
        "/v1/agent_sessions/close": server.close,
    }
    hint = f"POST to one of {', '.join(endpoints)}. Control routes need a control token."
    return server_app(
        posts(endpoints),
        sessions.opened,
        lambda: {"kind": "agent", "settings": sessions.settings},
        sessions,
        token,
        routes_hint=hint,
        cookie=server.cookie,
    )


def agent_shard(
    engine: Engine, resources: type[Resources] | str | None, control_token: str | None, **options: Any
) -> ServerShard:
    """`options` are `show_tool_errors` and the other `Settings`."""
    show_tool_errors = options.pop("show_tool_errors")
    settings = Settings(engine=checked_engine(engine), **options)
    environment: Environment
    if isinstance(resources, str):
        environment = ResourcesServer(resources, control_token=control_token, show_tool_errors=show_tool_errors)
        environment.may_be_starting = True
    else:
        environment = NoResources() if resources is None else LocalEnvironment(resources)
        if hasattr(resources, "export_snapshot"):
            raise DeclarationError(f"{environment.name} takes snapshots. Serve it as resources, and give its URL here.")
    return ServerShard(settings, environment, show_tool_errors=show_tool_errors)


@define
class _AgentRoutes:
    sessions: AgentSessions
    cookie: str
    resources_url: str | None

    async def run(self, request: Request) -> Response:
        row = segments_of(request).put_in(await read_object(request))
        caller = caller_of(request, wire.episode_of_row(row))
        outcome = await while_connected(request, self.sessions.run(caller, row, task_digest(row)))
        return json_response(with_mask_for_nemo_rl(_result_of(outcome)))

    async def seed(self, request: Request) -> Response:
        body = parsed(AgentSeed, await read_object(request))
        direct = [grant for grant in body.tool_accesses if isinstance(grant, DirectGrant)]
        if len(direct) > 1 or any(grant.required for grant in body.tool_accesses if grant not in direct):
            raise InputError("tool_accesses: this agent takes one grant, of the kind direct_http. Send just that.")
        url = Server(wire.split_prefix(direct[0].base_url)[1]).address if direct else None
        cookies, headers = (dict(direct[0].cookies), dict(direct[0].headers)) if direct else ({}, {})
        session = AgentSession(digest(body.task_id.model_dump(), url, cookies), url, cookies, headers)
        if self._session_id(request) not in (None, body.agent_session_id):
            raise CheckpointError("The cookie belongs to another session. Seed without it.")
        await self.sessions.seed(caller_of(request, body.episode_id), body.agent_session_id, session)
        response = json_response({"agent_session_id": body.agent_session_id})
        if self.sessions.gate.requires_ids and self.sessions.gate.mode == "restart_only":
            response.headers[wire.RESTART_HEADER] = "1"
        return set_cookie(response, self.cookie, quote(body.agent_session_id, safe=""))

    async def activate(self, request: Request) -> Response:
        row, caller = segments_of(request).put_in({PARAMS: await read_object(request)}), caller_of(request)
        if session_id := self._session_id(request):
            index = Activations.index_from(headers_of(request).get(wire.ACTIVATION_HEADER))
            moved = headers_of(request).get(RESOURCES_HEADER)
            url = Server(moved).address if moved else None
            said = re.fullmatch(r"([0-9a-f]{32})/([0-9]{1,9})", headers_of(request).get(ATTEMPT_HEADER, ""))
            attempt = EnvironmentAttempt(said[1], int(said[2])) if said else None
            result = _result_of(await self.sessions.activate(caller, session_id, index, row, url, attempt))
            cookies = {self.cookie: quote(session_id, safe="")}
        else:
            given = {name: value for name, value in request.cookies.items() if is_cookie(f"{name}={value}")}
            session = AgentSession("", self.resources_url, given, {})
            result = _result_of(await while_connected(request, self.sessions.answer_alone(caller, session, row)))
            cookies = result[COOKIES]
        response = json_response(result["response"])
        for name, value in cookies.items():
            set_cookie(response, name, value)
        return response

    async def close(self, request: Request) -> Response:
        body = parsed(AgentClose, await read_object(request))
        cookies = await self.sessions.close(caller_of(request, body.episode_id), body.agent_session_id)
        return json_response({"agent_session_id": body.agent_session_id, "agent_observations": None, COOKIES: cookies})

    def _session_id(self, request: Request) -> str | None:
        return unquote(request.cookies.get(self.cookie, "")) or None


def _result_of(outcome: Outcome) -> JsonObject:
    if outcome.failure:
        raise Refusal.of(outcome.failure, stage=outcome.failure.stage)
    assert outcome.result
    return outcome.result
