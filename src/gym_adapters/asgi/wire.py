"""Reading requests and writing refusals, the same way in every app."""

import hmac
import math
import zlib
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from gym_adapters.asgi.routing import SEGMENTS
from gym_adapters.limits import max_bytes, too_large, too_many_values
from gym_core import (
    Caller,
    CheckpointError,
    EngineError,
    EpisodeId,
    Failure,
    FailureKind,
    GymError,
    InputError,
    RetiredError,
    SetupError,
    UnauthorizedError,
    strict_json,
)
from gym_core.checkpoint.messages import WireEpisodeId
from gym_core.checkpoint.segments import NO_SEGMENTS, Segments
from gym_core.checkpoint.wire import CAPTURED
from gym_core.rollout import kills
from gym_core.strict_json import JsonObject

PREFIXES = ("/ng-rollout/{key}", "/ng-rollout/{key}" + CAPTURED, "")  # Routes are tried in order.

_GZIP = 16 + zlib.MAX_WBITS
_HEADERS = "gym_core.headers"


class Refusal(GymError):
    """A refusal that only HTTP has."""

    def __init__(self, status: int, name: str, detail: str, **more: Any) -> None:
        super().__init__(detail)
        self.status, self.name, self.more = status, name, more

    @classmethod
    def of(cls, failure: Failure, **more: Any) -> "Refusal":
        status = 409 if failure.kind is FailureKind.SESSION_LOST else 422 if failure.terminal else 502
        return cls(status, failure.kind.value, failure.message, terminal=failure.terminal, **more)


def json_response(body: object, status: int = 200) -> Response:
    return Response(strict_json.dumps(body), status, media_type="application/json")


def error_body(error: GymError, *, for_model_clients: bool = False) -> JsonObject:
    code, more = (error.name, error.more) if isinstance(error, Refusal) else (error.code, {})
    said = {"code": code, "detail": str(error), **more}
    if for_model_clients:  # Where the clients of OpenAI, Anthropic and NeMo Gym's ledger look.
        return {"type": "error", "error": said | {"message": str(error), "type": code}, "detail": str(error)}
    return {"error": said}


def error_response(error: GymError, method: str, *, for_model_clients: bool = False) -> Response:
    match error:
        case Refusal():
            status = error.status
        case RetiredError() if method == "GET":
            status = 410
        case CheckpointError():
            status = error.status
        case InputError() | EngineError(retryable=False):
            status = 400 if for_model_clients else 422
        case EngineError() | SetupError():
            status = 502
        case _:
            status = 503
    response = json_response(error_body(error, for_model_clients=for_model_clients), status)
    if isinstance(error, Refusal) and error.more.get("retry_after"):
        response.headers["retry-after"] = str(math.ceil(error.more["retry_after"]))
    if status == 409:  # The official clients would otherwise try again.
        response.headers["x-should-retry"] = "false"
    return response


def headers_of(request: Request) -> dict[str, str]:
    """By their names in lower case. `request.headers` goes through all of them for each one that is asked for."""
    headers: dict[str, str] | None = vars(request).get(_HEADERS)
    if headers is None:
        pairs = reversed(list(request.scope["headers"]))  # Of two with one name, the first counts.
        headers = {name.decode("latin-1"): value.decode("latin-1") for name, value in pairs}
        vars(request)[_HEADERS] = headers  # Not in its scope, whose headers a later middleware may change.
    return headers


async def read_json(request: Request) -> Any:
    content = await read_body(request)
    try:
        return strict_json.loads(content)
    except ValueError as error:
        raise not_json(error) from None


def not_json(error: ValueError) -> InputError:
    return InputError(f"The body is not valid JSON: {error}.")


async def read_body(request: Request) -> bytes:
    """Within the limits for JSON."""
    body, limit = bytearray(), max_bytes()
    encoding = headers_of(request).get("content-encoding", "identity").strip().lower()
    if encoding not in ("identity", "gzip"):
        raise Refusal(
            415, "unsupported_encoding", f"The body is encoded as {encoding!r:.40}. Send it plain or as gzip."
        )
    has_more = True
    while has_more:
        message = await request.receive()
        if message["type"] == "http.disconnect":
            raise ClientDisconnect
        body += message.get("body", b"")
        has_more = message.get("more_body", False)
        if len(body) > limit:
            raise Refusal(413, "body_too_large", f"The body is {too_large(limit)}.")
    content = _unzipped(body, limit) if encoding == "gzip" else bytes(body)
    del body  # The check may copy it twice more.
    if cause := too_many_values(content, limit):
        raise Refusal(413, "body_too_large", f"The body is {cause}.")
    return content


def _unzipped(body: bytearray, limit: int) -> bytes:
    """It stops at the limit, since a small body can stand for gigabytes."""
    stream = zlib.decompressobj(wbits=_GZIP)
    try:
        content = stream.decompress(body, limit + 1)
    except zlib.error as error:
        raise InputError(f"The body is not valid gzip ({error}). Check its Content-Encoding.") from None
    if len(content) > limit:
        raise Refusal(413, "body_too_large", f"Decompressed, the body is {too_large(limit)}.")
    if not stream.eof or stream.unused_data:
        raise InputError("The body's gzip stream is cut short, or more follows it. Send one whole stream.")
    return content


async def read_object(request: Request) -> JsonObject:
    if not isinstance(body := await read_json(request), dict):
        raise InputError("The body must be a JSON object.")
    return body


def segments_of(request: Request) -> Segments:
    segments: Segments = request.scope.get(SEGMENTS, NO_SEGMENTS)
    return segments


def caller_of(request: Request, named: EpisodeId | WireEpisodeId | None = None) -> Caller:
    """By the path's prefix, or by the episode that the body has `named`."""
    key = request.path_params.get("key")
    if named and key not in (None, named.capture_key):
        raise InputError(f"The path names {key:.200}, and the body {named.capture_key}. Make them the same.")
    return Caller.of(named.capture_key if named else key, headers_of(request))


def doubted_kills(request: Request) -> tuple[kills.Kill, ...]:
    return kills.doubted_by(headers_of(request).get(kills.HEADER))


def check_token(request: Request, *tokens: str) -> None:
    if not any(has_header(request, "authorization", f"Bearer {token}") for token in tokens if token):
        raise UnauthorizedError(
            "The control token is missing, or is not this server's. Send the $GYM_CONTROL_TOKEN that it was started "
            "with, as 'Authorization: Bearer TOKEN'."
        )


def has_header(request: Request, name: str, secret: str) -> bool:
    return bool(secret) and hmac.compare_digest(headers_of(request).get(name, "").encode("latin-1"), secret.encode())


def set_cookie(response: Response, name: str, value: object) -> Response:
    """It has no expiry and no signature, so that it outlives a restart and a long stay in a checkpoint."""
    if is_cookie(pair := f"{name}={value}"):
        response.raw_headers.append((b"set-cookie", f"{pair}; Path=/; HttpOnly; SameSite=lax".encode()))
    return response


def is_cookie(pair: str) -> bool:
    return pair.isascii() and pair.isprintable() and ";" not in pair and pair[0] != " "


def with_cookie_kept(request: Request, name: str, response: Response) -> Response:
    """Callers replace their cookies with those of each reply, so a refusal must not cost them their session."""
    return set_cookie(response, name, request.cookies[name]) if name in request.cookies else response
