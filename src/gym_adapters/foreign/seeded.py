"""What all of them share: a problem is a seed, and an episode is a sum of steps."""

import inspect
from collections.abc import Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, ClassVar, TypeVar, cast

from pydantic import BaseModel, ConfigDict, Field

from gym_adapters.environments.resources import Resources
from gym_adapters.foreign.generators import OwnGenerators
from gym_adapters.user_code import source_digest
from gym_core import InputError, Response, strict_json
from gym_core.identity import digest
from gym_core.rollout.giving_up import steps_avoided
from gym_core.strict_json import JsonObject

MOST_UNREADABLE = 3
"""In a row. Then the model has given up."""
DEFAULT_STEP_LIMIT = 200
"""For an environment that has none of its own."""

_Class = TypeVar("_Class", bound=type[Resources])


class Problem(BaseModel):
    model_config = ConfigDict(extra="allow")

    seed: int | None = Field(default=None, ge=0, lt=2**32)
    reset: JsonObject = Field(default_factory=dict)
    """Further arguments of the environment's `reset`."""


class Seeded(Resources):
    options: ClassVar[Mapping[str, Any]] = {}
    task: Problem
    generators: OwnGenerators | None = None

    def __init__(self) -> None:
        self.problem_seed = 0
        self.total, self.steps, self.unreadable = 0.0, 0, 0
        self.is_terminated = self.is_over = False
        """By its rules, and by those or its limit on steps."""

    def choose_seed(self) -> int:
        self.problem_seed = self.rng.getrandbits(31) if self.task.seed is None else self.task.seed
        return self.problem_seed

    def count_step(self, reward: Any) -> None:
        self.steps, self.unreadable = self.steps + 1, 0
        if reward is not None:
            self.reward_turn(reward)
            self.total += float(reward)

    def refuse_action(self, cause: object, how_to_answer: str) -> tuple[str, bool]:
        self.unreadable += 1
        if self.unreadable >= MOST_UNREADABLE:
            return f"No action could be read {MOST_UNREADABLE} times in a row, so the episode is over.", True
        return f"That is no action: {cause}. {how_to_answer}", False

    def __gym_note_tool_error__(self) -> None:
        self.unreadable += 1
        if self.unreadable >= MOST_UNREADABLE:
            self._gym_current().notes.is_over = True

    def playing(self) -> AbstractContextManager[None]:
        """Around each call of a game in this process."""
        self.generators = self.generators or OwnGenerators(self.problem_seed)
        return self.generators.in_place(self.__gym_step__)

    def close(self) -> Any:
        if self.generators:
            self.generators.put_out()

    def steps_avoided(self, response: Response) -> float:
        return 0 if self.is_over else steps_avoided(response, self.steps)

    def verdict(self, response: Response, penalty: float) -> JsonObject:
        ending = {"terminated": self.is_terminated, "truncated": not self.is_terminated}
        ending["gave_up"] = self.steps_avoided(response) > 0
        return {"reward": self.total + penalty, "seed": self.problem_seed, "steps": self.steps, **ending}


def subclass(base: _Class, name: str, source: object, **attributes: Any) -> _Class:
    """A run refuses to go on if the name, the options or the `source` have changed."""
    own = {**attributes, "__module__": base.__module__}
    options = attributes.get("options") or {}
    own["__gym_source__"] = digest(source, {key: _stable(value) for key, value in options.items()})[:12]
    return cast(_Class, type(name, (base,), own))


def code_of(game: object) -> str:
    try:
        return source_digest(Path(inspect.getfile(type(game))))
    except (TypeError, OSError):  # It was typed in, or compiled.
        return type(game).__qualname__


def whole_option(options: Mapping[str, Any], name: str) -> int | None:
    value = options.get(name)
    if value is not None and (type(value) is not int or value < 1):
        raise InputError(f"The option {name} is {value!r:.60}. Give a whole number from 1.")
    return value


def _stable(value: object) -> object:
    try:
        return strict_json.loads(strict_json.dumps(value))
    except (TypeError, ValueError):
        return type(value).__name__
