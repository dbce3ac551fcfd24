"""From what a user gives to the open parts of a run."""

from collections.abc import Iterable, Mapping
from contextlib import AsyncExitStack
from functools import partial

from gym_adapters.engines.base import Engine
from gym_adapters.environments.episode_server import EpisodeServer
from gym_adapters.environments.in_workers import Executor, SessionMaker, WorkerEnvironment
from gym_adapters.environments.local import LocalEnvironment
from gym_adapters.environments.remote import ResourcesServer
from gym_adapters.environments.resources import Resources
from gym_adapters.environments.session import Environment
from gym_adapters.workers.pool import Backend
from gym_core import InputError
from gym_core.strict_json import JsonObject

Given = type[Resources] | Environment | EpisodeServer
Target = Environment | EpisodeServer
"""What a rollout is played against."""
Part = Target | Engine


def environment_of(given: Given) -> Target:
    return given if isinstance(given, Environment | EpisodeServer) else LocalEnvironment(given)


def environments_in(given: Given | Mapping[str, type[Resources] | ResourcesServer]) -> dict[str, Target]:
    if not isinstance(given, Mapping):
        return {"": environment_of(given)}
    if not given or any(isinstance(each, EpisodeServer) for each in given.values()):
        raise InputError("Give one or more Resources classes or ResourcesServers by name. An EpisodeServer runs alone.")
    return {name: environment_of(each) for name, each in given.items()}


def moved_to_workers(environments: Mapping[str, Target], executor: Executor) -> tuple[dict[str, Target], Backend]:
    """The same environments, with the sessions of each class in the executor's workers, and those workers."""
    classes = {name: each.resources for name, each in environments.items() if isinstance(each, LocalEnvironment)}
    if not hasattr(executor, "backend"):
        raise InputError(f"{executor!r:.60} is not an executor. Pass a ProcessExecutor or a RayExecutor.")
    if not classes:
        raise InputError("An executor runs Resources classes, and this run has only servers. Leave it out.")
    workers = executor.backend(partial(SessionMaker, classes))
    moved = {name: WorkerEnvironment(resources, workers, name) for name, resources in classes.items()}
    return {**environments, **moved}, workers


async def open_parts(stack: AsyncExitStack, parts: Iterable[tuple[str, Part]]) -> JsonObject:
    """Returns their settings, each name after its part's prefix."""
    settings: JsonObject = {}
    for prefix, part in parts:
        stack.push_async_callback(part.aclose)
        own = await part.open() or {}
        settings |= {prefix + name: value for name, value in own.items()}
    return settings


def judge_parts(judges: Mapping[str, Engine]) -> list[tuple[str, Part]]:
    return [(f"judge {name} ", judge) for name, judge in judges.items()]
