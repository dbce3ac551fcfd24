"""The public names of `gym_adapters` that every run needs."""

from gym_adapters.engines.base import Engine
from gym_adapters.environments.episode_server import EpisodeServer
from gym_adapters.environments.isolation import ProcessExecutor
from gym_adapters.environments.remote import ResourcesServer
from gym_adapters.environments.resources import Resources
from gym_adapters.environments.tools import ToolError, tool
from gym_adapters.evaluation.eval_rollouts import Collector
from gym_adapters.runtime.agent import Agent
from gym_adapters.runtime.episode import Episode
from gym_adapters.scheduling.rollouts import Rollouts

__all__ = [
    "Agent",
    "Collector",
    "Engine",
    "Episode",
    "EpisodeServer",
    "ProcessExecutor",
    "Resources",
    "ResourcesServer",
    "Rollouts",
    "ToolError",
    "tool",
]
