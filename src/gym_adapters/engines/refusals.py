"""Telling a wrong set-up, a full context and a passing fault apart, from what an engine's server answers."""

from gym_adapters.connections import Reply
from gym_adapters.http import Refused, Server, Unreachable, is_transient, json_of
from gym_adapters.runtime.peer import STOPS_THE_RUN
from gym_core import EngineError, SetupError, UnavailableError
from gym_core.errors import GatewayError, ServerFaultError, did_you_mean
from gym_core.server_errors import ServerError
from gym_core.strict_json import JsonObject

_BUSY = (425, 429, 503, 529)


class ContextFull(Exception):
    """The prompt does not fit in the model's context window."""


async def find_model(server: Server, wanted: str | None) -> JsonObject:
    """The server's entry for `wanted`, or for its only model. A wrong URL, key or name is a `SetupError`."""
    models = await _listed(server, "/models")
    if not models and not server.address.endswith("/v1") and await _listed(server, "/v1/models"):
        raise SetupError(f"The model URL for this server ends in /v1. Use {server.address}/v1.")
    if wanted is None and len(models) == 1:
        return next(iter(models.values()))
    if not models:
        if wanted is None:
            raise SetupError(
                f"{server.address}/models lists no model. Check that the URL ends in /v1, or name the model."
            )
        return {"id": wanted}  # Not every server has a list. The first call will tell.
    for spelling in (wanted, f"{wanted}:latest", f"models/{wanted}"):  # Ollama and Gemini list longer names.
        if spelling in models:
            return models[spelling] | {"id": wanted}
    offered = server.excerpt(", ".join(models))
    if wanted is None:
        raise SetupError(f"{server.address} serves several models. Name one of: {offered}.")
    raise SetupError(f"{server.address} has no model {wanted!r}. It serves: {offered}.{did_you_mean(wanted, models)}")


def refusal(server: Server, response: Reply) -> Exception:
    """The error that a reply other than 2xx stands for."""
    status, said = response.status_code, ServerError.in_body(json_of(response) or response.text)
    quoted = server.quote(response)
    if status == 402 or said.is_out_of_quota:
        return _out_of_quota(quoted)
    _check_key(server, response)
    for code in said.codes & STOPS_THE_RUN.keys():
        return STOPS_THE_RUN[code](f"{server.address}: {said.message}")
    if status in (404, 405) or response.is_redirect or (status == 400 and said.is_unknown_model):
        return SetupError(f"{quoted}. Check the model's name, and that the URL ends in /v1.")
    if status in (400, 413, 422) and said.is_context_full:
        return ContextFull(said.message)
    if status == 429 and said.is_over_any_rate:
        return EngineError(quoted, retryable=False)
    if status in (502, 504) and EngineError.code not in said.codes:  # With that code, our own model server has judged.
        return GatewayError(quoted)
    if status in _BUSY:
        return UnavailableError(quoted, retry_after=response.retry_after)
    return ServerFaultError(quoted) if is_transient(status) else EngineError(quoted, retryable=False)


def error_in_reply(server: Server, error: object) -> Exception:
    """What an error stands for that came with status 200, as gateways and streams send it."""
    said = ServerError.in_body({"error": error})
    quoted = f"{server.address} sent an error in place of a reply: {server.excerpt(str(error))}"
    if said.is_context_full:
        return ContextFull(said.message)
    if said.is_out_of_quota or "402" in said.codes:
        return _out_of_quota(quoted)
    return UnavailableError(quoted) if said.codes & set(map(str, _BUSY)) else ServerFaultError(quoted)


def no_reply(error: Unreachable) -> EngineError:
    return UnavailableError(str(error)) if isinstance(error, Refused) else ServerFaultError(str(error))


def _out_of_quota(quoted: str) -> SetupError:
    return SetupError(f"The account's quota is used up: {quoted}. No task is lost: top it up, and run again.")


async def _listed(server: Server, path: str) -> dict[str, JsonObject]:
    try:
        response = await server.probe(path)
    except Unreachable as error:
        raise SetupError(f"{error} Check the model URL, and that the server is up.") from None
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
