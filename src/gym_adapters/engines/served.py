"""What the token engines behind a URL share.

A call goes as token ids to the server's own route, and its reply is streamed. One that cannot, such as a call with an
image, goes through the chat route and is untrainable. Both carry a salt for the prefix cache: see weights.py.
"""

from abc import abstractmethod
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing
from typing import Any, get_args

from attrs import evolve

from gym_adapters.engines.chat_format import ChatFormat
from gym_adapters.engines.chunks import Chunk
from gym_adapters.engines.openai import OpenAIEngine
from gym_adapters.engines.streams import Habits, Reader, Stream
from gym_adapters.engines.tokenizer_format import TokenizerFormat
from gym_adapters.engines.tokens import CLIENT_SETTINGS, Sampling, TokenEngine
from gym_adapters.engines.weights import WeightTracker, version_from
from gym_adapters.threads import in_thread
from gym_core import EngineError, InputError, ModelReply, ModelRequest, Span, UnavailableError, chat
from gym_core.capture.call import Scale, Version
from gym_core.capture.draft import NO_IDS, cut_regenerate_reason
from gym_core.identity import derive_seed
from gym_core.rollout import extras
from gym_core.strict_json import JsonObject

SHARED_SETTINGS = (*CLIENT_SETTINGS, "top_k", "min_p", "presence_penalty", "frequency_penalty")
"""Ours, and those that all three servers spell alike."""
REPLAY_SETTINGS = (extras.RETURN_EXPERTS, extras.RETURN_MASK)

# With the wait for a version in weights.py and the cuts in generation.py, a saved prefix is under a second behind.
_GATHER_SECONDS = 0.2
_GATHER_SECONDS_FOR_STOPS = 0.02  # The server generates on until we have seen a stop string.
_TOKENS_PER_EVENT_WITHOUT_CUTS = 64


class ServedEngine(TokenEngine):
    """`url` is the server's OpenAI-style base (`.../v1`), or several. `tokenizer` is a Hub name or a folder."""

    _extras: tuple[str, ...] = SHARED_SETTINGS
    _can_constrain = True
    _chat_extras: tuple[str, ...] | None = None
    """The settings that only the server's chat route takes, if they are known. It ignores others in silence."""
    _salt_fields: tuple[str, ...] = ()
    """The fields of a request that name a part of the prefix cache."""
    _version_route: str | None = None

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
        if logprob_scale not in (None, *get_args(Scale)):
            raise InputError(f"logprob_scale is {logprob_scale!r:.40}. Give one of {', '.join(get_args(Scale))}.")
        self.logprob_scale = logprob_scale or self.logprob_scale
        self._chat = OpenAIEngine(url, model, api_key=api_key)
        self.fleet = self._chat.fleet
        self._tokenizer, self._chat_template = tokenizer, chat_template
        self._weights = WeightTracker()
        self._habits = Habits()

    async def open(self) -> Mapping[str, Any]:
        identity = await self.open_for_chat()
        self._format = await (self._load_format(self._tokenizer) if self._tokenizer else self._find_format())
        self.gives_token_ids, self.provides = True, ()
        return {**await super().open(), **identity}

    async def open_for_chat(self) -> Mapping[str, Any]:
        """The part of `open` that needs no tokenizer. With only this, every call goes through the chat route."""
        identity = await self._chat.open()
        self._weights = WeightTracker(self._version_route)
        self._stated_window = None
        self._model = self.fleet.model
        self._context_length = self.fleet.card.get("max_model_len")
        self.gives_token_ids, self.provides = False, OpenAIEngine.provides
        return identity

    async def generate(self, request: ModelRequest) -> ModelReply:
        if self.gives_token_ids:
            return await super().generate(request)
        return await self._generate_by_chat(request, NO_IDS)

    async def aclose(self) -> None:
        await self.fleet.aclose()

    def weights_may_have_changed(self) -> None:
        """No later call uses what the server has cached so far. `Rollouts` calls it after each pause."""
        self._weights.may_have_changed()

    @abstractmethod
    async def _find_format(self) -> ChatFormat: ...

    async def _load_format(self, tokenizer: str) -> ChatFormat:
        return await in_thread(TokenizerFormat.load, tokenizer, self._chat_template)

    def check_takes_tools(self, *, needs_ids: bool) -> None:
        if needs_ids and self.gives_token_ids:  # Otherwise the server's chat route reads the calls.
            super().check_takes_tools(needs_ids=needs_ids)

    async def _generate_without_ids(self, request: ModelRequest, obstacle: str) -> ModelReply:
        if extras.keeps_reasoning(request.params):
            raise EngineError(
                f"A request with {obstacle} goes to the server's chat route, which cannot keep earlier reasoning. "
                "Leave keep_reasoning out.",
                retryable=False,
            )
        if self._chat_template:
            raise EngineError(
                f"A request with {obstacle} goes to the server's chat route, where the server's own template applies. "
                "Give the template to the server in place of --chat-template.",
                retryable=False,
            )
        reason = f"the request had {obstacle}, so it went through the server's chat route"
        return await self._generate_by_chat(request, reason)

    async def _generate_by_chat(self, request: ModelRequest, why_untrainable: str) -> ModelReply:
        extra = request.params.get(chat.EXTRA, {})
        taken = extra.keys() - {"stop_token_ids"}
        if self._chat_extras is not None:
            taken = {*self._extras, *self.extra_settings, *self._chat_extras}.difference(REPLAY_SETTINGS)
        if ignored := [name for name in extra if name not in taken]:
            raise EngineError(
                f"This server would ignore the setting {ignored[0]}. Check its spelling, or leave it out. "
                "To send it all the same, use --engine openai.",
                retryable=False,
            )
        request.draft.mark_untrainable(why_untrainable)
        await self._weights.version_for(request, self.fleet.server_of(request.rollout_id))
        epoch = self._weights.epoch
        params = {**request.params, chat.EXTRA: extra | self._salts(request)}
        try:
            return await self._chat.generate(evolve(request, params=params))
        except EngineError as error:
            if not _is_pause(error):
                raise
            self._weights.may_have_changed(since=epoch)
            raise UnavailableError(str(error)) from None

    def _version_since(self, at_start: Version) -> Version:
        """A token that arrives after a change may have been sampled before it, so its version is unknown."""
        return at_start if self.weight_version == at_start else None

    async def _stream(
        self, sampling: Sampling, path: str, body: JsonObject, reader: Reader
    ) -> AsyncGenerator[Chunk, None]:
        request = sampling.request
        version = await self._weights.version_for(request, self.fleet.server_of(request.rollout_id))
        epoch = self._weights.epoch
        body = body | self._salts(request)
        habits = None if any(extras.is_on(request.params, switch) for switch in REPLAY_SETTINGS) else self._habits
        has_stop_strings = request.params.get(chat.EXTRA, {}).get("stop")
        gather_seconds = _GATHER_SECONDS_FOR_STOPS if has_stop_strings else _GATHER_SECONDS
        try:
            async with await self.fleet.post(request.rollout_id, path, body) as (server, response):
                chunks = Stream(server, response, reader, habits).chunks(gather_seconds)
                if version is not None:
                    chunks = self._weights.confirmed(chunks, server, version)
                async with aclosing(chunks):
                    async for chunk in chunks:
                        self._weights.note_labels(server, chunk)
                        if chunk.finish == "abort":
                            self._weights.may_have_changed(since=epoch)
                        yield chunk
        except UnavailableError as error:
            if _is_pause(error):  # A server that is merely busy needs its cache most.
                self._weights.may_have_changed(since=epoch)
            raise

    def _salts(self, request: ModelRequest) -> JsonObject:
        return dict.fromkeys(self._salt_fields, self._weights.salt(request, self.weight_version))


