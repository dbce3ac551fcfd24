"""From the turns of an episode to the response that is scored and the row that is kept."""

from attrs import define, field

from gym_core import items
from gym_core.answers import with_reasoning_apart
from gym_core.conversation import Addition, Conversation
from gym_core.model_call import ModelReply, Response, did_not_fit, usage
from gym_core.rollout.results import with_verdict
from gym_core.rollout.task import PARAMS, Task
from gym_core.strict_json import JsonObject

NEVER_FITTED = (
    "The prompt does not fit in the model's context window, so the model never answered. Shorten the task, or serve "
    "the model with a larger window and add --retry-failed resume."
)


@define
class Transcript:
    """The model calls that one attempt has used."""

    task: Task
    params: JsonObject
    _last: Response | None = None
    _blanks: list[tuple[Conversation, Response]] = field(factory=list)
    """The replies with neither text nor calls, each with its prompt."""
    _has_answered: bool = False
    _input_tokens: int = 0
    _output_tokens: int = 0

    def add(self, prompt: Conversation, response: Response) -> None:
        self._last = Response(response)
        if not (did_not_fit(response) or response.tool_calls or items.assistant_texts(response.output)):
            self._blanks.append((prompt, self._last))
        self._has_answered |= not did_not_fit(response)
        self._input_tokens += response["usage"]["input_tokens"]
        self._output_tokens += response["usage"]["output_tokens"]

    @property
    def never_fitted(self) -> bool:
        """The model was asked, and no prompt left it room to answer. There is nothing of its own to score."""
        return self._last is not None and not self._has_answered

    def note_game_over(self) -> None:
        """A game that ends by its own rules is whole, even if its last move ran into the token limit."""
        if self._last:
            self._last.update(status="completed", incomplete_details=None, metadata=None)

    def response(self, ending: Addition, truncated: str | None = None) -> Response:
        """The last model response, with every item after the task's input as output, and usage summed."""
        conversation = Conversation(items.assistant_message(ending) if isinstance(ending, str) else ending)
        conversation = self._with_blank_replies_shown(conversation)
        output = conversation.after(self.task.input)
        response = Response(self._last or Response.of(ModelReply(), "none") | {"status": "completed", "metadata": None})
        response.update(
            output=with_reasoning_apart(conversation if output is None else output),
            usage=usage(self._input_tokens, self._output_tokens),
        )
        response.mark_truncated(truncated or response.truncated)
        return response.echoing(self.params)

    def result(self, response: Response, verdict: JsonObject) -> JsonObject:
        """NeMo Gym's result row. The request is the one that was really sent."""
        row = self.task.row_with(self.params)
        return {**row, **with_verdict(self.task.fields, verdict), PARAMS: row[PARAMS], "response": response}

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
