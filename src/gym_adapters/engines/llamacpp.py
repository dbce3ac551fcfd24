"""llama.cpp's server, through `/completion` with token ids.

When a character spans several tokens, its stream leaves out all but the last. An unstreamed reply has every id, so
a generation is asked for in short slices, each of which finds its prompt in the server's cache. The logprobs of
those tokens are still missing there, and are looked up one by one.
"""

import re
from collections.abc import AsyncGenerator, Mapping, Sequence
from typing import Any, Literal

import anyio

from gym_adapters.engines.chat_format import ChatFormat
from gym_adapters.engines.chunks import Chunk
from gym_adapters.engines.fleet import Fleet
from gym_adapters.engines.refusals import SHAPE_ERRORS
from gym_adapters.engines.served import ServedEngine, common_settings, json_schema_of, seed_at
from gym_adapters.engines.tokens import Sampling
from gym_adapters.http import Unreachable, json_of
from gym_core import EngineError, SetupError
from gym_core.strict_json import JsonObject
from gym_core.templates.markers import MARKER_SHAPE
from gym_core.templates.profile import Profile, reasoning_syntax_of
from gym_core.templates.workarounds import Workarounds

_SLICE_SECONDS = 0.4
_FIRST_SLICE = 4
_CANDIDATES = (32, 2048, 2**20)  # How many of the likeliest tokens to list, in turn, to find one among them.


