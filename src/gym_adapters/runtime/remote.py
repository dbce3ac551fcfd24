"""A NeMo Gym resources server, driven over HTTP."""

import re
from collections.abc import Mapping
from contextlib import AsyncExitStack, suppress
from typing import Any

import anyio
import httpx
from attrs import asdict

from gym_adapters.http import Server, Unreachable, is_transient, json_of
from gym_adapters.runtime.session import PROTOCOL_ROUTES, SessionStep
from gym_adapters.runtime.tools import error_output
from gym_adapters.runtime.watch import Watch
from gym_adapters.tasks import background_tasks
from gym_core import EpisodeId, FailureKind, Response, SetupError, StepType
from gym_core.rollout.outcome import StepFailed, verdict_from
from gym_core.rollout.task import Task
from gym_core.strict_json import JsonObject

# A tool's name comes from the model and becomes a path, so it must not reach the protocol's own routes.
_TOOL_NAME = re.compile(r"[\w-][\w.-]{0,199}", re.ASCII)
_NOT_THE_TOOLS_ANSWER = (408, 425, 429, 502, 503, 504)  # A 500 is: many tools crash on a model's bad arguments.
_CLOSE_SECONDS = 2.0


class ResourcesServer:
    """The resources server at `url`. It counts as `restart_only`: recovery seeds it and runs its tools again."""

    name = "resources_server"
    is_game = False
    verify_step_type = StepType.WAIT
    timeout_kind = FailureKind.RESOURCES_ERROR

    def __init__(self, url: str) -> None:
        self.tools: list[JsonObject] = []
        self._server = Server(url, use_proxy=False)  # A proxy would hide a restart.
        self._stack = AsyncExitStack()

    def check(self, task: Task) -> None:
        """Only the server knows its task fields."""

    def session(self, episode_id: EpisodeId, task: Task) -> "RemoteSession":
        return RemoteSession(self._server, self._watch, episode_id, task)

    async def open(self) -> Mapping[str, Any]:
        try:
            await self._server.probe("/health")
        except Unreachable as error:
            raise SetupError(f"{error} Check the resources URL, and that the server is up.") from None
        self._watch = Watch(self._server)
        self._stack.push_async_callback(self._server.aclose)
        self._stack.push_async_callback(self._watch.aclose)
        (await self._stack.enter_async_context(background_tasks())).start_soon(self._watch.run)
        return {"environment": self.name}

    async def aclose(self) -> None:
        await self._stack.aclose()


class RemoteSession:
    def __init__(self, server: Server, watch: Watch, episode_id: EpisodeId, task: Task) -> None:
        self._server = server
        self._watch = watch
        self._episode_id = episode_id
        self._row = {key: value for key, value in task.row_with(task.params).items() if key != "_ng_rollout_id"}
        self._cookies: dict[str, str] = {}
        self._losses_at_seed: int | None = None

    async def seed(self, step: SessionStep) -> None:
        try:
            self._losses_at_seed = await self._watch.attach()
        except Unreachable as error:
            raise StepFailed(FailureKind.RESOURCES_ERROR, str(error)) from None
        response = await self._post("seed_session", self._row, step)
        if response.status_code in (401, 403, 404, 405) or response.is_redirect:
            raise SetupError(
                f"{self._server.quote(response)}. Check that this is a resources server with /seed_session."
            )
        self._check(response)

    async def call_tool(self, step: SessionStep, name: str, arguments: JsonObject) -> str:
        if name in PROTOCOL_ROUTES or not _TOOL_NAME.fullmatch(name):
            return error_output(f"Unknown tool {name!r}.")
        response = await self._post(name, arguments, step)
        if response.status_code in _NOT_THE_TOOLS_ANSWER:
            self._check(response)
        return response.text

    async def respond(self, step: SessionStep, message: str) -> tuple[str, bool]:
        raise StepFailed(FailureKind.AGENT_ERROR, "The agent called respond(), but a resources server is no text game.")

    async def verify(self, step: SessionStep, response: Response) -> JsonObject:
        reply = await self._post("verify", self._row | {"response": response}, step)
        await self._watch.check()
        self._check_not_lost()
        self._check(reply)
        verdict = json_of(reply)
        if not isinstance(verdict, dict):
            raise StepFailed(FailureKind.RESOURCES_ERROR, f"The reply is no verdict. {self._server.quote(reply)}")
        # NeMo Gym reports its own failures with a 200 and a reward of 0.
        if kind := verdict.get("_ng_failure_class") or (verdict.get("mask_sample") and verdict.get("failure_kind")):
            ours = FailureKind.JUDGE_FAILED if kind == "judge_failed" else FailureKind.RESOURCES_ERROR
            raise StepFailed(ours, f"{self._server.address} reported {kind}: {verdict.get('failure_reason')}")
        return verdict_from(verdict)

    async def export(self) -> None:
        return None

    async def restore(self, state: bytes) -> None:
        raise TypeError("a resources server cannot take a saved state")

    async def close(self) -> None:
        """Best effort: servers that keep nothing past /verify need no close, and older ones have no such route."""
        if self._losses_at_seed == self._watch.losses:
            session = {"resources_session_id": f"run:{self._episode_id.capture_key}"}
            with anyio.move_on_after(_CLOSE_SECONDS), suppress(StepFailed):
                await self._post("close_session", session | {"episode_id": asdict(self._episode_id)}, None)

    async def _post(self, route: str, body: JsonObject, step: SessionStep | None) -> httpx.Response:
        self._check_not_lost()
        headers = {"idempotency-key": step.idempotency_key} if step else {}
        if self._cookies:
            headers["cookie"] = "; ".join(f"{name}={value}" for name, value in self._cookies.items())
        try:
            # Never resent: the server may have acted on it, and does not honour the key.
            response = await self._server.call("POST", f"/{route}", body, headers=headers, resend=False)
        except Unreachable as error:
            raise StepFailed(FailureKind.SESSION_LOST, f"/{route}: {error}") from None
        self._check_not_lost()
        for cookie in response.headers.get_list("set-cookie"):
            name, _, value = cookie.partition(";")[0].partition("=")
            self._cookies[name.strip()] = value.strip()
        return response

    def _check_not_lost(self) -> None:
        if self._watch.losses != self._losses_at_seed:
            raise StepFailed(FailureKind.SESSION_LOST, f"{self._server.address} went down, and its sessions with it.")

    def _check(self, response: httpx.Response) -> None:
        if not response.is_success:
            transient = is_transient(response.status_code)
            kind = FailureKind.RESOURCES_ERROR if transient else FailureKind.RESOURCES_REJECTED
            raise StepFailed(kind, self._server.quote(response))
