"""The model server: an agent that we did not write gets capture and recovery by changing its base URL."""

import base64
import logging
import math
import os
from collections.abc import Mapping
from functools import partial
from typing import Any

import anyio
from attrs import define, field
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from gym_adapters.asgi.common import PathLike, hosting, notices_route, optional_path, posts, server_app
from gym_adapters.asgi.generate import GenerateRoute
from gym_adapters.asgi.wire import (
    PREFIXES,
    Refusal,
    caller_of,
    check_token,
    json_response,
    read_json,
)
from gym_adapters.control.client import token_from
from gym_adapters.engines.base import Engine, checked_engine
from gym_adapters.engines.branching import BranchWarning
from gym_adapters.engines.fleet import fleet_of
from gym_adapters.engines.message_ids import WithTokenIds
from gym_adapters.engines.openai import OpenAIEngine
from gym_adapters.peer import SETTLE
from gym_adapters.serving.model import ModelService
from gym_adapters.serving.policy import ModelCall, ModelSettings, PolicyService
from gym_adapters.serving.staging import StagingService
from gym_adapters.tracebacks import describe
from gym_core import (
    Call,
    EngineError,
    EpisodeId,
    GymError,
    InputError,
    ModelCheckpointConfig,
    SetupError,
    UnavailableError,
)
from gym_core.backoff import OUTAGE_TIMEOUT
from gym_core.capture.tree import CallTree
from gym_core.checkpoint.messages import parsed
from gym_core.checkpoint.wire import CAPTURE_TOKEN, LEDGER_CONTROL
from gym_core.dialects import DIALECTS
from gym_core.rollout.task import checked_settings

_log = logging.getLogger(__name__)

_QUIET_SECONDS = 60.0
_MOST_KEYS = 4096


def model_app(
    engine: Engine,
    *,
    store: PathLike | None = None,
    reuse_replies: bool = False,
    external_staging: bool = False,
    return_token_ids: bool = False,
    judging: bool = False,
    run_id: str = "",
    allow_changes: bool = False,
    sampling: Mapping[str, Any] | None = None,
    sampling_defaults: Mapping[str, Any] | None = None,
    seed: int = 0,
    step_timeout: float = 600.0,
    outage_timeout: float = OUTAGE_TIMEOUT,
    instance: str = "model",
    control_token: str | None = None,
    checkpoint_root: PathLike | None = None,
    checkpoint: ModelCheckpointConfig | Mapping[str, Any] | None = None,
    lease_grace: float = 600.0,
) -> Starlette:
    """Serves `engine` under three APIs, and captures calls under `/ng-rollout/<key>/`. See docs/model-server.md."""
    token, hosted = hosting(control_token, checkpoint_root, lease_grace)
    if checkpoint is None:
        checkpoint = dict.fromkeys(("policy", "generation_cuts"), checkpoint_root is not None)
    try:
        config = parsed(ModelCheckpointConfig, dict(checkpoint) if isinstance(checkpoint, Mapping) else checkpoint)
    except InputError as error:
        raise InputError(f"The model's checkpoint settings are wrong. {error}") from None
    if config.policy and not token:
        raise SetupError("checkpoint.policy needs a control token. Set $GYM_CONTROL_TOKEN, or pass control_token=.")
    settings = ModelSettings(
        path=optional_path(store),
        reuse_replies=reuse_replies,
        run_id=run_id,
        sampling=checked_settings(sampling or {}),
        defaults=checked_settings(sampling_defaults or {}),
        seed=seed,
        step_timeout=step_timeout,
        checkpoint=config,
        allow_changes=allow_changes,
        outage_timeout=outage_timeout,
        is_judge=judging,
        returns_token_ids=return_token_ids,
    )
    capture_token = token_from(os.environ.get(CAPTURE_TOKEN, ""))
    if external_staging:
        _check_can_stage(engine, settings, capture_token)
        assert isinstance(engine, OpenAIEngine)
        service: PolicyService[Any, Any] = StagingService(engine, settings, instance, capture_token, **hosted)
    else:
        checked = checked_engine(engine)
        service = ModelService(WithTokenIds(checked) if return_token_ids else checked, settings, instance, **hosted)
    server = _Server(service, (token, capture_token))
    generating = {path: GenerateRoute(server.complete, dialect, return_token_ids) for path, dialect in DIALECTS.items()}
    routes = posts(generating | {SETTLE: server.settle})
    routes += [Route(f"{prefix}/v1/models", server.models) for prefix in PREFIXES]
    routes.append(notices_route(service))
    if token or capture_token:
        routes += [
            Route(LEDGER_CONTROL + "/{key}/rows", server.rows),
            Route(LEDGER_CONTROL + "/{key}/calls", server.calls),
            Route(LEDGER_CONTROL + "/{key}/manifest", server.manifest),
            Route(LEDGER_CONTROL + "/{key}/close-admission", server.close_admission, methods=["POST"]),
            Route(f"{LEDGER_CONTROL}/retire", partial(server.remove, keep_fences=True), methods=["POST"]),
            Route(f"{LEDGER_CONTROL}/delete", partial(server.remove, keep_fences=False), methods=["POST"]),
        ]
    hint = (
        f"Calls go to /ng-rollout/KEY and then one of {', '.join(DIALECTS)}. Control routes need a control token, "
        "and those of checkpoints also need checkpoint.policy."
    )
    return server_app(
        routes,
        service.opened,
        lambda: {
            "kind": "model",
            "model": service.model,
            "policy": config.policy,
            "settings": service.identity,
            "keeps_tokens": getattr(service.engine, "gives_token_ids", False),
            "is_staging": external_staging,
        },
        service if config.policy else None,
        token,
        routes_hint=hint,
        for_model_clients=True,
    )


