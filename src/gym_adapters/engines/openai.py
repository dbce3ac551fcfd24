"""Any server with OpenAI's Chat Completions API. It gives text, not token ids."""

from collections.abc import Mapping
from typing import Any

import httpx

from gym_adapters.engines.base import Engine
from gym_adapters.engines.served import ContextFull, find_model, refusal
from gym_adapters.http import Server, Unreachable, json_of
from gym_core import EngineError, ModelReply, ModelRequest, chat
from gym_core.model_call import Incomplete
from gym_core.strict_json import JsonObject

_INCOMPLETE: dict[str, Incomplete] = {"length": "max_output_tokens", "content_filter": "content_filter"}


class OpenAIEngine(Engine):
    """`url` is the API's base, such as `http://127.0.0.1:8000/v1`. `model` may be left out if it serves only one."""

    def __init__(self, url: str, model: str | None = None, *, api_key: str | None = None) -> None:
        self._server = Server(url, api_key=api_key)
        self._model = model

    async def open(self) -> Mapping[str, Any]:
        self._model = (await find_model(self._server, self._model))["id"]
        return {"model": self._model}

    async def aclose(self) -> None:
        await self._server.aclose()

    async def generate(self, request: ModelRequest) -> ModelReply:
        try:
            body = {"model": self._model, "messages": request.messages, "seed": request.seed % 2**31}
        except ValueError as error:
            raise EngineError(f"The conversation cannot be sent: {error}.", retryable=False) from None
        body |= chat.params_to_chat(request.params)
        limit = "max_tokens"
        if limit in body and self._server.url.host == "api.openai.com":  # Its newer models refuse the common name.
            limit = "max_completion_tokens"
            body[limit] = body.pop("max_tokens")
        try:
            try:
                response = await self._post(body, request.idempotency_key)
            except ContextFull:
                if body.pop(limit, None) is None:
                    raise
                # Servers say the same when only the reply's limit does not fit. Without one they use what is left.
                response = await self._post(body, request.idempotency_key and f"{request.idempotency_key}-rest")
        except Unreachable as error:
            raise EngineError(str(error)) from None
        except ContextFull:
            return ModelReply(model=self._model or "", incomplete="context_length")
        try:
            return self._reply_from(json_of(response))
        except (KeyError, IndexError, TypeError, AttributeError, ValueError):
            raise EngineError(f"The reply is not a chat completion. {self._server.quote(response)}") from None

    async def _post(self, body: JsonObject, idempotency_key: str) -> httpx.Response:
        headers = {"idempotency-key": idempotency_key} if idempotency_key else {}
        response = await self._server.call("POST", "/chat/completions", body, headers=headers, resend=True)
        if not response.is_success:
            raise refusal(self._server, response)
        return response

    def _reply_from(self, completion: Any) -> ModelReply:
        choice, usage = completion["choices"][0], completion.get("usage") or {}
        message, finish = choice["message"], choice.get("finish_reason")
        if finish in ("abort", "error"):
            raise EngineError(f"{self._server.address} gave up on the call, with finish_reason {finish!r}.")
        if not isinstance(message, dict):
            raise TypeError(message)
        return ModelReply.from_message(
            message,
            model=self._model or "",
            input_tokens=int(usage.get("prompt_tokens") or 0),
            output_tokens=int(usage.get("completion_tokens") or 0),
            incomplete=_INCOMPLETE.get(finish),
        )
