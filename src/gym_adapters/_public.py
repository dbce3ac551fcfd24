"""The public names of `gym_adapters`, in the form of `gym_core._public`."""

from gym_adapters.engines.base import Engine as Engine
from gym_adapters.environments.episode_server import EpisodeServer as EpisodeServer
from gym_adapters.environments.isolation import ProcessExecutor as ProcessExecutor
from gym_adapters.environments.remote import ResourcesServer as ResourcesServer
from gym_adapters.environments.resources import Resources as Resources
from gym_adapters.environments.tools import ToolError as ToolError
from gym_adapters.environments.tools import tool as tool
from gym_adapters.evaluation.collector import Collector as Collector
from gym_adapters.evaluation.fixture import VerifierFixture as VerifierFixture
from gym_adapters.runtime.agent import Agent as Agent
from gym_adapters.runtime.episode import Episode as Episode
from gym_adapters.runtime.rollouts import Rollouts as Rollouts
from gym_adapters.workspace.manifests import load_manifest as load_manifest
