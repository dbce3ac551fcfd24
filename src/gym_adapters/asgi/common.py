"""What all four apps have: health, the control routes, refusals, and a lifetime of their own."""

import asyncio
import inspect
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from pathlib import Path
from typing import Any

from attrs import frozen
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from gym_adapters import peer
from gym_adapters.asgi.routing import Routing
from gym_adapters.asgi.wire import (
    PREFIXES,
    Refusal,
    check_token,
    error_response,
    headers_of,
    json_response,
    read_json,
    read_object,
    with_cookie_kept,
)
from gym_adapters.control import telemetry
from gym_adapters.control.client import token_from
from gym_adapters.control.host import ParticipantHost
from gym_core import Failure, GymError, InputError, SetupError
from gym_core.checkpoint.declarations import Kind
from gym_core.checkpoint.messages import CONTROL_PATH, ROUTES, parsed
from gym_core.checkpoint.pauses import PAUSE_PATH, Pause
from gym_core.openapi import description_of
from gym_core.rollout.excuses import NoRoom
from gym_core.rollout.metrics import metrics_of
from gym_core.rollout.outcome import StepFailed
from gym_core.strict_json import JsonObject

PathLike = str | os.PathLike[str]

_HEALTH = ("/", "/health", "/healthz", "/livez", "/readyz")
_REFUSED = (GymError, StepFailed, HTTPException, ClientDisconnect)


def hosting(control_token: str | None, checkpoint_root: PathLike | None, lease_grace: float) -> tuple[str, JsonObject]:
    """The token, and the arguments that every `ParticipantHost` takes."""
    token = token_from(control_token)
    if checkpoint_root is not None and not token:
        raise SetupError("A checkpoint root needs a control token. Set $GYM_CONTROL_TOKEN, or pass control_token=.")
    root = checkpoint_root_of(token, checkpoint_root)
    if root and root.exists() and not root.is_dir():
        raise SetupError(f"The checkpoint root {root} is a file. Name a directory.")
    return token, {"root": root, "requires_ids": bool(token), "lease_grace": lease_grace}


def checkpoint_root_of(token: str, given: PathLike | None) -> Path | None:
    """A server that offers checkpoints can write them: under its working directory, unless a root is given."""
    if given is not None:
        return Path(given).absolute()
    if not token:
        return None
    here = Path.cwd()
    return here / "checkpoints" if here == here.parent else here  # The top of the file system would confine nothing.


def optional_path(path: PathLike | None) -> Path | None:
    return None if path is None else Path(path)


def posts(endpoints: Mapping[str, Any]) -> list[Route]:
    """Each route with and without a rollout's prefix."""
    apps = {path: _Endpoint(each) if inspect.isroutine(each) else each for path, each in endpoints.items()}
    return [Route(p + path, app, methods=["POST"]) for p in PREFIXES for path, app in apps.items()]


@frozen
class _Endpoint:
    """Starlette's own wrapper of a function would handle its errors too, which the app does already."""

    answer: Callable[[Request], Awaitable[Response]]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        response = await self.answer(Request(scope, receive))
        await response(scope, receive, send)


async def aggregate_metrics(request: Request) -> Response:
    results = (await read_object(request)).get("verify_responses")
    if not (isinstance(results, list) and all(isinstance(each, dict) for each in results)):
        raise InputError("verify_responses: must be a list of results.")
    return json_response(metrics_of(results))


async def answer_control(host: ParticipantHost, token: str, route: str, request: Request) -> Response:
    try:
        check_token(request, token)
        if route != "status" and route not in ROUTES:
            raise Refusal(404, "not_found", f"No such control route. There are: status, {', '.join(ROUTES)}.")
        if request.method != (method := "GET" if route == "status" else "POST"):
            raise Refusal(405, "method_not_allowed", f"Send {route} as a {method}.")
        body = await read_json(request) if method == "POST" else None
        return json_response(await host.handle(route, body, headers_of(request)))
    except GymError as error:
        telemetry.count("control_errors_total", error_code=getattr(error, "name", error.code))
        return error_response(error, "POST")


def notices_route(host: ParticipantHost) -> Route:
    async def notices(request: Request) -> Response:
        return json_response({"waiting_for": host.waiting_for.text, "stopped_by": host.stopped_by.text})

    return Route(peer.NOTICES, notices)


