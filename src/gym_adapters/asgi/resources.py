"""The resources server: a `Resources` class under NeMo Gym's routes."""

import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from attrs import define
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from gym_adapters import peer
from gym_adapters.asgi.common import PathLike, hosting, optional_path, posts, server_app
from gym_adapters.asgi.wire import (
    Refusal,
    caller_of,
    doubted_kills,
    has_header,
    headers_of,
    json_response,
    read_object,
    set_cookie,
)
from gym_adapters.engines.base import Engine
from gym_adapters.environments.local import LocalEnvironment
from gym_adapters.environments.resources import Resources
from gym_adapters.environments.session import PROTOCOL_ROUTES
from gym_adapters.limits import check_positive
from gym_adapters.serving.sessions import SessionCookie, Sessions, cookie_of, saved_state_of
from gym_adapters.stages import next_stage
from gym_core import Entry, InputError, UnauthorizedError, parts, tool_results
from gym_core.backoff import OUTAGE_TIMEOUT
from gym_core.checkpoint import wire
from gym_core.checkpoint.data_plane import ResourcesClose, ResourcesSeed
from gym_core.checkpoint.messages import parsed
from gym_core.rollout.actions import CallTool, Move
from gym_core.rollout.notes import reply_and_notes
from gym_core.rollout.results import with_mask_for_nemo_rl
from gym_core.rollout.task import PARAMS
from gym_core.strict_json import JsonObject


def resources_app(
    resources: type[Resources] | LocalEnvironment,
    *,
    instance: str = "resources",
    control_token: str | None = None,
    checkpoint_root: PathLike | None = None,
    store: PathLike | None = None,
    judges: Mapping[str, Engine] | None = None,
    seed: int = 0,
    step_timeout: float = 600.0,
    outage_timeout: float = OUTAGE_TIMEOUT,
    lease_grace: float = 600.0,
    session_timeout: float = 21600.0,
) -> Starlette:
    """Serves a session of `resources` to each rollout. See docs/serving.md."""
    check_positive(step_timeout=step_timeout, session_timeout=session_timeout)
    # `gym serve --workers` passes the class with its sessions in other processes.
    environment = resources if isinstance(resources, LocalEnvironment) else LocalEnvironment(resources)
    token, hosted = hosting(control_token, checkpoint_root, lease_grace)
    sessions = Sessions(
        environment,
        judges or {},
        instance,
        optional_path(store),
        seed=seed,
        step_timeout=step_timeout,
        outage_timeout=outage_timeout,
        session_timeout=session_timeout,
        **hosted,
    )
    server = _ResourcesRoutes(sessions, f"gym-resources-{instance}", peer.state_key(token))
    endpoints = {
        "/seed_session": server.seed,
        "/verify": server.verify,
        "/close_session": server.close,
        "/{tool}": server.call_tool,  # Routes are tried in order, and this one matches none of those below.
        peer.RESPOND: server.respond,
        peer.RESTORE: server.restore,
        peer.CALL_TOOL: server.call_named_tool,
        peer.JUDGES_HANG: server.judges_hang,
    }
    is_game = environment.style == "game"
    about = {"kind": "resources", "name": environment.name, "tools": environment.tools, "is_game": is_game}
    about["has_tools_by_schema"] = environment.has_tool_hooks or environment.has_mcp
    about["has_state_hooks"] = environment.has_state_hooks
    about |= {key: sorted(getattr(environment.component, key)) for key in ("provides", "needs")}
    reverify_mode = Route("/reverify_mode", lambda _: json_response(environment.mode.reverify_mode))
    routes = [reverify_mode, *posts(endpoints)]
    hint = "POST to /seed_session, to a tool's name and to /verify. Control routes need a control token."
    return server_app(routes, sessions.opened, lambda: about, sessions, token, routes_hint=hint, cookie=server.cookie)


def seed_headers(gate: Any) -> dict[str, str]:
    """What the reply to a session's start says about checkpoints."""
    if not gate.requires_ids:
        return {}
    return {wire.VERIFY_HEADER: gate.verify.value} | ({wire.RESTART_HEADER: "1"} if gate.mode == "restart_only" else {})


