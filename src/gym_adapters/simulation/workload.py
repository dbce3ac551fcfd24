"""The model, the judge and the environment. A rollout has a tool add some numbers to its state, and then answers.

A reply is four tokens: an opening, a number, a closing and the stop. Each number is sampled only once, so the observer
can tell from any transcript, state or row which call it came from.
"""

import asyncio
import json
import re
from collections.abc import AsyncGenerator, Iterable, Mapping
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

from pydantic import BaseModel

from gym_adapters import Engine, Resources, tool
from gym_adapters.engines import Chunk, Sampling, TokenEngine
from gym_adapters.simulation.observer import FIRST_NUMBER, REPLY_LENGTH, PolicyCall, current_observer, numbers_in
from gym_core import ModelReply, ModelRequest, Response, UnavailableError

_STOP, _CALL, _CALL_END, _ANSWER, _ANSWER_END = _MARKERS = range(256, 261)
_SPELLINGS = ["<|end|>", '<tool_call>{"name": "add", "arguments": {"number": ', "}}</tool_call>", "Done ", "."]


class ByteTokenizer:  # As much of Hugging Face's tokenizer as `TokenEngine` uses.
    chat_template = "<tool_call></tool_call><|end|>"
    added_tokens_decoder: Mapping[int, Any] = {_STOP: SimpleNamespace(content="<|end|>", special=True)}

    def apply_chat_template(self, messages: list[Any], *, tools: Any, add_generation_prompt: bool, **_: Any) -> str:
        text = "".join(f"{tool['function']['description']}\n" for tool in tools or ())
        for message in messages:
            calls = (f"<tool_call>{json.dumps(call['function'])}</tool_call>" for call in message.get("tool_calls", ()))
            text += f"{message['role']}:{message['content']}{''.join(calls)}<|end|>"
        return text + "assistant:" if add_generation_prompt else text

    def encode(self, text: str, **_: Any) -> list[int]:
        parts = re.split(r"(<\|end\|>)", text)
        return [token for part in parts for token in ([_STOP] if part == "<|end|>" else part.encode())]

    def decode(self, ids: Iterable[int], **_: Any) -> str:
        spellings = dict(zip(_MARKERS, _SPELLINGS, strict=True))
        return "".join(str(token) if token >= FIRST_NUMBER else spellings.get(token, chr(token)) for token in ids)


async def _reach(engine: str) -> None:
    world = current_observer.get().world
    outage, until = world.outages.get(engine, ("", 0.0))
    if world.time() < until:
        if outage != "hangs":
            raise UnavailableError(f"It {outage}.", retry_after=1.0 if outage == "answers 429" else 0.0)
        await asyncio.sleep(until - world.time())


class SimulatedJudge(Engine):
    async def generate(self, request: ModelRequest) -> ModelReply:
        await asyncio.sleep(current_observer.get().world.rng.uniform(0.005, 0.05))
        await _reach("judge")
        return ModelReply.from_message("Right.")


class SimulatedPolicy(TokenEngine):
    version = 0  # Of the weights that it really has.

    async def generate(self, request: ModelRequest) -> ModelReply:
        await _reach("policy")
        return await super().generate(request) if request.rollout_id else ModelReply.from_message("I am up.")

    async def sample(self, sampling: Sampling) -> AsyncGenerator[Chunk, None]:
        observer, request, context = current_observer.get(), sampling.request, list(sampling.prompt_ids)
        world, earlier = observer.world, numbers_in(request.conversation)
        seed = request.seed if observer.plan.on_stale == "restart" else 0
        call = PolicyCall(request.conversation[0]["content"], request.rollout_id, earlier, seed)
        opening, closing = (_CALL, _CALL_END) if len(earlier) < observer.plan.tool_calls else (_ANSWER, _ANSWER_END)
        reply = (opening, next(observer.unused_numbers), closing, _STOP)
        pace = 0.6 if world.strikes("slow model") else 0.02
        observer.generates(call, sampling.position)
        for position in range(sampling.position, REPLY_LENGTH):
            await asyncio.sleep(pace * world.rng.uniform(0.5, 1.5))
            await _reach("policy")
            token, logprob = reply[position], -world.rng.random()
            context.append(token)
            observer.samples(call, position, context, logprob, self.version)
            yield Chunk([token], [logprob], self.version, "stop" if token == _STOP else None)


class _Added(BaseModel):
    numbers: list[int] = []


class Adding(Resources):
    state: _Added

    @tool
    async def add(self, number: int) -> str:
        """Add."""
        observer = current_observer.get()
        self.state.numbers.append(number)
        observer.acts_on(number, "adds")
        seconds = (1.0, 5.0) if observer.world.strikes("slow tool") else (0.0, 0.03)
        await asyncio.sleep(observer.world.rng.uniform(*seconds))
        return "Added."

    async def verify(self, response: Response) -> dict[str, Any]:
        current_observer.get().acts_on(numbers_in(response.output)[-1], "verifies")
        is_right = not current_observer.get().plan.has_judge
        with suppress(Exception):  # As careless verifiers do.
            is_right = is_right or await self.judge("judge", "Is it right?") == "Right."
        return {"reward": float(is_right), "added": self.state.numbers}


class ExportedAdding(Adding):
    checkpoint_mode = "exported"
