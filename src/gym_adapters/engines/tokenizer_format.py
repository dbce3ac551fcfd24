"""The chat format of a Hugging Face tokenizer."""

import re
from collections.abc import Sequence
from typing import Any

from gym_adapters.engines.chat_format import ChatFormat, Params, chat_tools
from gym_adapters.engines.words import Spellings, Words
from gym_adapters.threads import in_thread
from gym_core import EngineError, SetupError
from gym_core.strict_json import JsonObject
from gym_core.templates.markers import MARKER_SHAPE
from gym_core.templates.probe import Probe

# Up to these, the work holds the event loop for a few milliseconds at most, and a thread would add much to its cost.
_FEW_MESSAGES, _SHORT_TEXT = 32, 8192
_LONGEST_BY_WORDS = 2**16  # That way holds the interpreter lock, and so the event loop, even from a thread.


class TokenizerFormat(ChatFormat):
    def __init__(self, tokenizer: Any, *, is_shared: bool = True) -> None:
        """It tries the template out, which blocks for a moment. A tokenizer that `is_shared` may gain tokens later."""
        if not tokenizer.chat_template:
            raise SetupError(
                f"{tokenizer.name_or_path} has no chat template. Choose an instruction-tuned model, "
                "or give a template with --chat-template."
            )
        self._tokenizer = tokenizer
        self._backend = _backend_of(tokenizer)
        self._words = Words.of(self._backend) if self._backend and not is_shared else None
        self._spellings = Spellings.of(self._backend) if self._backend and not is_shared else None
        template = str(tokenizer.chat_template)
        added = getattr(tokenizer, "added_tokens_decoder", {})
        special = {token.content for token in added.values() if token.special}
        # Other added tokens may be plain words or HTML tags. They are markers if the template writes them.
        used = set(re.findall(MARKER_SHAPE, template))
        ids = {token.content: number for number, token in added.items() if token.special or token.content in used}
        probe = Probe(template, self._try_to_render, ids)
        special |= {marker for marker in ids if not re.fullmatch(r"</?\w+>", marker)}  # Not all are flagged.
        super().__init__(template, probe.profile(), ids, special)
        self.stop_ids = [ids[marker] for marker in self.profile.stops]
        # A model may ship a description of its replies. That parser trims arguments, so ours comes first.
        is_described = not self.reads_tool_calls and getattr(tokenizer, "response_template", None)
        self._uses_own_parser = bool(is_described and probe.is_read_by(self._parse_as_described))
        self.reads_tool_calls |= self._uses_own_parser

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
        return cls(tokenizer, is_shared=False)

    async def decode(self, ids: Sequence[int]) -> str:
        if self._spellings is not None:
            return self._spellings.decode(ids)
        if self._backend:
            return str(self._backend.decode(list(ids), skip_special_tokens=False))
        return str(self._tokenizer.decode(list(ids), clean_up_tokenization_spaces=False))

    async def _render(self, messages: list[JsonObject], tools: list[JsonObject], variables: JsonObject) -> str:
        try:
            if len(messages) <= _FEW_MESSAGES:
                return self._apply_template(messages, tools, True, variables)
            return await in_thread(self._apply_template, messages, tools, True, variables)
        except Exception as error:  # Templates raise whatever they like.
            raise EngineError(f"The chat template refused the conversation: {error}", retryable=False) from None

    async def _encode(self, text: str, is_start: bool) -> list[int]:
        return self._ids_of(text) if len(text) <= _SHORT_TEXT else await in_thread(self._ids_of, text)

    def _ids_of(self, text: str) -> list[int]:
        if self._words and text.isascii() and len(text) <= _LONGEST_BY_WORDS:
            return self._words.encode(text)
        backend = self._backend
        # A trainer that shares the tokenizer leaves the settings of its own last call there.
        if backend and not (backend.truncation or backend.padding or backend.encode_special_tokens):
            return list(backend.encode_batch_fast([text], add_special_tokens=False)[0].ids)
        return list(self._tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def is_stop(self, token: int) -> bool:
        return token in self.stop_ids or not self._tokenizer.decode([token], skip_special_tokens=True)

    async def _message_in(self, text: str, prompt: Sequence[int], params: Params) -> JsonObject:
        if self._uses_own_parser and text:
            message = await in_thread(self._parse_as_described, text, list(prompt), chat_tools(params))
            if message and not (message.get("tool_calls") and params.get("tool_choice") == "none"):
                return {"reasoning_content": message.get("thinking"), **message}
        return await super()._message_in(text, prompt, params)

    def _parse_as_described(self, text: str, prompt: str | list[int], tools: list[JsonObject]) -> JsonObject:
        try:
            message: JsonObject = self._tokenizer.parse_response(
                text, self._tokenizer.response_template, prefix=prompt, tools=tools
            )
        except (ValueError, KeyError, TypeError):  # A malformed tool call stays text.
            return {}
        return message

    def _try_to_render(self, messages: list[JsonObject], tools: list[JsonObject], opens_turn: bool) -> str | None:
        try:
            return self._apply_template(messages, tools, opens_turn, {})
        except Exception:
            return None

    def _apply_template(
        self, messages: list[JsonObject], tools: list[JsonObject], opens_turn: bool, variables: JsonObject
    ) -> str:
        # Naming `chat_template` keeps a variable of that name from replacing the template itself.
        text: str = self._tokenizer.apply_chat_template(
            messages,
            tools=tools or None,
            chat_template=None,
            add_generation_prompt=opens_turn,
            tokenize=False,
            **variables,
        )
        return text


def _backend_of(tokenizer: Any) -> Any:
    """The Rust tokenizer within, if transformers only passes calls on to it. Its wrapping adds half to their cost."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if not hasattr(backend, "encode_batch_fast") or getattr(tokenizer, "split_special_tokens", False):
        return None
    methods = (getattr(tokenizer, name, None) for name in ("encode", "_encode_plus", "decode", "_decode"))
    is_stock = all(getattr(each, "__module__", "").startswith("transformers.tokenization_utils") for each in methods)
    return backend if is_stock else None


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:300]
