"""A rollout as its environment saw it, so that it can be played again with no model."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple, Self

from gym_core import items, strict_json, tool_results
from gym_core.answers import last_answer
from gym_core.items import Item
from gym_core.model_call import Response
from gym_core.rollout.actions import Action, CallTool, Move, Seed, Turn, Verify
from gym_core.rollout.notes import reply_and_notes
from gym_core.rollout.outcome import FAILURE_CLASS, Failure, FailureKind, Outcome
from gym_core.rollout.results import task_of, with_verdict, without_verdict
from gym_core.rollout.task import PARAMS, Task
from gym_core.strict_json import JsonObject

Style = Literal["tools", "game", "turns"]
"""What an environment answers: tool calls, plain messages too, or only whole turns."""

_ABSENT = "(nothing)"


class RecordedStep(NamedTuple):
    kind: str
    """`seed`, `tool`, `move` or `turn`."""
    said: list[Item]
    """The model's items since the last answer."""
    answer: list[Item] | None
    """The environment's items. None if the game was over before it."""
    call: Item | None = None

    def read(self, reply: Any) -> tuple[list[Item], bool]:
        """A session's reply to this step, as its answer and whether the episode is over."""
        reply, _ = reply_and_notes(reply)
        if self.call:
            return [items.function_call_output(self.call["call_id"], tool_results.output_of(reply))], False
        if self.kind == "turn":
            return reply[0], reply[1]
        text, is_over = reply if self.kind == "move" else (reply, False)
        return [items.user_message(text)] if text else [], is_over


class Change(NamedTuple):
    step: str
    field: str
    was: Any
    now: Any

    def __str__(self) -> str:
        return f"{self.step}: {self.field} was {self.was!r:.200} and is {self.now!r:.200}"


class Recording(NamedTuple):
    row: JsonObject
    actions: list[RecordedStep]
    """The seed comes first. The verifier's step has the number after the last."""
    ending: JsonObject
    """The response, with only the items after the last answer."""
    verdict: JsonObject

    @classmethod
    def of(cls, result: Any, row: JsonObject | None, style: Style) -> Self:
        """From a line of results, ours or NeMo Gym's. Theirs lack most fields of the task, which `row` then gives."""
        own = task_of(result)
        task = own if row is None else Task.from_row(row)
        opening = own.input.after(task.input) or []  # Where NeMo Gym puts a game's first observation.
        output = [*opening, *result["response"]["output"]]
        actions, rest = _actions_in(output, style)
        return cls(task.row, actions, result["response"] | {"output": rest}, {"reward": result.get("reward")})

    @classmethod
    def from_json(cls, fields: Sequence[Any]) -> Self:
        return cls(fields[0], [RecordedStep(*each) for each in fields[1]], *fields[2:])

    def action(self, number: int) -> Action:
        """What to ask of a session to take that step again."""
        if number == len(self.actions):
            return Verify(self.response())
        step = self.actions[number]
        if step.call:
            arguments: Any = items.parsed_arguments(step.call["arguments"])
            return CallTool(step.call["name"], arguments)
        if step.kind == "turn":
            return Turn(self.ending | {"output": step.said})
        return Move(last_answer(step.said)) if step.kind == "move" else Seed()

    def response(self) -> Response:
        played = (item for each in self.actions if each.answer is not None for item in (*each.said, *each.answer))
        return Response(self.ending | {"output": [*played, *self.ending["output"]]})

    def with_answer(self, number: int, answer: Any) -> Self:
        """Where the words are the same, the recorded items stay, with their ids."""
        if number == len(self.actions):
            return self._replace(verdict=answer)
        if _words(answer) == _words(self.actions[number].answer):
            return self
        actions = list(self.actions)
        actions[number] = actions[number]._replace(answer=answer)
        return self._replace(actions=actions)

    def label(self, number: int) -> str:
        if number == len(self.actions):
            return "verify"
        kind, _, _, call = self.actions[number]
        return f"step {number} ({call['name'] if call else kind})" if number else "seed"

    def change_at(self, number: int, answer: Any) -> Change | None:
        if number == len(self.actions):
            return _first_change("verify", "", self.verdict, {key: answer.get(key, _ABSENT) for key in self.verdict})
        return _first_change(self.label(number), "output", _words(self.actions[number].answer), _words(answer))

    def changes_to(self, played: "Recording") -> list[Change]:
        answers = [*(each.answer for each in played.actions), played.verdict]
        return list(filter(None, map(self.change_at, range(len(answers)), answers)))


def summary_of(changes: Sequence[Change]) -> str:
    """The first changed observation, which the later ones follow from, and the reward."""
    observed = [each for each in changes if each.step != "verify"]
    more = [f"{len(observed) - 1} later steps differ too"] if observed[1:] else []
    return "; ".join(map(str, [*observed[:1], *more, *changes[len(observed) :]]))


