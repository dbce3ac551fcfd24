"""SGLang, through `/generate` with token ids."""

import base64
import re
from collections.abc import AsyncGenerator, Callable, Mapping
from contextlib import aclosing, suppress
from functools import partial
from typing import Any, ClassVar

import orjson
from attrs import define

from gym_adapters.engines.chat_format import ChatFormat
from gym_adapters.engines.chunks import Chunk
from gym_adapters.engines.refusals import SHAPE_ERRORS, ContextFull
from gym_adapters.engines.served import (
    REPLAY_SETTINGS,
    SHARED_SETTINGS,
    ServedEngine,
    common_settings,
    json_schema_of,
    seed_at,
    spans_from,
    stream_settings,
)
from gym_adapters.engines.shapes import Places, Run
from gym_adapters.engines.streams import Reader
from gym_adapters.engines.tokenizer_format import first_line
from gym_adapters.engines.tokens import Sampling
from gym_adapters.engines.weights import version_from
from gym_adapters.http import Server, Unreachable, json_of
from gym_adapters.limits import max_bytes
from gym_adapters.threads import in_thread
from gym_core import SetupError, strict_json
from gym_core.capture.call import Version
from gym_core.capture.experts import RoutedExperts
from gym_core.rollout import extras
from gym_core.strict_json import JsonObject

_CONTEXT_MARGIN = 2  # Some versions refuse a request that would fill the window to the last token.
_UNFINISHED = b'"finish_reason":null'
_VERSION = re.compile(rb'"weight_version":(?:"[^"\\]*"|null)')
_INFO_ROUTES = ("/../model_info", "/../get_model_info")  # Its router has only the second.


class SGLangEngine(ServedEngine):
    """An SGLang server, with exact tokens."""

    logprob_scale = "tempered"
    _extras = (
        *SHARED_SETTINGS,
        *REPLAY_SETTINGS,
        *("repetition_penalty", "logit_bias", "min_tokens", "ignore_eos", "regex", "ebnf", "priority", "cache_salt"),
    )
    _chat_extras = (
        *("continue_final_message", "custom_logit_processor", "custom_params", "lora_path", "no_stop_trim"),
        *("separate_reasoning", "session_params", "skip_special_tokens", "stop_regex", "session_id", "thinking"),
        *("images_config", "max_dynamic_patch", "min_dynamic_patch", "mm_processor_kwargs", "watermark"),
    )
    _salt_fields = ("cache_salt", "extra_key")  # Older versions know only the second.
    _remedies: ClassVar[Mapping[str, str]] = {
        extras.RETURN_EXPERTS: "Start SGLang on a mixture-of-experts model with --enable-return-routed-experts",
        extras.RETURN_MASK: "Upgrade SGLang",
    }
    _expert_shape: tuple[int, int] | None = None

    async def open(self) -> Mapping[str, Any]:
        self._version_route, self._info = await model_info(self.fleet.first)
        self._expert_shape = None
        return await super().open()

    def sample(self, sampling: Sampling) -> AsyncGenerator[Chunk, None]:
        if extras.is_on(sampling.request.params, extras.RETURN_EXPERTS):
            return self._sample_with_experts(sampling)
        return self._sample(sampling, None)

    async def _sample_with_experts(self, sampling: Sampling) -> AsyncGenerator[Chunk, None]:
        if self._expert_shape is None:
            # Not its `model_path`, which a weight update moves to a folder that may be gone by now.
            model = self._tokenizer or self._info.get("tokenizer_path") or self._model
            self._expert_shape = await in_thread(expert_shape_of, model)
        async with aclosing(self._sample(sampling, self._expert_shape)) as chunks:
            async for chunk in chunks:
                yield chunk

    def _sample(self, sampling: Sampling, expert_shape: tuple[int, int] | None) -> AsyncGenerator[Chunk, None]:
        length = len(sampling.packed_prompt)
        room = self._window_for(length) - length - _CONTEXT_MARGIN
        settings = common_settings(sampling) | stream_settings(sampling)
        settings |= {
            "max_new_tokens": max(1, min(sampling.max_tokens, room)),
            "sampling_seed": seed_at(sampling, sampling.position),
            "stop_token_ids": list(sampling.stop_ids),
        }
        settings.pop("cache_salt", None)  # It goes into our own.
        if "min_tokens" in settings:
            settings["min_new_tokens"] = min(settings.pop("min_tokens"), settings["max_new_tokens"])
        if schema := json_schema_of(sampling):
            settings["json_schema"] = strict_json.dumps(schema).decode()
        body = {
            "input_ids": sampling.packed_prompt,
            "sampling_params": settings,
            "return_logprob": True,
            "stream": True,
        }
        if "priority" in settings:
            body["priority"] = settings.pop("priority")
        if self.fleet.card.get("parent"):
            body["lora_path"] = self._model
        if expert_shape:
            body |= {"return_routed_experts": True, "routed_experts_start_len": sampling.experts_from}
        if extras.is_on(sampling.request.params, extras.RETURN_MASK):
            body["return_sampling_mask"] = True
        reader = _Reader(partial(self._version_since, self.weight_version), length, expert_shape)
        return self._stream(sampling, "/../generate", body, reader)

    async def _find_format(self) -> ChatFormat:
        return await self._load_format(self._info.get("tokenizer_path") or self._model)


