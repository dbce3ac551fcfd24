"""Telling a wrong set-up, a full context and a passing fault apart, from what an engine's server answers."""

import re

from gym_adapters.connections import Reply
from gym_adapters.http import Refused, Server, Unreachable, is_transient, json_of
from gym_adapters.peer import STOPS_THE_RUN
from gym_core import EngineError, SetupError, UnavailableError
from gym_core.errors import GatewayError, ServerFaultError, did_you_mean
from gym_core.server_errors import ServerError
from gym_core.strict_json import JsonObject

SHAPE_ERRORS = (KeyError, IndexError, TypeError, AttributeError, ValueError)
"""What reading a reply raises when that has another shape than it should."""

_BUSY = (425, 429, 503, 529)
_AZURE_DEPLOYMENT = re.compile(r".*/openai/deployments/([^/]+)")


class ContextFull(Exception):
    """The prompt does not fit in the model's context window."""


class BadRequest(EngineError):
    """The server will not take the request as it is."""

    def __init__(self, message: str, details: ServerError) -> None:
        super().__init__(message, retryable=False)
        self.details = details


async def find_model(server: Server, wanted: str | None) -> JsonObject:
    """The server's entry for `wanted`, or for its only model. A wrong URL, key or name is a `SetupError`."""
    if deployment := _AZURE_DEPLOYMENT.fullmatch(server.url.path.rstrip("/")):
        return {"id": wanted or deployment[1]}
    models = await _listed(server, "/models", is_needed=wanted is None)
    if not models and not server.address.endswith("/v1") and await _listed(server, "/v1/models", is_needed=False):
        raise SetupError(f"The model URL for this server ends in /v1. Use {server.address}/v1.")
    if wanted is None and len(models) == 1:
        return next(iter(models.values()))
    if wanted is None and not models:
        raise SetupError(f"{server.address}/models lists no model. Check that the URL ends in /v1, or name the model.")
    if not models:
        return {"id": wanted}  # Not every server has a list. The first call will tell.
    for spelling in (wanted, f"{wanted}:latest", f"models/{wanted}"):  # Ollama and Gemini list longer names.
        if spelling in models:
            return models[spelling] | {"id": wanted}
    if wanted and _may_be_unlisted(wanted, models):
        return {"id": wanted}
    offered = server.excerpt(", ".join(models))
    if wanted is None:
        raise SetupError(f"{server.address} serves several models. Name one of: {offered}.")
    raise SetupError(f"{server.address} has no model {wanted!r}. It serves: {offered}.{did_you_mean(wanted, models)}")


def refusal(server: Server, response: Reply) -> Exception:
    """The error that a reply other than 2xx stands for."""
    status = response.status_code
    details = ServerError.in_body(json_of(response) or response.text)
    quoted = server.quote(response)
    if details.is_flagged:
        return _flagged(quoted)
    if status == 402 or details.is_out_of_quota:
        return _out_of_quota(quoted)
    _check_key(server, response)
    for code in details.codes & STOPS_THE_RUN.keys():
        return STOPS_THE_RUN[code](f"{server.address}: {details.message}")
    if status in (404, 405) or response.is_redirect or (status == 400 and details.is_unknown_model):
        if _AZURE_DEPLOYMENT.match(server.url.path):
            return SetupError(f"{quoted}. Check the deployment's name, and that the URL ends in ?api-version=VERSION.")
        return SetupError(f"{quoted}. Check the model's name, and that the URL ends in /v1.")
    if status in (400, 413, 422) and details.is_context_full:
        return ContextFull(details.message)
    if status in (400, 422):
        return BadRequest(quoted, details)
    if status == 429 and details.is_over_any_rate:
        return EngineError(quoted, retryable=False)
    if status in (502, 504) and EngineError.code not in details.codes:  # That code is our model server's verdict.
        return GatewayError(quoted)
    if status in _BUSY:
        return UnavailableError(quoted, retry_after=response.retry_after)
    return ServerFaultError(quoted) if is_transient(status) else EngineError(quoted, retryable=False)


def error_in_reply(server: Server, error: object) -> Exception:
    """What an error stands for that came with status 200, as gateways and streams send it."""
    details = ServerError.in_body({"error": error})
    quoted = f"{server.address} sent an error in place of a reply: {server.excerpt(str(error))}"
    if details.is_context_full:
        return ContextFull(details.message)
    if details.is_flagged:
        return _flagged(quoted)
    if details.is_out_of_quota or "402" in details.codes:
        return _out_of_quota(quoted)
    return UnavailableError(quoted) if details.codes & set(map(str, _BUSY)) else ServerFaultError(quoted)


def no_reply(error: Unreachable) -> EngineError:
    return UnavailableError(str(error)) if isinstance(error, Refused) else ServerFaultError(str(error))


def _out_of_quota(quoted: str) -> SetupError:
    return SetupError(f"The account's quota is used up: {quoted}. No task is lost: top it up, and run again.")


def _flagged(quoted: str) -> EngineError:
    return EngineError(f"The provider's moderation refused this request: {quoted}", retryable=False)


def _may_be_unlisted(wanted: str, models: dict[str, JsonObject]) -> bool:
    """Whether a hosted API may serve this name although its list lacks it. The first call will tell."""
    for name, card in models.items():
        match card:
            case {"capabilities": {"chat_completion": _}}:  # Azure lists its catalogue, and serves deployments.
                return True
        undated = re.sub(r"-[0-9]{8}$", "", name)
        # An alias of a dated model, as Anthropic has, or a variant such as OpenRouter's `:nitro`.
        if wanted in (undated, f"{undated}-latest") or ("/" in name and wanted.startswith(f"{name}:")):
            return True
    return wanted.startswith("@preset/")


async def _listed(server: Server, path: str, *, is_needed: bool) -> dict[str, JsonObject]:
    try:
        response = await server.probe(path)
    except Unreachable as error:
        raise SetupError(f"{error} Check the URL, and that the server is up.") from None
    if is_needed or response.status_code != 403:  # A restricted key may call a model, and not list them.
        _check_key(server, response)
    return cards_in(response)


def cards_in(response: Reply) -> dict[str, JsonObject]:
    """A list of models, by their names."""
    match json_of(response):
        case {"data": list(entries)} if response.is_success:
            return {str(entry["id"]): entry for entry in entries if isinstance(entry, dict) and "id" in entry}
    return {}


def _check_key(server: Server, response: Reply) -> None:
    if response.status_code in (401, 403) or ServerError.in_body(json_of(response)).is_bad_key:
        raise SetupError(
            f"The API key is missing or wrong: {server.quote(response)}. Give this server's key with --model-api-key "
            "or $GYM_MODEL_API_KEY, a judge's with $GYM_JUDGE_API_KEY, or either with api_key= in Python."
        )