@define
class _ResourcesRoutes:
    sessions: Sessions
    cookie: str
    state_key: str

    async def seed(self, request: Request) -> Response:
        body = await read_object(request)
        known: JsonObject = {"seed": _run_seed(request), "idempotency_key": _key(request)}
        known |= {"forked_from": _forked_from(request), "doubted": doubted_kills(request)}
        if "resources_session_id" not in body:
            name = headers_of(request).get(peer.SESSION_HEADER, "")[:200]
            entry = await self.sessions.start(caller_of(request), body, name=name, **known)
            opening, _ = reply_and_notes(entry.value.facts.opening)
            stock: JsonObject = {"observation": opening} if opening else {}
        else:
            typed = parsed(ResourcesSeed, body)
            caller, name = caller_of(request, typed.episode_id), typed.resources_session_id
            entry = await self.sessions.start(caller, typed.task_data, name=name, is_typed=True, **known)
            stock = {"resources_session_id": name, "resources_tools": None, "sandbox_access": None}
        response = self._answer(request, entry, entry.value.facts.opening, partial(json_response, stock))
        response.headers.update(seed_headers(self.sessions.gate))
        return response

    async def restore(self, request: Request) -> Response:
        if not self._may_see_state(request):
            raise UnauthorizedError("Only a runner that has this server's control token can install a state.")
        match await read_object(request):
            case {"row": dict(row), "state": str(saved), **rest} if re.match(r"[0-9]{1,18} ", saved):
                name = headers_of(request).get(peer.SESSION_HEADER, "")[:200]
                entry = await self.sessions.start(
                    caller_of(request),
                    row,
                    name=name,
                    seed=_run_seed(request),
                    forked_from=_forked_from(request),
                    saved=saved,
                    parts=parts.whole_from_json(rest.get("parts", {})),
                )
                response = self._answer(request, entry, None, partial(json_response, {}))
                response.headers.update(seed_headers(self.sessions.gate))
                return response
        raise InputError('The body must be {"row": ..., "state": ...}, with a state that this server gave out.')

    async def call_tool(self, request: Request) -> Response:
        if (name := request.path_params["tool"]) in PROTOCOL_ROUTES:
            raise Refusal(404, "not_found", f"This server has no /{name}. Call a tool by its own name.")
        return await self._call_tool(request, CallTool(name, await read_object(request)))

    async def call_named_tool(self, request: Request) -> Response:
        match await read_object(request):
            case {"name": str(name), "arguments": dict(arguments)}:
                return await self._call_tool(request, CallTool(name, arguments))
        raise InputError('The body must be {"name": ..., "arguments": {...}}.')

    async def _call_tool(self, request: Request, action: CallTool) -> Response:
        entry, output = await self._call(request, action)
        return self._answer(request, entry, output, partial(_as_a_tools_own, output))

    async def respond(self, request: Request) -> Response:
        message = (await read_object(request)).get("message")
        if not (self.sessions.environment.style == "game" and isinstance(message, str)):
            raise InputError('Only a text game takes a move, as {"message": "..."}.')
        entry, move = await self._call(request, Move(message))
        (observation, done), _ = reply_and_notes(move)
        return self._answer(request, entry, move, partial(json_response, {"observation": observation, "done": done}))

    async def verify(self, request: Request) -> Response:
        body, follows = await read_object(request), headers_of(request).get(wire.CLOSE_FOLLOWS_HEADER) == "1"
        cookie = self._cookie_in(request)
        verdict = await self.sessions.verify(
            caller_of(request), cookie, _key(request), body, doubted_kills(request), close_follows=follows
        )
        echoed = {name: body[name] for name in (PARAMS, "response") if name in body}
        is_ours = peer.SEED_HEADER in headers_of(request)
        stock = with_mask_for_nemo_rl(body | {"mask_sample": False} | verdict | echoed)
        response = json_response({"reply": verdict} if is_ours else stock)
        return set_cookie(response, self.cookie, cookie) if cookie else response

    async def judges_hang(self, request: Request) -> Response:
        return json_response(await self.sessions.judges_hang())

    async def close(self, request: Request) -> Response:
        body = parsed(ResourcesClose, await read_object(request))
        await self.sessions.close(
            caller_of(request, body.episode_id), self._cookie_in(request), body.resources_session_id
        )
        return json_response({"resources_session_id": body.resources_session_id})

    async def _call(self, request: Request, action: CallTool | Move) -> tuple[Entry, Any]:
        await next_stage()
        cookie = self._cookie_in(request)
        return await self.sessions.call(caller_of(request), cookie, _key(request), action, doubted_kills(request))

    def _answer(self, request: Request, entry: Entry, reply: Any, stock: Callable[[], Response]) -> Response:
        """`stock` makes the answer for a caller that is not one of ours."""
        if peer.SEED_HEADER in headers_of(request):
            state = saved_state_of(entry) if self._may_see_state(request) else None
            changed = entry.value.facts.changed_parts if state else {}
            response = json_response({"reply": reply, "state": state, "parts": parts.to_json(changed)})
        else:
            response = stock()
        return set_cookie(response, self.cookie, cookie_of(entry))

    def _cookie_in(self, request: Request) -> SessionCookie | None:
        return SessionCookie.read(request.cookies.get(self.cookie))

    def _may_see_state(self, request: Request) -> bool:
        return has_header(request, peer.STATE_KEY_HEADER, self.state_key)


def _as_a_tools_own(output: Any) -> Response:
    text = tool_results.text_of(reply_and_notes(output)[0])
    media_type = "application/json" if text.startswith(("{", "[")) else "text/plain"
    return Response(text.encode(errors="replace"), media_type=media_type)


def _key(request: Request) -> str:
    return headers_of(request).get("idempotency-key", "")[:200]


def _forked_from(request: Request) -> str:
    return headers_of(request).get(peer.FORKED_FROM_HEADER, "")[:200]


def _run_seed(request: Request) -> int | None:
    text = headers_of(request).get(peer.SEED_HEADER)
    if text is not None and not re.fullmatch(r"-?[0-9]{1,100}", text):
        raise InputError(f"The header {peer.SEED_HEADER} must be a whole number.")
    return None if text is None else int(text)
