"""What the token engines behind a URL share."""

from abc import abstractmethod
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from typing import Any

from gym_adapters.engines.chat_format import ChatFormat
from gym_adapters.engines.fleet import Fleet
from gym_adapters.engines.openai import complete_chat
from gym_adapters.engines.refusals import error_in_reply
from gym_adapters.engines.tokenizer_format import TokenizerFormat
from gym_adapters.engines.tokens import Chunk, Sampling, TokenEngine
from gym_adapters.http import events_of
from gym_adapters.threads import in_thread
from gym_core import EngineError, ModelReply, ModelRequest, Span, chat
from gym_core.capture.call import Scale, Version
from gym_core.identity import derive_seed
from gym_core.strict_json import JsonObject

SAMPLERS = ("top_k", "min_p", "presence_penalty", "frequency_penalty")
"""Settings that all three servers spell alike."""

GARBAGE = (KeyError, IndexError, TypeError, AttributeError, ValueError)


class ServedEngine(TokenEngine):
    """`url` is the server's OpenAI-style base (`.../v1`), or several. `tokenizer` is a Hub name or a folder."""

    _extras = (*TokenEngine._extras, *SAMPLERS)
    _can_constrain = True

    def __init__(
        self,
        url: str | Sequence[str],
        model: str | None = None,
        *,
        api_key: str | None = None,
        tokenizer: str | None = None,
        chat_template: str | None = None,
        logprob_scale: Scale | None = None,
    ) -> None:
        super().__init__()
        self.weight_version: Version = None
        """The version for tokens that the server itself has not labelled."""
        self.logprob_scale = logprob_scale or self.logprob_scale
        self._fleet = Fleet(url, model, api_key)
        self._tokenizer, self._chat_template = tokenizer, chat_template

    async def open(self) -> Mapping[str, Any]:
        await self._fleet.open()
        self._model = self._fleet.model
        self._context_length = self._fleet.card.get("max_model_len")
        self._format = await (self._load_format(self._tokenizer) if self._tokenizer else self._find_format())
        return {**await super().open(), **self._fleet.identity}

    async def aclose(self) -> None:
        await self._fleet.aclose()

    @abstractmethod
    async def _find_format(self) -> ChatFormat: ...

    async def _load_format(self, tokenizer: str) -> ChatFormat:
        return await in_thread(TokenizerFormat.load, tokenizer, self._chat_template)

    def _obstacle(self, messages: list[JsonObject], params: Mapping[str, Any]) -> str | None:
        if params.get("tools") and not self._format.reads_tool_calls and "tools" in self._format.template:
            return "tools, for a model whose tool calls only the server can read"
        return super()._obstacle(messages, params)

    async def _generate_without_ids(self, request: ModelRequest, obstacle: str) -> ModelReply:
        request.draft.spoil(f"the request had {obstacle}, so it went through the server's chat route")
        return await complete_chat(self._fleet, request)

    def _version_since(self, at_start: Version) -> Version:
        """A token that arrives after a change may have been sampled before it, so its version is unknown."""
        return at_start if self.weight_version == at_start else None

    async def _stream(
        self, sampling: Sampling, path: str, body: JsonObject, read: Callable[[Any], Chunk | None]
    ) -> AsyncGenerator[Chunk, None]:
        async with self._fleet.stream(sampling.request.rollout_id, path, body) as (server, response):
            async for event in events_of(server, response):
                if isinstance(event, dict) and event.get("error"):
                    raise error_in_reply(server, event["error"])
                try:
                    chunk = read(event)
                except GARBAGE:
                    raise EngineError(
                        f"{server.address} sent a chunk of no known shape: {server.excerpt(str(event))}"
                    ) from None
                if chunk:
                    yield chunk


def common_settings(sampling: Sampling) -> JsonObject:
    """Sampling from the whole distribution unless asked otherwise: servers' own defaults would cut its tail."""
    extra = sampling.request.params.get(chat.EXTRA, {})
    asked = {name: value for name, value in extra.items() if name not in TokenEngine._extras}
    return {"temperature": sampling.temperature, "top_p": sampling.top_p, "top_k": -1, "min_p": 0.0} | asked


def seed_at(sampling: Sampling, position: int) -> int:
    """A continuation must not draw again the numbers that its prefix drew."""
    return derive_seed(sampling.seed, position) % 2**31


def json_schema_of(sampling: Sampling) -> JsonObject | None:
    wanted = sampling.request.params.get("text", {}).get("format") or {}
    return None if wanted.get("type") in (None, "text") else wanted.get("schema") or {"type": "object"}


def version_from(label: Any) -> Version:
    """Servers keep versions as strings, and call an unset one "default"."""
    if label in (None, "default"):
        return None
    return int(label) if str(label).isascii() and str(label).isdigit() and str(int(label)) == str(label) else str(label)


def spans_from(reported: Any, otherwise: Version) -> list[Span]:
    labelled = ((span, version_from(span["version"])) for span in reported or [])
    return [
        Span(int(span["start"]), int(span["end"]), otherwise if label is None else label) for span, label in labelled
    ]
