"""From the command line's words to an engine."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

from attrs import define, field

from gym_adapters.engines.base import Engine
from gym_adapters.engines.fleet import Fleet
from gym_adapters.engines.llamacpp import LlamaCppEngine
from gym_adapters.engines.openai import OpenAIEngine
from gym_adapters.engines.scripted import ScriptedEngine
from gym_adapters.engines.served import ServedEngine
from gym_adapters.engines.sglang import SGLangEngine
from gym_adapters.engines.transformers import DEFAULT_MODEL, TransformersEngine
from gym_adapters.engines.vllm import VLLMEngine
from gym_adapters.workspace.code import load
from gym_core import InputError, ModelReply, ModelRequest, SetupError

_log = logging.getLogger(__name__)

# The names are also what each server gives as `owned_by` in its list of models.
_SERVED: dict[str, type[ServedEngine]] = {"vllm": VLLMEngine, "sglang": SGLangEngine, "llamacpp": LlamaCppEngine}


def choose_engine(
    name: str, model: str | None, urls: Sequence[str], *, api_key: str | None, tokenizer: str | None, needs_ids: bool
) -> Engine:
    if name in ("transformers", "scripted") and urls:
        raise InputError(f"The {name} engine runs in this process. Leave out --model-url, or choose another --engine.")
    if name == "scripted":
        return ScriptedEngine(load(model) if model and ":" in model else None)
    if not urls:
        if name not in ("auto", "transformers"):
            raise InputError(f"The {name} engine needs --model-url, such as http://127.0.0.1:8000/v1.")
        return TransformersEngine(model or DEFAULT_MODEL)
    if name == "auto":
        return _Detected(urls, model, api_key, tokenizer, needs_ids)
    if name == "openai":
        return OpenAIEngine(urls, model, api_key=api_key)
    return _SERVED[name](urls, model, api_key=api_key, tokenizer=tokenizer)


@define
class _Detected(Engine):
    """Becomes the engine for whichever server answers."""

    urls: Sequence[str]
    model: str | None
    api_key: str | None = field(repr=False)
    tokenizer: str | None
    needs_ids: bool
    gives_token_ids: bool = False
    _engine: Engine = field(init=False)

    def __attrs_post_init__(self) -> None:
        self._engine = OpenAIEngine(self.urls, self.model, api_key=self.api_key)

    async def open(self) -> Mapping[str, Any]:
        fleet = Fleet(self.urls[0], self.model, self.api_key)
        await fleet.open()
        if kind := _SERVED.get(str(fleet.card.get("owned_by"))):
            engine = kind(self.urls, self.model, api_key=self.api_key, tokenizer=self.tokenizer)
            try:
                identity = await engine.open()
            except SetupError as error:
                await engine.aclose()
                if self.needs_ids or self.tokenizer:
                    raise
                _log.warning("Using the chat route, so a generation cannot continue after a kill. %s", error)
            else:
                self._engine, self.gives_token_ids = engine, True
                return identity
        return await self._engine.open()

    async def generate(self, request: ModelRequest) -> ModelReply:
        return await self._engine.generate(request)

    async def aclose(self) -> None:
        await self._engine.aclose()
