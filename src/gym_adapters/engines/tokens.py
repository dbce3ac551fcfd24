"""Engines that take token ids and give token ids: the part that is the same for all of them.

A call renders its prompt once, into the request's draft. `sample` is then asked for the rest of the reply until that
has finished. Each chunk goes into the draft at once, so after an abort, a pause or a kill the next `sample` continues
the saved prefix. If the ids prove incomplete, the call is marked untrainable and the engine's text is parsed instead.
If the text lacks those tokens too, the reply counts as broken off before them.
"""

from abc import abstractmethod
from collections.abc import AsyncGenerator, Collection, Mapping, Sequence
from contextlib import aclosing
from functools import cached_property
from itertools import repeat
from operator import itemgetter
from typing import Any, ClassVar

from attrs import evolve, field, frozen

from gym_adapters.engines.base import Engine, messages_of
from gym_adapters.engines.chat_format import ChatFormat
from gym_adapters.engines.chunks import Chunk
from gym_adapters.engines.refusals import ContextFull
from gym_adapters.engines.tokenizer_format import TokenizerFormat
from gym_core import EngineError, InputError, ModelReply, ModelRequest, SetupError, UnavailableError, chat, items
from gym_core.capture.call import Finish, Scale
from gym_core.capture.draft import Draft, Parent, cut_regenerate_reason
from gym_core.capture.experts import RoutedExperts
from gym_core.capture.prompt import Prompt
from gym_core.errors import ServerFaultError
from gym_core.identity import digest
from gym_core.model_call import Incomplete
from gym_core.rollout import extras
from gym_core.server_errors import window_in
from gym_core.strict_json import JsonObject
from gym_core.templates.splice import Splice

CLIENT_SETTINGS = ("stop", "stop_token_ids", "chat_template_kwargs", "keep_reasoning")
"""Those that are applied here, whatever the engine behind `sample`."""

_MOST_EMPTY_TRIES = 2
_NO_LIMIT = 2**31
_UNREADABLE_TOOLS = "tools, for a model whose tool calls only the server can read"


class _Aborted(UnavailableError):
    """The engine ended a reply on purpose, as it does to load weights."""


@frozen(kw_only=True, slots=False)
class Sampling:
    """What to generate. When a prefix is continued, it ends `prompt_ids` and is taken off `max_tokens`."""

    packed_prompt: Sequence[int] = field(alias="prompt_ids")
    """`prompt_ids` as it was given. Our own engines use this: a list of a long prompt costs more than a turn does."""
    max_tokens: int
    temperature: float
    top_p: float
    seed: int
    position: int
    """How many tokens of the reply there are already. Seed each draw from `seed` and its position."""
    request: ModelRequest
    stop_ids: Sequence[int] = ()
    """The tokens that end the reply, besides the engine's own. Whatever is sampled after one is dropped."""
    top_k: int = 0
    """0 is no limit. This and `min_p` are set only for an engine that names them in `extra_settings`."""
    min_p: float = 0.0
    experts_from: int = 0
    """The first position in `prompt_ids` whose routed experts are not known yet."""

    @cached_property
    def prompt_ids(self) -> list[int]:
        return list(self.packed_prompt)


