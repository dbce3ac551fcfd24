"""What a fork's member takes over from its parent, and the checks that it really begins there."""

from gym_core import strict_json
from gym_core.rollout.attempt import Attempt
from gym_core.rollout.forks import Fork
from gym_core.rollout.history import History
from gym_core.rollout.notes import digest_of_reply
from gym_core.rollout.positions import Positioned
from gym_core.rollout.saved_replies import STEP
from gym_core.rollout.saved_session import STATE
from gym_core.rollout.step import Step

INHERITED = "inherited"
"""The slot that shows that a member's journal has been given its prefix."""


def inherited_records(fork: Fork, history: History) -> dict[str, bytes]:
    """What a member's journal begins with. They only point into its ancestors' histories."""
    records = {STEP + history.kept[each].step.key: Positioned(each).to_bytes() for each in fork.positions}
    if state := _last_state_of(fork, history):
        records[STATE] = Positioned(state.position).to_bytes()
    return records | {INHERITED: b""}


def _last_state_of(fork: Fork, history: History) -> Positioned | None:
    for position in sorted(fork.positions, reverse=True) if fork.uses_state else ():
        if (state := history.kept[position].state) is not None:
            return Positioned(position, state)
    return None


class Prefix:
    def __init__(self, fork: Fork, history: History) -> None:
        self._fork = fork
        inherited = [history.kept[position] for position in fork.positions]
        self.steps = {kept.step: digest_of_reply(strict_json.split_attachment(kept.record)[0]) for kept in inherited}
        """Each with a digest of its reply."""
        self.state = _last_state_of(fork, history)
        """A member goes back no further: steps that run again may give the same replies, and another state."""

    def check_reply(self, step: Step, reply: bytes) -> None:
        """For a step that has run again."""
        if step in self.steps and self.steps[step] != digest_of_reply(reply):
            gave = reply.decode(errors="replace")
            raise self._fork.refusal(f"a {step.kind} step gave {gave:.200}, which is not the same")

    def check_turn(self, turn: int, step: Step) -> None:
        if turn == self._fork.turn and self._fork.step not in (None, step.key):
            raise self._fork.refusal(f"the agent asks for something else in model call {turn}")

    def check_followed(self, attempt: Attempt) -> None:
        if attempt.turns <= self._fork.turn:
            raise self._fork.refusal(f"it ends after {attempt.turns} model calls")
        if not attempt.taken.issuperset(self.steps):
            raise self._fork.refusal("the agent takes other steps")
