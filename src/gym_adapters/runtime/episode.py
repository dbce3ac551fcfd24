"""Everything an agent can do. Each call is a step, and so survives a kill."""

import logging
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import Any

import anyio
from attrs import evolve

from gym_adapters.engines.policy import policy_server_of
from gym_adapters.environments.session import Environment
from gym_adapters.environments.spawned import Spawned, wait_for_signal
from gym_adapters.environments.tools import error_output
from gym_adapters.runtime.steps import Steps
from gym_adapters.stages import next_stage
from gym_adapters.threads import call
from gym_adapters.timeouts import Clock
from gym_core import Conversation, InputError, ModelReply, ModelRequest, Response, StepType, items, tool_results
from gym_core.capture.draft import Draft, envelope_digest
from gym_core.conversation import Addition
from gym_core.identity import digest, is_former_spelling
from gym_core.rollout import extras
from gym_core.rollout.actions import MODEL_CALL, CallTool, Move, StepResult, Turn
from gym_core.rollout.kills import check_kills
from gym_core.rollout.notes import reply_and_notes
from gym_core.rollout.step import Step, StepKind
from gym_core.rollout.stopping import WriteKind
from gym_core.rollout.task import changed_settings
from gym_core.rollout.transcript import Transcript
from gym_core.strict_json import JsonObject
from gym_core.wire_ids import own_id

_log = logging.getLogger(__name__)

_SUSPICIOUSLY_MANY_TURNS = 1000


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
    seat: str | None
    """In a game of several players: who has the latest observation, and moves next."""

    def __init__(self, steps: Steps, turns: "ModelTurns") -> None:
        self.input = steps.task.input + turns.opening
        self.seat = turns.first_seat
        self._is_over = False
        self.task = steps.task.fields
        self.rollout_id = turns.rollout_id
        self.is_game = turns.style != "tools"
        self._steps = steps
        self._turns = turns

    @property
    def settings(self) -> JsonObject:
        """What `model` is called with by default: the row's settings, the run's, and the environment's tools."""
        return dict(self._turns.params)

    async def model(self, conversation: Addition, *, seat: str | None = None, **params: Any) -> Response:
        """Call the policy. `params` are settings that replace the row's; None removes one.

        `seat` names the player or the sub-agent that makes the call, which the verifier can then reward apart.
        In a game that says whose turn it is, that player is the default.
        """
        if not (seat is None or (isinstance(seat, str) and seat)):
            raise InputError(f"A seat is a name, such as 'white' or '0', not {seat!r:.60}.")
        settings = changed_settings(self._turns.params, params) if params else self._turns.params
        # The very object, since it remembers the reply that the ledger adds to it, and the loop adds the same.
        conversation = conversation if isinstance(conversation, Conversation) else Conversation(conversation)
        return await self._turns.call(conversation, settings, seat or self.seat)

    async def react(self, response: Response) -> tuple[list[items.Item], bool]:
        """The environment's part of a turn: the outputs of the tool calls, or a game's answer to the move.

        Returns the items that follow the response's output, and whether the episode is over.
        """
        answer: list[items.Item] = []
        is_over = True
        if response.truncated == "context_length":
            pass
        elif self._turns.style == "turns":
            answer, is_over = await self._play(Turn(response), response)
        elif calls := response.tool_calls:
            if response["incomplete_details"] is None:  # Otherwise its calls may have been cut short.
                for each in calls:
                    answer.append(await self.answer(each))
                is_over = self._is_over
        elif self.is_game:
            # Games cap replies at a few tokens, so a reply that was cut short is still a move.
            observation, is_over = await self._play(Move(response.output_text), response)
            answer = _items_for(observation)
        if self._turns.all_seats is not None:
            self._turns.all_seats += [*response.output, *answer]
        return answer, is_over

    async def call_tool(self, name: str, arguments: str | Mapping[str, Any] = "{}") -> str:
        """Run a tool and return its output. `arguments` may be the model's own JSON text."""
        return tool_results.text_of(await self._result_of(name, arguments))

    async def answer(self, call: items.Item) -> items.Item:
        """Run one of a response's `tool_calls`, and return the item that holds its output."""
        result = await self._result_of(call["name"], call["arguments"], call)
        return items.function_call_output(call["call_id"], tool_results.output_of(result))

    async def respond(self, message: str) -> tuple[str, bool]:
        """Make a move in a text game. Returns the observation, and whether the game is over."""
        return await self._play(Move(message))

    async def step(self, name: str, function: Callable[..., Any], /, *args: Any) -> Any:
        """Run `function(*args)` once and save its result: for clocks, random numbers and outside calls.

        The arguments and the result are JSON values. A saved result is reused for the same name and arguments.
        """

        async def perform(step: Step, clock: Clock) -> StepResult:
            spawned = Spawned(None)
            with spawned.step():
                result = await call(function, *args)
            clock.allow(spawned.doubt)
            await wait_for_signal(spawned.doubt, self._steps.signals_at_start)
            check_kills(spawned.kills, self._steps.doubted_kills(step))
            return StepResult(result)

        return await self._steps.take(StepKind.AGENT, partial(digest, name, args), f"The step {name}", perform)

    async def _play(self, action: Move | Turn, cause: Response | None = None) -> tuple[Any, bool]:
        answer, done = await self._act(action, cause)
        if done:
            self._turns.transcript.note_game_over()
        return answer, done

    async def _act(self, action: CallTool | Move | Turn, cause: Mapping[str, Any] | None) -> Any:
        """`cause` is the response or the tool call that asked for it, whose turn gets any reward."""
        turn = self._turns.transcript.turn_behind(cause)
        reply, notes = reply_and_notes(await self._steps.act(action))
        if turn and notes.reward is not None:
            turn.add_reward(notes.reward)
        if notes.files:
            self._turns.transcript.note_files(notes.files, action, cause, turn)
        self.seat = notes.seat or self.seat
        self._is_over = self._is_over or bool(notes.is_over)
        return reply

    async def _result_of(self, name: str, arguments: str | Mapping[str, Any], call: items.Item | None = None) -> str:
        parsed = items.parsed_arguments(arguments)
        if not isinstance(parsed, (dict, Mapping)):
            return error_output("Invalid tool call arguments: expected a JSON object.")
        action = CallTool(name, dict(parsed))
        if call is None:
            self._turns.transcript.own_calls.append(action)
        output: str = await self._act(action, call)
        return output


