"""Environments of the verifiers library, which keeps its own loop and its own scoring.

Its model calls come to a port on loopback. It sends a key with each: the id of one run of one of an episode's agents.
That key leads to the rollout and the seat, so the call becomes a step. Its tools and its state are no steps. After a
kill the episode starts again, and gets the saved replies for as long as it repeats its requests.
"""

import asyncio
import os
import socket
import sys
import uuid
from collections.abc import Iterator, Mapping
from contextlib import AsyncExitStack
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import anyio
from anyio.abc import TaskGroup
from pydantic import ValidationError
from starlette.applications import Starlette
from starlette.requests import ClientDisconnect, Request
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from gym_adapters.asgi.generate import CONTEXT_IS_FULL, GenerateRoute
from gym_adapters.asgi.serve import AppServer
from gym_adapters.asgi.wire import Refusal, error_response
from gym_adapters.children import HOST
from gym_adapters.environments.driver import SessionDriver
from gym_adapters.environments.session import Environment, Session
from gym_adapters.integrations.verifiers_config import config_of, find_uv, library, loaded
from gym_adapters.runtime.agent import Agent
from gym_adapters.runtime.episode import Episode, steps_of
from gym_adapters.serving.policy import ModelCall
from gym_adapters.tasks import background_tasks
from gym_adapters.tracebacks import USER_ERRORS, describe
from gym_adapters.user_code import source_digest
from gym_core import Caller, Conversation, FailureKind, GymError, InputError, Response, SetupError, StepType
from gym_core.capabilities import Component
from gym_core.dialects import DIALECTS
from gym_core.identity import digest
from gym_core.parts import Parts
from gym_core.rollout import extras
from gym_core.rollout.actions import Action, Seed, StepContext, StepResult, Verify
from gym_core.rollout.agent_runs import AgentRun, Seats, verdict_on
from gym_core.rollout.outcome import StepFailed
from gym_core.rollout.seeds import Seeds
from gym_core.rollout.task import PARAMS, Task
from gym_core.strict_json import JsonObject

_TASK = "verifiers_task"
_KEY_HEADER = "x-session-id"
_NO_KEY = "GYM_VERIFIERS_NEEDS_NO_KEY"  # Under its default variable, it would send us the user's hosted key.
_CLEANUP_SECONDS = 60.0
_NEEDS_BOTH = "A VerifiersEnvironment and the VerifiersAgent work only with each other. Give both."


