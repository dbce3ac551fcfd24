"""The replay of saved replies to one attempt.

An attempt runs its program from the top, and begins with a queue of the journal's saved replies. The program `ask`s
for each step. If the step has a saved reply, `release` hands that over. If not, the step is new and must run.

Two rules make the replay repeat the first run:

* Replies are released in journal order, so parallel branches finish in the order that they did before. When the reply
  at the front is one that nobody asks for, `pass_unasked` lets the others go ahead of it.
* The session steps that the installed state includes are *owed*. Until the program has been given them all, in order,
  any other session step and any new step is *premature*. A program that never asks for them has diverged.

Nothing here waits or is stored. The caller does the waiting, and `journal.py` makes a new `Attempt` for each run.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Mapping

from gym_core.identity import EpisodeId, formerly
from gym_core.rollout.step import Step, StepKind


class Attempt:
    """One run of the loop: which saved replies it has asked for, and whose turn it is to be released."""

    def __init__(self, episode_id: EpisodeId, state: bytes | None, replies: Mapping[Step, bytes]) -> None:
        """`replies` are the saved ones, in journal order."""
        self.id = episode_id
        self.state = state
        """The session state to install, or None to seed afresh."""
        self.used: dict[str, None] = {}
        """The ids of the calls whose replies the loop was given, in order."""
        self.given: list[Step] = []
        """The steps whose replies the loop was given, in order."""
        self.turns = 0
        """How many model calls it has asked for."""
        self.taken: set[Step] = set()
        """Where a history is kept: the steps whose replies the loop was given, or that have changed its session."""
        self.taken_in_turn: list[Step] = []
        """Those of them since its latest model call was asked for."""
        self.released = 0
        """How many saved replies have been handed over."""
        self.session_steps = sum(step.kind.in_session for step in replies)
        """How many steps the session's state includes."""
        self._unreleased = dict(replies)
        self._order = deque(replies)
        self._owed = deque(step for step in self._order if step.kind.in_session)
        self._passed: set[Step] = set()
        self._awaited: set[Step] = set()
        self._occurrences: defaultdict[StepKind, dict[str, int]] = defaultdict(dict)

    def ask(self, kind: StepKind, digest: str) -> Step:
        step = self._next(kind, digest)
        self._occurrences[kind][digest] = step.occurrence + 1
        if kind is StepKind.MODEL:
            self.turns += 1
        if step in self._unreleased:
            self._awaited.add(step)
        return step

    def saved_spelling(self, kind: StepKind, digest_of: Callable[[], str]) -> str:
        """A request's digest, or its former one if a reply is saved under that."""
        digest = digest_of()
        if not self._unreleased or self._next(kind, digest) in self._unreleased:
            return digest
        former = formerly(digest_of)
        return former if self._next(kind, former) in self._unreleased else digest

    def note_taken(self, step: Step) -> None:
        if step not in self.taken:
            self.taken.add(step)
            self.taken_in_turn.append(step)

    def has_saved_reply(self, step: Step) -> bool:
        return step in self._unreleased

    @property
    def owes_steps(self) -> bool:
        """The installed state includes steps that the loop has not been given yet, so nothing new may run."""
        return bool(self._owed)

    def is_premature(self, step: Step) -> bool:
        """Whether `step` must wait for included steps. If the loop never asks for those, it has diverged."""
        if step in self._unreleased:
            return step.kind.in_session and self._owed[0] != step
        return self.owes_steps

    @property
    def awaited(self) -> int:
        return len(self._awaited)

    def may_release(self, step: Step) -> bool:
        """Saved replies go out in journal order, so that a loop with parallel branches repeats itself."""
        return step in self._passed or self._order[0] == step

    def release(self, step: Step) -> bytes:
        """Hand over a saved reply, once."""
        assert self.may_release(step) and not self.is_premature(step)
        if step not in self._passed:
            self._order.popleft()
        self._awaited.discard(step)
        if step.kind.in_session:
            self._owed.popleft()
        self.released += 1
        return self._unreleased.pop(step)

    def abandon(self, step: Step) -> None:
        """The loop no longer waits for this reply."""
        self._awaited.discard(step)

    def pass_unasked(self) -> None:
        """Stop holding awaited replies back for earlier ones that nobody asks for, such as a dead branch's."""
        while self._awaited and self._order and self._order[0] not in self._awaited:
            self._passed.add(self._order.popleft())

    def _next(self, kind: StepKind, digest: str) -> Step:
        return Step(kind, digest, self._occurrences[kind].get(digest, 0))