class TokenEngine(Engine):
    """Subclass it and write `sample`. Prompts, parsing, capture and cuts are then done for you.

    `tokenizer` is a Hugging Face tokenizer with a chat template, and `context_length` the model's window.
    """

    gives_token_ids = True
    logprob_scale: Scale = "raw"
    extra_settings: Collection[str] = ()
    """The further settings that `sample` honours, such as "top_k" and "min_p". A request with another is refused."""
    _default_max_tokens: int | None = None
    _extras: tuple[str, ...] = CLIENT_SETTINGS
    _stated_window: int | None = None
    _can_constrain = False
    _remedies: ClassVar[Mapping[str, str]] = {}
    """What makes the engine give what a `return_` setting asks for."""

    def __init__(self, tokenizer: Any = None, *, context_length: int | None = None, model: str = "") -> None:
        self._model = model
        self._context_length = context_length
        if tokenizer is not None:
            self._format: ChatFormat = TokenizerFormat(tokenizer)

    @abstractmethod
    def sample(self, sampling: Sampling) -> AsyncGenerator[Chunk, None]:
        """An async generator of chunks. If it ends with no `finish`, as on an abort, it is asked for the rest."""

    async def open(self) -> Mapping[str, Any]:
        return {"model": self._model, "chat template": digest(self._format.template)[:12]}

    async def generate(self, request: ModelRequest) -> ModelReply:
        messages, params, draft = messages_of(request), request.params, request.draft
        if params.get("tools") and not self._format.reads_tool_calls:
            self.check_takes_tools(needs_ids=draft.is_required)
            return await self._generate_without_ids(request, _UNREADABLE_TOOLS)
        if obstacle := self._obstacle(messages, params):
            return await self._generate_without_ids(request, obstacle)
        draft.drop_prefix_unless_continuable(params, self._scale_for(params))
        if draft.scale is None:
            await self._begin_prompt(request, messages)
        del messages  # The wait for the reply may be long.
        prompt = draft.prompt_ids()
        budget = params.get("max_output_tokens", self._default_max_tokens)
        limit = min(budget or _NO_LIMIT, self._window_for(len(prompt)) - len(prompt))
        text = await self._sample_to_the_end(request, prompt, limit)
        if text is None and draft.generated and (draft.has_experts or extras.is_on(params, extras.RETURN_EXPERTS)):
            await self._complete_experts(request, prompt)
        reply = draft.generated if text is None else text
        output = await self._format.parse(prompt, reply, draft.finish == "stop", params)
        incomplete: Incomplete | None = None
        if draft.finish == "length":
            ran_out = len(draft.generated) != budget and text is None
            incomplete = "context_length" if ran_out else "max_output_tokens"
        return ModelReply(
            output=_before_stop(output, _stop_strings(params)),
            model=self._model,
            input_tokens=len(prompt),
            output_tokens=len(draft.generated),
            incomplete=incomplete,
        )

    async def _begin_prompt(self, request: ModelRequest, messages: Sequence[JsonObject]) -> None:
        """With its parent's own tokens and then what is new, or with a whole new rendering."""
        draft, scale = request.draft, self._scale_for(request.params)
        if draft.parent and (ids := await self._ids_after(draft.parent, request, messages)) is not None:
            draft.begin(ids, parent=draft.parent.call.id, scale=scale)
        else:
            text = await self._format.render(messages, request.params)
            draft.begin(await self._format.encode(text, is_start=True), parent=None, scale=scale)

    def _scale_for(self, params: Mapping[str, Any]) -> Scale:
        """A trainer that replays a mask compares logprobs over that mask."""
        return "truncated" if extras.is_on(params, extras.RETURN_MASK) else self.logprob_scale

    async def _ids_after(
        self, parent: Parent, request: ModelRequest, messages: Sequence[JsonObject]
    ) -> list[int] | None:
        """None if the prompt cannot extend the parent's tokens."""
        call, params = parent.call, request.params
        since = request.conversation[call.request_length :]
        reply_length = parent.length - call.request_length
        replies, new = chat.messages_from_items(since[:reply_length]), chat.messages_from_items(since[reply_length:])
        earlier = messages[: len(messages) - len(replies) - len(new)]
        if [*earlier[-1:], *replies, *new] != list(messages[max(len(earlier) - 1, 0) :]) or len(replies) != 1:
            return None  # The reply is not a message of its own.
        keeps_reasoning = extras.keeps_reasoning(params)
        if call.finish == "stop_string" and not keeps_reasoning:
            return None  # Its tokens hold the string, and the conversation does not.

        splice = Splice(self._format.profile, earlier, replies[0], new)
        now = await self._format.render(splice.messages_now(), params)
        if not (
            keeps_reasoning or splice.keeps_history(await self._format.render(splice.messages_then(), params), now)
        ):
            return None
        last_id = call.packed_generated.last if call.finish == "stop" else None
        stop_ids = [last_id] if last_id is not None and self._format.is_stop(last_id) else []
        stop = await self._format.decode(stop_ids)
        text = splice.new_text(now, stop, at_any_cost=keeps_reasoning)
        if text is None:
            return None
        # The stop token is encoded too, because some tokenizers treat the start of a text specially.
        ids = await self._format.encode(text, is_start=False)
        return ids[len(stop_ids) :] if ids[: len(stop_ids)] == stop_ids else None

    def _obstacle(self, messages: list[dict[str, Any]], params: Mapping[str, Any]) -> str | None:
        """What keeps this request from being sent as token ids."""
        body = chat.params_to_chat(params)
        if not all(map(isinstance, map(itemgetter("content"), messages), repeat(str))):  # No Python for each message.
            return "images or other parts that are not text"
        if body.get("tool_choice") not in (None, "auto", "none"):
            return "a forced tool choice"
        if body.get("response_format", {}).get("type") not in (None, "text") and not self._can_constrain:
            return "a response format"
        if "verbosity" in body and "verbosity" not in self.extra_settings:
            return "the setting verbosity"
        honoured = (*self._extras, *self.extra_settings)
        return next((f"the setting {name}" for name in params.get(chat.EXTRA, {}) if name not in honoured), None)

    def check_takes_tools(self, *, needs_ids: bool) -> None:
        """Ask once it is open. A model whose calls were missed would be scored as if it had made none."""
        if self._format.reads_tool_calls:
            return
        raise SetupError(
            f"The tool calls of {self._model or 'the model'} cannot be read: a sample call in its template's notation "
            "did not parse back. Give a template of a known family with --chat-template (on llama.cpp, give "
            "--tokenizer), or evaluate through a server's chat route, with its own parser options and without "
            "--capture-tokens."
        )

    async def _generate_without_ids(self, request: ModelRequest, obstacle: str) -> ModelReply:
        raise EngineError(f"This engine cannot take a request with {obstacle}. Use an engine server.", retryable=False)

    def _window_for(self, prompt_length: int) -> int:
        # A prompt beyond what one refusal stated is still sent: another server, or a restarted one, may take it.
        if self._stated_window and self._stated_window > prompt_length:
            return self._stated_window
        return self._context_length or _NO_LIMIT

    def _room_after(self, refusal: ContextFull, sampling: Sampling) -> int:
        """How many tokens to ask for next. Servers refuse a limit that is too high as they do a full context."""
        length = len(sampling.packed_prompt)
        window = window_in(str(refusal), length)
        if window is None or window - length >= sampling.max_tokens:
            return sampling.max_tokens // 2
        if window > length:
            self._stated_window = window
        return window - length

    def _stop_ids(self, params: Mapping[str, Any]) -> list[int]:
        extra = params.get(chat.EXTRA, {})
        asked = extra.get("stop_token_ids", [])
        if not isinstance(asked, list | tuple) or not all(type(token) is int and token >= 0 for token in asked):
            raise EngineError("stop_token_ids must be a list of token ids.", retryable=False)
        own = () if extra.get("ignore_eos") else self._format.stop_ids
        return sorted({*own, *asked})

    async def _sample_to_the_end(self, request: ModelRequest, prompt: Prompt, limit: int) -> str | None:
        """Fill the draft. If its ids prove incomplete, the reply's text comes back in their place."""
        draft, params = request.draft, request.params
        empty_tries = 0  # Failures in a row that brought no token.
        while not draft.finish and len(draft.generated) < limit:
            position = len(draft.generated)
            sampling = self._sampling(request, prompt, position, limit - position)
            try:
                engine_text = await self._consume(sampling, draft, limit)
                if not draft.finish and len(draft.generated) < limit:
                    raise ServerFaultError(f"The engine for {self._model or 'the model'} broke off the reply.")
                if draft.untrainable:
                    return await self._format.decode(draft.generated[:position]) + engine_text
            except ContextFull as refusal:
                limit = position + self._room_after(refusal, sampling)
            except EngineError as error:
                if draft.finish and not draft.untrainable:
                    break
                empty_tries = 0 if len(draft.generated) > position else empty_tries + 1
                can_continue = error.retryable and not draft.untrainable and not cut_regenerate_reason(params)
                if isinstance(error, _Aborted) and can_continue and not empty_tries:
                    continue
                if isinstance(error, UnavailableError) or not can_continue:
                    raise
                if empty_tries == _MOST_EMPTY_TRIES or (empty_tries and not position):
                    raise
        draft.finish = draft.finish or "length"
        return None

    def _sampling(self, request: ModelRequest, prompt: Prompt, position: int, max_tokens: int) -> Sampling:
        draft, params = request.draft, request.params
        extra = params.get(chat.EXTRA, {})
        return Sampling(
            prompt_ids=prompt.followed_by(draft.generated[:position]),
            max_tokens=max_tokens,
            temperature=params.get("temperature", 1.0),
            top_p=params.get("top_p", 1.0),
            seed=request.seed,
            position=position,
            request=request,
            stop_ids=self._stop_ids(params),
            top_k=max(extra.get("top_k", 0), 0),
            min_p=extra.get("min_p", 0.0),
            experts_from=len(prompt) + len(draft.generated) - 1 - draft.unrouted,
        )

    async def _complete_experts(self, request: ModelRequest, prompt: Prompt) -> None:
        """Servers give experts when a request ends, so a reply that we ended, as on a stop string, has none yet.

        A request for its last token once more feeds the model all the others. What that samples is dropped.
        """
        draft = request.draft
        if not draft.unrouted:
            return
        was_aborted = False
        async with aclosing(self.sample(self._sampling(request, prompt, len(draft.generated) - 1, 1))) as chunks:
            async for chunk in chunks:
                was_aborted = chunk.finish == "abort"
                if chunk.routed_experts is not None and not was_aborted:
                    try:
                        _add_experts(draft, chunk, surplus=max(len(chunk.ids) - 1, 0))
                    except InputError as error:
                        draft.mark_untrainable(_bad_values(error))
                if chunk.finish and not was_aborted and draft.unrouted and not draft.untrainable:
                    raise self._lack_of(extras.RETURN_EXPERTS)
        if draft.unrouted and not draft.untrainable:
            fault = _Aborted if was_aborted else ServerFaultError
            raise fault(f"The engine for {self._model or 'the model'} broke off before it gave the routed experts.")

    def _lack_of(self, switch: str) -> EngineError:
        remedy = self._remedies.get(switch, "Have sample() put it in its chunks")
        return EngineError(
            f"The engine for {self._model or 'the model'} did not give what {switch} asks for. "
            f"{remedy}, or leave that setting out.",
            retryable=False,
        )

    async def _consume(self, sampling: Sampling, draft: Draft, limit: int) -> str:
        """Add one `sample`'s chunks to the draft. Returns the engine's own text for them."""
        texts = []
        was_aborted = False
        counted = 0  # The tokens so far, with those that came without an id.
        async with aclosing(self.sample(sampling)) as chunks:
            async for chunk in chunks:
                if draft.finish:
                    continue  # Reading to the end keeps the connection open for the next call.
                if not isinstance(chunk, Chunk):
                    raise TypeError(f"sample() must yield Chunk objects, not {chunk!r:.60}")
                texts.append(chunk.text)
                was_aborted = chunk.finish == "abort"
                finish = None if chunk.finish == "abort" else chunk.finish
                counted += len(chunk.ids)
                if chunk.total is not None and chunk.total != counted:
                    await self._check_text_has_the_rest(chunk, counted)
                    counted = chunk.total
                    draft.mark_untrainable("the engine did not send an id for each token that it sampled")
                if not draft.untrainable:
                    await self._extend(draft, chunk, finish, limit - len(draft.generated), sampling)
                    draft.relabel(sampling.position, chunk.spans)
                if draft.untrainable:
                    if not any(texts) and finish:
                        raise EngineError(f"The reply is unusable: {draft.untrainable}.")
                    draft.finish = draft.finish or finish
                if draft.finish and not chunk.finish:
                    break
        if was_aborted and not draft.finish and len(draft.generated) < limit:
            raise _Aborted(f"The engine for {self._model or 'the model'} aborted the reply.")
        return "".join(texts)

    async def _check_text_has_the_rest(self, chunk: Chunk, counted: int) -> None:
        """For a chunk whose count is off. Unless only ids are missing, its text is damaged too."""
        if isinstance(chunk.total, int) and chunk.total > counted:
            has_stop = chunk.finish == "stop" and len(chunk.ids) > 0 and self._format.is_stop(chunk.ids[-1])
            spelled = await self._format.decode(chunk.ids[:-1] if has_stop else chunk.ids)
            # Some tokenizers drop the first space of a text.
            lacks_a_space = len(chunk.ids) > 0 and _indent_of(chunk.text) > _indent_of(spelled)
            text = chunk.text[1:] if lacks_a_space else chunk.text
            if _least_bytes(text) - _least_bytes(spelled) >= chunk.total - counted:  # A token has a byte, at least.
                return
        raise ServerFaultError(
            f"The engine for {self._model or 'the model'} has counted {chunk.total} tokens where {counted} have "
            "arrived, so a part of its reply was lost or repeated. Check any proxy in front of it."
        )

    async def _extend(self, draft: Draft, chunk: Chunk, finish: Finish | None, room: int, sampling: Sampling) -> None:
        ids = list(chunk.ids[:room])
        keep = len(ids)
        ending: Finish | None = "length" if keep < len(chunk.ids) else finish
        if stop_places := [ids.index(token) for token in sampling.stop_ids if token in ids]:
            keep, ending = min(stop_places) + 1, "stop"
        if stops := _stop_strings(sampling.request.params):
            tail = draft.generated[-4 * max(map(len, stops)) :].tolist()  # A token has a byte, at least.
            for count in range(1, keep + 1):
                text = await self._format.decode([*tail, *chunk.ids[:count]])
                if any(stop in text for stop in stops):
                    keep, ending = count, "stop_string"
                    break
        if keep and chunk.sampling_mask is None and extras.is_on(sampling.request.params, extras.RETURN_MASK):
            raise self._lack_of(extras.RETURN_MASK)
        surplus = len(chunk.ids) - keep
        try:
            if surplus and len(chunk.ids) == len(chunk.logprobs):
                mask = None if chunk.sampling_mask is None else chunk.sampling_mask[:-surplus]
                chunk = evolve(chunk, ids=chunk.ids[:keep], logprobs=chunk.logprobs[:keep], sampling_mask=mask)
            draft.extend(chunk.ids, chunk.logprobs, chunk.version, ending, sampling_mask=chunk.sampling_mask)
            if chunk.routed_experts is not None:
                _add_experts(draft, chunk, surplus)
        except InputError as error:
            draft.mark_untrainable(_bad_values(error))


def _add_experts(draft: Draft, chunk: Chunk, surplus: int) -> None:
    """`surplus` is how many tokens the engine sampled beyond the draft's last."""
    if isinstance(chunk.routed_experts, list) and not chunk.routed_experts:
        return
    experts = RoutedExperts.of(chunk.routed_experts)
    draft.add_experts(experts[: max(len(experts) - surplus, 0)])


def _indent_of(text: str) -> int:
    return len(text) - len(text.lstrip(" "))


def _least_bytes(text: str) -> int:
    """U+FFFD stands for a part of a character, which may be one byte."""
    return len(text.replace("\ufffd", "?").encode(errors="replace"))


def _bad_values(error: InputError) -> str:
    return f"the engine sent bad values ({str(error).rstrip('.')})"


def _stop_strings(params: Mapping[str, Any]) -> list[str]:
    return list(params.get(chat.EXTRA, {}).get("stop", []))


def _before_stop(output: list[items.Item], stops: list[str]) -> list[items.Item]:
    for index, item in enumerate(output):
        text = items.text_of(item.get("content"))
        if places := [text.index(stop) for stop in stops if stop in text]:
            return output[:index] + chat.output_from_message({"content": text[: min(places)]})
    return output
