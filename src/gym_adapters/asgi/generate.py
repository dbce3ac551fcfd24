"""A route that answers model calls in one of the three APIs, whole or as a stream."""

import json
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, nullcontext
from typing import NamedTuple

import anyio
from attrs import define, field
from starlette.requests import Request
from starlette.types import Receive, Scope, Send

from gym_adapters.asgi.hang_ups import while_connected
from gym_adapters.asgi.wire import (
    Refusal,
    caller_of,
    error_body,
    headers_of,
    json_response,
    not_json,
    read_body,
    segments_of,
)
from gym_adapters.http import USER_AGENT
from gym_adapters.serving.policy import ModelCall
from gym_adapters.stages import next_stage
from gym_adapters.tasks import background_tasks
from gym_core import Conversation, GymError
from gym_core import Response as ModelResponse
from gym_core.checkpoint.wire import CAPTURED
from gym_core.dialects import token_fields
from gym_core.dialects.base import Dialect, Event, Parsed
from gym_core.dialects.growing import Body, read_after
from gym_core.dialects.token_fields import Carried
from gym_core.strict_json import JsonObject

_MOST_BYTES_KEPT, _BYTES_PER_ENTRY, _BYTES_PER_ITEM = 128 * 2**20, 2048, 600
_KEEPALIVE_SECONDS = 3.0  # httpx gives up on a silent server after 5.
_RETRIES_HEADER = "x-stainless-retry-count"  # OpenAI's and Anthropic's clients send it.

CONTEXT_IS_FULL = "context_length_exceeded"


class _Kept(NamedTuple):
    """Of a key's last request."""

    body: Body | None
    """None if it has token ids, which take much room once parsed."""
    parsed: Parsed
    size: int


@define
class GenerateRoute:
    """A reply is durable before its first byte leaves, so a stream is that reply, replayed after keepalives."""

    complete: Callable[[ModelCall], Awaitable[ModelResponse]]
    dialect: Dialect
    with_token_ids: bool = False
    _latest: dict[str, _Kept] = field(factory=dict)
    """Oldest first. Clients send the whole conversation with every call."""
    _latest_bytes: int = 0

    def _read(self, key: str, text: bytes) -> tuple[JsonObject, Carried | None, Conversation, JsonObject]:
        """The body without any token fields, those fields, and the conversation and settings."""
        earlier_body, earlier, freed = self._latest.pop(key, (None, None, 0))
        self._latest_bytes -= freed
        try:
            body = read_after(earlier_body, text)
        except ValueError as error:
            raise not_json(error) from None
        fields, carried = token_fields.taken_from(body.value) if self.with_token_ids else (body.value, None)
        parsed, params = self.dialect.parse(fields, earlier)
        size = _BYTES_PER_ENTRY + 2 * len(text) + _BYTES_PER_ITEM * len(parsed.conversation)
        self._latest[key] = _Kept(None if carried else body, parsed, size)
        self._latest_bytes += size
        while self._latest_bytes > _MOST_BYTES_KEPT:
            self._latest_bytes -= self._latest.pop(next(iter(self._latest))).size
        return fields, carried, parsed.conversation, params

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await next_stage()
        request = Request(scope, receive)
        text = await read_body(request)
        await next_stage()
        body, carried, conversation, params = self._read(request.path_params.get("key", ""), text)
        del text  # The wait for the reply may be long.
        await next_stage()
        key, wants_capture = headers_of(request).get("idempotency-key"), f"{CAPTURED}/" in scope["path"]
        patient = headers_of(request).get("user-agent") != USER_AGENT
        caller, segments = caller_of(request), segments_of(request)
        retries = _retries_of(request)
        asked = ModelCall(caller, body, conversation, params, key, wants_capture, patient, carried, segments, retries)
        stream = _EventStream(send) if body.get("stream") else None
        try:
            async with stream.kept_alive() if stream else nullcontext():
                response = await while_connected(request, self._complete(asked))
        except GymError as error:
            if not (stream and stream.has_begun):
                raise
            return await stream.end([("error", error_body(error, for_model_clients=True))])
        reply = self.dialect.reply(response, params)
        if stream:
            return await stream.end(list(self.dialect.events(reply, body)))
        await next_stage()
        return await json_response(reply)(scope, receive, send)

    async def _complete(self, asked: ModelCall) -> ModelResponse:
        response = await self.complete(asked)
        # NeMo RL's rollouts often fill the context, and its agents end them only on a blank reply at the limit.
        if response.truncated == "context_length" and not (response.output or self.with_token_ids):
            detail = "The prompt is too long: it exceeds the model's maximum context length. Shorten the conversation."
            raise Refusal(400, CONTEXT_IS_FULL, detail)
        return response


@define
class _EventStream:
    send: Send
    has_begun: bool = False

    @asynccontextmanager
    async def kept_alive(self) -> AsyncIterator[None]:
        async with background_tasks() as tasks:
            tasks.start_soon(self._keep_alive)
            yield

    async def _keep_alive(self) -> None:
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


def _retries_of(request: Request) -> int:
    """It is only a hint, and not ours, so one that cannot be read is no reason to refuse a call."""
    try:
        return int(headers_of(request).get(_RETRIES_HEADER, 0))
    except ValueError:
        return 0


def _encoded(event: Event) -> bytes:
    name, data = event
    # ASCII only: some clients split lines at Unicode's line separators too.
    text = data if isinstance(data, str) else json.dumps(data, separators=(",", ":"))
    return (f"event: {name}\n" if name else "").encode() + f"data: {text}\n\n".encode()
