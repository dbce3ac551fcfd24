"""From the words of `gym serve` to what a server runs. Each worker does this for itself."""

import os
from collections.abc import Collection
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from gym_adapters.asgi.agent import agent_shard
from gym_adapters.engines.choose import Judges, choose_engine, judges_from
from gym_adapters.environments.in_workers import SessionMaker, WorkerEnvironment
from gym_adapters.environments.local import LocalEnvironment
from gym_adapters.environments.resources import Resources, with_settings
from gym_adapters.foreign.loading import load_environment
from gym_adapters.runtime.agent import Agent, StockAgent, checked_agent
from gym_adapters.serving.shards import ServerShard
from gym_adapters.user_code import is_code, load, load_module, only_class
from gym_adapters.workers.pool import backend_of
from gym_core.manifest.terms import INSTANCE_VARIABLE
from gym_core.strict_json import JsonObject

if TYPE_CHECKING:
    from gym_adapters.workspace.workloads import Workload


def resources_from(spec: str, judges: Collection[str] = ()) -> type[Resources]:
    if not is_code(spec):
        return _workload(spec, judges).resources()
    resources = only_class(load_module(Path(spec)), Resources) if spec.endswith(".py") else load_environment(spec)
    if os.environ.get(INSTANCE_VARIABLE) and isinstance(resources, type):  # NeMo Gym's launcher has started us.
        from gym_adapters.workspace.configured import Configured

        return with_settings(resources, Configured.read().instance.settings)
    return resources


def agent_from(spec: str | None, judges: Collection[str] = ()) -> type[Agent]:
    if spec is None:
        return StockAgent
    if spec.endswith(".py"):  # An entrypoint with no agent of its own is there only to start the stock one.
        return only_class(load_module(Path(spec)), Agent, StockAgent if os.environ.get(INSTANCE_VARIABLE) else None)
    return checked_agent(load(spec)) if is_code(spec) else _workload(spec, judges).agent()


def _workload(spec: str, judges: Collection[str]) -> "Workload":
    from gym_adapters.workspace.roots import Workspace
    from gym_adapters.workspace.workloads import Workload

    if spec.endswith(".yaml"):
        return Workload(Workspace(), Path(spec).absolute(), spec, judges=judges)
    return Workload.named(Workspace(), spec, None, judges)


def environment_from(spec: str, judges: Judges, workers: int) -> LocalEnvironment:
    resources = resources_from(spec, judges)
    if workers == 1:
        return LocalEnvironment(resources)
    return WorkerEnvironment(resources, backend_of(partial(_session_maker, spec, list(judges)), workers))


def _session_maker(spec: str, judges: Collection[str]) -> SessionMaker:
    return SessionMaker({"": resources_from(spec, judges)})


def shard_from(
    engine: JsonObject, environment: str | None, url: str | None, agent: str | None, judges: Judges, limits: JsonObject
) -> ServerShard:
    resources = url if environment is None else resources_from(environment, judges)
    parts = {"agent": agent_from(agent, judges), "judges": judges_from(judges)}
    return agent_shard(choose_engine(**engine), resources, None, **parts, **limits)
