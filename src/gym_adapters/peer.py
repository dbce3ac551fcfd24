"""Calls to another server on behalf of one rollout, and what gym-core's servers add to NeMo Gym's routes."""

import hashlib
import hmac
from collections.abc import Mapping
from contextlib import suppress

from attrs import define, field

from gym_adapters.connections import Reply
from gym_adapters.http import Server, Unreachable, is_transient, json_of
from gym_core import Caller, FailureKind, OutageError, SetupError, StaleAttemptError
from gym_core.rollout.excuses import (
    LOST_WORKERS,
    ChildKilled,
    ChildKilledError,
    Disturbed,
    IncompleteState,
    IncompleteStateError,
    SessionSpoiltError,
    Spoilt,
)
from gym_core.rollout.outcome import StepFailed
from gym_core.strict_json import JsonObject

OURS_HEADER = "x-gym-core"
"""On a health reply: the server answers `ABOUT`."""
ABOUT, RESPOND, RESTORE = "/gym-core/about", "/gym-core/respond", "/gym-core/restore_session"
CONTENT = "GYM_CONTENT_DIGEST"
"""The variable in which `gym env start` tells its servers what they serve. They say it in `ABOUT`."""
CALL_TOOL = "/gym-core/call_tool"
"""For a tool whose name cannot be a route."""
SETTLE = "/gym-core/settle"
NOTICES = "/gym-core/notices"
JUDGES_HANG = "/gym-core/judges_hang"
SEED_HEADER = "x-gym-seed"
"""The run's seed. A request with it is answered as `{"reply": ..., "state": ...}`."""
SESSION_HEADER = "x-gym-session"
FORKED_FROM_HEADER = "x-gym-forked-from"
"""On the start of a fork's session: the group whose random numbers it draws."""
RESOURCES_HEADER = "x-gym-resources-url"
"""On an activation: where a restored session's resources are now, since servers may come back on other hosts."""
ATTEMPT_HEADER = "x-gym-attempt"
"""On an activation: the environment's `RUN_ID/ATTEMPT`, which its key does not show."""
STATE_KEY_HEADER = "x-gym-state-key"

_OF_A_GATEWAY = (502, 503, 504)

STOPS_THE_RUN = {SetupError.code: SetupError, OutageError.code: OutageError}
"""The codes with which our servers pass such an error on."""


def state_key(control_token: str) -> str:
    """Lets a runner read and install a session's state. It is derived, so that it opens no control route."""
    return hmac.new(control_token.encode(), b"session state", hashlib.sha256).hexdigest() if control_token else ""


async def about(server: Server, what: str, *, patient: bool) -> JsonObject | None:
    """What one of our servers says of itself. None for anyone else's."""
    try:
        health = await (server.call("GET", "/health", resend=True) if patient else server.probe("/health"))
        if health.status_code in _OF_A_GATEWAY:  # It says nothing of whose server is behind it.
            raise Unreachable(server.quote(health))
        if OURS_HEADER not in health.headers:
            return None
        reply = await server.probe(ABOUT)
        info = json_of(reply)
        if not isinstance(info, dict) or "kind" not in info:
            raise SetupError(server.quote(reply))
    except Unreachable as error:
        raise SetupError(f"{str(error).rstrip('.')}. Check the {what} URL, and that the server is up.") from None
    if info["kind"] not in what.split(" or "):
        raise SetupError(f"{server.address} is a server of the kind {info['kind']}. Check the {what} URL.")
    return info


def error_in(response: Reply) -> JsonObject:
    """The `error` of a refusal, or nothing."""
    match None if response.is_success else json_of(response):
        case {"error": {"code": str()} as error}:
            return dict(error)
    return {}


def failure_in(server: Server, response: Reply, transient: FailureKind, refused: FailureKind) -> StepFailed:
    """The failure that a reply other than 2xx stands for. Our servers name it, or an error that stops the run."""
    error = error_in(response)
    code = error.get("code")
    detail = f"{server.address}: {error.get('detail')}"
    if code in STOPS_THE_RUN:
        raise STOPS_THE_RUN[code](detail)
    if code in LOST_WORKERS:
        return Disturbed.by(LOST_WORKERS[code](detail))
    if code == SessionSpoiltError.code:
        return Spoilt(FailureKind.SESSION_LOST, detail)
    if code == ChildKilledError.code:
        return ChildKilled(FailureKind.SESSION_LOST, detail)
    if code == IncompleteStateError.code:
        return IncompleteState(FailureKind.ENVIRONMENT_ERROR, detail)
    if code == StaleAttemptError.code:
        return StepFailed(FailureKind.SESSION_LOST, detail)
    with suppress(ValueError):
        return StepFailed(FailureKind(str(code)), detail, error.get("terminal") is True)
    if is_transient(response.status_code):
        return StepFailed(transient, server.quote(response))
    return StepFailed(refused, server.quote(response), terminal=True)


@define
class RolloutClient:
    """One rollout's calls to one server, with its own cookies."""

    server: Server
    caller: Caller
    cookies: dict[str, str] = field(factory=dict)
    headers: dict[str, str] = field(factory=dict)

    async def post(
        self, route: str, body: object, headers: Mapping[str, str] | None = None, *, prefixed: bool = True
    ) -> Reply:
        sent = {**self.headers, **self.caller.headers, **(headers or {})}
        if self.cookies:
            sent["cookie"] = "; ".join(f"{name}={value}" for name, value in self.cookies.items())
        try:
            # Never resent: the server may have acted on it. The rollout is recovered instead.
            path = self.caller.prefix + route if prefixed else route
            response = await self.server.call("POST", path, body, headers=sent, resend=False)
        except Unreachable as error:
            raise StepFailed(FailureKind.SESSION_LOST, f"{route}: {error}") from None
        for cookie in response.set_cookies:
            name, _, value = cookie.partition(";")[0].partition("=")
            self.cookies[name.strip()] = value.strip()
        return response
