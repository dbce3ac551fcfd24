"""One rollout as a person reads it. The report and `gym eval show` both draw this, so they show the same things.

It is made from a line of results or of failures, ours or NeMo Gym's. A part that has an unusual shape is shown as JSON.
"""

from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from attrs import define, field
from pydantic import BaseModel, ConfigDict, Field

from gym_core import strict_json
from gym_core.checkpoint.messages import parsed
from gym_core.errors import InputError
from gym_core.model_call import Response
from gym_core.rollout import results
from gym_core.rollout.figures import truncation_of
from gym_core.rollout.forks import STAMP
from gym_core.rollout.notes import FILES
from gym_core.rollout.outcome import rollout_id_of
from gym_core.rollout.task import PARAMS
from gym_core.rollout.turns import TURNS
from gym_core.seeing.entries import Entries, Entry, Image, Part, Turn, part_of_value
from gym_core.seeing.standing import Status, said_in, status_of
from gym_core.strict_json import JsonObject

_SHOWN_ELSEWHERE = {
    *("_ng_task_index", "_ng_rollout_index", "_gym_task_fields", "_gym_verifier_fields", "_ng_result_type"),
    *(results.TASK, results.TRANSCRIPT, STAMP, "_ng_failure_message", "_ng_failure_stage", "_ng_failure_class"),
}
_ECHOED = {"output", "tools", "tool_choice", "parallel_tool_calls", "object", "usage", TURNS, FILES}


class _Span(BaseModel):
    id: str | None = None
    start: int
    end: int
    version: int | str | None = None


class _TrainingRow(BaseModel):
    model_config = ConfigDict(defer_build=True)

    task: int = Field(alias="_ng_task_index")
    index: int = Field(alias="_ng_rollout_index")
    branch: int
    seat: str | None = None
    untrainable: str | None = None
    token_mask: list[int]
    weight_version_spans: list[_Span]
    calls: list[_Span]


class Branch(NamedTuple):
    """A training row without its tokens."""

    rollout_id: str
    summary: str
    segments: list[tuple[int, bool, int | str | None]]
    """Each run of tokens: its length, whether it has mask 1, and the version of the weights that sampled it."""
    calls: list[tuple[str | None, int, list[int | str | None]]]
    """Each trained call: its id, its number of tokens and their versions."""

    @classmethod
    def of(cls, line: Any) -> "Branch":
        row = parsed(_TrainingRow, line)
        segments: list[tuple[int, bool, int | str | None]] = []
        at = 0
        for span in row.weight_version_spans:
            segments += [(span.start - at, False, None), (span.end - span.start, True, span.version)]
            at = span.end
        segments.append((len(row.token_mask) - at, False, None))
        calls = []
        for call in row.calls:
            versions = [each.version for each in row.weight_version_spans if call.start <= each.start < call.end]
            calls.append((call.id, call.end - call.start, versions))
        name = f"Training row {row.branch}" + ("" if row.seat is None else f", of seat {row.seat},")
        summary = f"{name} has mask 1 on {sum(row.token_mask):,} of {len(row.token_mask):,} tokens."
        if row.untrainable:
            summary = f"{name} cannot be trained on: {row.untrainable}"
        return cls(rollout_id_of(str(row.task), row.index), summary, [each for each in segments if each[0]], calls)


class FailureView(NamedTuple):
    kind: str
    stage: str
    message: str


class Section(NamedTuple):
    title: str
    fields: dict[str, Part]
    is_detail: bool = False
    """Whether few readers want it, so that a page folds it away."""


