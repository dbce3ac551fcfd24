"""One session of a resources server, driven over HTTP."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import anyio
from attrs import asdict, evolve

from gym_adapters import peer
from gym_adapters.connections import Reply
from gym_adapters.environments.session import PROTOCOL_ROUTES, SessionStep, Snapshot
from gym_adapters.environments.tools import error_output
from gym_adapters.http import Server, Unreachable, is_transient, json_of
from gym_adapters.peer import RolloutClient
from gym_core import (
    EpisodeId,
    FailureKind,
    Response,
    RolloutIdRequiredError,
    SessionLostError,
    SetupError,
    StaleAttemptError,
    StepType,
    legacy_run,
    strict_json,
    tool_results,
)
from gym_core.checkpoint import wire
from gym_core.rollout.job import Job
from gym_core.rollout.outcome import StepFailed, verdict_from
from gym_core.rollout.seeds import Seeds
from gym_core.rollout.task import Task
from gym_core.strict_json import JsonObject

if TYPE_CHECKING:
    from gym_adapters.environments.remote import ResourcesServer

# A tool's name comes from the model and becomes a path, so it must not reach the protocol's own routes.
_TOOL_NAME = re.compile(r"[\w-][\w.-]{0,199}", re.ASCII)
_NOT_LET_IN = (401, 403, 407)
_REFUSALS_OF_THE_GATE = (SessionLostError.code, StaleAttemptError.code, RolloutIdRequiredError.code)
_CLOSE_SECONDS = 2.0


class RemoteSession:
    """The legacy flow: it seeds with the row, and the cookie names the session."""

    carries_state = True
    doubt = None

    def __init__(self, resources: "ResourcesServer", job: Job, task: Task, seeds: Seeds) -> None:
        self._resources = resources
        self._server = resources.server
        self._episode = job.caller.episode or EpisodeId(job.rollout_id)
        self._task = task
        row = task.row_with(task.params)
        self._row = {key: value for key, value in row.items() if key != "_ng_rollout_id"}
        self._line = RolloutClient(resources.server, evolve(job.caller, episode=self._episode))
        if resources.is_ours:
            self._line.headers = {peer.SEED_HEADER: str(seeds.run_seed), peer.SESSION_HEADER: seeds.session_name}
            if self.carries_state and resources.state_key:
                self._line.headers[peer.STATE_KEY_HEADER] = resources.state_key
        self._handles: JsonObject = {"session_id": legacy_run(self._episode.capture_key), "seed_headers": {}}
        """With the cookies, all that a later attempt needs to go on with the same session."""
        self._state: str | None = None
        self._is_seeded = False
        self._losses_at_seed: list[int] = []

    @property
    def verify_step_type(self) -> StepType:
        return wire.resources_verify_step_type(self._handles["seed_headers"])

    @property
    def is_restart(self) -> bool:
        return wire.RESTART_HEADER in self._handles["seed_headers"]

    async def seed(self, step: SessionStep) -> str | None:
        return await self._start("/seed_session", self._row, step)

    async def call_tool(self, step: SessionStep, name: str, arguments: JsonObject) -> str:
        if name in PROTOCOL_ROUTES or not _TOOL_NAME.fullmatch(name):
            return error_output(f"Unknown tool {name!r}.")
        response = await self._post(f"/{name}", arguments, step)
        if self._resources.is_ours:
            return str(self._reply_in(response))
        status = response.status_code
        if peer.error_in(response).get("code") in _REFUSALS_OF_THE_GATE:
            self._check(response)
        if status == 500 and not self._resources.show_tool_errors:
            raise StepFailed(
                FailureKind.RESOURCES_ERROR,
                f"The tool {name} failed: {self._server.quote(response)}. If this is how the server answers bad "
                "arguments, give such replies to the model with --show-tool-errors (show_tool_errors= in Python).",
            )
        if status in _NOT_LET_IN or response.is_redirect or (is_transient(status) and status != 500):
            raise StepFailed(FailureKind.RESOURCES_ERROR, f"The tool {name} failed: {self._server.quote(response)}")
        return tool_results.from_json(response.text)

    async def respond(self, step: SessionStep, message: str) -> tuple[str, bool]:
        if not self._resources.is_game:
            raise StepFailed(FailureKind.AGENT_ERROR, "The agent called respond(), but this server is no text game.")
        observation, done = self._reply_in(await self._post(peer.RESPOND, {"message": message}, step))
        return observation, done

    async def verify(self, step: SessionStep, response: Response) -> JsonObject:
        reply = await self._post("/verify", self._row | {"response": response}, step, {wire.CLOSE_FOLLOWS_HEADER: "1"})
        await self._resources.watches.confirm(self._losses_at_seed)
        verdict = self._reply_in(reply)
        if not isinstance(verdict, dict):
            raise StepFailed(FailureKind.RESOURCES_ERROR, f"The reply is no verdict. {self._server.quote(reply)}")
        return checked_verdict(self._server, verdict)

    async def export(self) -> bytes | None:
        return None if self._state is None else strict_json.dumps({"state": self._state})

    async def snapshot(self, checkpoint_id: str, running: StepType | None) -> Snapshot | None:
        if (
            self._state is None
            and running is not StepType.WAIT
            and wire.can_be_continued(self._handles["seed_headers"])
        ):
            return self._reference()
        return None

    async def restore(self, state: bytes) -> None:
        saved = strict_json.loads(state)
        if "state" in saved:
            await self._start(peer.RESTORE, {"row": self._row, "state": saved["state"]}, None)
        else:
            self._line.cookies, self._handles, self._resources.wants_prefix = saved["cookies"], saved["handles"], True
            await self._attach()

    async def close(self) -> None:
        """Best effort: servers that keep nothing past /verify need no close, and older ones have no such route."""
        if self._is_seeded:
            body = {"resources_session_id": self._handles["session_id"], "episode_id": asdict(self._episode)}
            await self._post_if_it_can("/close_session", body)

    async def _post_if_it_can(self, route: str, body: JsonObject) -> None:
        with anyio.move_on_after(_CLOSE_SECONDS), suppress(StepFailed):
            await self._post(route, body, None)

    def _reference(self) -> Snapshot:
        return Snapshot(strict_json.dumps({"cookies": self._line.cookies, "handles": self._handles}), True)

    async def _attach(self) -> None:
        try:
            self._losses_at_seed = await self._resources.watches.attach()
        except Unreachable as error:
            raise StepFailed(FailureKind.RESOURCES_ERROR, str(error)) from None
        self._is_seeded = True

    async def _start(self, route: str, body: JsonObject, step: SessionStep | None) -> str | None:
        await self._attach()
        response = await self._post(route, body, step)
        if peer.error_in(response).get("code") == RolloutIdRequiredError.code:
            self._resources.wants_prefix = True  # Only now, because a server without a gate may not strip it.
            response = await self._post(route, body, step)
        if response.status_code in (401, 403, 404, 405) or response.is_redirect:
            raise SetupError(
                f"{self._server.quote(response)}. Check that this is a resources server with /seed_session."
            )
        opening = self._reply_in(response)
        said = (wire.VERIFY_HEADER, wire.RESTART_HEADER)
        self._handles["seed_headers"] = {name: response.headers[name] for name in said if name in response.headers}
        return opening if self._resources.is_ours else None

    async def _post(
        self, route: str, body: JsonObject, step: SessionStep | None, headers: Mapping[str, str] | None = None
    ) -> Reply:
        self._resources.watches.raise_if_lost(self._losses_at_seed)
        sent = {**(headers or {}), **({"idempotency-key": step.idempotency_key()} if step else {})}
        response = await self._line.post(route, body, sent, prefixed=self._resources.wants_prefix)
        self._resources.watches.raise_if_lost(self._losses_at_seed)
        self._resources.watches.note_status(self._server, response.status_code)
        return response

    def _reply_in(self, response: Reply) -> Any:
        self._check(response)
        body = json_of(response)
        if not self._resources.is_ours:
            return body
        self._state = body.get("state")
        return body["reply"]

    def _check(self, response: Reply) -> None:
        if not response.is_success:
            raise peer.failure_in(self._server, response, FailureKind.RESOURCES_ERROR, FailureKind.RESOURCES_REJECTED)


def checked_verdict(server: Server, verdict: JsonObject) -> JsonObject:
    """NeMo Gym reports its own failures with a 200 and a reward of 0."""
    if kind := verdict.get("_ng_failure_class") or (verdict.get("mask_sample") and verdict.get("failure_kind")):
        ours = FailureKind.JUDGE_FAILED if kind == "judge_failed" else FailureKind.RESOURCES_ERROR
        raise StepFailed(ours, f"{server.address} reported {kind}: {verdict.get('failure_reason')}")
    return verdict_from(verdict)
