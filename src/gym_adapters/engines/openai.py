"""Any server with OpenAI's Chat Completions API. It gives text, not token ids.

Servers differ in two ways that are learnt from their replies. A request that is refused for a known quirk is adapted
and sent again, and the fleet keeps the quirk once that has worked. A server with no tool parser leaves calls in the
reply's text: when a reply names a tool, one sample call shows whether this server does, and they are then parsed here.
"""

import logging
from collections.abc import Mapping, Sequence
from operator import itemgetter
from typing import Any

import anyio
from attrs import evolve

from gym_adapters.engines.base import Engine, messages_of
from gym_adapters.engines.fleet import Fleet
from gym_adapters.engines.refusals import SHAPE_ERRORS, BadRequest, ContextFull, error_in_reply
from gym_adapters.http import Server, json_of
from gym_adapters.stages import next_stage
from gym_core import Conversation, EngineError, ModelReply, ModelRequest, SetupError, chat, items, quirks
from gym_core.capture.draft import NO_IDS
from gym_core.errors import ServerFaultError
from gym_core.identity import digest
from gym_core.model_call import Incomplete
from gym_core.rollout import extras
from gym_core.strict_json import JsonObject
from gym_core.templates import replies, unparsed

_log = logging.getLogger(__name__)

_SAMPLE_TRIES = 3  # A model may answer in words once, or write a call wrongly.

# Gateways pass on their providers' own reasons.
_GAVE_UP = ("abort", "aborted", "cancelled", "insufficient_system_resource", "timeout")
_AT_LIMIT = ("length", "max_tokens", "max_output_tokens", "model_length", "model_context_window_exceeded", "repetition")
_FILTERED = ("content_filter", "content_filtered", "sensitive", "safety", "recitation", "refusal", "prohibited_content")


class OpenAIEngine(Engine):
    """`url` is the API's base, such as `http://127.0.0.1:8000/v1`, or several of them.

    `model` may be left out if the server has only one.
    """

    provides = ("modality:image",)  # It passes them on, and a server that takes none refuses the call.

    def __init__(self, url: str | Sequence[str], model: str | None = None, *, api_key: str | None = None) -> None:
        self.fleet = Fleet(url, model, api_key)
        self._findings: dict[Server, unparsed.CallParsing] = {}
        self._sampling = anyio.Lock()

    async def open(self) -> Mapping[str, Any]:
        await self.fleet.open()
        self._findings.clear()  # A server may have been started again with a parser.
        return self.fleet.identity

    async def aclose(self) -> None:
        await self.fleet.aclose()

    async def generate(self, request: ModelRequest) -> ModelReply:
        request.draft.mark_untrainable(NO_IDS)
        reply, _ = await chat_completion(self.fleet, request, {}, seed=request.seed % 2**31)
        server = self.fleet.server_of(request.rollout_id)
        is_unconstrained = unparsed.is_unconstrained(request.params)
        if _has_calls(reply):
            if is_unconstrained:
                self._findings[server] = unparsed.PARSED_BY_THE_SERVER
            return reply
        text = _last_text(reply)
        schemas = replies.schemas_in(request.params)
        if not unparsed.names_a_tool(text, schemas):
            return reply
        missed = unparsed.calls_in(text, schemas, unparsed.MARKED)
        if not missed and is_unconstrained:
            missed = (await self._finding_for(server, request)).calls_in(text, schemas)
        if not missed:
            return reply
        return evolve(reply, output=[*reply.output[:-1], *chat.output_from_message(missed.as_message())])

    async def _finding_for(self, server: Server, request: ModelRequest) -> unparsed.CallParsing:
        if server not in self._findings:
            async with self._sampling:
                if server not in self._findings:  # Calls that have waited share one finding.
                    self._findings.setdefault(server, await self._ask_for_a_call(request))
        return self._findings[server]

    async def _ask_for_a_call(self, like: ModelRequest) -> unparsed.CallParsing:
        settings = unparsed.sample_settings(like.params)
        request = ModelRequest(Conversation(unparsed.SAMPLE_PROMPT), settings, rollout_id=like.rollout_id)
        samples = []
        for seed in range(_SAMPLE_TRIES):
            try:
                reply, _ = await chat_completion(self.fleet, request, {}, seed=seed)
            except EngineError as error:
                if error.retryable:
                    raise
                break  # The rollout is not to blame for a request of ours.
            if _has_calls(reply):
                return unparsed.PARSED_BY_THE_SERVER
            samples.append(_last_text(reply))
        return unparsed.parsing_from(samples)


def _has_calls(reply: ModelReply) -> bool:
    return "function_call" in map(itemgetter("type"), reply.output)


