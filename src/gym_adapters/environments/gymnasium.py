"""NeMo Gym's Gymnasium-style servers: `/reset` takes the place of the seed, and `/step` of tools and verify."""

from typing import Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from gym_adapters.environments.http_session import RemoteSession
from gym_adapters.environments.session import SessionStep
from gym_adapters.environments.tools import error_output
from gym_core import FailureKind, ModelReply, Response, items
from gym_core.answers import with_reasoning_apart
from gym_core.rollout.outcome import StepFailed, verdict_from
from gym_core.strict_json import JsonObject


class _ToolOutput(BaseModel):
    call_id: str
    output: Any


class _Info(BaseModel):
    model_config = ConfigDict(extra="allow")

    tool_outputs: list[_ToolOutput] = Field(default_factory=list)
    supports_step_idempotency: Any = False
    supports_explicit_close: Any = False


class _Turn(BaseModel):
    observation: str | None = None
    reward: float = 0.0
    terminated: bool = False
    truncated: bool = False
    info: _Info = Field(default_factory=_Info)


class GymnasiumSession(RemoteSession):
    """Its state is never saved, so each attempt makes every move, and can add up the rewards here."""

    _reward = 0.0
    _first = _last = _Turn()

    async def seed(self, step: SessionStep) -> str | None:
        await self._attach()
        self._first = await self._turn("/reset", self._row, step)
        return self._first.observation

    async def call_tool(self, step: SessionStep, name: str, arguments: JsonObject) -> str:
        return error_output("This environment takes the model's whole turn. Send it with episode.react.")

    async def respond(self, step: SessionStep, message: str) -> tuple[str, bool]:
        _, done = await self.react(step, Response.of(ModelReply(output=[items.assistant_message(message)]), "move"))
        return self._last.observation or "", done

    async def react(self, step: SessionStep, response: JsonObject) -> tuple[list[items.Item], bool]:
        move = Response(response, output=with_reasoning_apart(response["output"]))
        body = self._row | {"response": move.echoing(self._task.params)}
        if self._first.info.supports_step_idempotency is True:
            body["_ng_step_request_id"] = step.idempotency_key()
        turn = self._last = await self._turn("/step", body, step)
        self._reward += turn.reward
        if turn.terminated or turn.truncated:
            return [], True
        outputs = [items.function_call_output(each.call_id, each.output) for each in turn.info.tool_outputs]
        return [*outputs, *([items.user_message(turn.observation)] if turn.observation else [])], False

    async def verify(self, step: SessionStep, response: Response) -> JsonObject:
        await self._resources.watches.confirm(self._losses_at_seed)
        last = self._last
        ending = {"terminated": last.terminated, "truncated": last.truncated or not last.terminated}
        return verdict_from({"reward": self._reward, **ending, "info": last.info.model_dump(exclude_unset=True)})

    async def snapshot(self, checkpoint_id: str, running: object) -> None:
        return None

    async def close(self) -> None:
        if self._first.info.supports_explicit_close is True:
            await self._post_if_it_can("/close", {})

    async def _turn(self, route: str, body: JsonObject, step: SessionStep) -> _Turn:
        reply = await self._post(route, body, step)
        try:
            return _Turn.model_validate(self._reply_in(reply))
        except ValidationError:
            raise StepFailed(
                FailureKind.RESOURCES_ERROR, f"The reply is no turn. {self._server.quote(reply)}"
            ) from None
