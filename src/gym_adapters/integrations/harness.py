"""Agent harnesses that take only a base URL, run inside the sandbox.

The sandbox has one open port, on its own loopback. The model server's routes answer there, for this attempt alone, and
each call becomes a step of the rollout. The harness's own tools are no steps, so after a kill it starts again, and
gets the saved replies for as long as it repeats its requests.
"""

import itertools
import math
import shlex
import shutil
import socket
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import ClassVar

import anyio
from anyio import from_thread, lowlevel
from anyio.abc import TaskGroup
from attrs import define, field
from starlette.applications import Starlette
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response as HttpResponse
from starlette.routing import Route

from gym_adapters.asgi.generate import CONTEXT_IS_FULL, GenerateRoute
from gym_adapters.asgi.serve import AppServer
from gym_adapters.asgi.wire import Refusal, error_response, json_response
from gym_adapters.environments.local import LocalSession
from gym_adapters.runtime.agent import Agent
from gym_adapters.runtime.episode import Episode, steps_of
from gym_adapters.sandboxes import host_base
from gym_adapters.sandboxes.backend import PORT, Processes
from gym_adapters.sandboxes.sandbox import Sandbox
from gym_adapters.serving.policy import ModelCall
from gym_adapters.tasks import background_tasks
from gym_core import Conversation, FailureKind, GymError, Response, SetupError, items
from gym_core.dialects import DIALECTS
from gym_core.identity import digest
from gym_core.rollout import extras
from gym_core.rollout.outcome import StepFailed
from gym_core.sandbox.commands import Completed, harness_is_scored

_URL = f"http://127.0.0.1:{PORT}"
_VARIABLES = {
    "OPENAI_BASE_URL": f"{_URL}/v1",
    "OPENAI_API_KEY": "none",
    "ANTHROPIC_BASE_URL": _URL,
    "ANTHROPIC_API_KEY": "none",
}
_LOOK_SECONDS = 1.0
_MOST_COMMANDS = 64  # Of one reply. A harness that keeps starting processes for longer than they may take is stuck.
NEEDS_A_LOCAL_SANDBOX = "A harness needs a Sandbox in this process. Use one, and leave out --isolate and --executor."


class Harness(Agent):
    """Runs `command` in the sandbox, with the prompt in `$TASK` and the model at `$OPENAI_BASE_URL`."""

    command: ClassVar[str]
    programs: ClassVar[Sequence[str]] = ()
    """Programs of this machine that the sandbox is to have, by name or path. Others must be in its image."""
    env: ClassVar[Mapping[str, str]] = {}
    __gym_acts_only_by_steps__ = False

    async def run(self, episode: Episode) -> Conversation:
        session = steps_of(episode).session
        sandbox = session.instance if isinstance(session, LocalSession) else None
        if not isinstance(sandbox, Sandbox):
            raise StepFailed(FailureKind.AGENT_ERROR, NEEDS_A_LOCAL_SANDBOX, terminal=True)
        found = [found_program(each) for each in self.programs]
        on_path = shlex.quote("".join(f"{each.parent}:" for each in _with_interpreters(found)))
        async with background_tasks() as tasks:
            calls = _ModelCalls(episode, tasks, sandbox.command_timeout)
            done = await sandbox.__gym_sandbox__.run(
                f'PATH="$PATH:"{on_path}; PATH=${{PATH%:}}\n{self.command}',
                env={**_VARIABLES, "TASK": prompt_of(episode), **self.env},
                seconds=math.inf,  # The step timeout holds between its model calls, and stands still in an outage.
                programs=tuple(path for each in _with_interpreters(found) for path in _installed_with(each)),
                on_listener=calls.serve_from_thread,
            )
        return calls.ending_after(done)


class Codex(Harness):
    """OpenAI's Codex CLI, with all that calls home turned off. Its own sandbox is off too, since it runs in ours."""

    programs = ("codex",)
    command = f"""
mkdir -p "$HOME/.codex" && cat > "$HOME/.codex/config.toml" <<'END'
model = "policy"
model_provider = "gym"
model_providers.gym = {{ name = "gym", base_url = "{_URL}/v1", wire_api = "responses" }}
sandbox_mode = "danger-full-access"
web_search = "disabled"
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
otel = {{ exporter = "none", metrics_exporter = "none" }}
features = {{ apps = false, plugins = false, daemon_auto_start = false, daemon_updates = false }}
END
codex exec --skip-git-repo-check -- "$TASK"
"""


def prompt_of(episode: Episode) -> str:
    return "\n\n".join(items.text_of(item.get("content")) for item in episode.input)


def found_program(name: str) -> Path:
    if (path := shutil.which(name)) is None:
        raise SetupError(f"The harness's program {name} is not on the PATH, or is not executable. Install it.")
    return Path(path).parent.resolve() / Path(path).name


def _with_interpreters(programs: list[Path]) -> list[Path]:
    needs_node = any(each.resolve().suffix in (".js", ".mjs", ".cjs") for each in programs)
    return [*programs, found_program("node")] if needs_node else programs


def _installed_with(program: Path) -> list[Path]:
    """What a program needs to run: itself, and the npm packages or the Python environment that it came in."""
    real = program.resolve()
    if packages := [each for each in real.parents if each.name == "node_modules"]:
        return [program, packages[-1]]
    python = real.with_name("python")
    if not python.exists() or real.parent.name != "bin":
        return [program, real]
    prefixes = {real.parents[1], python.resolve().parents[1]}
    return [program, *(each for prefix in sorted(prefixes) for each in host_base.python_in(prefix))]