def _check_can_stage(engine: Engine, settings: ModelSettings, token: str) -> None:
    if not isinstance(engine, OpenAIEngine):
        raise SetupError("External staging calls the workers' chat route. Give their URLs, with the openai engine.")
    if settings.returns_token_ids:
        raise SetupError(
            "With external staging the workers keep the tokens, so replies can carry none. Leave out "
            "--return-token-ids, or set return_token_id_information to false."
        )
    if settings.reuse_replies or settings.allow_changes:
        raise SetupError("With external staging no reply is saved here. Leave out --reuse-replies and --allow-changes.")
    if not token:
        raise SetupError(f"With external staging the trainer needs a token for the manifests. Set ${CAPTURE_TOKEN}.")


@define
class _Server:
    service: PolicyService[Any, Any]
    tokens: tuple[str, ...]
    _branch_warning: BranchWarning = field(factory=BranchWarning)
    _quiet_until: float = -math.inf

    async def complete(self, asked: ModelCall) -> Any:
        try:
            response = await self.service.complete(asked)
        except UnavailableError as error:
            raise Refusal(503, error.code, str(error), retry_after=error.retry_after) from None
        except GymError as error:
            if isinstance(error, SetupError) and asked.patient:  # Someone else's client would take it for a fault.
                self.service.stopped_by.give(str(error))
            # Its caller may report no more than a status.
            if isinstance(error, EngineError | SetupError) and anyio.current_time() > self._quiet_until:
                self._quiet_until = anyio.current_time() + _QUIET_SECONDS
                _log.warning("The engine failed a call. %s", error)
            raise
        except Exception as error:
            raise EngineError(f"The engine raised {describe(error)}") from None
        self.service.stopped_by.give(None)
        return response

    async def models(self, request: Request) -> Response:
        card = {"id": self.service.model, "object": "model", "created": 0, "owned_by": "gym-core"}
        if fleet := fleet_of(self.service.engine):  # Its engine may have been given other weights since the start.
            card["root"] = await fleet.current_root()
        return json_response({"object": "list", "data": [card]})

    async def settle(self, request: Request) -> Response:
        match await read_json(request):
            case {"loop": str(loop), "used": list(used)} if all(isinstance(each, str) and each for each in used):
                await self.service.settle(caller_of(request), loop, used)
                return json_response({})
        raise InputError('The body must be {"loop": NAME, "used": [RESPONSE_ID, ...]}.')

    async def rows(self, request: Request) -> Response:
        calls, used = await self._captured(request)
        given = request.query_params.get("reward")
        try:
            reward = None if given is None else float(given)
        except ValueError:
            reward = math.nan
        if reward is not None and not math.isfinite(reward):
            raise InputError("reward must be a finite number, or be left out.")
        rollout_id = EpisodeId.from_capture_key(request.path_params["key"]).rollout_id
        self._branch_warning.give_if_due(rollout_id, calls)
        rows = CallTree(calls).rows(rollout_id, reward, dict.fromkeys(used))
        return json_response({"rows": [row.to_json() for row in rows]})

    async def calls(self, request: Request) -> Response:
        calls, used = await self._captured(request)
        return json_response({"calls": base64.b64encode(b"".join(map(Call.pack, calls))).decode(), "used": used})

    async def manifest(self, request: Request) -> Response:
        check_token(request, *self.tokens)
        if not isinstance(self.service, StagingService):
            detail = "This server keeps the tokens itself. Ask for /rows, or start it with --external-staging."
            raise Refusal(400, "not_staged", detail)
        return json_response(await self.service.manifest(request.path_params["key"], request.query_params))

    async def close_admission(self, request: Request) -> Response:
        check_token(request, *self.tokens)
        if not isinstance(self.service, StagingService):
            detail = "Only a server with external staging closes a key and keeps its data. Fetch /rows, then retire it."
            raise Refusal(409, "not_staged", detail)
        return json_response(await self.service.close_admission(request.path_params["key"]))

    async def remove(self, request: Request, *, keep_fences: bool) -> Response:
        check_token(request, *self.tokens)
        match await read_json(request):
            case {"capture_keys": list(keys), **rest} | {"rollout_ids": list(keys), **rest} if (
                not rest and 0 < len(keys) <= _MOST_KEYS
            ):
                removal = await self.service.remove(keys, keep_fences=keep_fences)
                return json_response({"removed": removal.removed, "absent": removal.absent})
        raise InputError(
            f'The body must be {{"capture_keys": [...]}} or {{"rollout_ids": [...]}}, with 1 to {_MOST_KEYS} keys.'
        )

    async def _captured(self, request: Request) -> tuple[list[Call], list[str]]:
        check_token(request, *self.tokens)
        if not isinstance(self.service, ModelService):
            raise Refusal(400, "staged", "The workers have staged the tokens. Ask for /manifest, which says where.")
        if (captured := await self.service.captured(key := request.path_params["key"])) is None:
            raise Refusal(404, "unknown_rollout", f"No call was made under {key}. Check the key and its -aN.")
        return captured
