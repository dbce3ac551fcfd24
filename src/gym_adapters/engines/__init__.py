"""Engines: what answers model calls."""

from gym_adapters.engines.openai import OpenAIEngine
from gym_adapters.engines.scripted import ScriptedEngine
from gym_adapters.engines.transformers import TransformersEngine

__all__ = ["OpenAIEngine", "ScriptedEngine", "TransformersEngine"]