@define
class _Awaited:
    done: anyio.Event = field(factory=anyio.Event)
    response: Response | None = None


class _ModelCalls:
    """Answers one run of a harness."""

    _processes: Processes

    def __init__(self, episode: Episode, tasks: TaskGroup, command_timeout: float) -> None:
        self._episode = episode
        self._command_timeout = command_timeout
        self._next_request = anyio.Event()
        self._tasks = tasks
        self._loop = lowlevel.current_token()
        self._undelivered: dict[str, _Awaited] = {}
        self._last: Response | None = None
        self._has_called_tools = False
        self._longest = Conversation()
        """A harness also has short conversations on the side, for a title or a summary."""
        self._fault: str | None = "It made no model call"
        """What went wrong with its latest request."""

    def serve_from_thread(self, listener: socket.socket, processes: Processes) -> None:
        self._processes = processes
        from_thread.run_sync(lambda: self._tasks.start_soon(self._serve, listener), token=self._loop)

    async def _serve(self, listener: socket.socket) -> None:
        routes = [Route(path, GenerateRoute(self._complete, each), methods=["POST"]) for path, each in DIALECTS.items()]
        routes.append(Route("/v1/models", _models))
        server = AppServer(
            Starlette(routes=routes, exception_handlers=dict.fromkeys((GymError, ClientDisconnect), self._refuse))
        )

        async def until_told() -> None:
            with listener, anyio.CancelScope(shield=True):
                await server.serve([listener])

        self._tasks.start_soon(until_told)
        try:
            await anyio.sleep_forever()
        finally:
            server.should_exit = True

    def ending_after(self, done: Completed) -> Conversation:
        """The conversation to score. A harness that broke down for a cause that is not the model's gives none."""
        journal = steps_of(self._episode).journal
        if self._last and harness_is_scored(
            done, self._last, journal, has_its_reply=not self._fault, has_called_tools=self._has_called_tools
        ):
            return self._longest
        cause = f"{self._fault}. " if self._fault else ""
        message = f"The harness ended with code {done.code}. {cause}Its output ends: {done.output[-600:]}"
        raise StepFailed(FailureKind.AGENT_ERROR, message)

    async def _complete(self, asked: ModelCall) -> Response:
        """A call runs on if the harness hangs up, so that sending it again does not sample it twice."""
        self._next_request.set()
        key = digest(asked.conversation.digest, asked.params)
        if key not in self._undelivered:
            self._undelivered[key] = _Awaited()
            self._tasks.start_soon(self._call, asked, self._undelivered[key])
        awaited = self._undelivered[key]
        self._fault = "It did not wait for the model's reply"
        await awaited.done.wait()
        self._undelivered.pop(key, None)
        if awaited.response is None:
            raise Refusal(409, "attempt_ended", "This attempt has ended.")
        self._last, self._fault = awaited.response, None
        self._has_called_tools |= bool(awaited.response.tool_calls)
        self._longest = max(asked.conversation + awaited.response.output, self._longest, key=len)
        if not self._undelivered:
            self._next_request.set()
            self._next_request = anyio.Event()
            self._tasks.start_soon(self._stop_overdue, self._processes.running(), self._next_request)
        return awaited.response

    async def _stop_overdue(self, spared: set[int], next_request: anyio.Event) -> None:
        """What a harness starts between a reply and its next request is the model's commands.

        One that hangs is killed, and the harness then gives that to the model as its result. If a command may have
        stalled the harness itself, that is killed in place of the step timeout, which would spare the model its score.
        Time is counted in looks, so that a trainer which blocks the event loop ages no command.
        """
        steps, pause = steps_of(self._episode), min(self._command_timeout / 10, _LOOK_SECONDS)
        ages: dict[int, float] = {}
        idle = 0.0
        for look in itertools.count():
            is_at_work = ages and look * pause < _MOST_COMMANDS * self._command_timeout
            idle = 0.0 if is_at_work else idle + pause
            may_be_the_models_doing = self._has_called_tools and not self._fault
            with steps.own_limit(pause) if is_at_work or may_be_the_models_doing else anyio.move_on_after(pause):
                await next_request.wait()
                return
            running = self._processes.running()
            if may_be_the_models_doing and idle >= steps.settings.step_timeout:
                self._processes.kill(running)
                return
            ages = {pid: ages.get(pid, -pause) + pause for pid in running - spared}
            if max(ages.values(), default=0.0) >= self._command_timeout:
                self._processes.kill(ages)
                spared.update(ages)  # A stopped harness does not reap them, and they are no work.

    async def _call(self, asked: ModelCall, awaited: _Awaited) -> None:
        ours = {name: value for name, value in self._episode.settings.items() if name != "tools"}
        try:
            settings = {"tools": None, **extras.merged(asked.params, ours)}
            awaited.response = await self._episode.model(asked.conversation, **settings)
        finally:
            awaited.done.set()

    async def _refuse(self, request: Request, error: Exception) -> HttpResponse:
        if not isinstance(error, GymError):
            return HttpResponse(status_code=499)
        if getattr(error, "name", None) != CONTEXT_IS_FULL:
            self._fault = f"A request of its was refused: {error}"
        return error_response(error, request.method, for_model_clients=True)


async def _models(request: Request) -> HttpResponse:
    return json_response({"object": "list", "data": [{"id": "policy", "object": "model"}]})
