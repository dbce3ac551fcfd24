"""A `Resources` class run in this process."""

import asyncio
import copy
import logging
from collections.abc import Hashable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext, suppress
from functools import cached_property, partial
from typing import Any

from anyio import lowlevel
from pydantic import ValidationError

from gym_adapters import processes
from gym_adapters.by_reference import ByReference
from gym_adapters.environments.driver import SessionDriver
from gym_adapters.environments.kept_parts import Hold
from gym_adapters.environments.mcp_config import checked_servers
from gym_adapters.environments.mcp_servers import McpServers
from gym_adapters.environments.resources import CurrentStep, Resources, ResourcesWithParts, declared_model
from gym_adapters.environments.session import Session
from gym_adapters.environments.session_task import SessionTask
from gym_adapters.environments.spawned import Spawned
from gym_adapters.environments.tools import SchemaTool, ToolError, error_output, is_tool
from gym_adapters.environments.unsaved import differing, digests_of, flaw_in_copy
from gym_adapters.environments.values import (
    dump_exported,
    dump_state,
    load_exported,
    load_state,
    plain_verdict,
    tool_output,
)
from gym_adapters.threads import in_thread
from gym_adapters.tracebacks import USER_ERRORS, describe, is_unusual
from gym_core import Caller, DeclarationError, FailureKind, Response, SetupError, StepType, strict_json, unicode
from gym_core.capabilities import Component
from gym_core.checkpoint.declarations import CheckpointMode
from gym_core.parts import ChangedParts, Parts
from gym_core.rollout.actions import Action, CallTool, Move, SavedState, Seed, StepContext, StepResult, Verify
from gym_core.rollout.excuses import Disturbed, IncompleteState
from gym_core.rollout.kills import check_kills
from gym_core.rollout.outcome import StepFailed
from gym_core.rollout.recording import Style
from gym_core.rollout.seeds import Seeds
from gym_core.rollout.task import Task
from gym_core.strict_json import JsonObject

_log = logging.getLogger(__name__)