def _items_for(observation: Addition | None) -> list[items.Item]:
    if observation and isinstance(observation, str):
        return [items.user_message(observation)]
    return list(Conversation(observation or ()))


def steps_of(episode: Episode) -> Steps:
    """For our own agents, which need more than authors do."""
    return episode._steps  # noqa: SLF001  The underscore only keeps it out of authors' sight.


class ModelTurns:
    """The model calls of one attempt, and the transcript that they add up to."""

    def __init__(self, steps: Steps, environment: Environment, seed_reply: Any = None) -> None:
        opening, notes = reply_and_notes(seed_reply)
        self.opening = _items_for(opening)
        self.first_seat = notes.seat
        self.all_seats = None if notes.seat is None else steps.task.input + self.opening
        """Where each seat sees only its part: the game so far, as a referee sees it."""
        self.rollout_id = own_id(steps.job.rollout_id)
        self.style = environment.style
        self.params = steps.task.as_sampled(extras.merged(steps.task.params, steps.settings.sampling))
        if environment.tools and not self.params.get("tools"):
            self.params["tools"] = environment.tools
        if notes.tools:
            listed = self.params.get("tools") or []
            names = {each.get("name") for each in listed}
            self.params["tools"] = [*listed, *(each for each in notes.tools if each["name"] not in names)]
        self.transcript = steps.transcript = Transcript(steps.task, self.params)
        self.until_max_steps = anyio.CancelScope()
        self.over_limit: Conversation | None = None
        """The conversation of the model call that `max_steps` refused."""
        self._steps = steps
        self._caller = evolve(steps.job.caller, sampling=steps.task.call_sampling)
        self._generations = steps.services.generations
        self._policy = policy_server_of(steps.settings.engine)
        self._counts = steps.services.turns
        self._params_digest, self._envelope = digest(self.params), envelope_digest(self.params)
        self._sampled: list[str] = []
        """The ids of the responses that the loop was given, and that hold tokens."""

    async def call(self, conversation: Conversation, params: JsonObject, seat: str | None = None) -> Response:
        number, max_steps = self._steps.attempt.turns, self._steps.settings.max_steps
        if number == max_steps:
            self.over_limit = self.over_limit or self.all_seats or conversation
            self.until_max_steps.cancel()
            await anyio.sleep_forever()
        if params is not self.params:  # The agent has changed some.
            params = self._steps.task.as_sampled(params)
        if number + 1 == _SUSPICIOUSLY_MANY_TURNS and max_steps is None:
            _log.warning("Rollout %s is at turn %d. Set max steps if it may never end.", self.rollout_id, number + 1)

        self.transcript.latest_prompt = self.all_seats or conversation
        if not self._policy:  # That one is sent every item with each call.
            conversation.fold_old_items()
        digest_of = partial(self._digest_of, conversation, params)
        was_saved = True

        def generate(step: Step, clock: Clock) -> Awaitable[StepResult]:
            nonlocal was_saved
            was_saved = False
            return self._generate(number, conversation, params, step, clock)

        response = Response(await self._steps.take(StepKind.MODEL, digest_of, MODEL_CALL, generate))
        if was_saved:
            self._generations.outages.note_has_answered()
            self._counts.reused_turns += 1
            self._counts.reused_tokens += response["usage"]["output_tokens"]
        else:
            self._counts.new_turns += 1
        if response.output or response["usage"]["output_tokens"]:
            self._sampled.append(response["id"])
        self.transcript.add(self.all_seats or conversation, response, seat, number)
        return response

    async def settle(self) -> None:
        """Tell a policy server which of its calls this attempt has used, so that only those are trained on."""
        job, policy = self._steps.job, self._policy
        if not (policy and self._sampled):
            return
        settle = partial(policy.settle, job.caller, job.loop_name, self._sampled)
        await self._steps.take_unsaved(
            StepKind.VERIFY, "verify", StepType.REPLAY, lambda step, clock: self._generations.outages.call(settle)
        )

    def _digest_of(self, conversation: Conversation, params: JsonObject) -> str:
        if is_former_spelling():  # The digests at hand have today's.
            return digest(Conversation(list(conversation)).digest, digest(params))
        return digest(conversation.digest, self._params_digest if params is self.params else digest(params))

    async def _generate(
        self, turn: int, conversation: Conversation, params: JsonObject, step: Step, clock: Clock
    ) -> StepResult:
        await next_stage()
        steps = self._steps
        seed, key = steps.seeds.for_sampling(step), steps.seeds.idempotency_key(step)
        if steps.journal.fork and (recorded := steps.journal.fork.recorded_reply(turn, self.all_seats or conversation)):
            return StepResult(Response.of(ModelReply(output=recorded), digest(seed)))
        envelope = self._envelope if params is self.params else None
        draft = steps.journal.draft(steps.attempt, step, conversation, params, envelope=envelope)
        request = ModelRequest(conversation, params, seed, self.rollout_id, key, draft, self._caller)
        save_cut = partial(self._save_cut, step, draft)
        response, tokens = await self._generations.generate(request, save_cut, clock)
        self._counts.reused_tokens += draft.inherited
        self._counts.new_tokens += max(response["usage"]["output_tokens"] - draft.inherited, 0)
        steps.spend(response)
        return StepResult(response, call=tokens)

    def _save_cut(self, step: Step, draft: Draft) -> None:
        steps = self._steps
        if changes := steps.journal.save_cut(steps.attempt, step, draft):
            steps.permit.write(changes, WriteKind.SIGNAL_PROOF)
