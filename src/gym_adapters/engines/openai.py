"""Any server with OpenAI's Chat Completions API. It gives text, not token ids."""

from collections.abc import Mapping, Sequence
from typing import Any

from gym_adapters.engines.base import Engine, messages_of
from gym_adapters.engines.fleet import Fleet
from gym_adapters.engines.refusals import ContextFull, error_in_reply
from gym_adapters.http import json_of
from gym_core import ModelReply, ModelRequest, chat
from gym_core.capture.draft import NO_IDS
from gym_core.errors import ServerFaultError
from gym_core.model_call import Incomplete
from gym_core.strict_json import JsonObject

# Gateways pass on their providers' own reasons.
_GAVE_UP = ("abort", "aborted", "cancelled", "insufficient_system_resource", "timeout")
_AT_LIMIT = ("length", "max_tokens", "max_output_tokens", "model_length", "model_context_window_exceeded")
_FILTERED = ("content_filter", "content_filtered", "sensitive", "safety", "recitation", "refusal", "prohibited_content")


class OpenAIEngine(Engine):
    """`url` is the API's base, such as `http://127.0.0.1:8000/v1`, or several of them.

    `model` may be left out if the server has only one.
    """

    provides = ("modality:image",)  # It passes them on, and a server that takes none refuses the call.

    def __init__(self, url: str | Sequence[str], model: str | None = None, *, api_key: str | None = None) -> None:
        self._fleet = Fleet(url, model, api_key)

    async def open(self) -> Mapping[str, Any]:
        await self._fleet.open()
        return self._fleet.identity

    async def aclose(self) -> None:
        await self._fleet.aclose()

    async def generate(self, request: ModelRequest) -> ModelReply:
        return await complete_chat(self._fleet, request)


async def complete_chat(fleet: Fleet, request: ModelRequest) -> ModelReply:
    request.draft.spoil(NO_IDS)
    return (await chat_completion(fleet, request, {"seed": request.seed % 2**31}))[0]


async def chat_completion(
    fleet: Fleet, request: ModelRequest, more: JsonObject, *, once: bool = False
) -> tuple[ModelReply, JsonObject]:
    """The reply, and the completion as it came. `more` are further fields of the request."""
    messages = messages_of(request, read_only=True)
    body = chat.params_to_chat(request.params) | {"model": fleet.model, "messages": messages} | more
    limit, key = "max_tokens", request.idempotency_key
    if limit in body and fleet.first.url.host == "api.openai.com":  # Its newer models refuse the common name.
        limit = "max_completion_tokens"
        body[limit] = body.pop("max_tokens")
    while True:
        try:
            return await _post(fleet, request.rollout_id, body, key, once)
        except ContextFull:
            # Servers say the same when only the reply's limit does not fit. Without one they use what is left.
            if body.pop(limit, None) is None:
                return ModelReply(model=fleet.model, incomplete="context_length"), {}
            key = key and f"{key}-rest"


async def _post(
    fleet: Fleet, rollout_id: str, body: JsonObject, idempotency_key: str, once: bool
) -> tuple[ModelReply, JsonObject]:
    headers = {"idempotency-key": idempotency_key} if idempotency_key else {}
    server, response = await fleet.call(rollout_id, "/chat/completions", body, headers, once=once)
    try:
        completion = json_of(response)
        if completion.get("error"):
            raise error_in_reply(server, completion["error"])
        choice, usage = completion["choices"][0], completion.get("usage") or {}
        finish = str(choice.get("finish_reason") or "").lower()
        if choice.get("error") or finish in _GAVE_UP or finish.endswith("error"):
            raise error_in_reply(server, choice.get("error") or f"finish_reason {finish!r}")
        reply = ModelReply.from_message(
            {**choice["message"]},
            model=fleet.model,
            input_tokens=int(usage.get("prompt_tokens") or 0),
            output_tokens=int(usage.get("completion_tokens") or 0),
            incomplete=_why_incomplete(finish, choice["message"]),
        )
    except (KeyError, IndexError, TypeError, AttributeError, ValueError):
        raise ServerFaultError(f"The reply is not a chat completion. {server.quote(response)}") from None
    if not reply.output and finish == "length" and not reply.output_tokens:
        raise ContextFull  # This is how NeMo Gym's model server passes on a prompt that does not fit.
    if not reply.output and not finish:
        raise ServerFaultError(f"The reply is blank, and does not say why it ended. {server.quote(response)}")
    return reply, completion


def _why_incomplete(finish: str, message: JsonObject) -> Incomplete | None:
    if finish in _AT_LIMIT:
        return "max_output_tokens"
    return "content_filter" if finish in _FILTERED or message.get("refusal") else None