class LocalEnvironment:
    timeout_kind = FailureKind.ENVIRONMENT_TIMEOUT
    runs_in_this_process = True

    def __init__(self, resources: type[Resources]) -> None:
        if not (isinstance(resources, type) and issubclass(resources, Resources)):
            raise DeclarationError(f"{resources!r:.100} is not a subclass of Resources. Pass the class itself.")
        self.resources = resources
        self.name = resources.__name__
        self.tools = [tool.schema for tool in resources.__gym_tools__.values()]
        self.style: Style = "game" if hasattr(resources, "respond") else "tools"
        self.verify_step_type = StepType(resources.checkpoint_verify)
        self.mode = CheckpointMode(resources.checkpoint_mode)
        self.task_model = declared_model(resources, "task")
        self.state_model = declared_model(resources, "state")
        self.has_parts = issubclass(resources, ResourcesWithParts)
        self.has_snapshots = hasattr(resources, "export_snapshot")
        self.has_state_hooks = self.has_snapshots or hasattr(resources, "export_state")
        self.has_tool_hooks = _is_hook(resources, "tool_schemas")
        self.has_mcp = hasattr(resources, "mcp_servers")
        if isinstance(named := getattr(resources, "mcp_servers", None), Mapping):
            checked_servers(named)
        component = Component.saving("resources", self.name, self.mode, resources.__gym_tools__)
        self.component = component.declaring(resources).declaring(resources.settings)
        self.marks_children = not self.has_state_hooks
        """State outside the process may live in processes that are meant to outlast a run."""
        self._warned_of: set[str] = set()
        if fault := self._fault():
            raise DeclarationError(f"{self.name} {fault}.")

    def check(self, task: Task) -> None:
        if self.task_model:
            task.typed(self.task_model)

    def session(self, task: Task, seeds: Seeds, caller: Caller) -> Session:
        return LocalSession(self, task)

    async def open(self) -> Mapping[str, Any]:
        await in_thread(processes.end_those_of_dead_runs, self.name)
        if self.runs_in_this_process:
            await in_thread(self.prepare_process)
        source = self.resources.__gym_source__
        return {"environment": self.name} | ({"environment source": source} if source else {})

    def prepare_process(self) -> None:
        if issubclass(self.resources, ResourcesWithParts):
            self.resources.__gym_prepare__()

    async def aclose(self) -> None:
        return

    async def explains_timeout(self) -> bool:
        return False

    async def reverify_mode(self) -> str:
        return self.mode.reverify_mode

    def warn_of_unsaved(self, fault: str, remedy: str) -> None:
        """The cost shows only at the first preemption, so say so at once."""
        if fault not in self._warned_of:
            self._warned_of.add(fault)
            _log.warning("%s %s, so a recovery runs the seed and the tools again. %s", self.name, fault, remedy)

    def _fault(self) -> str | None:
        """What an intermediate base class may leave open, but a class in use may not."""
        if not hasattr(self.resources, "verify"):
            return "has no verify(self, response) method. Add one that returns the reward"
        if self.has_state_hooks != hasattr(self.resources, "restore_state"):
            return (
                "must define both export_state and restore_state, or neither (export_snapshot may stand for the first)"
            )
        if self.has_snapshots and hasattr(self.resources, "export_state"):
            return "defines both export_state and export_snapshot. Keep the one that says how often to save"
        if self.has_snapshots and self.verify_step_type is StepType.REPLAY:
            return 'has checkpoint_verify = "replay", but no snapshot can be taken while verify runs. Use "wait"'
        if self.has_snapshots and self.has_parts:
            return "saves its files with each step, so it cannot have export_snapshot. Use export_state"
        if self.has_tool_hooks and not _is_hook(self.resources, "run_tool"):
            return "has tool_schemas(self), so it needs run_tool(self, name, arguments) to run those tools"
        is_saved = self.mode is not CheckpointMode.RESTART_ONLY
        if self.has_mcp and is_saved and "mcp_servers" not in self.resources.transient:
            return (
                f'is "{self.mode}", but a recovery would lose what its MCP servers hold. Use "restart_only", '
                'or name "mcp_servers" in `transient` if they keep no state'
            )
        has_state = self.state_model or self.has_state_hooks or self.has_parts
        if self.mode is CheckpointMode.EXPORTED and not has_state:
            return 'is "exported" but has nothing to save. Annotate `state` with a pydantic model, or use "stateless"'
        if self.mode is CheckpointMode.STATELESS and has_state:
            return 'is "stateless" but declares state, which a recovery would lose. Use "exported"'
        return None


def _is_hook(resources: type[Resources], name: str) -> bool:
    member = getattr(resources, name, None)
    return callable(member) and not is_tool(member)


