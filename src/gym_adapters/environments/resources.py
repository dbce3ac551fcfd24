"""The class that environment authors extend."""

import inspect
import random
import sys
import threading
from abc import abstractmethod
from collections.abc import Collection, Hashable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from functools import partial
from typing import Any, ClassVar

from anyio import from_thread, lowlevel
from attrs import define, field
from pydantic import BaseModel

from gym_adapters.environments.declarations import note_as_defined, refuse_near_misses
from gym_adapters.environments.driver import SessionDriver
from gym_adapters.environments.kept_parts import Hold
from gym_adapters.environments.mcp_servers import McpServers
from gym_adapters.environments.session import PROTOCOL_ROUTES
from gym_adapters.environments.tools import Tool, is_tool
from gym_core import DeclarationError, FailureKind, GymError, InputError, SetupError, StepType, strict_json
from gym_core.checkpoint.declarations import CheckpointMode, declared
from gym_core.conversation import Addition
from gym_core.parts import ChangedParts, Parts
from gym_core.rollout.actions import Action, CallTool, Move, StepContext
from gym_core.rollout.notes import Notes
from gym_core.rollout.outcome import StepFailed
from gym_core.strict_json import JsonObject


@define
class CurrentStep:
    """What an instance is lent for one step."""

    action: Action
    context: StepContext
    driver: SessionDriver
    loop: lowlevel.EventLoopToken
    mcp: McpServers | None
    rng: random.Random | None = None
    notes: Notes = field(factory=Notes)
    loop_thread: int = field(factory=threading.get_ident)


class Resources:
    """An environment: its tools, its state and its reward. Each session gets an instance of its own.

    Methods may be `def` or `async def`; one session runs one at a time. Besides tools, a subclass defines:

    * `verify(response)`: the reward, as a number or as a dict with `reward` and further result fields.
    * `seed()`, optionally: sets the state up. A returned string is shown to the model as a user message.
    * `respond(message)`, for a text game: the pair `(observation, done)` for a plain assistant message.
    * `tool_schemas()` and `run_tool(name, arguments)`, for tools that are known only once a task is seeded.
    * `mcp_servers`, a dict or a property: the MCP servers whose tools are offered too.
    * `close()`, optionally: runs when the session ends, however it ends.
    * `export_state()` and `restore_state(saved)`, for state outside the process: JSON out, the same JSON in.
    * `export_snapshot(checkpoint_id)` in place of `export_state`, where saving is too costly for every step, and
      the class method `release_snapshots(kept)`, which deletes those of all checkpoints but the `kept` ids.
    """

    checkpoint_mode: ClassVar[str] = "restart_only"
    checkpoint_verify: ClassVar[str] = "wait"

    transient: ClassVar[Collection[str]] = ()
    """The attributes of `self` that a recovery may lose, such as caches and clients. Make them in `__init__`."""
    provides: ClassVar[Collection[str]] = ()
    needs: ClassVar[Collection[str]] = ()
    """Capabilities, such as `"modality:image"`. A run refuses components that do not meet each other's needs."""

    settings: ClassVar[Mapping[str, Any]] = {}
    """Its instance's settings in the config, when it is run by a workload's name."""

    task: Any
    """Annotate it with a pydantic model of the row's own fields. Otherwise it is a dict of them."""
    state: Any
    """Annotate it with a pydantic model. With `checkpoint_mode = "exported"` it is saved after each step."""

    # What sessions use. The names keep clear of an author's own.
    __gym_tools__: ClassVar[dict[str, Tool]] = {}
    __gym_step__: CurrentStep | None = None
    __gym_source__: ClassVar[str | None] = None
    """Of a class that stands for someone else's environment: a digest that changes with that."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        note_as_defined(cls)
        refuse_near_misses(cls, ("checkpoint_mode", "checkpoint_verify"))
        declared(f"{cls.__name__}.checkpoint_mode", cls.checkpoint_mode, CheckpointMode)
        declared(f"{cls.__name__}.checkpoint_verify", cls.checkpoint_verify, StepType)
        if not isinstance(cls.transient, tuple | list | set | frozenset):
            raise DeclarationError(f"{cls.__name__}.transient is {cls.transient!r:.60}. Give names, as in ('client',).")
        names = dict.fromkeys(name for base in reversed(cls.__mro__) for name, m in vars(base).items() if is_tool(m))
        for name in names:
            if name in _RESERVED_NAMES or hasattr(Resources, name):
                raise DeclarationError(f"{cls.__name__}.{name} cannot be a tool: the name is taken. Rename it.")
        cls.__gym_tools__ = {name: Tool.from_method(name, getattr(cls, name)) for name in names if getattr(cls, name)}

    @property
    def rng(self) -> random.Random:
        """Random numbers that a repeated step draws again, and that all members of a group share."""
        step = self._gym_current()
        step.rng = step.rng or random.Random(step.context.rng_seed())
        return step.rng

    @property
    def idempotency_key(self) -> str:
        """Names this step in every attempt. Pass it to outside services: a step cut by a kill runs twice."""
        step = self._gym_current()
        return step.context.idempotency_key(step.action)

    def reward_turn(self, reward: float) -> None:
        """In a tool or `respond`: reward the model's turn that asked for it. The rollout's reward stays `verify`'s."""
        step = self.__gym_step__
        if step is None or not isinstance(step.action, CallTool | Move):
            raise GymError("reward_turn works inside tools and respond. From verify, return 'turn_rewards'.")
        if (number := strict_json.finite(reward)) is None:
            message = f"{step.action.label} gave its turn the reward {reward!r:.200}. Give a finite number."
            raise StepFailed(FailureKind.INVALID_REWARD, message)
        step.notes.reward = (step.notes.reward or 0.0) + number

    async def judge(self, name: str, prompt: Addition, **params: Any) -> str:
        """Ask the judge model called `name`. If it fails, so does this step, with no reward."""
        step = self._gym_current()
        return await step.driver.ask_judge(name, prompt, params, step.context)

    def judge_sync(self, name: str, prompt: Addition, **params: Any) -> str:
        """`judge`, for methods that are not async."""
        step = self._gym_current()
        if threading.get_ident() == step.loop_thread:
            error = SetupError(f"{type(self).__name__} calls judge_sync in an `async def`. Use `await self.judge`.")
            step.driver.refuse_judging(error)
            raise error
        return from_thread.run(partial(self.judge, name, prompt, **params), token=step.loop)

    async def call_mcp(self, server: str, name: str, arguments: Mapping[str, Any] | None = None) -> str:
        """Call a tool of one of this session's `mcp_servers`, and return its text. An error result is a `ToolError`."""
        servers = self._gym_current().mcp
        if servers is None:
            raise GymError(f"{type(self).__name__} has no mcp_servers. Name them in an attribute of that name.")
        return await servers.text_from(server, name, dict(arguments or {}))

    def __gym_note_tool_error__(self) -> None:
        """For our own games, which a model could otherwise keep going for ever."""

    def _gym_current(self) -> CurrentStep:
        if self.__gym_step__ is None:
            raise GymError("rng, idempotency_key and judge work inside seed, tools, respond and verify, not before.")
        return self.__gym_step__


