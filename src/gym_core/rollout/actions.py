"""What can be asked of a session, and what it answers. All of it is plain data, so it can go to another process."""

from typing import Any, ClassVar, NamedTuple

from attrs import frozen

from gym_core.capture.call import Call
from gym_core.model_call import Response
from gym_core.parts import ChangedParts
from gym_core.rollout.kills import Kill
from gym_core.rollout.seeds import Seeds
from gym_core.rollout.step import Step, StepKind
from gym_core.strict_json import JsonObject

MODEL_CALL, SERVED_RUN = "The model call", "/run"
"""What stands for those steps where an action has its `label`."""


@frozen
class Seed:
    """The reply is the text that opens the episode, or None."""

    kind: ClassVar = StepKind.SEED
    label: ClassVar = "seed"


@frozen
class CallTool:
    """The reply is the tool's output."""

    kind: ClassVar = StepKind.TOOL
    name: str
    arguments: JsonObject

    @property
    def label(self) -> str:
        return f"The tool {self.name}"


@frozen
class Move:
    """In a text game. The reply is the observation, and whether the game is over."""

    kind: ClassVar = StepKind.RESPOND
    label: ClassVar = "respond"
    message: str


@frozen
class Turn:
    """For an environment that takes the model's whole response. The reply is new items, and whether it is over."""

    kind: ClassVar = StepKind.RESPOND
    label: ClassVar = "step"
    response: JsonObject


@frozen
class Verify:
    """The reply is the verdict."""

    kind: ClassVar = StepKind.VERIFY
    label: ClassVar = "verify"
    response: Response


Action = Seed | CallTool | Move | Turn | Verify


def request_of(action: Action) -> tuple[object, ...]:
    """Its fields in order. A step is known by their digest, so journals depend on that order."""
    return tuple([getattr(action, name) for name in action.__match_args__])


class StepContext(NamedTuple):
    """Where an action stands in its rollout. Most steps need none of the digests, so they are made on demand."""

    seeds: Seeds
    steps_so_far: int
    step: Step | str
    """The journal's step. Where there is no journal, the idempotency key itself."""
    saves_state: bool = False
    """Whether the result should hold the state after the step."""
    doubted_kills: tuple[Kill, ...] = ()
    """Those after which the step would be run again."""

    def rng_seed(self) -> int:
        return self.seeds.for_session(self.steps_so_far)

    def judge_seed(self) -> int:
        if isinstance(self.step, str):
            return self.seeds.for_served_judge(self.steps_so_far)
        return self.seeds.for_sampling(self.step)

    def idempotency_key(self, action: Action) -> str:
        if isinstance(self.step, str):
            return self.step
        graded = request_of(action) if isinstance(action, Verify) else ()
        return self.seeds.idempotency_key(self.step, *graded)


class StepResult(NamedTuple):
    reply: Any
    """That of a seed, a tool or a move may carry `Notes`."""
    state: bytes | None = None
    """The session's state after the step, if that can be saved."""
    call: Call | None = None
    """The tokens of a model call."""
    parts: ChangedParts = {}  # noqa: RUF012  Nothing changes it.
    """What the step changed, of a state that is saved in parts."""


class SavedState(NamedTuple):
    """A session's state, taken between steps for a checkpoint."""

    state: bytes
    is_reference: bool = False
    """It only names a session, whose state the server puts into the same checkpoint."""