async def model_info(server: Server) -> tuple[str | None, JsonObject]:
    """The route at which SGLang, or a router for it, describes the model, and what it says there."""
    for route in _INFO_ROUTES:
        with suppress(Unreachable):
            info = json_of(await server.probe(route))
            if isinstance(info, dict) and "tokenizer_path" in info:
                return route, info
    return None, {}


def expert_shape_of(model: str) -> tuple[int, int]:
    """The layers and the experts per token, since SGLang sends experts with no shape. Blocks."""
    import transformers

    try:
        config = transformers.AutoConfig.from_pretrained(model, trust_remote_code=False).get_text_config()
        return int(config.num_hidden_layers), int(config.num_experts_per_tok)
    except Exception as error:
        raise SetupError(
            f"return_routed_experts needs num_hidden_layers and num_experts_per_tok from the config of {model!r}. "
            f"Name a folder that has the model's config.json with --tokenizer. {first_line(error)}"
        ) from None


@define
class _Reader(Reader):
    """Each event repeats the whole reply, unless the server runs with `--incremental-streaming-output`."""

    places = Places(
        id=("meta_info", "output_token_logprobs", 0, 1),
        logprob=("meta_info", "output_token_logprobs", 0, 0),
        text=("text",),
        total=("meta_info", "completion_tokens"),
    )
    our_version: Callable[[], Version]
    prompt_length: int
    expert_shape: tuple[int, int] | None
    tokens: int = 0
    characters: int = 0

    def read(self, event: Any) -> Chunk:
        meta, text = event["meta_info"], event.get("text") or ""
        finish = (meta.get("finish_reason") or {}).get("type")
        spans = spans_from(meta.get("weight_versions") or [], self.our_version())
        if finish == "abort":  # What it says of tokens may be emptied or repeated.
            return Chunk([], [], finish="abort", spans=spans)
        taken = meta.get("prompt_tokens") or 0
        if 0 < taken < self.prompt_length:  # It runs with --allow-auto-truncate.
            raise ContextFull(f"This model's maximum context length is {taken} tokens.")
        entries, total = meta.get("output_token_logprobs") or [], meta["completion_tokens"]
        is_whole = len(entries) >= total or (self.tokens and len(entries) > total - self.tokens)
        new = slice(self.tokens, total) if is_whole else slice(None)
        entries, text = entries[new], text[self.characters :] if is_whole else text
        logprobs, mask, experts = [entry[0] for entry in entries], None, None
        if "output_token_sampling_mask" in meta:
            logprobs, mask = meta["output_token_sampling_logprobs"][new], meta["output_token_sampling_mask"][new]
        if self.expert_shape and meta.get("routed_experts"):
            experts = RoutedExperts.from_bytes(base64.b64decode(meta["routed_experts"]), 4, *self.expert_shape)
        self.tokens += len(entries)
        self.characters += len(text)
        return Chunk(
            [entry[1] for entry in entries],
            logprobs,
            version_from(meta.get("weight_version"), self.our_version()),
            finish if finish in ("stop", "length") else None,
            text=text,
            total=total,
            spans=spans,
            routed_experts=experts,
            sampling_mask=mask,
        )

    def event_for(self, run: Run) -> Any:
        meta = {
            "output_token_logprobs": list(zip(run.logprobs, run.ids, strict=True)),
            "completion_tokens": run.total,
            "weight_version": run.sample["meta_info"].get("weight_version"),
        }
        return {"text": run.text, "meta_info": meta}

    def needed(self, events: list[bytes]) -> list[bytes]:
        """An event that has the whole reply so far stands for those before it, if they have nothing else to say.

        The marks that are looked for cannot stand within a string, where their quotes would have backslashes.
        """
        if len(events) < 3 or not (version := _VERSION.search(events[0])):
            return events
        quiet = 0
        for event in events:
            is_plain = event.endswith(b"}") and version[0] in event and _UNFINISHED in event
            if not is_plain or b'"error":' in event:
                break
            quiet += 1
        return events[quiet - 1 :] if quiet and _is_whole(events[quiet - 1]) else events


def _is_whole(text: bytes) -> bool:
    if not strict_json.fits_in_memory(text, max_bytes()):
        return False
    try:
        meta = orjson.loads(text)["meta_info"]
        return bool(len(meta["output_token_logprobs"]) == meta["completion_tokens"])
    except SHAPE_ERRORS:
        return False
