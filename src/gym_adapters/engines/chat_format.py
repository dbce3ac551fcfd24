"""A model's own chat template, tokenizer and reply parser."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, Protocol

from gym_adapters.threads import in_thread
from gym_core import EngineError, SetupError, chat, items
from gym_core.items import Item
from gym_core.strict_json import JsonObject

Params = Mapping[str, Any]


class ChatFormat(Protocol):
    template: str
    reads_tool_calls: bool
    stop_ids: Sequence[int]
    """The tokens that end a turn."""

    async def render(self, messages: list[JsonObject], params: Params) -> str:
        """The prompt for the next assistant turn."""

    async def encode(self, text: str, *, is_start: bool) -> list[int]: ...

    async def decode(self, ids: Sequence[int]) -> str:
        """With special tokens spelled out."""

    async def parse(
        self, prompt: Sequence[int], reply: Sequence[int] | str, stopped: bool, params: Params
    ) -> list[Item]:
        """The reply as output items. `stopped` says that its last id is a stop token."""


class TokenizerFormat:
    """By way of a Hugging Face tokenizer. Tool calls and reasoning are read by transformers' response parser."""

    def __init__(self, tokenizer: Any, config: Any = None) -> None:
        if not tokenizer.chat_template:
            raise SetupError(f"{tokenizer.name_or_path} has no chat template. Choose an instruction-tuned model.")
        self.template = str(tokenizer.chat_template)
        self._tokenizer = tokenizer
        self.stop_ids: Sequence[int] = ()
        self._response_template = getattr(tokenizer, "response_template", None) or _known_template(tokenizer, config)
        self.reads_tool_calls = self._response_template is not None

    @classmethod
    def load(cls, name: str, chat_template: str | None = None) -> "TokenizerFormat":
        """Blocks. The text of a `chat_template` replaces the tokenizer's own."""
        try:
            import transformers
        except ImportError:
            raise SetupError(
                "Sending token ids needs the model's tokenizer. Install gym-core with its `tokens` extra "
                '(in a clone: pip install ".[tokens]").'
            ) from None
        try:
            tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        except Exception as error:
            raise SetupError(
                f"Cannot load the tokenizer {name!r}; name it with --tokenizer. {first_line(error)}"
            ) from None
        tokenizer.chat_template = chat_template or tokenizer.chat_template
        with suppress(OSError, ValueError):  # A tokenizer's folder need not hold the model's configuration.
            return cls(tokenizer, transformers.AutoConfig.from_pretrained(name, trust_remote_code=False))
        return cls(tokenizer)

    async def render(self, messages: list[JsonObject], params: Params) -> str:
        # They are the template's variables. As arguments they could also replace the template itself.
        variables = params.get(chat.EXTRA, {}).get("chat_template_kwargs", {})
        if effort := params.get("reasoning", {}).get("effort"):
            variables = {"reasoning_effort": effort, **variables}
        try:
            text: str = await in_thread(
                lambda: self._tokenizer.apply_chat_template(
                    list(map(_with_parsed_arguments, messages)),
                    tools=_chat_tools(params) or None,
                    chat_template=None,
                    add_generation_prompt=True,
                    tokenize=False,
                    **variables,
                )
            )
        except Exception as error:  # Templates raise whatever they like.
            raise EngineError(f"The chat template refused the conversation: {error}", retryable=False) from None
        return text

    async def encode(self, text: str, *, is_start: bool) -> list[int]:
        whole = text.encode(errors="replace").decode()  # Tokenizers refuse half of a surrogate pair.
        ids: list[int] = await in_thread(lambda: self._tokenizer.encode(whole, add_special_tokens=False, verbose=False))
        return ids

    async def decode(self, ids: Sequence[int]) -> str:
        text: str = self._tokenizer.decode(list(ids), clean_up_tokenization_spaces=False)
        return text

    async def parse(
        self, prompt: Sequence[int], reply: Sequence[int] | str, stopped: bool, params: Params
    ) -> list[Item]:
        if self._response_template and reply:
            # A malformed tool call is the model's mistake: it stays text.
            with suppress(ValueError, KeyError, TypeError):
                message = await in_thread(
                    lambda: self._tokenizer.parse_response(
                        reply if isinstance(reply, str) else list(reply),
                        self._response_template,
                        prefix=list(prompt),
                        tools=_chat_tools(params),
                    )
                )
                if not (message.get("tool_calls") and params.get("tool_choice") == "none"):
                    return chat.output_from_message({"reasoning_content": message.get("thinking"), **message})
        if stopped and not isinstance(reply, str):  # An engine may have left the stop token out.
            stopped = not self._tokenizer.decode(list(reply[-1:]), skip_special_tokens=True)
        return await plain_reply(self, reply, stopped)


async def plain_reply(chat_format: ChatFormat, reply: Sequence[int] | str, stopped: bool) -> list[Item]:
    text = reply if isinstance(reply, str) else await chat_format.decode(reply[: len(reply) - stopped])
    return chat.output_from_message({"content": text})


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:300]


def _chat_tools(params: Params) -> list[JsonObject]:
    return [chat.tool_to_chat(tool) for tool in params.get("tools", [])]


def _with_parsed_arguments(message: JsonObject) -> JsonObject:
    """Templates expect a call's arguments as an object."""
    calls = [
        call | {"function": call["function"] | {"arguments": items.parsed_arguments(call["function"]["arguments"])}}
        for call in message.get("tool_calls", [])
    ]
    return message | {"tool_calls": calls} if calls else message


def _known_template(tokenizer: Any, config: Any) -> Any:
    if config is not None:
        with suppress(ImportError):  # The table for models that ship none is not in transformers' stable API.
            from transformers.cli.serving.utils import get_response_template

            return get_response_template(tokenizer, config)
    return None