class Lifetime:
    """Keeps an app's resources open, whether or not its host runs its lifespan. Starlette does not, if mounted."""

    def __init__(self, opened: Callable[[], AbstractAsyncContextManager[object]]) -> None:
        self._opened = opened
        self._task: asyncio.Task[None] | None = None

    async def ensure_open(self) -> None:
        """Open on first use. If that fails, the next use tries again."""
        if self._task is None or self._task.done():
            self._ready, self._closing = asyncio.Event(), asyncio.Event()
            # A task of its own, since no request lives long enough to own a task group.
            self._task = asyncio.create_task(self._hold())
        task = self._task
        if not self._ready.is_set():
            await self._ready.wait()
        if task.done():
            task.result()

    @asynccontextmanager
    async def lifespan(self, app: object = None) -> AsyncIterator[None]:
        await self.ensure_open()
        try:
            yield
        finally:
            assert self._task
            self._closing.set()
            await self._task

    async def _hold(self) -> None:
        try:
            async with self._opened():
                self._ready.set()
                await self._closing.wait()
        finally:
            self._ready.set()


def server_app(
    routes: list[Route],
    opened: Callable[[], AbstractAsyncContextManager[object]],
    about: Callable[[], JsonObject],
    host: ParticipantHost | None,
    token: str,
    *,
    routes_hint: str,
    cookie: str = "",
    for_model_clients: bool = False,
) -> Starlette:
    """Without a `host` and a `token` there are no control routes."""
    lifetime = Lifetime(opened)

    async def health(request: Request) -> Response:
        response = json_response({"status": "ok"})
        response.headers[peer.OURS_HEADER] = "1"
        return response

    async def describe(request: Request) -> Response:
        return json_response(about() | ({"content": content} if (content := os.environ.get(peer.CONTENT)) else {}))

    async def openapi(request: Request) -> Response:
        return json_response(description_of(Kind(about()["kind"])))

    async def control(request: Request) -> Response:
        assert host
        return await answer_control(host, token, request.path_params["route"], request)

    async def pause(request: Request) -> Response:
        assert host
        check_token(request, token)
        await host.take_pause(parsed(Pause, await read_json(request)))
        return json_response({})

    async def refuse(request: Request, error: Exception) -> Response:
        if isinstance(error, ClientDisconnect):
            return Response(status_code=499)
        if isinstance(error, HTTPException):
            name = "not_found" if error.status_code == 404 else "method_not_allowed"
            error = Refusal(error.status_code, name, f"No such route, or not with {request.method}. {routes_hint}")
        if isinstance(error, NoRoom):
            error = Refusal(429, "no_room", str(error), retry_after=error.retry_after)
        if isinstance(error, StepFailed):
            error = Refusal.of(Failure(error.kind, str(error), terminal=error.terminal))
        assert isinstance(error, GymError)
        response = error_response(error, request.method, for_model_clients=for_model_clients)
        return with_cookie_kept(request, cookie, response) if cookie else response

    def opening(app: ASGIApp) -> ASGIApp:
        with_shortcut, without_shortcut = Routing(routes), Routing([])
        handlers_are_as_built = built.exception_handlers == handlers  # Starlette takes none after this.

        async def opened_app(scope: Scope, receive: Receive, send: Send) -> None:
            if scope["type"] != "http":
                return await app(scope, receive, send)
            # The shortcut would pass by any handler or earlier route that a user has given the app.
            is_as_built = handlers_are_as_built and built.routes[: len(routes)] == routes
            scope, endpoint = (with_shortcut if is_as_built else without_shortcut).routed(scope)
            try:
                await lifetime.ensure_open()
                return await (endpoint or app)(scope, receive, send)
            except _REFUSED as error:
                response = await refuse(Request(scope), error)
            return await response(scope, receive, send)

        return opened_app

    own = [*(Route(path, health) for path in _HEALTH), Route(peer.ABOUT, describe), Route("/openapi.json", openapi)]
    if not for_model_clients:
        routes = [*posts({"/aggregate_metrics": aggregate_metrics}), *routes]
    if host and not for_model_clients:
        own.append(notices_route(host))
    if host and token:
        own.append(Route(CONTROL_PATH + "/{route:path}", control, methods=["GET", "POST"]))
        own.append(Route(PAUSE_PATH, pause, methods=["POST"]))
    handlers: dict[Any, Any] = dict.fromkeys(_REFUSED, refuse)
    built = Starlette(
        routes=[*routes, *own],
        lifespan=lifetime.lifespan,
        exception_handlers=handlers,
        middleware=[Middleware(opening)],
    )
    built.state.host = host
    return built
