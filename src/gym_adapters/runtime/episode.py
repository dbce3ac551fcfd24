"""Everything an agent can do. Each call is a step, and so survives a kill."""

from collections.abc import Callable, Mapping
from typing import Any

from gym_adapters.environments.tools import error_output
from gym_adapters.runtime.attempt import AttemptRun
from gym_core import Conversation, Response, items, tool_results
from gym_core.conversation import Addition
from gym_core.rollout.task import changed_settings
from gym_core.strict_json import JsonObject


class Episode:
    """One attempt at one task, as its agent sees it. Calls may run in parallel.

    A step that fails ends the attempt, whatever the agent catches.
    """

    input: Conversation
    """The row's input, followed by what `seed` returned."""
    task: JsonObject
    """The row's own fields."""
    rollout_id: str
    is_game: bool
    """Whether the environment answers plain messages."""

    def __init__(self, run: AttemptRun, opening: str | None) -> None:
        self._run, self.input, self.task = run, run.task.input + (opening or ()), run.task.fields
        self.rollout_id, self.is_game = run.rollout_id, run.environment.is_game

    async def model(self, conversation: Addition, **params: Any) -> Response:
        """Call the policy. `params` are settings that replace the row's; None removes one."""
        settings = changed_settings(self._run.params, params) if params else self._run.params
        return await self._run.call_model(Conversation(conversation), settings)

    async def react(self, response: Response) -> tuple[list[items.Item], bool]:
        """The environment's part of a turn: the outputs of the tool calls, or a game's answer to the move.

        Returns the items that follow the response's output, and whether the episode is over.
        """
        if response.truncated == "context_length":
            return [], True
        if self._run.takes_whole_turns:
            return await self._run.react(response)
        if response.tool_calls:
            is_cut_short = response["incomplete_details"] is not None
            return ([], True) if is_cut_short else ([await self.answer(call) for call in response.tool_calls], False)
        if not self.is_game:
            return [], True
        # Games cap replies at a few tokens, so a reply that was cut short is still a move.
        observation, done = await self.respond(response.output_text)
        return list(Conversation(observation or ())), done

    async def call_tool(self, name: str, arguments: str | Mapping[str, Any] = "{}") -> str:
        """Run a tool and return its output. `arguments` may be the model's own JSON text."""
        return tool_results.text_of(await self._result_of(name, arguments))

    async def answer(self, call: items.Item) -> items.Item:
        """Run one of a response's `tool_calls`, and return the item that holds its output."""
        result = await self._result_of(call["name"], call["arguments"])
        return items.function_call_output(call["call_id"], tool_results.output_of(result))

    async def respond(self, message: str) -> tuple[str, bool]:
        """Make a move in a text game. Returns the observation, and whether the game is over."""
        return await self._run.respond(message)

    async def step(self, name: str, function: Callable[..., Any], /, *args: Any) -> Any:
        """Run `function(*args)` once and save its result: for clocks, random numbers and outside calls.

        The arguments and the result are JSON values. A saved result is reused for the same name and arguments.
        """
        return await self._run.own_step(name, function, args)

    async def _result_of(self, name: str, arguments: str | Mapping[str, Any]) -> str:
        parsed = items.parsed_arguments(arguments)
        if not isinstance(parsed, Mapping):
            return error_output("Invalid tool call arguments: expected a JSON object.")
        return await self._run.call_tool(name, dict(parsed))
