"""From the turns of an episode to the response that is scored and the row that is kept."""

from attrs import define

from gym_core import items
from gym_core.conversation import Addition, Conversation
from gym_core.model_call import ModelReply, Response, usage
from gym_core.rollout.results import with_verdict
from gym_core.rollout.task import PARAMS, Task
from gym_core.strict_json import JsonObject


@define
class Transcript:
    """The model calls that one attempt has used."""

    task: Task
    params: JsonObject
    _last: Response | None = None
    _input_tokens: int = 0
    _output_tokens: int = 0

    def add(self, response: Response) -> None:
        self._last = Response(response)
        self._input_tokens += response["usage"]["input_tokens"]
        self._output_tokens += response["usage"]["output_tokens"]

    def note_game_over(self) -> None:
        """A game that ends by its own rules is whole, even if its last move ran into the token limit."""
        if self._last:
            self._last.update(status="completed", incomplete_details=None, metadata=None)

    def response(self, ending: Addition, truncated: str | None = None) -> Response:
        """The last model response, with every item after the task's input as output, and usage summed."""
        conversation = Conversation(items.assistant_message(ending) if isinstance(ending, str) else ending)
        output = conversation.after(self.task.input)
        response = Response(self._last or Response.of(ModelReply(output=[items.assistant_message("")]), "none"))
        response.update(
            output=list(conversation) if output is None else output,
            usage=usage(self._input_tokens, self._output_tokens),
        )
        response.mark_truncated(truncated or response.truncated)
        return response.echoing(self.params)

    def result(self, response: Response, verdict: JsonObject) -> JsonObject:
        """NeMo Gym's result row. The request is the one that was really sent."""
        row = self.task.row_with(self.params)
        return {**row, **with_verdict(self.task.fields, verdict), PARAMS: row[PARAMS], "response": response}
