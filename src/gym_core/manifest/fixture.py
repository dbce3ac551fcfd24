"""A verifier's test cases, and the verdict on what it did with them."""

import math
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import Field, model_validator

from gym_core import items
from gym_core.checkpoint.messages import Strict
from gym_core.errors import InputError
from gym_core.manifest.faults import Fault, Place
from gym_core.manifest.model import Text
from gym_core.model_call import ModelReply, Response
from gym_core.rollout.recording import RecordedStep, Recording

_Finite = Annotated[float, Field(allow_inf_nan=False)]


class ToolCall(Strict):
    name: Text
    arguments: dict[str, Any] = Field(default_factory=dict)


class Case(Strict):
    """One line of `verifier_cases.jsonl`."""

    name: Text
    kind: Literal["full_reward", "zero_reward", "partial_credit", "malformed", "determinism"]
    request: dict[str, Any]
    """A row, with the `response` to score."""
    tool_calls: list[ToolCall] = Field(default_factory=list)
    moves: list[str] = Field(default_factory=list)
    """Messages to a text game. Both are played after the seed and before the verifier."""
    expected_reward: _Finite | None = None
    expected_error: Text | None = None
    tolerance: Annotated[_Finite, Field(ge=0)] = 0

    @model_validator(mode="after")
    def _expects_one_thing(self) -> Self:
        wanted, other = "expected_reward", "expected_error"
        if self.kind == "malformed":
            wanted, other = other, wanted
        if getattr(self, wanted) is None or getattr(self, other) is not None:
            raise ValueError(f"A {self.kind} case has {wanted}, and no {other}.")
        return self

    def recording(self) -> Recording:
        """Its steps, with no answers yet."""
        given = self.request.get("response")
        if isinstance(given, str):
            given = Response.of(ModelReply(output=[items.assistant_message(given)]), "fixture")
        if not (isinstance(given, dict) and isinstance(given.get("output"), list)):
            raise InputError("response: give the model's answer as text, or a response with an 'output' list.")
        calls = [items.function_call(each.name, each.arguments, f"call_{n}") for n, each in enumerate(self.tool_calls)]
        actions = [
            RecordedStep("seed", [], []),
            *(RecordedStep("tool", [call], [], call) for call in calls),
            *(RecordedStep("move", [items.assistant_message(move)], []) for move in self.moves),
        ]
        return Recording({key: value for key, value in self.request.items() if key != "response"}, actions, given, {})


class Contract(NamedTuple):
    """What a manifest promises of its rewards."""

    worst: float
    best: float
    is_seeded: bool

    @classmethod
    def of(cls, reward_range: Sequence[float], higher_is_better: bool, is_seeded: bool) -> Self:
        lowest, highest = min(reward_range), max(reward_range)
        return cls(lowest, highest, is_seeded) if higher_is_better else cls(highest, lowest, is_seeded)

    @classmethod
    def implied_by(cls, cases: Sequence[Case]) -> Self:
        """For a server that has no manifest."""
        ends = {case.kind: case.expected_reward or 0.0 for case in reversed(cases)}
        return cls(ends.get("zero_reward", 0.0), ends.get("full_reward", 1.0), "determinism" in ends)

    def runs_of(self, case: Case) -> int:
        if case.kind != "determinism":
            return 1
        return 2 if self.is_seeded else 0

    def missing_cases(self, cases: Sequence[Case], file: str) -> Iterator[Fault]:
        required = ["full_reward", "zero_reward", "malformed"]
        if self.is_seeded:
            required.append("determinism")
        for kind in required:
            if not any(case.kind == kind for case in cases):
                why = ", since the manifest says `determinism: seeded`" if kind == "determinism" else ""
                yield Fault(Place(file), f"There is no case of the kind {kind}. Add one{why}.")

    def fault_in(self, case: Case, observed: Sequence[Any], *, updating: bool) -> str | None:
        """Each observation is a reward, or the text of an error."""
        errors = [each for each in observed if isinstance(each, str)]
        if case.expected_error is not None:
            if errors and case.expected_error in errors[0]:
                return None
            found = f"it raised {errors[0]!r:.300}" if errors else f"it gave the reward {observed[0]}"
            return (
                f"An error with {case.expected_error!r} in it was expected, but {found}. Mend the verifier or the case."
            )
        if errors:
            return f"It failed: {errors[0]:.1000}"
        if not observed:
            return None
        return self._fault_in_rewards(case, observed, updating)

    def _fault_in_rewards(self, case: Case, rewards: Sequence[float], updating: bool) -> str | None:
        def differs(value: float) -> bool:
            return abs(reward - value) > case.tolerance

        reward = rewards[0]
        low, high = sorted((self.worst, self.best))
        end = {"full_reward": self.best, "zero_reward": self.worst}.get(case.kind)
        if not all(map(math.isfinite, rewards)) or not low - case.tolerance <= reward <= high + case.tolerance:
            return f"The reward {reward} is outside the range [{low}, {high}]. Mend the verifier or the manifest."
        if differs(rewards[-1]):
            return (
                f"Two runs with one seed gave {reward} and {rewards[-1]}. Draw random numbers from the seeded source."
            )
        if end is not None and differs(end):
            which = "best" if case.kind == "full_reward" else "worst"
            return f"The reward is {reward}, but the {which} end of the range is {end}. Mend the verifier or the case."
        if case.kind == "partial_credit" and reward in (low, high):
            return f"The reward {reward} is an end of the range, so it is no partial credit. Change the case's kind."
        if case.expected_reward is not None and differs(case.expected_reward) and not updating:
            return f"The reward is {reward}, not {case.expected_reward}. If that is meant, run with --update-expected."
        return None
