"""A model's own chat template, tokenizer and reply parser."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from gym_core import EngineError, SetupError, chat, items
from gym_core.identity import digest
from gym_core.items import Item
from gym_core.strict_json import JsonObject

_log = logging.getLogger(__name__)


class ChatFormat:
    """Wraps a Hugging Face tokenizer. Its methods block."""

    def __init__(self, tokenizer: Any, config: Any) -> None:
        if not tokenizer.chat_template:
            raise SetupError(f"{tokenizer.name_or_path} has no chat template. Choose an instruction-tuned model.")
        self.template_digest = digest(tokenizer.chat_template)[:12]
        self._tokenizer = tokenizer
        self._response_template = _response_template(tokenizer, config)
        self._warned = False

    def prompt_ids(self, messages: list[JsonObject], tools: Sequence[JsonObject]) -> list[int]:
        if tools and self._response_template is None and not self._warned:
            self._warned = True
            _log.warning("%s has no known format for tool calls, so it will make none.", self._tokenizer.name_or_path)
        if not all(isinstance(message["content"], str) for message in messages):
            raise EngineError("This engine takes only text. Use a server that takes images.", retryable=False)
        try:
            text = self._tokenizer.apply_chat_template(
                [_with_parsed_arguments(message) for message in messages],
                tools=[chat.tool_to_chat(tool) for tool in tools] or None,
                add_generation_prompt=True,
                tokenize=False,
            )
            ids: list[int] = self._tokenizer.encode(text, add_special_tokens=False, verbose=False)
        except Exception as error:  # Templates raise whatever they like.
            raise EngineError(f"The chat template refused the conversation: {error}", retryable=False) from None
        return ids

    def parse(self, prompt: Sequence[int], generated: Sequence[int], tools: Sequence[JsonObject]) -> list[Item]:
        if self._response_template:
            with suppress(
                ValueError, KeyError, TypeError
            ):  # A malformed tool call is the model's mistake: it stays text.
                message = self._tokenizer.parse_response(
                    list(generated),
                    self._response_template,
                    prefix=list(prompt),
                    tools=list(map(chat.tool_to_chat, tools)),
                )
                return chat.output_from_message({"reasoning_content": message.get("thinking"), **message})
        text = self._tokenizer.decode(generated, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        return chat.output_from_message({"content": text})


def _with_parsed_arguments(message: JsonObject) -> JsonObject:
    """Templates expect a call's arguments as an object."""
    calls = [
        call | {"function": call["function"] | {"arguments": items.parsed_arguments(call["function"]["arguments"])}}
        for call in message.get("tool_calls", [])
    ]
    return message | {"tool_calls": calls} if calls else message


def _response_template(tokenizer: Any, config: Any) -> Mapping[str, Any] | None:
    template: Mapping[str, Any] | None = getattr(tokenizer, "response_template", None)
    if template is None:
        with suppress(ImportError):  # The table for models that ship none is not in transformers' stable API.
            from transformers.cli.serving.utils import get_response_template

            template = get_response_template(tokenizer, config)
    return template