class VerifiersEnvironment(Environment):
    """A taskset's id, a TOML file with verifiers' `[env]` table, or that table. Run it with `VerifiersAgent`."""

    style, timeout_kind, runs_in_this_process = "tools", FailureKind.ENVIRONMENT_TIMEOUT, True

    def __init__(self, config: str | os.PathLike[str] | Mapping[str, Any]) -> None:
        self._config = config_of(config)
        self.env = loaded(self._config)
        self.name, self.tools = f"verifiers:{self.env.config.env_id}", []
        self.component = Component("resources", self.name)
        self.gateway = _Gateway()
        self._stack = AsyncExitStack()

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker loads its own."""
        return type(self), (self._config,)

    @property
    def has_an_end(self) -> bool:
        return bool(self.env.taskset.bounded)

    def rows(self, limit: int | None = None) -> Iterator[JsonObject]:
        """The taskset's first `limit` tasks, or all."""
        if limit is None and not self.has_an_end:
            raise InputError(f"{self.name} has tasks without end. Say how many, with --limit or rows(limit).")
        try:
            for task in islice(self.env.taskset, limit):
                yield self._row_of(task)
        except InputError:
            raise
        except USER_ERRORS as error:
            raise InputError(f"The taskset of {self.name} raised {describe(error)}") from None

    def check(self, task: Task) -> None:
        self.task_in(task.fields)

    def task_in(self, fields: JsonObject) -> Any:
        task_type = type(self.env.taskset).task_type()
        if _TASK not in fields:
            raise InputError(f"{_TASK}: missing. The rows of {self.name} come from its taskset, so leave out --input.")
        try:
            return task_type(task_type.data_type().model_validate(fields[_TASK]), self.env.config.taskset.task)
        except ValidationError as error:
            raise InputError(f"{_TASK}: it is no task of {self.name}. {error}") from None

    def session(self, task: Task, seeds: Seeds, caller: Caller) -> Session:
        return _Session(self)

    async def open(self) -> Mapping[str, Any]:
        find_uv()
        os.environ.setdefault("VF_RUN_ID", uuid.uuid4().hex)
        await self._stack.enter_async_context(self.gateway)
        try:
            await self._stack.enter_async_context(self.env.serving())
        except USER_ERRORS as error:
            raise SetupError(f"{self.name} did not start: {describe(error)}") from None
        files = {sys.modules[type(each).__module__].__file__ for each in (self.env, self.env.taskset)}
        return {
            "environment": self.name,
            "environment settings": digest(self.env.config.model_dump(mode="json"))[:12],
            "environment source": digest(sorted(source_digest(Path(file)) for file in files if file))[:12],
        }

    async def aclose(self) -> None:
        with anyio.move_on_after(_CLEANUP_SECONDS, shield=True):
            await self._stack.aclose()

    def _row_of(self, task: Any) -> JsonObject:
        prompt = task.data.prompt
        row = {PARAMS: {"input": prompt if isinstance(prompt, str) else []}, _TASK: task.data.model_dump(mode="json")}
        again = self.task_in(row)
        is_same = type(again) is type(task) and again.hash == task.hash
        if not is_same or any(field.exclude for field in type(task.data).model_fields.values()):
            raise InputError(
                f"A task of {self.name} cannot be rebuilt from its JSON, so it could not be recovered. Give the "
                "taskset one type of task, with no excluded fields."
            )
        return row


class VerifiersAgent(Agent):
    """Hands the episode to the loop of a `VerifiersEnvironment`."""

    async def run(self, episode: Episode) -> Conversation:
        session = steps_of(episode).session
        if not isinstance(session, _Session):
            raise StepFailed(FailureKind.AGENT_ERROR, _NEEDS_BOTH, terminal=True)
        async with background_tasks() as tasks:
            play = _Play(session.environment, episode, tasks)
            session.verdict = await play.to_the_end()
        return play.longest


class _Session(Session):
    verify_step_type, is_restart = StepType.REPLAY, False

    def __init__(self, environment: VerifiersEnvironment) -> None:
        self.environment = environment
        self.verdict: JsonObject | None = None

    async def step(self, action: Action, context: StepContext, driver: SessionDriver) -> StepResult:
        if isinstance(action, Seed):
            return StepResult(None)
        if not (isinstance(action, Verify) and self.verdict):
            cause = "verifiers did not score this episode. Use the VerifiersAgent, and max_turns in place of max steps."
            raise StepFailed(FailureKind.ENVIRONMENT_ERROR, cause, terminal=True)
        return StepResult(self.verdict)

    async def save(self, checkpoint_id: str, running: StepType | None) -> None:
        return

    async def close(self) -> None:
        return

    async def restore(self, state: bytes, parts: Parts) -> None:
        raise TypeError("verifiers saves no state")


