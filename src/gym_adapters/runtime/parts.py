"""The parts of a run: opening them, and checking that they meet each other's needs."""

from collections.abc import Iterable, Mapping
from contextlib import AsyncExitStack

from gym_adapters.engines.base import Engine
from gym_adapters.environments.local import LocalEnvironment
from gym_adapters.environments.remote import ResourcesServer
from gym_adapters.environments.resources import Resources
from gym_adapters.environments.session import Environment
from gym_adapters.runtime.agent import Agent
from gym_adapters.runtime.dispatch import EpisodeServer
from gym_adapters.runtime.settings import Settings
from gym_core import InputError
from gym_core.capabilities import Component, unmet
from gym_core.strict_json import JsonObject

Given = type[Resources] | ResourcesServer | EpisodeServer


def environment_of(given: Given) -> Environment:
    return given if isinstance(given, ResourcesServer | EpisodeServer) else LocalEnvironment(given)


def environments_in(given: Given | Mapping[str, type[Resources] | ResourcesServer]) -> dict[str, Environment]:
    if not isinstance(given, Mapping):
        return {"": environment_of(given)}
    if not given or any(isinstance(each, EpisodeServer) for each in given.values()):
        raise InputError("Give one or more Resources classes or ResourcesServers by name. An EpisodeServer runs alone.")
    return {name: environment_of(each) for name, each in given.items()}


async def open_run(stack: AsyncExitStack, settings: Settings, environments: Mapping[str, Environment]) -> JsonObject:
    """Returns the settings of the run and of its parts."""
    named: list[tuple[str, Environment | Engine]] = [(name and f"{name} ", each) for name, each in environments.items()]
    bound = {"seed": settings.seed, "agent": settings.agent.__name__, "max_steps": settings.max_steps}
    return bound | await open_parts(stack, [*named, ("", settings.engine), *judge_parts(settings.judges)])


async def open_parts(stack: AsyncExitStack, parts: Iterable[tuple[str, Environment | Engine]]) -> JsonObject:
    """Returns their settings, each name after its part's prefix."""
    bound: JsonObject = {}
    for prefix, part in parts:
        stack.push_async_callback(part.aclose)
        bound |= {prefix + key: value for key, value in (await part.open() or {}).items()}
    return bound


def judge_parts(judges: Mapping[str, Engine]) -> list[tuple[str, Environment | Engine]]:
    return [(f"judge {name} ", judge) for name, judge in judges.items()]


def unmet_needs(environment: Environment, agent: type[Agent], engine: Engine, model_name: object) -> list[str]:
    """Ask once they are open."""
    model = Component.model(str(model_name or type(engine).__name__), getattr(engine, "gives_token_ids", False))
    loop = Component.saving("agent", agent.__name__, agent.checkpoint_mode)
    return unmet([environment.component, loop.declaring(agent), model.declaring(engine)])