@define(kw_only=True)
class RolloutView:
    id: str
    task: int
    index: int
    status: Status
    reward: float | None
    failure: FailureView | None
    response: Response
    """With a plain list as its output, and with only what metrics can read of its usage and its metadata."""
    parent: str | None
    """For a fork's member. The parent is in another run."""
    forked_at: int | None
    fields: JsonObject
    """The task's and the verifier's."""
    sections: list[Section]
    entries: Entries
    branches: list[Branch] = field(factory=list)

    @property
    def turns(self) -> list[Turn]:
        return self.entries.turns

    @property
    def outcome(self) -> str:
        """In a few words."""
        if self.failure:
            return f"failed: {self.failure.kind}"
        if self.reward is None:
            return "no reward"
        return f"reward {self.reward:.12g}" + (", masked by the verifier" if self.status == "masked" else "")

    def facts(self) -> list[str]:
        found = [f"{len(self.turns):,} turn{'' if len(self.turns) == 1 else 's'}"]
        for name in ("input", "output"):
            if count := self.response["usage"].get(f"{name}_tokens"):
                found.append(f"{count:,} {name} tokens")
        if self.response.truncated:
            found.append(f"truncated: {self.response.truncated}")
        if self.parent is not None:
            found.append(f"forked from rollout {self.parent} of another run, at turn {self.forked_at}")
        return found

    def notes_of(self, number: int) -> list[str]:
        is_inherited = self.forked_at is not None and number < self.forked_at
        return ["from the parent"] * is_inherited + self.turns[number].notes()

    def said_before(self, turn: int) -> list[list[Part]]:
        earlier = (each for each in self.entries.listed if each.turn is None or each.turn < turn)
        return [each.parts for each in earlier if each.kind != "files"]

    def add_branches(self, branches: list[Branch]) -> None:
        self.branches = branches
        for branch in branches:
            turns = self.entries.turns_for([call[0] for call in branch.calls], are_all=len(branches) == 1)
            for turn, (_, tokens, versions) in zip(turns, branch.calls, strict=True):
                if turn:
                    turn.tokens, turn.versions = tokens, versions

    def to_json(self, image_of: Callable[[Image], Any] = lambda image: image.url) -> JsonObject:
        def part(each: Part) -> Any:
            return {"image": image_of(each)} if isinstance(each, Image) else each

        def entry(each: Entry) -> JsonObject:
            place = {"turn": each.turn, "is_model": each.is_model}
            return {"kind": each.kind, "label": each.label, "parts": list(map(part, each.parts)), **place}

        def section(each: Section) -> JsonObject:
            return each._asdict() | {"fields": [(name, part(value)) for name, value in each.fields.items()]}

        return {
            "id": self.id,
            "status": self.status,
            "reward": self.reward,
            "outcome": self.outcome,
            "facts": self.facts(),
            "failure": self.failure and self.failure._asdict(),
            "parent": self.parent,
            "sections": list(map(section, self.sections)),
            "training_rows": [{"summary": each.summary, "segments": each.segments} for each in self.branches],
            "turns": [self.notes_of(number) for number in range(len(self.turns))],
            "entries": list(map(entry, self.entries.listed)),
        }


@define
class Names:
    """The ids of a run's lines: its results, and then its failures. The second `3-0` of a joined file is `3-0.2`."""

    _seen: Counter[str] = field(factory=Counter)
    _count: int = 0

    def of_next(self, line: Any) -> tuple[str, int, int]:
        """With its task's index and its own."""
        if not isinstance(line, dict):
            raise InputError("It is not a JSON object. Give the results of a run, such as its OUT.jsonl.")
        task, index = results.indices_in(line, self._count)
        name = rollout_id_of(task, index)
        self._count += 1
        self._seen[name] += 1
        return name if self._seen[name] == 1 else f"{name}.{self._seen[name]}", int(task), index


def view_of(line: JsonObject, name: str, task: int, index: int, *, is_failure: bool = False) -> RolloutView:
    status, reward = status_of(line, is_failure=is_failure)
    is_failure = status == "failed"
    row = _object(line.get(results.TASK)) or line
    request = _object(row.get(PARAMS))
    said = said_in(line)

    entries = Entries()
    entries.add_prompt(request.get("instructions"), request.get("input"))
    entries.add_output(_flat(said.get("output")))
    unplaced = _add_turns(entries, _objects(said.get(TURNS)))
    entries.add_files(_objects(said.get(FILES)))

    of_the_task, of_the_verifier = _fields_of(line, row, is_failure, reward)
    is_certain = row is not line or results.marks_verifier_fields(line)
    settings = {key: value for key, value in request.items() if key not in ("input", "instructions", "tools")}
    details = {key: value for key, value in line.items() if key.startswith("_") and key not in _SHOWN_ELSEWHERE}
    details |= {f"response/{key}": value for key, value in said.items() if key not in _ECHOED}
    details |= dict(results.flattened("usage", said.get("usage")))
    sections = [
        _section("Verifier", of_the_verifier),
        _section("Turns", unplaced),
        _section("Task" if is_certain else "Fields", of_the_task),
        _section("Tools", _tools_by_name(request.get("tools") or said.get("tools")), is_detail=True),
        _section("Settings", _without_nulls(settings), is_detail=True),
        _section("Details", _without_nulls(details), is_detail=True),
    ]
    fork = _object(line.get(STAMP))
    is_fork = isinstance(fork.get("rollout_id"), str) and results.is_index(fork.get("turn"))
    return RolloutView(
        id=name,
        task=task,
        index=index,
        status=status,
        reward=reward,
        failure=_failure_in(line) if is_failure else None,
        response=countable(said),
        parent=fork["rollout_id"] if is_fork else None,
        forked_at=fork["turn"] if is_fork else None,
        fields=of_the_verifier | of_the_task,
        sections=[each for each in sections if each.fields],
        entries=entries,
    )


