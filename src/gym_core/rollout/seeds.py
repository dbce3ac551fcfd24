"""Seeds and keys of a rollout's steps. A recovered rollout must derive the same ones, so their form is fixed."""

from typing import NamedTuple

from gym_core.identity import derive_seed, digest
from gym_core.rollout.step import Step
from gym_core.wire_ids import own_id, resamples_in


class Seeds(NamedTuple):
    run_seed: int
    run_id: str
    rollout_id: str
    submission: int = 0
    """Tells apart groups that had the same id at different times."""
    resamples: int = 0
    session_group: str = ""
    """For a fork's member: the group whose session it goes on with."""
    fork_salt: str = ""

    def for_sampling(self, step: Step) -> int:
        resamples = self.resamples + resamples_in(self.rollout_id)
        fork = ["fork"] if self.session_group else []  # In a run of its own, a fork may have its parent's id.
        if self.fork_salt:
            fork.append(self.fork_salt)
        return derive_seed(self.run_seed, own_id(self.rollout_id), resamples, step.key, *fork)

    def for_session(self, steps_so_far: int) -> int:
        """The same for all members of a group."""
        rollout_id = own_id(self.rollout_id)
        group, _, index = rollout_id.rpartition("-")  # Another program's ids may have no index.
        group = group if group and index.isdigit() else rollout_id
        return derive_seed(self.run_seed, self.session_group or group, steps_so_far)

    def for_served_judge(self, steps_so_far: int) -> int:
        """A server does not know the steps' keys."""
        return derive_seed(self.run_seed, own_id(self.rollout_id), resamples_in(self.rollout_id), steps_so_far)

    @property
    def session_name(self) -> str:
        """The same in every attempt, so that a server can let a new session take the place of a dead one.

        A rollout that starts over has another key too, under which the server would not give up the old session.
        """
        resamples = [self.resamples] if self.resamples else []
        return digest(self.run_id, self.submission, self.rollout_id, *resamples)

    def idempotency_key(self, step: Step, *graded: object) -> str:
        """A verify step has one name whatever it grades, so its key takes in the response."""
        return digest(self.run_id, self.submission, self.rollout_id, self.resamples, step.key, *graded)
