"""The model server: an agent that we did not write gets capture and recovery by changing its base URL."""

import json
import math
import os
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import anyio
from attrs import define
from starlette.applications import Starlette
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from gym_adapters.asgi.lifetime import Lifetime
from gym_adapters.asgi.wire import Refusal, check_token, error_body, error_response, json_response, read_json
from gym_adapters.engines.base import Engine
from gym_adapters.runtime.model_service import ModelService
from gym_adapters.tasks import background_tasks
from gym_adapters.tracebacks import describe
from gym_core import EngineError, GymError, InputError
from gym_core.dialects import DIALECTS
from gym_core.dialects.base import Dialect, Event
from gym_core.rollout.task import checked_settings
from gym_core.strict_json import JsonObject

_PREFIXES = ("", "/ng-rollout/{key}", "/ng-rollout/{key}/training-token-capture")
_CONTROL = "/training-token-capture/control/rollouts"
_MOST_KEYS = 4096
_KEEPALIVE_SECONDS = 5.0


def model_app(
    engine: Engine,
    *,
    store: str | os.PathLike[str] | None = None,
    reuse_replies: bool = False,
    run_id: str = "",
    sampling: Mapping[str, Any] | None = None,
    seed: int = 0,
    step_timeout: float = 600.0,
    control_token: str | None = None,
) -> Starlette:
    """Serves `engine` under three APIs, and captures calls under `/ng-rollout/<key>/`. See docs/model-server.md."""
    service = ModelService(
        engine=engine,
        path=None if store is None else Path(store),
        reuse_replies=reuse_replies,
        run_id=run_id,
        sampling=checked_settings(sampling or {}),
        seed=seed,
        step_timeout=step_timeout,
    )
    server = _Server(service, Lifetime(service.opened), control_token or os.environ.get("GYM_CONTROL_TOKEN", ""))
    routes = [Route(path, server.health) for path in ("/", "/health", "/healthz", "/livez", "/readyz")]
    for prefix in _PREFIXES:
        routes += [Route(prefix + path, _Generate(server, each), methods=["POST"]) for path, each in DIALECTS.items()]
        routes.append(Route(f"{prefix}/v1/models", server.models))
    if server.token:
        routes += [
            Route(_CONTROL + "/{key}/rows", server.rows),
            Route(f"{_CONTROL}/retire", partial(server.remove, keep_fences=True), methods=["POST"]),
            Route(f"{_CONTROL}/delete", partial(server.remove, keep_fences=False), methods=["POST"]),
        ]
    handlers: dict[Any, Any] = {GymError: _refuse, 404: _no_such_route, ClientDisconnect: _nobody_listens}
    return Starlette(routes=routes, lifespan=server.lifetime.lifespan, exception_handlers=handlers)


@define
class _Server:
    service: ModelService
    lifetime: Lifetime
    token: str

    async def health(self, request: Request) -> Response:
        await self.lifetime.ensure_open()
        return json_response({"status": "ok"})

    async def models(self, request: Request) -> Response:
        await self.lifetime.ensure_open()
        card = {"id": self.service.model, "object": "model", "created": 0, "owned_by": "gym-core"}
        return json_response({"object": "list", "data": [card]})

    async def rows(self, request: Request) -> Response:
        check_token(request, self.token)
        key, given = request.path_params["key"], request.query_params.get("reward")
        try:
            reward = None if given is None else float(given)
        except ValueError:
            reward = math.nan
        if reward is not None and not math.isfinite(reward):
            raise InputError("reward must be a finite number, or be left out.")
        await self.lifetime.ensure_open()
        rows = await self.service.rows(key, reward)
        if rows is None:
            raise Refusal(404, "unknown_rollout", f"No call was made under {key}. Check the key and its -aN.")
        return json_response({"rows": [row.to_json() for row in rows]})

    async def remove(self, request: Request, *, keep_fences: bool) -> Response:
        check_token(request, self.token)
        match await read_json(request):
            case {"rollout_ids": list(keys), **rest} if not rest and 0 < len(keys) <= _MOST_KEYS:
                await self.lifetime.ensure_open()
                removal = await self.service.remove(keys, keep_fences=keep_fences)
                return json_response({"removed": removal.removed, "absent": removal.absent})
        raise InputError(f'The body must be {{"rollout_ids": [...]}}, with 1 to {_MOST_KEYS} keys.')


@define
class _Generate:
    """A reply is durable before its first byte leaves, so a stream is that reply, replayed after keepalives."""

    server: _Server
    dialect: Dialect

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        body = await read_json(request)
        conversation, params = self.dialect.parse(body)
        await self.server.lifetime.ensure_open()
        stream = _EventStream(send) if body.get("stream") else None
        try:
            response = None
            async with background_tasks() as tasks:
                tasks.start_soon(_cancel_on_disconnect, receive, tasks.cancel_scope)
                if stream:
                    tasks.start_soon(stream.keep_alive)
                response = await self._complete(request.path_params.get("key"), conversation, params)
        except GymError as error:
            if not (stream and stream.has_begun):
                raise
            return await stream.end([("error", error_body(error))])
        if response is None:
            raise ClientDisconnect
        reply = self.dialect.reply(response, params)
        if stream:
            return await stream.end(list(self.dialect.events(reply, body)))
        return await json_response(reply)(scope, receive, send)

    async def _complete(self, key: str | None, conversation: Any, params: JsonObject) -> Any:
        try:
            response = await self.server.service.complete(key, conversation, params)
        except GymError:
            raise
        except Exception as error:
            raise EngineError(f"The engine raised {describe(error)}") from None
        if response.truncated == "context_length" and not response.output:
            detail = "The prompt is too long: it exceeds the model's maximum context length. Shorten the conversation."
            raise Refusal(400, "context_length_exceeded", detail)
        return response


@define
class _EventStream:
    send: Send
    has_begun: bool = False

    async def keep_alive(self) -> None:
        """The status waits for the first of these, so that a quick refusal keeps its own."""
        while True:
            await anyio.sleep(_KEEPALIVE_SECONDS)
            with anyio.CancelScope(shield=True):
                await self._write(b": keepalive\n\n", more=True)

    async def end(self, events: list[Event]) -> None:
        await self._write(b"".join(map(_encoded, events)), more=False)

    async def _write(self, body: bytes, *, more: bool) -> None:
        if not self.has_begun:
            self.has_begun = True
            headers = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]
            await self.send({"type": "http.response.start", "status": 200, "headers": headers})
        await self.send({"type": "http.response.body", "body": body, "more_body": more})


def _encoded(event: Event) -> bytes:
    name, data = event
    # ASCII only: some clients split lines at Unicode's line separators too.
    text = data if isinstance(data, str) else json.dumps(data, separators=(",", ":"))
    return (f"event: {name}\n" if name else "").encode() + f"data: {text}\n\n".encode()


async def _cancel_on_disconnect(receive: Receive, scope: anyio.CancelScope) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    scope.cancel()


async def _refuse(request: Request, error: Exception) -> Response:
    return error_response(request, error)


async def _no_such_route(request: Request, error: Exception) -> Response:
    routes = ", ".join(DIALECTS)
    detail = (
        f"No such route. Calls go to /ng-rollout/KEY and then one of {routes}. Control routes need a control token."
    )
    return error_response(request, Refusal(404, "not_found", detail))


async def _nobody_listens(request: Request, error: Exception) -> Response:
    return Response(status_code=499)
