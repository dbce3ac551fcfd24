"""From the words of `gym serve` to what a server runs. Each worker does this for itself."""

from pathlib import Path
from typing import TYPE_CHECKING

from gym_adapters.asgi.agent import agent_runners
from gym_adapters.engines.choose import Judges, choose_engine, judges_from
from gym_adapters.runtime.agent import Agent, StockAgent, checked_agent
from gym_adapters.runtime.resources import Resources
from gym_adapters.serving.instances import Instances
from gym_adapters.serving.runners import Runners
from gym_adapters.workspace.code import load
from gym_core.strict_json import JsonObject

if TYPE_CHECKING:
    from gym_adapters.workspace.workloads import Workload


def resources_from(spec: str) -> type[Resources]:
    resources: type[Resources] = load(spec) if _is_code(spec) else _workload(spec).resources()
    return resources


def agent_from(spec: str | None) -> type[Agent]:
    if spec is None:
        return StockAgent
    return checked_agent(load(spec)) if _is_code(spec) else _workload(spec).agent()


def _is_code(spec: str) -> bool:
    return (":" in spec or spec.endswith(".py")) and not spec.endswith(".yaml")


def _workload(spec: str) -> "Workload":
    from gym_adapters.workspace.roots import Workspace
    from gym_adapters.workspace.workloads import Workload

    if spec.endswith(".yaml"):
        return Workload(Workspace(), Path(spec).absolute(), spec)
    return Workload.named(Workspace(), spec, None)


def instances_from(spec: str, judges: Judges) -> Instances:
    return Instances(resources_from(spec), judges_from(judges))


def runners_from(
    engine: JsonObject, environment: str | None, url: str | None, agent: str | None, judges: Judges, limits: JsonObject
) -> Runners:
    resources = url if environment is None else resources_from(environment)
    return agent_runners(choose_engine(**engine), resources, agent_from(agent), judges_from(judges), None, limits)
