"""The public names of `gym_adapters`."""

from gym_adapters.engines.base import Engine
from gym_adapters.environments.episode_server import EpisodeServer
from gym_adapters.environments.isolation import ProcessExecutor
from gym_adapters.environments.remote import ResourcesServer
from gym_adapters.environments.resources import Resources
from gym_adapters.environments.tools import ToolError, tool
from gym_adapters.evaluation.eval_rollouts import Collector
from gym_adapters.evaluation.fixture import VerifierFixture
from gym_adapters.runtime.agent import Agent
from gym_adapters.runtime.episode import Episode
from gym_adapters.runtime.rollouts import Rollouts
from gym_adapters.sandboxes.bubblewrap import Bubblewrap
from gym_adapters.sandboxes.harbor import harbor_tasks
from gym_adapters.sandboxes.sandbox import Sandbox
from gym_adapters.sandboxes.unconfined import Unconfined
from gym_adapters.workspace.catalog import load_manifest

__all__ = [
    "Agent",
    "Bubblewrap",
    "Collector",
    "Engine",
    "Episode",
    "EpisodeServer",
    "ProcessExecutor",
    "Resources",
    "ResourcesServer",
    "Rollouts",
    "Sandbox",
    "ToolError",
    "Unconfined",
    "VerifierFixture",
    "harbor_tasks",
    "load_manifest",
    "tool",
]
