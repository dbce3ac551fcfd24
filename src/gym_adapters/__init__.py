"""Running rollouts: all of gym-core's I/O, on anyio."""

from gym_adapters.engines.base import Engine
from gym_adapters.runtime.agent import Agent
from gym_adapters.runtime.dispatch import EpisodeServer
from gym_adapters.runtime.episode import Episode
from gym_adapters.runtime.remote import ResourcesServer
from gym_adapters.runtime.resources import Resources
from gym_adapters.runtime.rollouts import Rollouts
from gym_adapters.runtime.tools import ToolError, tool

__all__ = [
    "Agent",
    "Engine",
    "Episode",
    "EpisodeServer",
    "Resources",
    "ResourcesServer",
    "Rollouts",
    "ToolError",
    "tool",
]
