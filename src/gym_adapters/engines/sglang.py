"""SGLang, through `/generate` with token ids."""

from collections.abc import AsyncGenerator, Callable
from contextlib import suppress
from functools import partial
from typing import Any

from attrs import define

from gym_adapters.engines.chat_format import ChatFormat
from gym_adapters.engines.served import ServedEngine, common_settings, json_schema_of, seed_at, spans_from, version_from
from gym_adapters.engines.tokens import Chunk, Sampling
from gym_adapters.http import Unreachable, json_of
from gym_core import strict_json
from gym_core.capture.call import Version

_CONTEXT_MARGIN = 2  # It refuses a request that would fill the window to the last token.


class SGLangEngine(ServedEngine):
    """An SGLang server, with exact tokens."""

    logprob_scale = "tempered"
    _extras = (*ServedEngine._extras, "repetition_penalty")

    def sample(self, sampling: Sampling) -> AsyncGenerator[Chunk, None]:
        room = (self._context_length or 2**31) - len(sampling.prompt_ids) - _CONTEXT_MARGIN
        settings = common_settings(sampling)
        settings |= {
            "max_new_tokens": max(1, min(sampling.max_tokens, room)),
            "sampling_seed": seed_at(sampling, sampling.position),
        }
        if schema := json_schema_of(sampling):
            settings["json_schema"] = strict_json.dumps(schema).decode()
        body = {"input_ids": sampling.prompt_ids, "sampling_params": settings, "return_logprob": True, "stream": True}
        if self._fleet.card.get("parent"):
            body["lora_path"] = self._model
        return self._stream(
            sampling, "/../generate", body, _Reader(partial(self._version_since, self.weight_version)).read
        )

    async def _find_format(self) -> ChatFormat:
        name = self._model
        with suppress(Unreachable, KeyError, TypeError):
            name = json_of(await self._fleet.first.probe("/../model_info"))["tokenizer_path"] or name
        return await self._load_format(name)


@define
class _Reader:
    """Each event repeats the whole reply, unless the server runs with `--incremental-streaming-output`."""

    our_version: Callable[[], Version]
    tokens: int = 0
    characters: int = 0

    def read(self, event: Any) -> Chunk:
        meta, text = event["meta_info"], event.get("text") or ""
        finish = (meta.get("finish_reason") or {}).get("type")
        spans = spans_from(meta.get("weight_versions"), self.our_version())
        if finish == "abort":  # What it says of tokens may be emptied or repeated.
            return Chunk([], [], spans=spans)
        entries, total = meta.get("output_token_logprobs") or [], meta["completion_tokens"]
        if len(entries) >= total or (self.tokens and len(entries) > total - self.tokens):
            entries, text = entries[self.tokens : total], text[self.characters :]
        self.tokens, self.characters = self.tokens + len(entries), self.characters + len(text)
        version = version_from(meta.get("weight_version"))
        return Chunk(
            [entry[1] for entry in entries],
            [entry[0] for entry in entries],
            self.our_version() if version is None else version,
            finish if finish in ("stop", "length") else None,
            text=text,
            total=total,
            spans=spans,
        )