def rescored(
    rollout_id: str, result: JsonObject, played: Recording, changes: Sequence[Change], *, force: bool
) -> Outcome:
    """A session that answered otherwise is in another state than the model left it in.

    A recorded failure stays one, unless only its judge had failed: any other may have cut its transcript short.
    """
    if failure_class := result.get(FAILURE_CLASS):
        if failure_class != FailureKind.JUDGE_FAILED:
            said = f"It was recorded as a failure ({failure_class}), so it has no score. Run its task again."
            return Outcome(rollout_id, failure=Failure(FailureKind.SERVER_ERROR, said, terminal=True))
        result = {key: value for key, value in result.items() if key != "reward" and not key.startswith("_ng_failure_")}
    observed = [str(each) for each in changes if each.step != "verify"]
    if observed and not force:
        said = (
            f"The environment no longer answers as recorded, at {observed[0]}. Check --seed, or score it with --force."
        )
        return Outcome(rollout_id, failure=Failure(FailureKind.SESSION_LOST, said, terminal=True))
    stamps = {"_gym_previous_reward": result.get("reward")} | ({"_gym_changes": observed} if observed else {})
    scored = with_verdict(Task.from_row(played.row).fields, played.verdict)
    return Outcome(
        rollout_id, without_verdict(result) | scored | stamps | {key: result[key] for key in (PARAMS, "response")}
    )


def difference(name: str, was: Any, now: Any) -> Iterator[tuple[str, Any, Any]]:
    """The paths at which two JSON values differ."""
    if isinstance(was, dict) and isinstance(now, dict):
        for key in was | now:
            yield from difference(f"{name}.{key}".lstrip("."), was.get(key, _ABSENT), now.get(key, _ABSENT))
    elif isinstance(was, list) and isinstance(now, list) and len(was) == len(now):
        for index, pair in enumerate(zip(was, now, strict=True)):
            yield from difference(f"{name}.{index}", *pair)
    elif type(was) is type(now) is float:  # The order of a sum may differ.
        if not (math.isclose(was, now, rel_tol=1e-12, abs_tol=1e-12) or str(was) == str(now)):
            yield name, was, now
    elif was != now or isinstance(was, bool) != isinstance(now, bool):
        yield name, was, now


def _first_change(step: str, name: str, was: Any, now: Any) -> Change | None:
    return next((Change(step, *found) for found in difference(name, was, now)), None)


def _words(answer: list[Item] | None) -> Any:
    """What the model reads. JSON counts by its value, however it is spaced."""
    if answer is None:
        return "(the game is over)"
    said = [_value_of(item.get("output", item.get("content"))) for item in answer]
    return said[0] if len(said) == 1 else said or _ABSENT


def _value_of(content: Any) -> Any:
    text = items.as_text_if_all_is(content)
    try:
        return strict_json.loads(text) if isinstance(text, str) and text.startswith(("{", "[")) else text
    except ValueError:
        return text


def _actions_in(output: list[Item], style: Style) -> tuple[list[RecordedStep], list[Item]]:
    opening = output[:1] if output and output[0].get("role") == "user" else []
    actions, said, calls = [RecordedStep("seed", [], opening)], list[Item](), dict[str, Item]()

    def add(kind: str, answer: list[Item], call: Item | None = None) -> None:
        actions.append(RecordedStep(kind, said.copy(), answer, call))
        said.clear()

    def has_moved() -> bool:
        return style == "game" and bool(said) and items.is_assistant_message(said[-1])

    for item in output[len(opening) :]:
        kind, call_id = items.kind_of(item), str(item.get("call_id"))
        if style == "turns" and (kind == "function_call_output" or item.get("role") == "user"):
            if said:
                add("turn", [])
            actions[-1] = actions[-1]._replace(answer=[*(actions[-1].answer or ()), item])
        elif kind == "function_call_output" and call_id in calls:
            add("tool", [item], calls.pop(call_id))
        elif item.get("role") == "user" and style == "game":  # Some files show nothing of an empty move.
            add("move", [item])
        else:
            if items.is_assistant_message(item) and has_moved():  # The last move got an empty observation.
                add("move", [])
            said.append(item)
            # The agent answers arguments that are no object, so the environment never saw that call.
            is_sent = isinstance(items.parsed_arguments(item.get("arguments")), Mapping)
            if kind == "function_call" and is_sent and isinstance(item.get("name"), str):
                calls[call_id] = item
    if has_moved() or (said and style == "turns"):
        add("turn" if style == "turns" else "move", [])
    return actions, said
