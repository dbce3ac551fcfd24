"""Any server with OpenAI's Chat Completions API. It gives text, not token ids."""

from collections.abc import Mapping
from typing import Any

from gym_adapters.engines.base import Engine
from gym_adapters.engines.served import ContextFull, find_model, refusal
from gym_adapters.http import Server, Unreachable, json_of
from gym_core import EngineError, ModelReply, ModelRequest, chat
from gym_core.model_call import Incomplete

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
        if "max_tokens" in body and self._server.url.host == "api.openai.com":
            body["max_completion_tokens"] = body.pop("max_tokens")  # Its newer models refuse the common name.
        headers = {"idempotency-key": request.idempotency_key} if request.idempotency_key else {}
        try:
            response = await self._server.call("POST", "/chat/completions", body, headers=headers, resend=True)
            if not response.is_success:
                raise refusal(self._server, response)
        except Unreachable as error:
            raise EngineError(str(error)) from None
        except ContextFull:
            return ModelReply(model=self._model or "", incomplete="context_length")
        try:
            return self._reply_from(json_of(response))
        except (KeyError, IndexError, TypeError, AttributeError, ValueError):
            raise EngineError(f"The reply is not a chat completion. {self._server.quote(response)}") from None

    def _reply_from(self, completion: Any) -> ModelReply:
        choice, usage = completion["choices"][0], completion.get("usage") or {}
        message, finish = choice["message"], choice.get("finish_reason")
        if finish in ("abort", "error") or not message.keys() & {"content", "tool_calls", "refusal"}:
            raise ValueError("the server gave up, or said nothing")
        if not isinstance(message.get("content"), str | list | None):
            raise TypeError("content")
        return ModelReply.from_message(
            message,
            model=self._model or "",
            input_tokens=int(usage.get("prompt_tokens") or 0),
            output_tokens=int(usage.get("completion_tokens") or 0),
            incomplete=_INCOMPLETE.get(finish),
        )