class ResourcesWithParts(Resources):
    """For our own base classes whose state is saved in parts. Its hooks leave the usual ones to authors."""

    @classmethod
    @abstractmethod
    def __gym_prepare__(cls) -> None:
        """Called in each process that will hold sessions. It blocks, and raises `SetupError`."""

    @abstractmethod
    async def __gym_check_parts__(self) -> None:
        """Before `verify`, which may grade only what the model made of them. It raises if something has harmed them."""

    @abstractmethod
    def __gym_changed_parts__(self) -> ChangedParts:
        """Since the last call."""

    @abstractmethod
    def __gym_edits__(self) -> JsonObject:
        """A small record, for people, of what the step that has just run did to the files."""

    @abstractmethod
    def __gym_sharing_parts__(self, keys: Sequence[Hashable]) -> AbstractAsyncContextManager[int]:
        """Around a restore, with a key for the parts after each step. Equal keys stand for equal parts.

        It gives the number of steps whose parts it has, and is then given only what the later ones have changed.
        """

    @abstractmethod
    async def __gym_keep_parts__(self, key: Hashable) -> Hold | None:
        """After a step that is kept for forks. Others find its parts under `key`, until the hold is released."""

    @abstractmethod
    async def __gym_restore_parts__(self, parts: Parts) -> None: ...

    @abstractmethod
    async def __gym_close__(self) -> None: ...


_HOOKS = ("seed", "respond", "close", "export_state", "restore_state", "export_snapshot", "release_snapshots")
_RESERVED_NAMES = (*_HOOKS, "task", "state", *PROTOCOL_ROUTES)


def declared_model(cls: type[Resources], attribute: str) -> type[BaseModel] | None:
    """The pydantic model that `cls` annotates `task` or `state` with."""
    owner = next(base for base in cls.__mro__ if attribute in inspect.get_annotations(base))
    hint = inspect.get_annotations(owner)[attribute]
    if owner is Resources:
        return None
    if isinstance(hint, str):  # Postponed annotations. Others on the class may not resolve, so only this one is.
        hint = vars(owner).get(hint) or getattr(sys.modules.get(owner.__module__), hint, hint)
    if not (isinstance(hint, type) and issubclass(hint, BaseModel)):
        raise DeclarationError(
            f"{cls.__name__}.{attribute} is annotated with {hint!r}. Use a pydantic model defined at module level."
        )
    return hint


def with_settings(resources: type[Resources], settings: Mapping[str, Any]) -> type[Resources]:
    own = {"settings": settings, "__module__": resources.__module__}
    return type(resources.__name__, (resources,), own)


def with_mcp_servers(resources: type[Resources], servers: Mapping[str, Any]) -> type[Resources]:
    """Nobody has said that they keep no state, so a recovery takes all steps again."""
    if hasattr(resources, "mcp_servers"):
        raise InputError(f"{resources.__name__} names its own mcp_servers. Add the others there.")
    own = {"mcp_servers": dict(servers), "checkpoint_mode": "restart_only", "__module__": resources.__module__}
    return type(resources.__name__, (resources,), own)