def _failure_in(line: JsonObject) -> FailureView:
    return FailureView(
        kind=str(line.get("failure_kind") or line.get("_ng_failure_class") or "unknown"),
        stage=str(line.get("_ng_failure_stage") or ""),
        message=str(line.get("_ng_failure_message") or line.get("failure_reason") or ""),
    )


def _fields_of(
    line: JsonObject, row: JsonObject, is_failure: bool, reward: float | None
) -> tuple[JsonObject, JsonObject]:
    """The task's, and the verifier's."""
    if row is not line:
        return {key: value for key, value in row.items() if key != PARAMS and not key.startswith("_ng_")}, {}
    if is_failure:
        return results.only_task_fields_in(line), {}
    of_the_verifier = results.verifier_fields_in(line)
    for name in ("failure_kind", "failure_reason"):
        if of_the_verifier.get(name, "") is None:
            del of_the_verifier[name]
    if reward is None and "reward" in line:
        of_the_verifier["reward"] = line["reward"]
    if not isinstance(line.get("response"), dict | None):
        of_the_verifier["response"] = line["response"]
    return results.only_task_fields_in(line), of_the_verifier


def _flat(output: Any) -> list[Any]:
    """Some agents save a list of items for each step, which usually repeats the list before."""
    flat: list[Any] = []
    previous: list[Any] = []
    for each in output if isinstance(output, list) else [output] if output else []:
        if isinstance(each, list):
            flat += each[len(previous) :] if each[: len(previous)] == previous else each
            previous = each
        else:
            flat.append(each)
    return flat


def _add_turns(entries: Entries, listed: list[JsonObject]) -> JsonObject:
    """Returns the seats and rewards of the turns that the agent has left out of the conversation."""
    unplaced: JsonObject = {}
    turns = entries.turns_for([each.get("id") for each in listed], are_all=True)
    for number, (found, given) in enumerate(zip(turns, listed, strict=True)):
        turn = found or Turn(None)
        turn.seat = None if given.get("seat") is None else str(given["seat"])
        turn.reward = strict_json.finite(given.get("reward"))
        if not found:
            unplaced[f"model call {number}"] = ", ".join([*turn.notes(), "not in the transcript"])
    return unplaced


def countable(said: JsonObject) -> Response:
    """Anyone's response, in the shape that figures are read from."""
    usage = {name: count for name, count in _object(said.get("usage")).items() if results.is_index(count)}
    response = Response(said | {"output": _objects(_flat(said.get("output"))), "usage": usage})
    response.mark_truncated(truncation_of(said))
    return response


def _tools_by_name(tools: Any) -> JsonObject:
    named: JsonObject = {}
    for number, tool in enumerate(tools if isinstance(tools, list) else [tools] if tools else []):
        name = str(_object(tool).get("name") or _object(_object(tool).get("function")).get("name") or number)
        named[f"{name} ({number})" if name in named else name] = _definition_of(tool)
    return named


def _definition_of(tool: Any) -> str:
    """Its description as text, and the rest as JSON on one line."""
    if not (isinstance(tool, dict) and isinstance(tool.get("description"), str)):
        return strict_json.dumps(tool).decode()
    rest = {key: value for key, value in tool.items() if key not in ("name", "description")}
    return f"{tool['description']}\n{strict_json.dumps(rest).decode()}"


def _section(title: str, fields: JsonObject, *, is_detail: bool = False) -> Section:
    return Section(title, {name: part_of_value(value) for name, value in fields.items()}, is_detail)


def _without_nulls(fields: JsonObject) -> JsonObject:
    return {name: value for name, value in fields.items() if value is not None}


def _object(value: Any) -> JsonObject:
    return value if isinstance(value, dict) else {}


def _objects(values: Any) -> list[JsonObject]:
    listed: Iterable[Any] = values if isinstance(values, list) else ()
    return [each for each in listed if isinstance(each, dict)]
