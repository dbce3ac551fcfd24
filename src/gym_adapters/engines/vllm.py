"""vLLM, through `/v1/completions` with token ids."""

from collections.abc import AsyncGenerator
from functools import partial
from typing import Any, Literal

from gym_adapters.engines.chat_format import ChatFormat
from gym_adapters.engines.chunks import Chunk
from gym_adapters.engines.served import SHARED_SETTINGS, ServedEngine, common_settings, seed_at, spans_from
from gym_adapters.engines.tokens import Sampling
from gym_core import chat
from gym_core.capture.call import Version

_FINISHES: dict[str, Literal["stop", "length", "abort"]] = {
    "stop": "stop",
    "length": "length",
    "repetition": "length",  # It ends a degenerate reply, with no stop token.
    "abort": "abort",
}


class VLLMEngine(ServedEngine):
    """A vLLM server, with exact tokens."""

    _extras = (
        *SHARED_SETTINGS,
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

    def sample(self, sampling: Sampling) -> AsyncGenerator[Chunk, None]:
        body = {"repetition_penalty": 1.0} | common_settings(sampling)
        body |= {
            "model": self._model,
            "prompt": sampling.packed_prompt,
            "max_tokens": sampling.max_tokens,  # Never null, which it reads as 16.
            "seed": seed_at(sampling, sampling.position),
            "stop_token_ids": list(sampling.stop_ids),
            "logprobs": 0,
            "return_token_ids": True,
            "return_weight_versions": True,
            "stream": True,
            "stream_options": {"include_usage": True, "continuous_usage_stats": True},
        }
        if wanted := chat.params_to_chat(sampling.request.params).get("response_format"):
            body["response_format"] = wanted
        return self._stream(sampling, "/completions", body, partial(self._read, self.weight_version))

    def _read(self, version: Version, event: Any) -> Chunk | None:
        if not event["choices"]:
            return None
        [choice] = event["choices"]
        versions = choice.get("weight_versions")
        return Chunk(
            list(choice.get("token_ids") or []),
            list((choice.get("logprobs") or {}).get("token_logprobs") or []),
            self._version_since(version),
            _FINISHES.get(choice.get("finish_reason")),
            text=str(choice.get("text") or ""),
            total=(event.get("usage") or {}).get("completion_tokens"),
            spans=[span for span in spans_from(versions, None) if span.version is not None] if versions else (),
        )

    async def _find_format(self) -> ChatFormat:
        # An adapter's own entry names its base model as `parent`.
        card = self.fleet.card
        return await self._load_format(card.get("parent") or card.get("root") or self._model)
