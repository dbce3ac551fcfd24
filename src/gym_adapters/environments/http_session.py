"""One session of a resources server, driven over HTTP.

By default it seeds with the row, and a cookie names the session. That is NeMo Gym's legacy flow. The programs of the
typed flow change `seed_body` and `save_rule`, or `borrow` a session that another server has seeded.
"""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from attrs import asdict, evolve

from gym_adapters import peer
from gym_adapters.connections import Reply
from gym_adapters.environments.driver import SessionDriver
from gym_adapters.environments.session import PROTOCOL_ROUTES
from gym_adapters.environments.tools import error_output
from gym_adapters.http import Server, Unreachable, is_transient, json_of
from gym_adapters.peer import RolloutClient
from gym_adapters.timeouts import time_to_close
from gym_core import (
    Caller,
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
from gym_core.parts import Parts, from_json, to_json
from gym_core.rollout import kills
from gym_core.rollout.actions import Action, CallTool, Move, SavedState, Seed, StepContext, StepResult, Verify
from gym_core.rollout.excuses import ChildKilledError, Disturbed, NoRoom
from gym_core.rollout.outcome import FAILURE_CLASS, StepFailed, reported_failure, verdict_from
from gym_core.rollout.seeds import Seeds
from gym_core.rollout.task import Task
from gym_core.strict_json import JsonObject

if TYPE_CHECKING:
    from gym_adapters.environments.remote import ResourcesServer

# A tool's name comes from the model and becomes a path, so it must not reach the protocol's own routes.
_TOOL_NAME = re.compile(r"[\w-][\w.-]{0,199}", re.ASCII)
_NOT_LET_IN = (401, 403, 407)
_REFUSALS_OF_THE_GATE = (
    SessionLostError.code,
    ChildKilledError.code,
    StaleAttemptError.code,
    RolloutIdRequiredError.code,
)
_STARTS = ("/seed_session", "/reset", peer.RESTORE)
_NO_ROOM = (429, 503)
_CLOSE_SECONDS = 2.0


class HttpSession:
    def __init__(self, resources: "ResourcesServer", task: Task, seeds: Seeds, caller: Caller) -> None:
        self.resources, self.server, self.task = resources, resources.server, task
        self.episode = caller.episode or EpisodeId(seeds.rollout_id)
        self.row = {key: value for key, value in task.row_with(task.params).items() if key != "_ng_rollout_id"}
        self.seed_body = self.row
        self.client = RolloutClient(resources.server, evolve(caller, episode=self.episode))
        if resources.is_ours:
            self.client.headers = {peer.SEED_HEADER: str(seeds.run_seed), peer.SESSION_HEADER: seeds.session_name}
            if seeds.session_group:
                self.client.headers[peer.FORKED_FROM_HEADER] = seeds.session_group
            if resources.state_key:
                self.client.headers[peer.STATE_KEY_HEADER] = resources.state_key
        self.handles: JsonObject = {"session_id": legacy_run(self.episode.capture_key), "seed_headers": {}}
        """With the cookies, all that a later attempt needs to go on with the same session."""
        self.save_rule: Callable[[StepType | None], bool] | None = None
        """Given the type of a running step, whether a checkpoint can save the session."""
        self._state: str | None = None
        self._changed_parts: JsonObject = {}
        self._is_seeded = self._is_borrowed = False
        self._losses_at_seed: list[int] = []

    @property
    def verify_step_type(self) -> StepType:
        return wire.resources_verify_step_type(self.handles["seed_headers"])

    @property
    def is_restart(self) -> bool:
        return wire.RESTART_HEADER in self.handles["seed_headers"]

    @property
    def can_be_continued(self) -> bool:
        return wire.can_be_continued(self.handles["seed_headers"])

    def borrow(self, cookies: Mapping[str, str], headers: Mapping[str, str]) -> None:
        """Whoever has seeded it closes it too. A restored one has newer cookies of its own."""
        self.client.cookies = {**cookies, **self.client.cookies}
        self.client.headers = {**headers, **self.client.headers}
        self._is_borrowed = True

    async def step(self, action: Action, context: StepContext, driver: SessionDriver) -> StepResult:
        self.client.headers[kills.HEADER] = ",".join(context.doubted_kills) or "none"
        reply = await self.reply_to(action, context.idempotency_key(action))
        changed, self._changed_parts = self._changed_parts, {}
        if not context.saves_state or self._state is None:
            return StepResult(reply)
        return StepResult(reply, strict_json.dumps({"state": self._state}), parts=from_json(changed))

    async def reply_to(self, action: Action, key: str) -> Any:
        match action:
            case Seed():
                return await self._start("/seed_session", self.seed_body, key)
            case CallTool(name, arguments):
                return await self._call_tool(name, arguments, key)
            case Move(message) if self.resources.style == "game":
                return self.reply_in(await self.post(peer.RESPOND, {"message": message}, key))
            case Verify(response):
                return await self._verify(response, key)
        raise StepFailed(FailureKind.AGENT_ERROR, "The agent called respond(), but this server is no text game.")

    async def save(self, checkpoint_id: str, running: StepType | None) -> SavedState | None:
        if self.save_rule:
            can_save = self.save_rule(running)
        else:  # A state that comes with each step is in the journal already.
            can_save = self.can_be_continued and self._state is None and running is not StepType.WAIT
        if not can_save:
            return None
        reference = {"cookies": self.client.cookies, "handles": self.handles}
        return SavedState(strict_json.dumps(reference), is_reference=True)

    async def restore(self, state: bytes, parts: Parts) -> None:
        saved = strict_json.loads(state)
        if "state" in saved:
            await self._start(peer.RESTORE, {"row": self.row, "state": saved["state"], "parts": to_json(parts)}, "")
            return
        self.client.cookies, self.handles = saved["cookies"], saved["handles"]
        self.resources.wants_prefix = True
        await self.attach()

    async def close(self) -> None:
        """Best effort: servers that keep nothing past /verify need no close, and older ones have no such route."""
        if self._is_seeded and not self._is_borrowed:
            body = {"resources_session_id": self.handles["session_id"], "episode_id": asdict(self.episode)}
            await self.post_if_it_can("/close_session", body)

    async def attach(self) -> None:
        """From now on, the loss of a watched server is the loss of this session."""
        try:
            self._losses_at_seed = await self.resources.watches.attach()
        except Unreachable as error:
            raise StepFailed(FailureKind.RESOURCES_ERROR, str(error)) from None
        self._is_seeded = True

    async def confirm_not_lost(self) -> None:
        await self.resources.watches.confirm(self._losses_at_seed)

    async def post(self, route: str, body: JsonObject, key: str, headers: Mapping[str, str] | None = None) -> Reply:
        watches, sent = self.resources.watches, dict(headers or {})
        if key:
            sent["idempotency-key"] = key
        watches.raise_if_lost(self._losses_at_seed)
        response = await self.client.post(route, body, sent, prefixed=self.resources.wants_prefix)
        watches.raise_if_lost(self._losses_at_seed)
        if route in _STARTS and self._has_no_room(response):
            await self.confirm_not_lost()  # A proxy says 503 for a server that is gone, too.
            is_certain = response.status_code == 429 or "retry-after" in response.headers
            cause = f"room for a session: {self.server.quote(response)}"
            raise NoRoom.at(cause, response.retry_after, is_certain=is_certain)
        watches.note_status(self.server, response.status_code)
        code = peer.error_in(response).get("code")
        may_be_an_outage = code in (FailureKind.ENVIRONMENT_TIMEOUT, FailureKind.JUDGE_FAILED)
        if may_be_an_outage and await self.resources.explains_timeout():
            raise Disturbed(FailureKind.JUDGE_FAILED, self.server.quote(response))
        return response

    async def post_if_it_can(self, route: str, body: JsonObject) -> None:
        with time_to_close(_CLOSE_SECONDS), suppress(StepFailed):
            await self.post(route, body, "")

    def reply_in(self, response: Reply) -> Any:
        self._check(response)
        body = json_of(response)
        if not self.resources.is_ours:
            return body
        self._state = body.get("state")
        self._changed_parts = body.get("parts", {})
        return body["reply"]

    async def _start(self, route: str, body: JsonObject, key: str) -> str | None:
        await self.attach()
        response = await self.post(route, body, key)
        if peer.error_in(response).get("code") == RolloutIdRequiredError.code:
            self.resources.wants_prefix = True  # Only now, because a server without a gate may not strip it.
            response = await self.post(route, body, key)
        if response.status_code == 401 and route == peer.RESTORE:
            raise SetupError(f"{self.server.quote(response)} Set $GYM_CONTROL_TOKEN to the same value for both.")
        if response.status_code in (401, 403, 404, 405) or response.is_redirect:
            raise SetupError(
                f"{self.server.quote(response)}. Check that this is a resources server with /seed_session."
            )
        opening = self.reply_in(response)
        said = (wire.VERIFY_HEADER, wire.RESTART_HEADER)
        self.handles["seed_headers"] = {name: response.headers[name] for name in said if name in response.headers}
        return opening if self.resources.is_ours else None

    async def _call_tool(self, name: str, arguments: JsonObject, key: str) -> Any:
        is_a_route = name not in PROTOCOL_ROUTES and _TOOL_NAME.fullmatch(name)
        if not is_a_route and self.resources.takes_any_tool_name:
            return self.reply_in(await self.post(peer.CALL_TOOL, {"name": name, "arguments": arguments}, key))
        if not (is_a_route and self.resources.takes_tool_calls):
            return error_output(f"Unknown tool {name!r}.")
        response = await self.post(f"/{name}", arguments, key)
        if self.resources.is_ours:
            return self.reply_in(response)
        status = response.status_code
        if peer.error_in(response).get("code") in _REFUSALS_OF_THE_GATE:
            self._check(response)
        if status == 500 and not self.resources.show_tool_errors:
            raise StepFailed(
                FailureKind.RESOURCES_ERROR,
                f"The tool {name} failed: {self.server.quote(response)}. If this is how the server answers bad "
                "arguments, give such replies to the model with --show-tool-errors (show_tool_errors= in Python).",
            )
        if status in _NOT_LET_IN or response.is_redirect or (is_transient(status) and status != 500):
            raise StepFailed(FailureKind.RESOURCES_ERROR, f"The tool {name} failed: {self.server.quote(response)}")
        return tool_results.from_json(response.text)

    async def _verify(self, response: Response, key: str) -> JsonObject:
        reply = await self.post("/verify", self.row | {"response": response}, key, {wire.CLOSE_FOLLOWS_HEADER: "1"})
        await self.confirm_not_lost()
        verdict = self.reply_in(reply)
        if not isinstance(verdict, dict):
            raise StepFailed(FailureKind.RESOURCES_ERROR, f"The reply is no verdict. {self.server.quote(reply)}")
        return checked_verdict(self.server, verdict)

    def _has_no_room(self, response: Reply) -> bool:
        """Our own server's 503 names another cause."""
        is_named = self.resources.is_ours and response.status_code == 503 and peer.error_in(response)
        return response.status_code in _NO_ROOM and not is_named

    def _check(self, response: Reply) -> None:
        if not response.is_success:
            raise peer.failure_in(self.server, response, FailureKind.RESOURCES_ERROR, FailureKind.RESOURCES_REJECTED)


def checked_verdict(server: Server, verdict: JsonObject) -> JsonObject:
    """NeMo Gym reports its own failures with a 200 and a reward of 0."""
    if kind := verdict.get(FAILURE_CLASS) or (verdict.get("mask_sample") and verdict.get("failure_kind")):
        raise reported_failure(server.address, kind, verdict)
    return verdict_from(verdict)