def _last_text(reply: ModelReply) -> str:
    return "".join(items.assistant_texts(reply.output[-1:]))


async def chat_completion(
    fleet: Fleet, request: ModelRequest, more: JsonObject, *, seed: int | None = None, once: bool = False
) -> tuple[ModelReply, JsonObject]:
    """The reply, and the completion as it came. `more` are further fields of the request."""
    await next_stage()
    body = _body_of(request, fleet.model) | more
    await next_stage()
    key = request.idempotency_key
    assumed = set(fleet.quirks)
    while True:
        # A server may answer a key that it has seen with the refusal that it gave then.
        own_key = f"{key}-{digest(sorted(assumed))[:8]}" if key and assumed else key
        try:
            answer = await _post(fleet, request.rollout_id, quirks.adapted(body, seed, assumed), own_key, once)
        except ContextFull:
            # Servers say the same when only the reply's limit does not fit. Without one they use what is left.
            if body.pop("max_tokens", None) is None:
                return ModelReply(model=fleet.model, incomplete="context_length"), {}
            key = key and f"{key}-rest"
        except BadRequest as error:
            if error.details.is_at_output_limit:
                spent = body.get("max_tokens", 0)
                return ModelReply(model=fleet.model, output_tokens=spent, incomplete="max_output_tokens"), {}
            quirk = quirks.quirk_behind(error.details, body, assumed)
            if quirk is None:
                names = " and ".join(quirks.refused_settings(error.details, body))
                advice = f"This model refuses {names} as given. Change that, or leave it out. " if names else ""
                raise EngineError(f"{advice}{error}", retryable=False) from None
            assumed.add(quirk)
        else:
            # Only now: a guess that did not help must not change other calls.
            for learnt in sorted(assumed - fleet.quirks):
                _log.warning("%s %s, so requests are changed to suit it.", fleet.first.address, learnt)
                fleet.quirks.add(learnt)
            return answer


def _body_of(request: ModelRequest, model: str) -> JsonObject:
    if extras.keeps_reasoning(request.params):
        raise SetupError(
            "Earlier reasoning cannot be kept in the prompt on the chat route, where the server renders it. "
            "Leave keep_reasoning out, or use an engine that takes token ids: transformers, vLLM, SGLang or llama.cpp."
        )
    messages = messages_of(request, as_received=True)
    return chat.params_to_chat(request.params) | {"model": model, "messages": messages}


async def _post(
    fleet: Fleet, rollout_id: str, body: JsonObject, idempotency_key: str, once: bool
) -> tuple[ModelReply, JsonObject]:
    headers = {"idempotency-key": idempotency_key} if idempotency_key else {}
    async with await fleet.post(rollout_id, "/chat/completions", body, headers, once=once) as (server, response):
        await server.read(response)
    try:
        completion = json_of(response)
        if completion.get("error"):
            raise error_in_reply(server, completion["error"])
        choice, usage = completion["choices"][0], completion.get("usage") or {}
        finish = str(choice.get("finish_reason") or "").lower().partition(":")[0]  # Gemini adds the filter's name.
        if choice.get("error") or finish in _GAVE_UP or finish.endswith("error"):
            raise error_in_reply(server, choice.get("error") or f"finish_reason {finish!r}")
        message = choice.get("message") or {}
        incomplete = _why_incomplete(finish, message)
        reply = ModelReply.from_message(
            {"content": None, **message} if incomplete else {**message},  # One that was cut short may have none.
            model=fleet.model,
            input_tokens=int(usage.get("prompt_tokens") or 0),
            output_tokens=_output_tokens(usage),
            incomplete=incomplete,
        )
    except SHAPE_ERRORS:
        raise ServerFaultError(f"The reply is not a chat completion. {server.quote(response)}") from None
    if not reply.output and finish == "length" and not reply.output_tokens:
        raise ContextFull  # This is how NeMo Gym's model server passes on a prompt that does not fit.
    if not reply.output and not finish:
        raise ServerFaultError(f"The reply is blank, and does not say why it ended. {server.quote(response)}")
    return reply, completion


def _output_tokens(usage: JsonObject) -> int:
    """Gemini and xAI count reasoning only in the total."""
    prompt, completion = int(usage.get("prompt_tokens") or 0), int(usage.get("completion_tokens") or 0)
    return max(completion, int(usage.get("total_tokens") or 0) - prompt) if prompt else completion


def _why_incomplete(finish: str, message: JsonObject) -> Incomplete | None:
    if finish in _AT_LIMIT:
        return "max_output_tokens"
    return "content_filter" if finish in _FILTERED or message.get("refusal") else None
