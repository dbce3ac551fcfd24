"""OpenAI's Chat Completions API."""

from collections.abc import Iterator
from typing import Any

from gym_core import chat
from gym_core.chat import USUAL_VERBOSITY
from gym_core.dialects import token_fields
from gym_core.dialects.base import Dialect, Event
from gym_core.errors import InputError
from gym_core.model_call import Response
from gym_core.strict_json import JsonObject

_SHARED = ("temperature", "top_p", "tools", "parallel_tool_calls")
_NEUTRAL = {
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "repetition_penalty": 1,
    "logit_bias": {},
    "stop": [],
    "verbosity": USUAL_VERBOSITY,
}


class ChatCompletions(Dialect):
    def _parse(self, fields: JsonObject) -> tuple[Any, JsonObject, JsonObject]:
        if fields.pop("n", 1) != 1:
            raise InputError("n: only one choice is served. Send the request several times; each is sampled afresh.")
        messages = list(fields.pop("messages"))
        settings = {name: fields.pop(name) for name in _SHARED if name in fields}
        settings["max_output_tokens"] = fields.pop("max_completion_tokens", fields.pop("max_tokens", None))
        choice = fields.pop("tool_choice", None)
        settings["tool_choice"] = {"type": "function", **choice["function"]} if isinstance(choice, dict) else choice
        if wanted := fields.pop("response_format", None):
            settings["text"] = {"format": {"type": wanted["type"], **wanted.get("json_schema", {})}}
        if effort := fields.pop("reasoning_effort", None):
            settings["reasoning"] = {"effort": effort}
        return messages, settings, {name: value for name, value in fields.items() if value != _NEUTRAL.get(name)}

    def reply(self, response: Response, params: JsonObject) -> JsonObject:
        messages = chat.messages_as_written(response.output)
        message: JsonObject = messages[0] if messages else {"role": "assistant", "content": ""}
        if response.tool_calls:
            message["content"] = message["content"] or None
        message |= token_fields.fields_of(response.output)
        cut_short = {"max_output_tokens": "length", "content_filter": "content_filter"}
        reason = (response["incomplete_details"] or {}).get("reason", "")
        finish = cut_short.get(reason, "tool_calls" if response.tool_calls else "stop")
        usage = response["usage"]
        return {
            "id": response["id"],
            "object": "chat.completion",
            "created": response["created_at"],
            "model": response["model"],
            "choices": [{"index": 0, "message": message, "finish_reason": finish, "logprobs": None}],
            "usage": {
                "prompt_tokens": usage["input_tokens"],
                "completion_tokens": usage["output_tokens"],
                "total_tokens": usage["total_tokens"],
            },
        }

    def events(self, reply: JsonObject, body: JsonObject) -> Iterator[Event]:
        chunk = reply | {"object": "chat.completion.chunk", "usage": None}
        [choice] = reply["choices"]
        delta = dict(choice["message"])
        if "tool_calls" in delta:
            delta["tool_calls"] = [{"index": index, **call} for index, call in enumerate(delta["tool_calls"])]
        yield None, chunk | {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]}
        yield None, chunk | {"choices": [{"index": 0, "delta": {}, "finish_reason": choice["finish_reason"]}]}
        if isinstance(options := body.get("stream_options"), dict) and options.get("include_usage"):
            yield None, chunk | {"choices": [], "usage": reply["usage"]}
        yield None, "[DONE]"
