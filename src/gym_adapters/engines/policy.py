"""A served agent's client of the policy server, which keeps the tokens under the rollout's key."""

from collections.abc import Mapping
from contextlib import aclosing
from typing import Any

from gym_adapters import peer
from gym_adapters.connections import Reply
from gym_adapters.engines.base import Engine
from gym_adapters.engines.refusals import SHAPE_ERRORS, ContextFull, error_in_reply, no_reply, refusal
from gym_adapters.http import Server, Unreachable, json_of, server_root
from gym_adapters.stages import next_stage
from gym_core import Caller, ModelReply, ModelRequest, Response, SetupError, StaleAttemptError, items
from gym_core.capture.draft import NO_IDS
from gym_core.checkpoint.wire import CAPTURED
from gym_core.dialects import token_fields
from gym_core.errors import ServerFaultError
from gym_core.model_call import is_blank_at_limit
from gym_core.rollout import extras

FORGETS_ATTEMPTS = "one ledger per attempt"


async def is_policy_server(model_url: str) -> bool:
    """Ours, or NeMo Gym's, which unlike an engine lists no models. It waits for one that is still starting."""
    async with aclosing(Server(server_root(model_url))) as server:
        try:
            is_ours = peer.OURS_HEADER in (await server.call("GET", "/health", resend=False)).headers
        except Unreachable as error:
            raise SetupError(f"{str(error).rstrip('.')}. Check the model URL, and that the server is up.") from None
        return is_ours or await server.has_route("/v1/responses", but_not="/v1/models")


class PolicyEngine(Engine):
    def __init__(self, url: str, *, must_be_gated: bool) -> None:
        self._server = Server(server_root(url), use_proxy=False)
        self._must_be_gated = must_be_gated

    async def open(self) -> Mapping[str, Any]:
        about = await peer.about(self._server, "model", patient=True)
        if about and self._must_be_gated and not about["policy"]:
            raise SetupError(
                f"{self._server.address} is outside the checkpoint gate, so a restored rollout would lose its tokens. "
                "Start it with $GYM_CONTROL_TOKEN and checkpoint.policy on (--checkpoint-root)."
            )
        self.policy_server = self if about else None
        # Only our own store of tokens knows an earlier attempt's calls without a restore.
        forgets = {FORGETS_ATTEMPTS: True} if not about or about["is_staging"] else {}
        return ({"model": about["model"]} if about else {}) | forgets

    async def aclose(self) -> None:
        await self._server.aclose()

    async def generate(self, request: ModelRequest) -> ModelReply:
        if extras.keeps_reasoning(request.params) and not self.policy_server:
            raise SetupError(
                f"{self._server.address} is not a gym-core model server, so it cannot honour keep_reasoning. "
                "Leave that out, or serve the model with `gym serve model`."
            )
        await next_stage()
        request.draft.mark_untrainable(NO_IDS)
        # Our own server finds a call's parent by the items as they were written, and mends them itself.
        history = request.conversation if self.policy_server else map(items.sendable, request.conversation)
        body = {"input": token_fields.only_on_the_last(history), **extras.portable(request.params)}
        for name in ("stream", "stream_options"):  # A logged request may have them, and the reply is read whole.
            body.pop(name, None)
        headers = {"idempotency-key": request.idempotency_key}
        captured = CAPTURED if request.caller.episode else ""
        sampling = request.caller.sampling.segment if request.caller.sampling else ""
        route = f"{captured}{sampling}/v1/responses"
        try:
            return self._read(await self._post(request.caller, route, body, headers))
        except ContextFull:
            return ModelReply(incomplete="context_length")

    def _read(self, reply: Reply) -> ModelReply:
        try:
            response = Response(json_of(reply))
            if response.get("error") or response.get("status") in ("failed", "cancelled"):
                raise error_in_reply(self._server, response.get("error") or response["status"])
            usage, details = response.get("usage") or {}, response.get("incomplete_details") or {}
            is_blank = is_blank_at_limit(response)
            is_full = response.truncated == "context_length" or is_blank
            return ModelReply(
                output=[] if is_blank else list(response.output),
                model=response.get("model") or "",
                input_tokens=int(usage.get("input_tokens") or 0),
                output_tokens=int(usage.get("output_tokens") or 0),
                incomplete="context_length" if is_full else details.get("reason"),
                id=str(response.get("id") or ""),
            )
        except SHAPE_ERRORS:
            raise ServerFaultError(f"The reply is not a response. {self._server.quote(reply)}") from None

    async def settle(self, caller: Caller, loop: str, used: list[str]) -> None:
        """Say which calls the finishing attempt used, so that just those are trained on."""
        await self._post(caller, peer.SETTLE, {"loop": loop, "used": used}, {})

    async def _post(self, caller: Caller, route: str, body: object, headers: dict[str, str]) -> Reply:
        try:
            reply = await self._server.call(
                "POST", caller.prefix + route, body, headers=headers | caller.headers, resend=False, patient=False
            )
        except Unreachable as error:
            raise no_reply(error) from None
        if (refused := peer.error_in(reply)).get("code") == StaleAttemptError.code:
            raise StaleAttemptError(str(refused.get("detail")))
        if not reply.is_success:
            raise refusal(self._server, reply)
        return reply


def policy_server_of(engine: Engine) -> PolicyEngine | None:
    """The client of one of our model servers, if the open engine is one."""
    return getattr(engine, "policy_server", None)
