"""An OpenEnv server. An episode is one WebSocket, and ends with it."""

import logging
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from typing import Any, ClassVar

import anyio
from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import ConnectionClosed, InvalidHandshake, InvalidStatus

from gym_adapters.environments.resources import Resources
from gym_adapters.environments.tools import ToolError
from gym_adapters.foreign.seeded import DEFAULT_STEP_LIMIT, Seeded, subclass, whole_option
from gym_adapters.http import Server, Unreachable, is_transient, json_of
from gym_adapters.limits import max_bytes
from gym_adapters.timeouts import time_to_close
from gym_core import FailureKind, InputError, Response, SetupError, strict_json, tool_results
from gym_core.errors import did_you_mean
from gym_core.moves import UnreadableAction, action_in
from gym_core.rollout.excuses import Disturbed, NoRoom
from gym_core.rollout.outcome import StepFailed
from gym_core.strict_json import JsonObject

_log = logging.getLogger(__name__)

_OPTIONS = ("max_episode_steps", "give_up_reward")
_NOT_THE_MODELS_FAULT = ("transport_error", "timeout")
_HOW_TO_ANSWER = "End each reply with a line that holds only your action, as a JSON object."
_CLOSE_SECONDS = 5.0


def environment(url: str, options: Mapping[str, Any]) -> type[Resources]:
    for name in options.keys() - set(_OPTIONS):
        raise InputError(f"{name}: unknown option.{did_you_mean(name, _OPTIONS)} There are: {', '.join(_OPTIONS)}.")
    whole_option(options, "max_episode_steps")
    if strict_json.finite(options.get("give_up_reward", 0)) is None:
        raise InputError(f"The option give_up_reward is {options['give_up_reward']!r:.60}. Give a number.")
    server = Server(url, use_proxy=False)
    with ThreadPoolExecutor(1) as apart:  # The caller may be within an event loop.
        name, schemas = apart.submit(anyio.run, _described, server).result()
    action = schemas["action"]
    fields = {key: each for key, each in action.get("properties", {}).items() if key != "metadata"}
    kind = OpenEnvGame if fields and "tool_name" not in fields else OpenEnvTools
    own = {"address": server.address, "action_schema": action | {"properties": fields}, "options": dict(options)}
    return subclass(kind, f"openenv:{name}", schemas, **own)  # Not by its URL, which may change between runs.


async def _described(server: Server) -> tuple[str, JsonObject]:
    try:
        schemas, about = await server.probe("/schema"), json_of(await server.probe("/metadata"))
    except Unreachable as error:
        raise SetupError(f"{error} Check the URL, and that the server is up.") from None
    match json_of(schemas):
        case {"action": dict()} as found:
            return str(about.get("name", "server") if isinstance(about, dict) else "server"), dict(found)
    raise SetupError(f"{server.quote(schemas)}. Check that this is an OpenEnv server, which answers /schema.")


class _OpenEnv(Seeded):
    address: ClassVar[str]
    action_schema: ClassVar[JsonObject]
    socket: ClientConnection | None = None
    last_reward: float | None = None

    async def seed(self) -> str | None:
        await self._connect()
        try:
            first = await self.ask("reset", {**self.task.reset, "seed": self.choose_seed()})
        except UnreadableAction as error:
            raise StepFailed(FailureKind.RESOURCES_REJECTED, f"{self.address} refused to reset: {error}") from None
        return _shown(first["observation"])

    def verify(self, response: Response) -> JsonObject:
        penalty = self.options.get("give_up_reward", 0) if self.steps_avoided(response) else 0
        return self.verdict(response, penalty) | {"last_reward": self.last_reward}

    async def close(self) -> None:
        """The server frees the session's place before it closes its end, so the next rollout finds room."""
        if self.socket:
            with time_to_close(_CLOSE_SECONDS), suppress(ConnectionClosed):
                await self.socket.send('{"type": "close"}')
                await self.socket.wait_closed()
            self.socket.transport.abort()

    async def take_step(self, action: JsonObject) -> tuple[JsonObject, bool]:
        """The observation, and whether the episode is over."""
        result = await self.ask("step", action)
        self.count_step(reward := result.get("reward"))
        self.last_reward = self.last_reward if reward is None else float(reward)
        self.is_terminated = bool(result.get("done"))
        limit = self.options.get("max_episode_steps") or DEFAULT_STEP_LIMIT
        self.is_over = self.is_terminated or self.steps >= limit
        return result["observation"], self.is_over

    async def ask(self, kind: str, data: JsonObject) -> JsonObject:
        assert self.socket
        try:
            with suppress(ConnectionClosed):  # A server that is full has said so, and closed, by now.
                await self.socket.send(strict_json.dumps({"type": kind, "data": data}).decode())
            reply = strict_json.loads(await self.socket.recv())
        except ConnectionClosed as error:
            raise Disturbed(FailureKind.SESSION_LOST, f"{self.address} has dropped the session: {error}") from None
        match reply:
            case {"type": "observation", "data": {"observation": dict()} as result}:
                return dict(result)
            case {"type": "error", "data": {"code": "CAPACITY_REACHED"}} if kind == "reset":
                raise NoRoom.at(f"room for a session: {self.address} is at capacity")
            case {"type": "error", "data": {"code": "VALIDATION_ERROR", "errors": list(faults)}}:
                if all(_is_about(fault, data) for fault in faults):
                    said = (f"{'.'.join(map(str, each['loc'])) or 'action'}: {each['msg']}" for each in faults)
                    raise UnreadableAction("; ".join(said))
        raise StepFailed(FailureKind.RESOURCES_ERROR, f"{self.address} answered a {kind} with {reply!r:.500}")

    async def _connect(self) -> None:
        url = "ws" + self.address.removeprefix("http") + "/ws"
        try:  # No pings: a server that blocks on a long step is still there.
            self.socket = await connect(url, proxy=None, ping_interval=None, open_timeout=None, max_size=max_bytes())
        except (OSError, EOFError, InvalidHandshake) as error:
            if isinstance(error, InvalidStatus) and not is_transient(error.response.status_code):
                raise SetupError(f"{self.address} refused a session: {error}. Check the URL.") from None
            raise NoRoom.at(f"{self.address}, which cannot be reached: {error}") from None


