"""Token ids from NeMo RL's inference workers, which take none: they have only a chat route, and put ids on replies."""

from collections.abc import Mapping
from typing import Any

from attrs import evolve

from gym_adapters.engines.base import GIVES_NO_IDS, Engine
from gym_adapters.engines.fleet import Fleet, fleet_of
from gym_adapters.engines.openai import chat_completion
from gym_core import InputError, ModelReply, ModelRequest, SetupError, items
from gym_core.capture.call import Scale
from gym_core.capture.draft import NO_IDS, Draft
from gym_core.dialects import token_fields
from gym_core.strict_json import JsonObject

_SCALE: Scale = "tempered"  # As NeMo RL's own configs set it. A worker does not say.


class WithTokenIds(Engine):
    """An engine as it is if it gives token ids, and otherwise its servers as such workers."""

    gives_token_ids = True

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._workers: Fleet | None = None

    async def open(self) -> Mapping[str, Any]:
        identity = await self._engine.open()
        if not getattr(self._engine, "gives_token_ids", False):
            self._workers = fleet_of(self._engine)
            if self._workers is None:
                raise SetupError(GIVES_NO_IDS)
        return identity

    async def aclose(self) -> None:
        await self._engine.aclose()

    def __getattr__(self, name: str) -> Any:
        """What only some engines have, such as `fleet`."""
        return getattr(self._engine, name)

    async def generate(self, request: ModelRequest) -> ModelReply:
        if self._workers is None:
            return await self._engine.generate(request)
        if request.draft.generated:  # Another engine has left it in the store, and a worker cannot go on from it.
            request.draft.mark_untrainable(NO_IDS)
            request.draft.interrupt()
        prefix = _prefix_of(request)
        asked: JsonObject = token_fields.ASKING_A_WORKER | ({token_fields.REQUIRED_PREFIX: prefix} if prefix else {})
        # No seed: NeMo RL seeds its engines itself, and a group's members must differ under any key.
        reply, completion = await chat_completion(self._workers, request, asked)
        if not completion:  # The prompt did not fit.
            return reply
        message = completion["choices"][0].get("message") or {}
        try:
            _fill(request.draft, prefix, message, reply)
        except InputError as error:
            raise SetupError(
                f"{self._workers.server_of(request.rollout_id).address} put no usable token ids on its reply. {error} "
                "Name NeMo RL's inference workers, or an engine that takes token ids: vLLM, SGLang or llama.cpp."
            ) from None
        if (experts := message.get(token_fields.ROUTED_EXPERTS)) is None:
            return reply
        # Unread, since they may hold NeMo RL's own marks for routes that its engine has lost.
        return evolve(reply, output=token_fields.on_the_last(reply.output, {token_fields.ROUTED_EXPERTS: experts}))


def _prefix_of(request: ModelRequest) -> list[int]:
    """The parent's tokens. A worker puts them in place of all up to the last assistant turn, so that must be theirs."""
    parent, draft = request.draft.parent, request.draft
    if parent is None or any(map(items.is_model_output, request.conversation[parent.length :])):
        return []
    draft.begin((), parent=parent.call.id, scale=_SCALE)
    return draft.prompt_ids().tolist()


def _fill(draft: Draft, prefix: list[int], message: JsonObject, reply: ModelReply) -> None:
    call = token_fields.call_in(message)
    if draft.parent and prefix and call.prompt[: len(prefix)].tolist() == prefix:
        draft.begin(call.prompt[len(prefix) :], parent=draft.parent.call.id, scale=_SCALE)
    else:
        draft.begin(call.prompt, parent=None, scale=_SCALE)
    draft.extend(call.generated, call.logprobs, finish="length" if reply.incomplete else "stop")
