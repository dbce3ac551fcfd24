"""vLLM, through `/v1/completions` with token ids.

That route streams neither routed experts nor sampling masks, so a request for either goes to `/inference/v1/generate`,
which a server has only with `--enable-scale-out`.
"""

import base64
import re
from collections.abc import AsyncGenerator, Callable, Mapping
from functools import partial
from typing import Any, ClassVar, Literal

from attrs import define

from gym_adapters.engines.chat_format import ChatFormat
from gym_adapters.engines.chunks import Chunk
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
from gym_adapters.engines.tokens import Sampling
from gym_core import chat
from gym_core.capture.call import Version
from gym_core.capture.experts import RoutedExperts
from gym_core.rollout import extras
from gym_core.strict_json import JsonObject

_FINISHES: dict[str, Literal["stop", "length", "abort"]] = {
    "stop": "stop",
    "length": "length",
    "repetition": "length",  # It ends a degenerate reply, with no stop token.
    "abort": "abort",
}
_STREAMED = {"stream": True, "stream_options": {"include_usage": True, "continuous_usage_stats": True}}
_NPY_HEADER = re.compile(
    rb"\x93NUMPY\x01\x00..\{'descr': '[<|][iu](\d)', 'fortran_order': False, 'shape': \(\d+, (\d+), (\d+)\), \} *\n",
    re.DOTALL,
)


class VLLMEngine(ServedEngine):
    """A vLLM server, with exact tokens."""

    _extras = (
        *SHARED_SETTINGS,
        *REPLAY_SETTINGS,
        *("repetition_penalty", "logit_bias", "structured_outputs", "allowed_token_ids", "bad_words", "min_tokens"),
        *("ignore_eos", "repetition_detection", "priority", "vllm_xargs", "watermarking", "cache_salt"),
    )
    _chat_extras = (
        *("add_generation_prompt", "add_special_tokens", "chat_template", "continue_final_message", "documents"),
        *("echo", "include_reasoning", "include_stop_str_in_output", "length_penalty", "media_io_kwargs"),
        *("mm_processor_kwargs", "skip_special_tokens", "spaces_between_special_tokens", "thinking_token_budget"),
        *("truncate_prompt_tokens", "truncation_side", "use_beam_search", "kv_transfer_params", "session_id"),
    )
    _salt_fields = ("cache_salt",)
    _version_route = "/../weight_info"
    _remedies: ClassVar[Mapping[str, str]] = {
        extras.RETURN_EXPERTS: "Start vLLM on a mixture-of-experts model with --enable-return-routed-experts",
        extras.RETURN_MASK: "Start vLLM with --return-sampling-mask --logprobs-mode processed_logprobs",
    }

    def sample(self, sampling: Sampling) -> AsyncGenerator[Chunk, None]:
        params = sampling.request.params
        settings = {"repetition_penalty": 1.0} | common_settings(sampling) | stream_settings(sampling)
        settings |= {
            "max_tokens": sampling.max_tokens,  # Never null, which it reads as 16.
            "seed": seed_at(sampling, sampling.position),
            "stop_token_ids": list(sampling.stop_ids),
            "logprobs": 0,
        }
        reader = _Reader(partial(self._version_since, self.weight_version), params)
        if any(extras.is_on(params, switch) for switch in REPLAY_SETTINGS):
            return self._stream(sampling, "/../inference/v1/generate", self._replay_body(sampling, settings), reader)
        body = settings | _STREAMED | {"model": self._model, "prompt": sampling.packed_prompt}
        body |= {"return_token_ids": True, "return_weight_versions": True}
        if wanted := chat.params_to_chat(params).get("response_format"):
            body["response_format"] = wanted
        return self._stream(sampling, "/completions", body, reader)

    def _replay_body(self, sampling: Sampling, settings: JsonObject) -> JsonObject:
        """This route takes the engine's own `SamplingParams`, in which a few settings have other names or places."""
        body: JsonObject = {"model": self._model, "token_ids": sampling.packed_prompt, **_STREAMED}
        settings.pop("cache_salt", None)  # It goes into our own.
        if "priority" in settings:
            body["priority"] = settings.pop("priority")
        if "vllm_xargs" in settings:
            settings["extra_args"] = settings.pop("vllm_xargs")
        if schema := json_schema_of(sampling):
            settings["structured_outputs"] = {"json": schema}
        return body | {"sampling_params": settings | {"routed_experts_prompt_start": sampling.experts_from}}

    async def _find_format(self) -> ChatFormat:
        # An adapter's own entry names its base model as `parent`.
        card = self.fleet.card
        return await self._load_format(card.get("parent") or card.get("root") or self._model)


@define
class _Reader(Reader):
    places = Places(
        id=("choices", 0, "token_ids", 0),
        logprob=("choices", 0, "logprobs", "token_logprobs", 0),
        text=("choices", 0, "text"),
        total=("usage", "completion_tokens"),
    )
    our_version: Callable[[], Version]
    params: Mapping[str, Any]

    def read(self, event: Any) -> Chunk | None:
        if not event["choices"]:
            return None
        [choice] = event["choices"]
        versions = choice.get("weight_versions")
        finish = _FINISHES.get(choice.get("finish_reason"))
        # A server that is set up for them sends both unasked. An abort may come before any token is routed.
        experts, mask = choice.get("routed_experts"), choice.get("sampling_mask")
        has_experts = experts and finish != "abort" and extras.is_on(self.params, extras.RETURN_EXPERTS)
        return Chunk(
            list(choice.get("token_ids") or []),
            _logprobs_in(choice.get("logprobs") or {}),
            self.our_version(),
            finish,
            text=str(choice.get("text") or ""),
            total=(event.get("usage") or {}).get("completion_tokens"),
            spans=[span for span in spans_from(versions, None) if span.version is not None] if versions else (),
            routed_experts=_experts_in(experts) if has_experts else None,
            sampling_mask=mask if mask and extras.is_on(self.params, extras.RETURN_MASK) else None,
        )

    def event_for(self, run: Run) -> Any:
        choice = {"token_ids": run.ids, "logprobs": {"token_logprobs": run.logprobs}, "text": run.text}
        return {"choices": [choice], "usage": {"completion_tokens": run.total}}


def _logprobs_in(logprobs: JsonObject) -> list[float]:
    if "content" in logprobs:
        return [token["logprob"] for token in logprobs["content"] or []]
    return list(logprobs.get("token_logprobs") or [])


def _experts_in(encoded: str) -> RoutedExperts:
    """From a NumPy file in base64. NumPy itself is not a dependency."""
    file = base64.b64decode(encoded)
    header = _NPY_HEADER.match(file)
    if header is None:
        raise ValueError("not an array of whole numbers with three axes")
    width, layers, per_token = map(int, header.groups())
    return RoutedExperts.from_bytes(file[header.end() :], width, layers, per_token)
