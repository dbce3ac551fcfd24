"""Engines: what answers model calls."""

from gym_adapters.engines.chunks import Chunk
from gym_adapters.engines.llamacpp import LlamaCppEngine
from gym_adapters.engines.openai import OpenAIEngine
from gym_adapters.engines.scripted import ScriptedEngine
from gym_adapters.engines.sglang import SGLangEngine
from gym_adapters.engines.tokens import Sampling, TokenEngine
from gym_adapters.engines.transformers import TransformersEngine
from gym_adapters.engines.vllm import VLLMEngine

__all__ = [
    "Chunk",
    "LlamaCppEngine",
    "OpenAIEngine",
    "SGLangEngine",
    "Sampling",
    "ScriptedEngine",
    "TokenEngine",
    "TransformersEngine",
    "VLLMEngine",
]
