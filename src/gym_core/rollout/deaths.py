"""How often the process has died in each step of a rollout.

A step that kills the process would do so on every resume. So a rollout that was resumed notes each step before it
runs, and takes the note back afterwards: one that is still there at the next start counts a death. A preemption
leaves notes too, which is why it takes several, and why the last are counted with the step running alone.

The same holds for a worker that rollouts share. Once a rollout has lost one, it notes the steps that run there.

A worker that runs whole rollouts can also die outside any step, as in an agent's own code, so a note proves less there.
A rollout that keeps losing workers and gets no further is put on *trial*: it starts while no other suspect does, and
is watched for longer than it lived before. Only a death on trial counts against it.
"""

from collections.abc import Mapping

from gym_core.records import Change, Delete, Put
from gym_core.rollout.excuses import Excused, WorkerGoneError
from gym_core.rollout.outcome import Failure, FailureKind
from gym_core.rollout.step import StepKind

_SLOT = "running/"
_ALONE_FROM, MOST_DEATHS = 2, 4
_SUSPECT_FROM = 4
_MOST_LOSSES_ON_TRIAL = MOST_DEATHS + 1  # Later than `Deaths`, which can name the step.
_LEAST_TRIAL_SECONDS = 2.0
_MODEL_REPLY = f"step/{StepKind.MODEL}/"


def may_have_killed_its_worker(interruption: object) -> bool:
    lost = interruption.lost_worker if isinstance(interruption, Excused) else None
    return lost is not None and not isinstance(lost, WorkerGoneError)


class Deaths:
    def __init__(self, owner: str, records: Mapping[str, bytes], *, is_resumed: bool) -> None:
        self.has_lost_a_worker = False
        self._owner, self._is_resumed = owner, is_resumed
        self._counts = {slot.removeprefix(_SLOT): int(n) for slot, n in records.items() if slot.startswith(_SLOT)}

    def are_counted(self, *, in_this_process: bool) -> bool:
        return self._is_resumed if in_this_process else self.has_lost_a_worker

    def must_run_alone(self, step: str) -> bool:
        return self._counts.get(step, 0) >= _ALONE_FROM

    def is_fatal(self, step: str) -> bool:
        return self._counts.get(step, 0) >= MOST_DEATHS

    def begin(self, step: str) -> list[Change]:
        self._counts[step] = self._counts.get(step, 0) + 1
        return [Put(self._owner, _SLOT + step, b"%d" % self._counts[step])]

    def survived(self, step: str) -> list[Change]:
        self._counts.pop(step, None)
        return [Delete(self._owner, _SLOT + step)]


class Losses:
    """The workers that one rollout has lost since it last got a reply from the model."""

    def __init__(self, owner: str) -> None:
        self.trial_seconds: float | None = None
        """For how long it is on trial when it next starts, if it is a suspect."""
        self._owner = owner
        self._count = self._on_trial = self._turns = 0

    def note(self, records: Mapping[str, bytes], seconds_lived: float, *, was_on_trial: bool) -> list[Change]:
        """One more. `records` are the rollout's journal after it."""
        turns = sum(slot.startswith(_MODEL_REPLY) for slot in records)
        if turns > self._turns:
            self._count = self._on_trial = 0
        self._turns = turns
        self._count += 1
        self._on_trial += was_on_trial
        self.trial_seconds = 2 * seconds_lived + _LEAST_TRIAL_SECONDS if self._count >= _SUSPECT_FROM else None
        return [] if was_on_trial else [Delete(self._owner, slot) for slot in records if slot.startswith(_SLOT)]

    @property
    def failure(self) -> Failure | None:
        if self._on_trial < _MOST_LOSSES_ON_TRIAL:
            return None
        message = (
            f"Its worker died {self._count} times in a row before it got any further, so it is taken for the cause. "
            "Run it without workers to see the crash, and again with --retry-failed resume."
        )
        return Failure(FailureKind.SESSION_LOST, message)
