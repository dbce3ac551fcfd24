"""A Gymnasium environment as a text game."""

import inspect
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, ClassVar

import gymnasium
import numpy
from gymnasium import spaces

from gym_adapters.environments.resources import Resources
from gym_adapters.foreign.generators import OwnGenerators
from gym_adapters.foreign.seeded import DEFAULT_STEP_LIMIT, Seeded, code_of, subclass, whole_option
from gym_adapters.tracebacks import USER_ERRORS
from gym_core import InputError, Response, strict_json
from gym_core.moves import UnreadableAction, action_in, with_colours_named
from gym_core.strict_json import JsonObject

_MOST_NUMBERS = 4096
_FOR_PROGRAMMERS = re.compile(r"^#+ (?:Arguments|Information|References|Version History|Vectorized|Credits)", re.M)


def environment(name: str, options: Mapping[str, Any]) -> type[Resources]:
    """The options are those of `gymnasium.make`."""
    whole_option(options, "max_episode_steps")
    try:
        with OwnGenerators(0).in_place(), gymnasium.make(name, **options) as game:
            spec = game.spec
    except USER_ERRORS as error:
        raise InputError(f"Gymnasium cannot make {name}: {error}") from None
    assert spec
    if game.observation_space.is_np_flattenable and spaces.flatdim(_boxes_in(game.observation_space)) > _MOST_NUMBERS:
        raise InputError(
            f"An observation of {name} has more than {_MOST_NUMBERS} numbers, as an image does, and only text is "
            "shown to the model. Register a wrapper that describes it, and name that."
        )
    limit = {"max_episode_steps": spec.max_episode_steps or DEFAULT_STEP_LIMIT}
    shown = {"render_mode": "ansi"} if "ansi" in game.metadata.get("render_modes", ()) else {}
    own = {"game_id": name, "options": {**shown, **options, **limit}}
    return subclass(GymnasiumGame, f"gymnasium:{name}", code_of(game.unwrapped), **own)


class GymnasiumGame(Seeded):
    game_id: ClassVar[str]
    game: gymnasium.Env[Any, Any]

    def seed(self) -> str:
        seed = self.choose_seed()
        with self.playing():
            self.game = gymnasium.make(self.game_id, **self.options)
            observation, _ = self.game.reset(seed=seed, options=self.task.reset or None)
            shown = self._shown(observation)
        return "\n\n".join(filter(None, (self._rules(), self._how_to_answer(), shown)))

    def respond(self, message: str) -> tuple[str, bool]:
        space = self.game.action_space
        try:
            action = message.strip() if isinstance(space, spaces.Text) else _as_member(space, action_in(message))
            if not space.contains(action):
                raise UnreadableAction(f"it is not in {space}")
        except UnreadableAction as cause:
            return self.refuse_action(cause, self._how_to_answer())
        with self.playing():
            observation, reward, terminated, truncated, _ = self.game.step(action)
            shown = self._shown(observation)
        self.count_step(reward)
        self.is_terminated, self.is_over = bool(terminated), bool(terminated or truncated)
        return f"Reward: {float(reward):g}\n{shown}", self.is_over

    def verify(self, response: Response) -> JsonObject:
        """The steps that the model has avoided cost what playing them at random loses."""
        return self.verdict(response, min(self._reward_of_random_play(self.steps_avoided(response)), 0.0))

    def close(self) -> None:
        super().close()
        if "game" in vars(self):
            self.game.close()

    def _reward_of_random_play(self, steps: float) -> float:
        total, is_over, steps = 0.0, False, min(steps, self.options["max_episode_steps"])
        self.game.action_space.seed(self.problem_seed)
        while steps > 0 and not is_over:
            # An environment may raise on an action that its rules forbid now. That one is passed over.
            reward: Any = 0.0
            terminated = truncated = False
            with self.playing(), suppress(Exception):
                _, reward, terminated, truncated, _ = self.game.step(self.game.action_space.sample())
            total, steps, is_over = total + float(reward), steps - 1, terminated or truncated
        return total

    def _rules(self) -> str:
        """Its own description, which says what the numbers mean. An inherited one would only describe Gymnasium."""
        text = inspect.cleandoc(type(self.game.unwrapped).__doc__ or "")
        return _FOR_PROGRAMMERS.split(text)[0].strip()

    def _how_to_answer(self) -> str:
        space = self.game.action_space
        if isinstance(space, spaces.Text):
            return f"Reply with your action alone, which is in {space}."
        if isinstance(space, spaces.Discrete):
            what = f"a whole number from {space.start} to {space.start + space.n - 1}"
        else:
            what = f"a JSON value in {space}"
        return f"End each reply with a line that holds only your action: {what}."

    def _shown(self, observation: Any) -> str:
        text = observation if isinstance(observation, str) else _as_text(observation)
        picture = with_colours_named(str(self.game.render())).strip("\n") if self.game.render_mode == "ansi" else ""
        return f"Observation: {text}\n{picture}".rstrip()


def _boxes_in(space: spaces.Space[Any]) -> spaces.Space[Any]:
    """Without the discrete parts, which count as one number for each of their values when they are flattened."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        parts = space.spaces.values() if isinstance(space, spaces.Dict) else space.spaces
        return spaces.Tuple(map(_boxes_in, parts))
    return space if isinstance(space, spaces.Box) else spaces.Discrete(1)


def _as_text(value: Any) -> str:
    """As JSON, with no more digits than a model can use."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{_as_text(str(key))}: {_as_text(each)}" for key, each in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_as_text, value)) + "]"
    return f"{value:.6g}" if isinstance(value, float) else strict_json.dumps(value).decode()


def _as_member(space: spaces.Space[Any], value: Any) -> Any:
    """From JSON to the types that `space` holds."""
    if isinstance(space, spaces.Dict) and isinstance(value, dict) and value.keys() == space.spaces.keys():
        return {key: _as_member(part, value[key]) for key, part in space.spaces.items()}
    if isinstance(space, spaces.Tuple) and isinstance(value, list) and len(value) == len(space.spaces):
        return tuple(map(_as_member, space.spaces, value))
    if not isinstance(space, spaces.Discrete | spaces.Box | spaces.MultiDiscrete | spaces.MultiBinary):
        return value
    try:
        given = numpy.asarray(value).reshape(space.shape)
    except ValueError:
        raise UnreadableAction(f"it is not in {space}") from None
    with numpy.errstate(all="ignore"):
        member = given.astype(space.dtype) if given.dtype.kind in "iuf" else None
    if member is None or (member.dtype.kind != "f" and not numpy.array_equal(member, given)):
        raise UnreadableAction(f"it is not in {space}")
    return int(member) if isinstance(space, spaces.Discrete) else member