class LocalSession(ByReference):
    """In a worker it is the far end of a `WorkerSession`."""

    is_restart = False

    def __init__(self, environment: LocalEnvironment, task: Task) -> None:
        self.verify_step_type = environment.verify_step_type
        self._environment = environment
        self._task = task
        self._lock = asyncio.Lock()  # Keeps a snapshot and a step apart.
        self._is_abandoned = False
        """Whether the last method has not returned, so that its thread may still be running."""
        self._methods = SessionTask()
        marked_as = environment.name if environment.marks_children else None
        self._spawned = Spawned(marked_as)
        self._mcp: McpServers | None = None
        if environment.has_mcp:
            keep_state = "mcp_servers" not in environment.resources.transient
            self._mcp = McpServers(lambda: self.instance.mcp_servers, keep_state=keep_state, environment=marked_as)
        self._schema_tools: dict[str, SchemaTool] | None = None

    @cached_property
    def instance(self) -> Any:
        """Made by the first step, so that a failing constructor fails that step."""
        instance, environment = self._environment.resources(), self._environment
        instance.task = self._new_task()
        if hasattr(type(instance), "state") and "state" not in vars(instance):
            instance.state = copy.deepcopy(instance.state)  # A default on the class must not be shared.
        elif environment.state_model and "state" not in vars(instance):
            with suppress(ValidationError):  # With required fields, seed() makes it.
                instance.state = environment.state_model()
        if environment.mode is not CheckpointMode.RESTART_ONLY and not environment.has_state_hooks:
            self._original_task = self._new_task()
            self._unsaved_at_first = digests_of(instance, self._original_task)
        return instance

    @cached_property
    def _loop(self) -> lowlevel.EventLoopToken:
        return lowlevel.current_token()

    async def step(self, action: Action, context: StepContext, driver: SessionDriver) -> StepResult:
        self._spawned.forget_doubts()
        try:
            with _Blame(action.label):
                current = CurrentStep(action, context, driver, self._loop, self._mcp)
                self.instance.__gym_step__ = current
                try:
                    reply = await self._reply_to(action)
                finally:
                    if self._mcp:  # Even if the author caught it: a dead server must not become a 0.
                        self._mcp.raise_any_failure()
                if self._mcp and isinstance(action, Verify):
                    await self._mcp.confirm_not_lost()
                if self._environment.has_parts:
                    current.notes.files = self.instance.__gym_edits__() or None
                reply = current.notes.added_to(reply)
                state = await self._export() if context.saves_state else None
                parts: ChangedParts = self.instance.__gym_changed_parts__() if self._environment.has_parts else {}
        except StepFailed as failure:
            await driver.wait_for_signal(self._spawned.doubt)
            if not isinstance(failure, Disturbed):
                check_kills(self._spawned.kills, context.doubted_kills)
            raise
        await driver.wait_for_signal(self._spawned.doubt)
        check_kills(self._spawned.kills, context.doubted_kills)
        return StepResult(reply, state, None, {} if state is None else parts)

    async def save(self, checkpoint_id: str, running: StepType | None) -> SavedState | None:
        environment = self._environment
        if running or not (environment.has_snapshots and environment.mode is CheckpointMode.EXPORTED):
            return None
        async with self._lock:
            if not self._has_instance:
                return None
            with _Blame("export_snapshot"):
                saved = await self._methods.call(partial(self.instance.export_snapshot, checkpoint_id))
                return SavedState(dump_exported(saved))

    def sharing_parts(self, keys: Sequence[Hashable]) -> AbstractAsyncContextManager[int]:
        instance: ResourcesWithParts | None = self.instance if self._environment.has_parts else None
        return instance.__gym_sharing_parts__(keys) if instance else nullcontext(0)

    async def keep_parts(self, key: Hashable) -> Hold | None:
        """With state hooks a fork takes the steps again, and has no use for them."""
        instance: ResourcesWithParts = self.instance
        return None if self._environment.has_state_hooks else await instance.__gym_keep_parts__(key)

    async def restore(self, state: bytes, parts: Parts) -> None:
        with _Blame("Restoring"):
            if self._environment.has_parts:
                await self.instance.__gym_restore_parts__(parts)
            await self._install(state)
            if self._mcp:  # Here, a server that is away makes the rollout wait in line.
                await self._mcp.opened()

    async def close(self) -> None:
        if not self._has_instance:
            return
        try:
            if self._is_abandoned and self._spawned.has_children:
                await in_thread(self._spawned.end_awaited)
            if hasattr(self.instance, "close"):
                with _Blame("close"):
                    await self._methods.call(self.instance.close, is_last=True)
        finally:
            self._methods.end()
            if self._mcp:
                await self._mcp.close()
            if self._environment.has_parts:
                await self.instance.__gym_close__()
        if not self._is_abandoned:  # A cycle, which would keep the whole attempt until a full collection.
            self.instance.__gym_step__ = None

    @property
    def _has_instance(self) -> bool:
        return "instance" in vars(self)

    async def _reply_to(self, action: Action) -> Any:
        match action:
            case Seed():
                return await self._seed()
            case CallTool(name, arguments):
                return await self._call_tool(name, arguments)
            case Move(message):
                return await self._respond(message)
            case Verify(response):
                if self._environment.has_parts:
                    await self.instance.__gym_check_parts__()
                _, own_copy = strict_json.dumps_and_copy(response)
                return plain_verdict(await self._call("verify", Response(own_copy)))
        raise TypeError("a Resources class takes tool calls and moves, not whole turns")

    async def _seed(self) -> str | None:
        opening = await self._call("seed") if hasattr(self.instance, "seed") else None
        if not isinstance(opening, str | bytes | None):
            raise TypeError(f"seed() must return a string or None, not {opening!r:.100}")
        offered = await self._tools_by_schema()
        self.instance.__gym_step__.notes.tools = [each.schema for each in offered.values()] or None
        return None if opening is None else unicode.valid(opening)

    async def _tools_by_schema(self) -> dict[str, SchemaTool]:
        """Listed once for each instance: after its seed, or at the first call after its restore."""
        if self._schema_tools is not None:
            return self._schema_tools
        found: dict[str, SchemaTool] = {}
        methods = self._environment.resources.__gym_tools__
        for schema in await self._call("tool_schemas") if self._environment.has_tool_hooks else ():
            tool = SchemaTool(schema, partial(self._call, "run_tool"))
            if tool.name in found or tool.name in methods:
                raise TypeError(f"tool_schemas() gives the name {tool.name!r} to a second tool")
            found[tool.name] = tool
        if self._mcp:
            with self._spawned.step():
                found |= {tool.name: tool for tool in await self._mcp.tools(taken={*found, *methods})}
        self._schema_tools = found
        return found

    async def _call_tool(self, name: str, arguments: JsonObject) -> str:
        tools = self._environment.resources.__gym_tools__
        offered = {} if name in tools else await self._tools_by_schema()
        try:
            if name in tools:
                result = await self._call(name, **tools[name].keywords(arguments))
            elif name in offered:
                result = await offered[name].call(arguments)
            else:
                raise ToolError(f"Unknown tool {name!r}. The tools are: {', '.join([*tools, *offered]) or 'none'}.")
        except ToolError as error:
            self.instance.__gym_note_tool_error__()
            return error_output(str(error))
        return tool_output(result)

    async def _respond(self, message: str) -> tuple[str, bool]:
        match await self._call("respond", message):
            case (str() | bytes() as observation, done):
                return unicode.valid(observation), bool(done)
            case other:
                raise TypeError(f"respond() must return (observation text, done), not {other!r:.100}")

    async def _export(self) -> bytes | None:
        """The state now, or None if it is not saved with each step."""
        environment = self._environment
        if environment.mode is CheckpointMode.RESTART_ONLY or environment.has_snapshots:
            return None
        if environment.has_state_hooks:
            return dump_exported(await self._methods.call(self.instance.export_state))
        model = environment.state_model
        state, unsaved = b"null", digests_of(self.instance, self._original_task)
        for name in differing(self._unsaved_at_first, unsaved):
            remedy = "Keep it in self.state, or name it in `transient` if it may be lost."
            environment.warn_of_unsaved(f"changes self.{name}, or it cannot be compared", remedy)
        if model:
            state, restored = dump_state(getattr(self.instance, "state", None), model)
            if flaw := flaw_in_copy(self.instance.state, restored):
                unsaved["state"] = None
                environment.warn_of_unsaved(f"keeps {flaw} in self.state", "Store a copy or an index, in its own type.")
        return strict_json.with_attachment(state, strict_json.dumps(unsaved) if unsaved else b"")

    async def _install(self, state: bytes) -> None:
        environment, instance = self._environment, self.instance
        if environment.mode is CheckpointMode.RESTART_ONLY:
            raise TypeError('the class is now "restart_only"')
        if environment.has_state_hooks:
            with self._spawned.step():
                await self._methods.call(partial(instance.restore_state, load_exported(state)))
            return
        state, unsaved = strict_json.split_attachment(state)
        if lost := differing(strict_json.loads(unsaved or "{}"), self._unsaved_at_first):
            raise IncompleteState(FailureKind.ENVIRONMENT_ERROR, f"self.{lost[0]} was not saved")
        if environment.state_model:
            instance.state = load_state(state, environment.state_model)

    async def _call(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        async with self._lock:
            self._is_abandoned = True
            try:
                with self._spawned.step(gives_reward=method == "verify"):
                    result = await self._methods.call(partial(getattr(self.instance, method), *args, **kwargs))
            except USER_ERRORS:
                self._is_abandoned = False
                raise
            self._is_abandoned = False
        return result

    def _new_task(self) -> Any:
        model = self._environment.task_model
        return self._task.typed(model) if model else copy.deepcopy(self._task.fields)


class _Blame:
    """Turns what an author's code raises into a failure here, since a traceback cannot leave its process.

    It is a class because every step has one, and a generator costs more.
    """

    def __init__(self, label: str) -> None:
        self._label = label

    def __enter__(self) -> None:
        return

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None or isinstance(error, StepFailed | SetupError):
            return
        if isinstance(error, USER_ERRORS) or is_unusual(error):
            raise StepFailed(FailureKind.ENVIRONMENT_ERROR, f"{self._label} raised {describe(error)}") from error
