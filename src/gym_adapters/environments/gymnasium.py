"""NeMo Gym's Gymnasium-style servers: `/reset` takes the place of the seed, and `/step` of tools and verify."""

from typing import Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from gym_adapters.environments.http_session import HttpSession
from gym_adapters.environments.tools import error_output
from gym_core import FailureKind, ModelReply, Response, items
from gym_core.answers import with_reasoning_apart
from gym_core.rollout.actions import Action, CallTool, Move, Seed, Turn, Verify
from gym_core.rollout.notes import Notes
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


class _Observed(BaseModel):
    observation: str | None = None
    reward: float = 0.0
    terminated: bool = False
    truncated: bool = False
    info: _Info = Field(default_factory=_Info)


class GymnasiumSession(HttpSession):
    """Its state is never saved, so each attempt makes every move, and can add up the rewards here."""

    _reward = 0.0
    _first = _last = _Observed()

    async def reply_to(self, action: Action, key: str) -> Any:
        match action:
            case Seed():
                await self.attach()
                self._first = await self._observe("/reset", self.row, key)
                return self._first.observation
            case CallTool():
                return error_output("This environment takes the model's whole turn. Send it with episode.react.")
            case Move(message):
                response = Response.of(ModelReply(output=[items.assistant_message(message)]), "move")
                _, done = await self._take_turn(response, key)
                return Notes(self._last.reward or None).added_to((self._last.observation or "", done))
            case Turn(whole):
                reply = await self._take_turn(whole, key)
                return Notes(self._last.reward or None).added_to(reply)
            case Verify():
                return await self._verdict()

    async def save(self, checkpoint_id: str, running: object) -> None:
        return None

    async def close(self) -> None:
        if self._first.info.supports_explicit_close is True:
            await self.post_if_it_can("/close", {})

    async def _take_turn(self, response: JsonObject, key: str) -> tuple[list[items.Item], bool]:
        move = Response(response, output=with_reasoning_apart(response["output"]))
        body = self.row | {"response": move.echoing(self.task.params)}
        if self._first.info.supports_step_idempotency is True:
            body["_ng_step_request_id"] = key
        observed = self._last = await self._observe("/step", body, key)
        self._reward += verdict_from(observed.reward)["reward"]
        if observed.terminated or observed.truncated:
            return [], True
        answer = [items.function_call_output(each.call_id, each.output) for each in observed.info.tool_outputs]
        if observed.observation:
            answer.append(items.user_message(observed.observation))
        return answer, False

    async def _verdict(self) -> JsonObject:
        await self.confirm_not_lost()
        last = self._last
        ending = {"terminated": last.terminated, "truncated": last.truncated or not last.terminated}
        return verdict_from({"reward": self._reward, **ending, "info": last.info.model_dump(exclude_unset=True)})

    async def _observe(self, route: str, body: JsonObject, key: str) -> _Observed:
        reply = await self.post(route, body, key)
        try:
            return _Observed.model_validate(self.reply_in(reply))
        except ValidationError:
            raise StepFailed(FailureKind.RESOURCES_ERROR, f"The reply is no turn. {self.server.quote(reply)}") from None