def _is_pause(error: EngineError) -> bool:
    """Whether the server ended or refused the call on purpose, as it does to load weights."""
    if isinstance(error, UnavailableError):
        return "paused" in str(error)
    return str(error).endswith("finish_reason 'abort'")


def common_settings(sampling: Sampling) -> JsonObject:
    """Sampling from the whole distribution unless asked otherwise: servers' own defaults would cut its tail."""
    extra = sampling.request.params.get(chat.EXTRA, {})
    asked = {name: value for name, value in extra.items() if name not in (*CLIENT_SETTINGS, *REPLAY_SETTINGS)}
    if extra.get(extras.RETURN_MASK) and not sampling.top_k:
        raise EngineError("A server gives a sampling mask only under top_k. Set one, such as 50.", retryable=False)
    if "min_tokens" in asked:  # A continued prefix counts towards it.
        if type(asked["min_tokens"]) is not int:
            raise EngineError("min_tokens must be a whole number.", retryable=False)
        asked["min_tokens"] = max(0, min(asked["min_tokens"] - sampling.position, sampling.max_tokens))
    common = {"temperature": sampling.temperature, "top_p": sampling.top_p, "min_p": sampling.min_p}
    return asked | common | {"top_k": sampling.top_k or -1}


def stream_settings(sampling: Sampling) -> JsonObject:
    """Where no prefix can be continued, events need only show the step's timeout that the reply is growing."""
    params = sampling.request.params
    if cut_regenerate_reason(params) and not params.get(chat.EXTRA, {}).get("stop"):
        return {"stream_interval": _TOKENS_PER_EVENT_WITHOUT_CUTS}
    return {}


def seed_at(sampling: Sampling, position: int) -> int:
    """A continuation must not draw again the numbers that its prefix drew."""
    return derive_seed(sampling.seed, position) % 2**31


def json_schema_of(sampling: Sampling) -> JsonObject | None:
    wanted = sampling.request.params.get("text", {}).get("format") or {}
    if wanted.get("type") in (None, "text"):
        return None
    return wanted.get("schema") or {"type": "object"}


def spans_from(reported: Any, otherwise: Version) -> list[Span]:
    return [Span(int(each["start"]), int(each["end"]), version_from(each["version"], otherwise)) for each in reported]
