"""From the command line's words to an engine."""

import logging
import os
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from attrs import define, field

from gym_adapters.engines.base import Engine
from gym_adapters.engines.fleet import Fleet, fleet_of
from gym_adapters.engines.llamacpp import LlamaCppEngine
from gym_adapters.engines.openai import OpenAIEngine
from gym_adapters.engines.policy import PolicyEngine, is_policy_server
from gym_adapters.engines.scripted import ScriptedEngine
from gym_adapters.engines.served import ServedEngine
from gym_adapters.engines.sglang import SGLangEngine, model_info
from gym_adapters.engines.transformers import DEFAULT_MODEL, TransformersEngine
from gym_adapters.engines.vllm import VLLMEngine
from gym_adapters.user_code import load
from gym_core import InputError, ModelReply, ModelRequest, SetupError
from gym_core.keys import judge_keys

_log = logging.getLogger(__name__)

# The names are also what each server gives as `owned_by` in its list of models.
_SERVED: dict[str, type[ServedEngine]] = {"vllm": VLLMEngine, "sglang": SGLangEngine, "llamacpp": LlamaCppEngine}


Judges = Mapping[str, tuple[str | None, str]]
"""Each judge's model and URL."""


def keys_of(judges: Judges) -> dict[str, str | None]:
    return judge_keys({name: url for name, (_, url) in judges.items()}, os.environ)


def judges_from(judges: Judges) -> dict[str, Engine]:
    keys = keys_of(judges)
    return {name: OpenAIEngine(url, model, api_key=keys[name]) for name, (model, url) in judges.items()}


def choose_engine(
    name: str,
    model: str | None,
    urls: Sequence[str],
    *,
    api_key: str | None,
    tokenizer: str | None,
    needs_ids: bool,
    chat_template: str | None = None,
    must_be_gated: bool | None = None,
) -> Engine:
    """A served agent says whether a policy server `must_be_gated`, and then calls one under each rollout's key."""
    if name in ("transformers", "scripted") and urls:
        raise InputError(f"The {name} engine runs in this process. Leave out --model-url, or choose another --engine.")
    if chat_template and name in ("openai", "scripted"):
        raise InputError(f"The {name} engine renders no prompts, so it cannot use --chat-template. Leave that out.")
    if name == "scripted":
        return ScriptedEngine(load(model) if model and ":" in model else None)
    if not urls:
        if name not in ("auto", "transformers"):
            raise InputError(f"The {name} engine needs --model-url, such as http://127.0.0.1:8000/v1.")
        return TransformersEngine(model or DEFAULT_MODEL, chat_template=chat_template)
    if name in _SERVED:
        return _SERVED[name](urls, model, api_key=api_key, tokenizer=tokenizer, chat_template=chat_template)
    chat = OpenAIEngine(urls, model, api_key=api_key)
    if name == "openai":
        return chat
    return _AutoEngine(urls, model, api_key, tokenizer, needs_ids, must_be_gated, chat_template, engine=chat)


@define
class _AutoEngine(Engine):
    """Becomes the engine for whichever server answers."""

    urls: Sequence[str]
    model: str | None
    api_key: str | None = field(repr=False)
    tokenizer: str | None
    needs_ids: bool
    must_be_gated: bool | None
    chat_template: str | None
    gives_token_ids: bool = False
    provides: Collection[str] = ()
    fleet: Fleet | None = None
    _engine: Engine = field(kw_only=True)

    async def open(self) -> Mapping[str, Any]:
        if self.must_be_gated is not None and await is_policy_server(self.urls[0]):
            if len(self.urls) > 1:
                raise SetupError("An agent has one policy server. Give the engines' URLs to that server instead.")
            if self.chat_template:
                raise SetupError("The policy server renders the prompts. Give --chat-template to it, and not here.")
            self._engine = PolicyEngine(self.urls[0], must_be_gated=self.must_be_gated)
            return await self._engine.open()
        fleet = Fleet(self.urls[0], self.model, self.api_key)
        await fleet.open()
        owner = str(fleet.card.get("owned_by"))
        # SGLang's router writes its own list. vLLM's passes the engine's on.
        if owner == "local" and (await model_info(fleet.first))[0]:
            owner = "sglang"
        if owner in _SERVED:
            identity = await self._open_served(_SERVED[owner])
        elif self.chat_template:
            raise SetupError(
                f"{self.urls[0]} is called through its chat route, where it renders the prompts itself. Give the "
                "template to that server in place of --chat-template, or name its kind with --engine."
            )
        else:
            identity = await self._engine.open()
        self.gives_token_ids, self.provides = self._engine.gives_token_ids, self._engine.provides
        self.fleet = fleet_of(self._engine)
        return identity

    async def _open_served(self, kind: type[ServedEngine]) -> Mapping[str, Any]:
        self._engine = engine = kind(
            self.urls, self.model, api_key=self.api_key, tokenizer=self.tokenizer, chat_template=self.chat_template
        )
        try:
            return await engine.open()
        except SetupError as error:
            if self.needs_ids or self.tokenizer or self.chat_template:
                raise
            identity = await engine.open_for_chat()
            _log.warning("Using the chat route, so a generation cannot continue after a kill. %s", error)
            return identity

    def __getattr__(self, name: str) -> Any:
        """What only some engines have, such as `check_takes_tools`."""
        if name.startswith("_"):  # A copy is asked for such names before it has an engine.
            raise AttributeError(name)
        return getattr(self._engine, name)

    async def generate(self, request: ModelRequest) -> ModelReply:
        return await self._engine.generate(request)

    async def aclose(self) -> None:
        await self._engine.aclose()
