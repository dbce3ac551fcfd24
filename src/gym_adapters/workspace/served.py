"""From the words of `gym serve` to what a server runs. Each worker does this for itself."""

from gym_adapters.asgi.agent import agent_runners
from gym_adapters.engines.choose import Judges, choose_engine, judges_from
from gym_adapters.runtime.agent import Agent, StockAgent, checked_agent
from gym_adapters.runtime.resources import Resources
from gym_adapters.serving.instances import Instances
from gym_adapters.serving.runners import Runners
from gym_adapters.workspace.bundled import Workload
from gym_adapters.workspace.code import load
from gym_core.strict_json import JsonObject


def resources_from(spec: str) -> type[Resources]:
    is_code = ":" in spec or spec.endswith(".py")
    resources: type[Resources] = load(spec if is_code else Workload("environment", spec).resources)
    return resources


def agent_from(spec: str | None) -> type[Agent]:
    return StockAgent if spec is None else checked_agent(load(spec))


def instances_from(spec: str, judges: Judges) -> Instances:
    return Instances(resources_from(spec), judges_from(judges))


def runners_from(
    engine: JsonObject, environment: str | None, url: str | None, agent: str | None, judges: Judges, limits: JsonObject
) -> Runners:
    resources = url if environment is None else resources_from(environment)
    return agent_runners(choose_engine(**engine), resources, agent_from(agent), judges_from(judges), None, limits)