class OpenEnvGame(_OpenEnv):
    async def seed(self) -> str:
        observation = await super().seed()
        schema = strict_json.dumps(self.action_schema).decode()
        return f"{_HOW_TO_ANSWER} Its schema is {schema}\n\nObservation: {observation or '{}'}"

    def verify(self, response: Response) -> JsonObject:
        """Only the user knows what playing on would have cost. Without that, giving up could beat playing."""
        verdict = super().verify(response)
        if verdict["gave_up"] and "give_up_reward" not in self.options:
            _warn_of_masking(self.address)
            verdict["mask_sample"] = True
        return verdict

    async def respond(self, message: str) -> tuple[str, bool]:
        try:
            if not isinstance(action := action_in(message), dict):
                raise UnreadableAction("it is no JSON object")
            observation, is_over = await self.take_step(action)
        except UnreadableAction as cause:
            return self.refuse_action(cause, _HOW_TO_ANSWER)
        return f"Observation: {_shown(observation) or '{}'}", is_over


class OpenEnvTools(_OpenEnv):
    async def tool_schemas(self) -> list[JsonObject]:
        listed = (await self.ask("step", {"type": "list_tools"}))["observation"]
        if not listed.get("tools"):
            raise StepFailed(FailureKind.RESOURCES_ERROR, f"{self.address} lists no tools: {listed!r:.300}")
        return [
            {"name": each["name"], "description": each.get("description"), "parameters": each["input_schema"]}
            for each in listed["tools"]
        ]

    async def run_tool(self, name: str, arguments: JsonObject) -> Any:
        if self.is_over:  # By an earlier call of the same turn.
            raise ToolError("The episode is over.")
        observation, is_over = await self.take_step({"type": "call_tool", "tool_name": name, "arguments": arguments})
        self._gym_current().notes.is_over = is_over or None
        match observation:
            case {"error": {"error_type": kind, "message": message}} if kind in _NOT_THE_MODELS_FAULT:
                raise StepFailed(FailureKind.RESOURCES_ERROR, f"The tool {name} of {self.address} failed: {message}")
            case {"error": {"message": message}}:
                raise ToolError(message)
            case {"result": {"content": list(content)} as result}:
                output = tool_results.from_mcp(content, result.get("structured_content"))
                if result.get("is_error"):
                    raise ToolError(tool_results.text_in(output))
                return output
        return observation["result"] if "result" in observation else _shown(observation) or ""


@cache
def _warn_of_masking(address: str) -> None:
    _log.warning(
        "Rollouts that give up on %s are masked, and so neither scored nor trained on. To score them, add "
        "?give_up_reward=0 to the URL, or a lower number if steps or losses cost something there.",
        address,
    )


def _is_about(fault: JsonObject, sent: JsonObject) -> bool:
    """The server reports a bad observation that its own `step` has made in the same way as a bad action."""
    where, value = fault.get("loc") or [None], fault.get("input")
    return value == sent or (where[0] in sent and _holds(sent[where[0]], value))


def _holds(whole: Any, part: Any) -> bool:
    members = whole.values() if isinstance(whole, dict) else whole if isinstance(whole, list) else ()
    return bool(whole == part) or any(_holds(member, part) for member in members)


def _shown(observation: JsonObject) -> str | None:
    """Its metadata is for the caller, and may hold the answer. Some environments have nothing else, though."""
    own = {key: value for key, value in observation.items() if key != "metadata"} or observation.get("metadata")
    return strict_json.dumps(own).decode() if own else None
