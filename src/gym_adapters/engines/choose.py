"""From the command line's words to an engine."""

from typing import Literal

from gym_adapters.engines.base import Engine
from gym_adapters.engines.openai import OpenAIEngine
from gym_adapters.engines.scripted import ScriptedEngine
from gym_adapters.engines.transformers import DEFAULT_MODEL, TransformersEngine
from gym_adapters.workspace.code import load
from gym_core import InputError


def choose_engine(
    name: Literal["auto", "transformers", "openai", "scripted"], model: str | None, url: str | None, api_key: str | None
) -> Engine:
    if name in ("transformers", "scripted") and url:
        raise InputError(f"The {name} engine runs in this process. Leave out --model-url, or choose another --engine.")
    if name == "scripted":
        return ScriptedEngine(load(model) if model and ":" in model else None)
    if url:
        return OpenAIEngine(url, model, api_key=api_key)
    if name in ("auto", "transformers"):
        return TransformersEngine(model or DEFAULT_MODEL)
    raise InputError(f"The {name} engine needs --model-url, such as http://127.0.0.1:8000/v1.")
