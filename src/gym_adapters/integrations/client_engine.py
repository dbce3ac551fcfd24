"""An engine over a trainer's own inference client, which answers with a whole reply at once."""

import uuid
from abc import abstractmethod
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from functools import cache
from typing import Any

from attrs import evolve, frozen

from gym_adapters.engines import Chunk, Sampling, TokenEngine
from gym_adapters.engines.refusals import ContextFull
from gym_adapters.engines.tokenizer_format import TokenizerFormat
from gym_adapters.tracebacks import describe
from gym_core import EngineError, UnavailableError
from gym_core.rollout.extras import RETURN_EXPERTS, RETURN_MASK
from gym_core.server_errors import ServerError
from gym_core.strict_json import JsonObject

# By name, since the classes are aiohttp's, Ray's and vLLM's, and a trainer may lack any of those.
_OF_AN_OUTAGE = {"ConnectionError", "ClientConnectionError", "RayActorError", "EngineDeadError"}
_BUSY_OR_GONE = (425, 429, 502, 503, 529)


@frozen
class ClientReply:
    ids: list[int]
    logprobs: list[float]
    stop_reason: str | None
    oldest: int | None
    newest: int | None
    """The weight versions at its start and at its end. The client does not say where one gave way to the next."""
    routed_experts: Any = None
    """For the prompt too."""
    sampling_mask: list[list[int]] | None = None


class ClientEngine(TokenEngine):
    """It serves one group. `params` are the trainer's sampling settings, which go to its client as they are."""

    extra_settings = ("top_k", "min_p", RETURN_EXPERTS, RETURN_MASK)

    def __init__(self, tokenizer: Any, params: Mapping[str, Any], *, context_length: int | None = None) -> None:
        super().__init__(context_length=context_length)
        self._format = _format_of(tokenizer)
        self.params = dict(params)
        self.switches: dict[str, bool] = {}
        """Whether the trainer replays routed experts and sampling masks, so that a reply without them is a fault."""
        self.newest: dict[str, int] = {}
        """The newest weight version that each rollout has met in this process."""
        self.session_ids: dict[str, str] = {}
        """By rollout. The trainer's router keeps each on one server, which has its prefix in the cache."""
        self.before_saving: Callable[[ClientReply], Awaitable[None]] | None = None

    @abstractmethod
    async def ask(self, session_id: str, prompt_ids: list[int], params: JsonObject) -> ClientReply:
        """One request to the trainer's client."""

    @abstractmethod
    def room_for(self, sampling: Sampling) -> int:
        """How many more tokens the trainer's lengths allow."""

    def context_refusal_in(self, error: Exception) -> str | None:
        """The server's words, if they say that its window is full. Failing would be a way out of a low reward."""
        said = ServerError.in_body(str(getattr(error, "message", error)))
        return said.message if said.is_context_full else None

    def is_down(self, error: Exception) -> bool:
        """Whether the error is this client's own way to tell of an outage."""
        return False

    async def sample(self, sampling: Sampling) -> AsyncGenerator[Chunk, None]:
        room = min(sampling.max_tokens, self.room_for(sampling))
        if room <= 0:
            yield Chunk([], [], finish="length")
            return
        rollout_id = sampling.request.rollout_id
        session_id = self.session_ids.setdefault(rollout_id, uuid.uuid4().hex)
        try:
            reply = await self.ask(session_id, sampling.prompt_ids, self._params_for(sampling, room))
        except Exception as error:  # Each trainer's client raises errors of its own.
            if refusal := self.context_refusal_in(error):
                raise ContextFull(refusal) from error
            raise engine_error_of(error, is_down=self.is_down(error)) from error
        if self.before_saving:
            await self.before_saving(reply)
        if reply.newest is not None:
            self.newest[rollout_id] = reply.newest
        yield self._chunk_of(reply)

    def _params_for(self, sampling: Sampling, room: int) -> JsonObject:
        """The trainer's settings stand above a row's or an agent's, since its loss assumes them."""
        asked = {"top_k": sampling.top_k, "min_p": sampling.min_p}
        params: JsonObject = {name: value for name, value in asked.items() if value} | self.params
        stop_ids = sorted({*sampling.stop_ids, *(params.get("stop_token_ids") or ())})
        return params | {"max_tokens": room, "stop_token_ids": stop_ids}

    def _chunk_of(self, reply: ClientReply) -> Chunk:
        ids, reason = reply.ids, reply.stop_reason
        experts = reply.routed_experts if ids else None
        chunk = Chunk(ids, reply.logprobs, reply.oldest, routed_experts=experts, sampling_mask=reply.sampling_mask)
        if reason == "completed":  # verl's one word for both of vLLM's.
            reason = "stop" if ids and self._format.is_stop(ids[-1]) else "length"
        if reason in ("abort", "aborted"):
            return evolve(chunk, finish="abort")
        if reason == "stop" and ids:
            return evolve(chunk, finish="stop")
        if reason == "length":
            return evolve(chunk, finish="length")
        raise EngineError(f"The trainer's inference client ended a reply of {len(ids)} tokens with {reason!r}.")


def engine_error_of(error: Exception, *, is_down: bool = False) -> EngineError:
    """An outage is waited out. As a failure, it would use up the dataset as fast as the trainer can read it."""
    kinds = {kind.__name__ for each in (error, getattr(error, "cause", None)) for kind in type(each).__mro__}
    is_down = is_down or bool(kinds & _OF_AN_OUTAGE) or getattr(error, "status", None) in _BUSY_OR_GONE
    return (UnavailableError if is_down else EngineError)(f"The trainer's inference client raised {describe(error)}")


@cache
def _format_of(tokenizer: Any) -> TokenizerFormat:
    """Trying a template out takes too long to do for each group."""
    return TokenizerFormat(tokenizer)
