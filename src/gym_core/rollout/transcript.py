"""From the turns of an episode to the response that is scored and the row that is kept."""

from bisect import bisect
from collections.abc import Mapping
from typing import Any

from attrs import define, evolve, field

from gym_core import items
from gym_core.answers import with_reasoning_apart
from gym_core.conversation import Addition, Conversation
from gym_core.model_call import ModelReply, Response, did_not_fit, usage
from gym_core.rollout import unfinished
from gym_core.rollout.actions import Action, CallTool
from gym_core.rollout.notes import FILES
from gym_core.rollout.outcome import FailureKind, StepFailed
from gym_core.rollout.results import ONLY_OF_A_VERDICT, TASK, TRANSCRIPT, with_verdict
from gym_core.rollout.task import PARAMS, Task
from gym_core.rollout.turns import SEAT_REWARDS, TURN_REWARDS, TURNS, ModelTurn, turns_in
from gym_core.strict_json import JsonObject, finite

NEVER_FITTED = (
    "The prompt does not fit in the model's context window, so the model never answered. Shorten the task, or serve "
    "the model with a larger window and add --retry-failed resume."
)


@define
class Transcript:
    """The model calls that one attempt has used."""

    task: Task
    params: JsonObject
    latest_prompt: Conversation | None = None
    """That of the latest model call, which may not have answered."""
    own_calls: list[CallTool] = field(factory=list)
    """Those that the agent made without passing on a call of the model's."""
    _answered: str | None = None
    """The digest of the prompt that was answered last."""
    _ending: Conversation | None = None
    _files: list[JsonObject] = field(factory=list)
    _last: Response | None = None
    _blanks: list[tuple[Conversation, Response]] = field(factory=list)
    """The replies with neither text nor calls, each with its prompt."""
    _turns: list[ModelTurn] = field(factory=list)
    _numbers: list[int] = field(factory=list)
    _latest: ModelTurn | None = None
    _turn_of: dict[str, ModelTurn] = field(factory=dict)
    """By the id of its response, and of each of its tool calls."""
    _input_tokens: int = 0
    _output_tokens: int = 0

    def add(self, prompt: Conversation, response: Response, seat: str | None = None, number: int = 0) -> None:
        """`number` is its place among the calls as they were asked for. Parallel ones answer in any order."""
        self._last, self._answered = Response(response), prompt.digest
        if not did_not_fit(response):
            calls = response.tool_calls
            if not (calls or any(map(items.is_assistant_message, response.output))):
                self._blanks.append((prompt, self._last))
            turn = self._latest = ModelTurn(response["id"], seat)
            place = bisect(self._numbers, number)
            self._numbers.insert(place, number)
            self._turns.insert(place, turn)
            for each in (response, *calls):
                self._turn_of[each["id"]] = turn
        self._input_tokens += response["usage"]["input_tokens"]
        self._output_tokens += response["usage"]["output_tokens"]

    @property
    def never_fitted(self) -> bool:
        """The model was asked, and no prompt left it room to answer. There is nothing of its own to score."""
        return self._last is not None and not self._turns

    def turn_behind(self, cause: Mapping[str, Any] | None) -> ModelTurn | None:
        """The turn that a response or a tool call is from. For any other, the latest."""
        return self._turn_of.get(cause.get("id", ""), self._latest) if cause else self._latest

    def note_files(
        self, record: JsonObject, action: Action, cause: Mapping[str, Any] | None, turn: ModelTurn | None
    ) -> None:
        place = {
            "turn": turn and turn.id,
            "call_id": cause and cause.get("call_id"),
            "tool": isinstance(action, CallTool) and action.name,
        }
        self._files.append({name: value for name, value in place.items() if value} | record)

    def note_game_over(self) -> None:
        """A game that ends by its own rules is whole, even if its last move ran into the token limit."""
        if self._last:
            self._last.update(status="completed", incomplete_details=None, metadata=None)

    def response(self, ending: Addition, truncated: str | None = None) -> Response:
        """The last model response, with every item after the task's input as output, and usage summed."""
        conversation = Conversation(items.assistant_message(ending) if isinstance(ending, str) else ending)
        self._ending = conversation
        conversation = self._with_blank_replies_shown(conversation)
        output = conversation.after(self.task.input)
        response = Response(self._last or Response.of(ModelReply(), "none") | {"status": "completed", "metadata": None})
        response.update(
            output=with_reasoning_apart(conversation if output is None else output),
            usage=usage(self._input_tokens, self._output_tokens),
        )
        response.mark_truncated(truncated or response.truncated)
        response.update(self._notes())
        return response.echoing(self.params)

    def so_far(self, given: unfinished.Given) -> JsonObject:
        """For a failure's row."""
        latest = self.latest_prompt or Conversation()
        reply = self._last.output if self._last and latest.digest == self._answered else []
        output = unfinished.items_of(given, self.own_calls)
        for conversation in ([*latest, *reply], self._ending or []):
            output = unfinished.with_additions(output, conversation, self.task.input)
        said = {"output": output, "usage": usage(self._input_tokens, self._output_tokens)}
        return {TASK: self.task.row_with(self.params), TRANSCRIPT: said | self._notes()}

    def result(self, response: Response, verdict: JsonObject) -> JsonObject:
        """NeMo Gym's result row. The request is the one that was really sent."""
        row = self.task.row_with(self.params)
        turns = turns_in(response) or self._turns  # An agent server's are in its response.
        _check_seats(turns, verdict.get(SEAT_REWARDS))
        if (rewards := verdict.get(TURN_REWARDS)) is not None:
            response = Response(response | {TURNS: [turn.to_json() for turn in _rewarded(turns, rewards)]})
        request = {name: value for name, value in row.items() if name not in ONLY_OF_A_VERDICT}
        return {**request, **with_verdict(self.task.fields, verdict), PARAMS: row[PARAMS], "response": response}

    def _notes(self) -> JsonObject:
        notes: JsonObject = {FILES: self._files} if self._files else {}
        if any(turn.seat is not None or turn.reward is not None for turn in self._turns):
            notes[TURNS] = [turn.to_json() for turn in self._turns]
        return notes

    def _with_blank_replies_shown(self, conversation: Conversation) -> Conversation:
        """Each gets an empty message. Without it a verifier would grade the reply before, and a replay skip a move."""
        for prompt, blank in reversed(self._blanks):
            replied = prompt + blank.output
            rest = conversation.after(replied)
            if rest is None or (blank is self._last and items.assistant_texts(rest)):
                continue  # The agent has dropped the turn, or chosen another answer.
            empty = items.assistant_message("") | {"id": f"msg_{blank['id']}"}
            conversation = replied + empty + rest
        return conversation


def _check_seats(turns: list[ModelTurn], rewards: JsonObject | None) -> None:
    """A misspelt seat must not be trained on its opponent's reward."""
    for turn in turns if rewards is not None else ():
        if turn.seat is not None and turn.seat not in (rewards or ()):
            raise StepFailed(
                FailureKind.INVALID_REWARD,
                f"The seat {turn.seat!r} played, and the verifier's {SEAT_REWARDS} are {rewards!r:.200}. "
                "Give it a reward, or None to leave it out of training.",
            )


def _rewarded(turns: list[ModelTurn], rewards: list[Any]) -> list[ModelTurn]:
    """The verifier has the last word. Where it says None, a step's reward stands."""
    if len(rewards) != len(turns):
        raise StepFailed(
            FailureKind.INVALID_REWARD,
            f"The verifier gave {len(rewards)} {TURN_REWARDS} for {len(turns)} known turns. Give one for each reply "
            "of the model. In the typed flow, an agent server tells of its turns only if they have a seat.",
        )
    pairs = zip(turns, rewards, strict=True)
    return [turn if reward is None else evolve(turn, reward=finite(reward)) for turn, reward in pairs]
