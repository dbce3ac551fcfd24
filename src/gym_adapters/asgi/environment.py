"""The environment server: it takes the controller's `/run` and sequences one episode."""

from contextlib import aclosing
from functools import partial

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import Response

from gym_adapters.asgi.common import PathLike, hosting, optional_path, posts, server_app
from gym_adapters.asgi.hang_ups import while_connected
from gym_adapters.asgi.wire import (
    Refusal,
    caller_of,
    headers_of,
    json_response,
    read_object,
    segments_of,
)
from gym_adapters.http import Server, Unreachable
from gym_adapters.runtime.agent import StockAgent
from gym_adapters.runtime.services import Settings
from gym_adapters.serving.rollouts import ServedRollouts
from gym_adapters.serving.shards import ServerShard
from gym_adapters.serving.typed_flow import ResourcesWithAgent
from gym_adapters.workers.pool import backend_of
from gym_core import FailureKind, InputError
from gym_core.checkpoint import wire
from gym_core.checkpoint.data_plane import EnvironmentRun, task_digest
from gym_core.checkpoint.declarations import LOOP_OWNERS, Kind, declared
from gym_core.checkpoint.messages import parsed
from gym_core.rollout.results import failure_fields, with_mask_for_nemo_rl

_PASSED_ON = ("cookie", wire.EPOCH_HEADER, wire.WANTS_TOKENS_HEADER)


def environment_app(
    agent_url: str,
    resources_url: str | None = None,
    *,
    checkpoint_mode: str = "exported",
    participant_kind: str = "environment",
    instance: str = "environment",
    control_token: str | None = None,
    checkpoint_root: PathLike | None = None,
    store: PathLike | None = None,
    run_id: str = "",
    seed: int = 0,
    step_timeout: float = 21600.0,
    max_attempts: int = 3,
    lease_grace: float = 600.0,
    workers: int = 1,
) -> Starlette:
    """Runs the typed flow. Without `resources_url` it relays to the agent's own `/run`. See docs/serving.md."""
    settings = Settings(agent=StockAgent, seed=seed, step_timeout=step_timeout, max_attempts=max_attempts)
    token, hosted = hosting(control_token, checkpoint_root, lease_grace)
    kind = declared("participant_kind", participant_kind, LOOP_OWNERS)
    shard = backend_of(partial(_shard, settings, agent_url, resources_url or agent_url, kind), workers)
    rollouts = ServedRollouts(kind, instance, shard, optional_path(store), run_id, mode=checkpoint_mode, **hosted)
    if resources_url is None:
        return _relay(Server(agent_url, use_proxy=False))
    return server_app(
        posts({"/run": partial(_run, rollouts)}),
        rollouts.opened,
        lambda: {"kind": "environment", "settings": rollouts.settings},
        rollouts,
        token,
        routes_hint="POST to /run. Control routes need a control token.",
    )


def _shard(settings: Settings, agent_url: str, resources_url: str, kind: Kind) -> ServerShard:
    return ServerShard(settings, ResourcesWithAgent(resources_url, agent_url, closes_with_agent=kind is Kind.AGENT))


async def _run(rollouts: ServedRollouts, request: Request) -> Response:
    body = await read_object(request)
    segments = segments_of(request)
    if "episode_id" not in body:
        body = segments.put_in(body)
        caller = caller_of(request, wire.episode_of_row(body))
        outcome = await while_connected(request, rollouts.run(caller, body, task_digest(body)))
        if outcome.failure:
            return json_response(failure_fields(outcome.failure))
        return json_response(with_mask_for_nemo_rl(outcome.result or {}))
    caller, task = caller_of(request, parsed(EnvironmentRun, body).episode_id), segments.put_in(body["task"])
    outcome = await while_connected(request, rollouts.run(caller, task, task_digest(task)))
    failure, result = outcome.failure, outcome.result and with_mask_for_nemo_rl(outcome.result)
    return json_response(
        {
            "episode_id": {"attempt": 0} | body["episode_id"],
            "task_id": task["task_id"],
            "result": result and {key: value for key, value in result.items() if not key.startswith("_ng_")},
            "failure": failure
            and {
                "failure_reason": failure.message,
                "terminal": failure.terminal,
                "failure_kind": failure.kind.value,
                "stage": failure.stage,
            },
        }
    )


def _relay(agent: Server) -> Starlette:
    """It holds no episodes, so it is no participant."""

    async def relay(request: Request) -> Response:
        if "episode_id" in (row := await read_object(request)):
            raise InputError("This server only relays flat rows. Start it with a resources URL for the typed flow.")
        row = segments_of(request).put_in(row)
        passed = {name: headers_of(request)[name] for name in _PASSED_ON if name in headers_of(request)}
        if not all(text.isascii() for text in passed.values()):
            raise InputError("A header holds a character that is not ASCII. Encode it.")
        try:
            reply = await while_connected(request, agent.call("POST", "/run", row, headers=passed, resend=False))
        except Unreachable as error:
            raise Refusal(502, FailureKind.SERVER_ERROR.value, f"{error}. Check that the agent is up.") from None
        response = Response(reply.content, reply.status_code, media_type=reply.headers.get("content-type"))
        response.raw_headers += [(b"set-cookie", each.encode("latin-1")) for each in reply.set_cookies]
        return response

    hint = "POST to /run. A relay has no control routes: the agent behind it is the participant."
    opened = partial(aclosing, agent)
    return server_app(posts({"/run": relay}), opened, lambda: {"kind": "environment"}, None, "", routes_hint=hint)
