"""The parts of a run: opening them, and checking that they meet each other's needs."""

from collections.abc import Iterable, Mapping
from contextlib import AsyncExitStack

from gym_adapters.engines.base import Engine
from gym_adapters.runtime.agent import Agent
from gym_adapters.runtime.session import Environment
from gym_core.capabilities import Component, unmet
from gym_core.strict_json import JsonObject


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
