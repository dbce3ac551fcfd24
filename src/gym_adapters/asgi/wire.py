"""Reading requests and writing refusals, the same way in every app."""

import hmac
from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from gym_adapters.limits import max_bytes, too_large
from gym_core import EngineError, GymError, InputError, RetiredError, SetupError, strict_json
from gym_core.checkpoint.errors import UnauthorizedError
from gym_core.errors import CheckpointError
from gym_core.strict_json import JsonObject


class Refusal(GymError):
    """A refusal that only HTTP has."""

    def __init__(self, status: int, name: str, detail: str) -> None:
        super().__init__(detail)
        self.status, self.name = status, name


def json_response(body: object, status: int = 200) -> Response:
    return Response(strict_json.dumps(body), status, media_type="application/json")


def error_body(error: GymError) -> JsonObject:
    """`message` and `type` are where the OpenAI and Anthropic clients look."""
    code = error.name if isinstance(error, Refusal) else error.code
    return {"type": "error", "error": {"code": code, "detail": str(error), "message": str(error), "type": code}}


def error_response(request: Request, error: Exception) -> Response:
    assert isinstance(error, GymError)
    match error:
        case Refusal():
            status = error.status
        case RetiredError() if request.method == "GET":
            status = 410
        case CheckpointError():
            status = error.status
        case InputError() | EngineError(retryable=False):
            status = 400
        case EngineError() | SetupError():
            status = 502
        case _:
            status = 503
    response = json_response(error_body(error), status)
    if status == 409:  # The official clients would otherwise try again.
        response.headers["x-should-retry"] = "false"
    return response


async def read_json(request: Request) -> Any:
    body, limit = bytearray(), max_bytes()
    async for chunk in request.stream():
        body += chunk
        if len(body) > limit:
            raise Refusal(413, "body_too_large", f"The body is {too_large(limit)}.")
    try:
        return strict_json.loads(bytes(body))
    except ValueError as error:
        raise InputError(f"The body is not valid JSON: {error}.") from None


def check_token(request: Request, token: str) -> None:
    if not hmac.compare_digest(request.headers.get("authorization", "").encode("latin-1"), f"Bearer {token}".encode()):
        raise UnauthorizedError("Send the control token as 'Authorization: Bearer TOKEN'.")