class LlamaCppEngine(ServedEngine):
    """llama.cpp's `llama-server`, with exact tokens."""

    async def open(self) -> Mapping[str, Any]:
        await self.fleet.open()
        try:
            self._properties = json_of(await self.fleet.first.probe("/../props"))
            context_length = self._properties["default_generation_settings"]["n_ctx"]
            # More generations than slots would evict each other's cache between slices.
            self._slots = anyio.Semaphore(self._properties["total_slots"] * len(self.fleet))
        except (Unreachable, *SHAPE_ERRORS):
            raise SetupError(f"{self.fleet.first.address} has no /props beside it. Is it a llama.cpp server?") from None
        identity = await super().open()
        self._context_length = context_length
        self._whole_character = (await self._format.encode("a", is_start=False))[-1]
        return identity

    async def sample(self, sampling: Sampling) -> AsyncGenerator[Chunk, None]:
        rollout_id, prompt = sampling.request.rollout_id, sampling.prompt_ids
        settings = common_settings(sampling) | {"repeat_penalty": 1.0, "n_probs": 1}
        size = _FIRST_SLICE
        if schema := json_schema_of(sampling):
            settings["json_schema"] = schema
            size = sampling.max_tokens  # A grammar would start afresh with each slice.
        done = 0
        async with self._slots:
            while True:
                size = min(size, sampling.max_tokens - done)
                began, version = anyio.current_time(), self.weight_version
                body = settings | {"n_predict": size, "seed": seed_at(sampling, sampling.position + done)}
                reply = await self._slice(rollout_id, prompt, body)
                try:
                    ids, stop_type = list(reply["tokens"]), reply["stop_type"]
                    seconds_per_token = (anyio.current_time() - began) / max(len(ids), 1)
                    logprobs = await self._logprobs(rollout_id, prompt, reply)
                    done += reply["tokens_predicted"]
                except SHAPE_ERRORS as error:
                    raise EngineError(f"llama.cpp sent a reply of no known shape: {error!r}") from None
                finish: Literal["stop", "length"] | None = None
                if stop_type == "eos":
                    finish = "stop"
                elif done >= sampling.max_tokens or (stop_type != "word" and len(ids) < size):
                    finish = "length"
                yield Chunk(ids, logprobs, self._version_since(version), finish, reply.get("content", ""), total=done)
                if finish:
                    return
                prompt = prompt + ids
                size = max(1, min(2 * size, int(_SLICE_SECONDS / seconds_per_token)))

    async def _slice(self, rollout_id: str, prompt: list[int], body: JsonObject) -> Any:
        """The server fails on a reply that is not UTF-8, such as one that begins inside a character.

        The empty stop string gets past that: it ends the reply after one token or character, and erases its text.
        """
        if "json_schema" in body:
            return await self._complete(rollout_id, prompt, body)
        if not (await self._format.decode(prompt[-4:])).endswith("\ufffd"):
            try:
                return await self._complete(rollout_id, prompt, body)
            except EngineError as error:
                if "Failed to parse input" not in str(error):
                    raise
        return await self._complete(rollout_id, prompt, body | {"stop": [""]})

    async def _logprobs(self, rollout_id: str, prompt: list[int], reply: JsonObject) -> list[float]:
        ids, given = reply["tokens"], reply.get("completion_probabilities", [])
        if [entry["id"] for entry in given] == ids:
            return [entry["logprob"] for entry in given]
        logprobs = []
        for index, token in enumerate(ids):
            own = [entry["logprob"] for entry in given if entry["id"] == token]
            if len(own) == ids.count(token):
                logprobs.append(own[ids[:index].count(token)])
            else:
                logprobs += await self._look_up(rollout_id, prompt + ids[:index], token)
        return logprobs

    async def _look_up(self, rollout_id: str, prompt: list[int], token: int) -> list[float]:
        """Force a token that is a whole character, so that the server lists its raw distribution beside it."""
        for count in _CANDIDATES:
            body = {"n_predict": 1, "temperature": 0, "logit_bias": [[self._whole_character, 1e9]], "n_probs": count}
            for entry in (await self._complete(rollout_id, prompt, body)).get("completion_probabilities", []):
                if found := [each["logprob"] for each in entry["top_logprobs"] if each["id"] == token]:
                    return found[:1]
        return []

    async def _complete(self, rollout_id: str, prompt: list[int], settings: JsonObject) -> Any:
        fields = ["tokens", "content", "stop_type", "tokens_predicted", "completion_probabilities"]
        body = settings | {"prompt": prompt, "return_tokens": True, "cache_prompt": True, "response_fields": fields}
        return await self.fleet.ask(rollout_id, "/../completion", body)

    async def _find_format(self) -> ChatFormat:
        if self._chat_template:
            raise SetupError("llama.cpp renders the template in its GGUF file. To use another, give --tokenizer too.")
        template = str(self._properties.get("chat_template"))
        # The server does not list its control tokens, so they are taken from the template's text.
        markers = [each for each in re.findall(MARKER_SHAPE, template) if re.fullmatch(r"<\S+>|\[/?[A-Z_]+\]", each)]
        markers += [str(self._properties.get(name, "")) for name in ("bos_token", "eos_token")]
        return _ServerFormat(self.fleet, template, markers)


class _ServerFormat(ChatFormat):
    """The template and tokenizer inside the server's GGUF file. Calls with tools go through its chat route."""

    def __init__(self, fleet: Fleet, template: str, markers: list[str]) -> None:
        profile = Profile(reasoning=reasoning_syntax_of(template), workarounds=Workarounds(arguments_as_text=True))
        super().__init__(template, profile, markers, markers)
        self.fleet = fleet

    async def decode(self, ids: Sequence[int]) -> str:
        return str((await self.fleet.ask("", "/../detokenize", {"tokens": list(ids)}))["content"]) if ids else ""

    async def _render(self, messages: list[JsonObject], tools: list[JsonObject], variables: JsonObject) -> str:
        shown = {name: value for name, value in [("tools", tools), ("chat_template_kwargs", variables)] if value}
        return str((await self.fleet.ask("", "/../apply-template", {"messages": messages, **shown}))["prompt"])

    async def _encode(self, text: str, is_start: bool) -> list[int]:
        body = {"content": text, "add_special": is_start, "parse_special": True}
        return list((await self.fleet.ask("", "/../tokenize", body))["tokens"])
