"""Telling a wrong set-up, a full context and a passing fault apart, from what an engine's server answers."""

import re

from gym_adapters.connections import Reply
from gym_adapters.http import Server, Unreachable, is_transient, json_of
from gym_core import EngineError, SetupError
from gym_core.errors import did_you_mean
from gym_core.strict_json import JsonObject

_CONTEXT_FULL = re.compile(
    r"context[ _](length|size|window)|maximum model length|max_model_len|prompt is too long|too many (input )?tokens"
    r"|maximum allowed length",
    re.IGNORECASE,
)
_NO_SUCH_MODEL = re.compile(r"model_not_found|(invalid|unknown) model|not a valid model", re.IGNORECASE)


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


def is_context_full(message: str) -> bool:
    return _CONTEXT_FULL.search(message) is not None


def refusal(server: Server, response: Reply) -> Exception:
    """The error that a reply other than 2xx stands for."""
    _check_key(server, response)
    status = response.status_code
    if status == 402:
        return SetupError(f"The account cannot pay for the call: {server.quote(response)}")
    if status in (404, 405) or response.is_redirect or (status == 400 and _NO_SUCH_MODEL.search(response.text)):
        return SetupError(f"{server.quote(response)}. Check the model's name, and that the URL ends in /v1.")
    if status in (400, 413, 422) and is_context_full(response.text):
        return ContextFull()
    return EngineError(server.quote(response), retryable=is_transient(status))


async def _listed(server: Server, path: str) -> dict[str, JsonObject]:
    try:
        response = await server.probe(path)
    except Unreachable as error:
        raise SetupError(f"{error} Check the model URL, and that the server is up.") from None
    _check_key(server, response)
    match json_of(response):
        case {"data": list(entries)} if response.is_success:
            return {str(entry["id"]): entry for entry in entries if isinstance(entry, dict) and "id" in entry}
    return {}


def _check_key(server: Server, response: Reply) -> None:
    if response.status_code in (401, 403):
        raise SetupError(f"The API key is missing or wrong: {server.quote(response)}")