class _Play:
    """One attempt at one episode."""

    def __init__(self, environment: VerifiersEnvironment, episode: Episode, tasks: TaskGroup) -> None:
        self.longest = Conversation()
        """The conversation that the result shows."""
        self.refusal: str | None = None
        self._environment, self._episode, self._tasks = environment, episode, tasks
        self._seats = Seats()
        self._seat_of: dict[str, str] = {}

    async def to_the_end(self) -> JsonObject:
        env, gateway = self._environment.env, self._environment.gateway
        task = self._environment.task_in(self._episode.task)
        # A task of its own, since its clean-up awaits, and in a cancelled scope of anyio's every await fails.
        running = asyncio.create_task(env.run_episode(task, gateway.context, on_trace=self._admit))
        try:
            played = await asyncio.shield(running)
        finally:
            running.cancel()
            with anyio.CancelScope(shield=True):
                await asyncio.wait([running], timeout=_CLEANUP_SECONDS)
            for key in self._seat_of:
                del gateway.callers[key]
        if fault := self._fault_in(played):
            raise StepFailed(FailureKind.ENVIRONMENT_ERROR, f"The episode has no reward. {fault}")
        traces = {trace.id: trace for trace in played.traces}
        return verdict_on([_run_of(seat, traces.get(key)) for key, seat in self._seat_of.items()])

    def _admit(self, trace: Any) -> None:
        if not self._tasks.cancel_scope.cancel_called:
            seat = self._seat_of[trace.id] = self._seats.next_for(trace.agent.name)
            self._environment.gateway.callers[trace.id] = self, seat

    def _fault_in(self, played: Any) -> str | None:
        if self.refusal:  # A harness may carry on without the reply.
            return f"A request of its was refused: {self.refusal}"
        if not self._environment.env.complete(played):
            errors = [*played.errors, *(error for trace in played.traces for error in trace.errors)]
            return f"{errors[0].type}: {errors[0].message[-1000:]}" if errors else "verifiers calls it incomplete."
        # verifiers scores what it has at a timeout, whose clock also runs through an outage or a pause.
        if late := [trace for trace in played.traces if trace.is_timeout]:
            return f"{late[0].agent.name} ran into a timeout of verifiers': {late[0].stop_condition}."
        return None

    async def complete(self, seat: str, asked: ModelCall) -> Response:
        """The step runs among the attempt's own tasks, so that it ends with the attempt and not with the request."""
        answered: list[Response] = []
        done = anyio.Event()

        async def call() -> None:
            ours = {name: value for name, value in self._episode.settings.items() if name != "tools"}
            try:
                settings = {"tools": None, **extras.merged(asked.params, ours)}
                answered.append(await self._episode.model(asked.conversation, seat=seat, **settings))
            finally:
                done.set()

        self._tasks.start_soon(call)
        await done.wait()
        if not answered:
            raise Refusal(409, "attempt_ended", "This attempt has ended.")
        self.longest = max(asked.conversation + answered[0].output, self.longest, key=len)
        return answered[0]


def _run_of(seat: str, trace: Any) -> AgentRun:
    """One that failed in an episode which tolerates that is not trained, and nor is another model's."""
    if trace is None or not trace.ok:
        return AgentRun(seat=seat, is_trained=False)
    rewards = {name: None if reward is None else reward.value for name, reward in trace.rewards.items()}
    is_the_policy = trace.agent.config.client.api_key_var == _NO_KEY
    is_trained = trace.agent.trainable and is_the_policy
    return AgentRun(seat=seat, is_trained=is_trained, rewards=rewards, metrics=trace.metrics)


class _Gateway:
    """All episodes share its address, because verifiers keeps a client for each address until the run ends."""

    def __init__(self) -> None:
        self.callers: dict[str, tuple[_Play, str]] = {}
        """By key: the attempt and the seat."""

    async def __aenter__(self) -> None:
        self._listener = socket.create_server((HOST, 0), backlog=4096)
        self._listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        url = f"http://{HOST}:{self._listener.getsockname()[1]}/v1"
        client = library("configs.client").EvalClientConfig(base_url=url, api_key_var=_NO_KEY)
        self.context = library("clients").ModelContext(model="policy", client=client)
        self._server = AppServer(Starlette(routes=[Route(path, self, methods=["POST"]) for path in DIALECTS]))
        self._serving = asyncio.create_task(self._server.serve([self._listener]))

    async def __aexit__(self, *_: object) -> None:
        self._server.should_exit = True
        with self._listener:
            await self._serving

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        play, seat = self.callers.get(Request(scope).headers.get(_KEY_HEADER, ""), (None, ""))
        try:
            if play is None:
                raise Refusal(404, "unknown_rollout", "This call is from no episode that is running.")
            await GenerateRoute(partial(play.complete, seat), DIALECTS[scope["path"]])(scope, receive, send)
        except ClientDisconnect:
            return
        except GymError as error:
            if play and getattr(error, "name", None) != CONTEXT_IS_FULL:
                play.refusal = str(error)
            await error_response(error, "POST", for_model_clients=True)(scope, receive, send)
