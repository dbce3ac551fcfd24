"""The loop between the model and the environment."""

import inspect
from collections.abc import Collection
from typing import Any, ClassVar

from gym_adapters.engines.base import Engine
from gym_adapters.environments.declarations import note_as_defined, refuse_near_misses
from gym_adapters.runtime.episode import Episode, steps_of
from gym_adapters.stages import next_stage
from gym_core import Conversation, DeclarationError
from gym_core.capabilities import Component, unmet
from gym_core.checkpoint.declarations import AGENT_MODES, declared
from gym_core.conversation import Addition


class Agent:
    """One `async def run(self, episode)`. Each attempt gets an instance of its own.

    Declare `checkpoint_mode = "exported"` if the loop repeats itself when it is given the same replies.
    It then continues from the saved state, with no other code.
    """

    checkpoint_mode: ClassVar[str] = "restart_only"
    provides: ClassVar[Collection[str]] = ()
    needs: ClassVar[Collection[str]] = ()
    __gym_acts_only_by_steps__: ClassVar[bool] = True
    """False for one that changes its session by itself, and so would do that twice on a saved state."""
    __gym_awaits_each_step__: ClassVar[bool] = False
    """True for one that plainly awaits each step, which then needs no task or cancel scope. It is not inherited."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        note_as_defined(cls)
        refuse_near_misses(cls, ("checkpoint_mode",))
        declared(f"{cls.__name__}.checkpoint_mode", cls.checkpoint_mode, AGENT_MODES)
        if not inspect.iscoroutinefunction(cls.run):
            raise DeclarationError(f"{cls.__name__}.run must be an `async def`.")

    async def run(self, episode: Episode) -> Addition:
        """Play the episode and return the conversation to score, or just the final answer as a string.

        This default is the stock loop: it runs the model's tool calls until there are none, or plays a
        text game until it is over.
        """
        if episode.seat is not None:
            return await _play_every_seat(episode)
        conversation = episode.input
        while True:
            await next_stage()
            response = await episode.model(conversation)
            await next_stage()
            answer, done = await episode.react(response)
            await next_stage()
            conversation = conversation + response.output + answer
            if done:
                return conversation


async def _play_every_seat(episode: Episode) -> Conversation:
    """Each seat has a conversation of its own, so that none sees another's cards or reasoning."""
    prompt, whole = steps_of(episode).task.input, episode.input
    seen = {episode.seat: episode.input}
    while True:
        seat = episode.seat
        response = await episode.model(seen[seat])
        answer, done = await episode.react(response)
        whole = whole + response.output + answer
        if done:
            return whole
        seen[seat] += response.output
        seen[episode.seat] = seen.get(episode.seat, prompt) + answer


class StockAgent(Agent):
    checkpoint_mode = "exported"
    __gym_awaits_each_step__ = True


def checked_agent(agent: object) -> type[Agent]:
    if not (isinstance(agent, type) and issubclass(agent, Agent)):
        raise DeclarationError(f"{agent!r:.100} is not a subclass of Agent. Pass the class itself.")
    return agent


def unmet_needs(environment: Component, agent: type[Agent], engine: Engine, model_name: object) -> list[str]:
    """Ask once they are open."""
    model = Component.model(str(model_name or type(engine).__name__), getattr(engine, "gives_token_ids", False))
    loop = Component.saving("agent", agent.__name__, agent.checkpoint_mode)
    return unmet([environment, loop.declaring(agent), model.declaring(engine)])
