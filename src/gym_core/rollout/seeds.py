"""Seeds and keys of a rollout's steps. A recovered rollout must derive the same ones, so their form is fixed."""

from attrs import frozen

from gym_core.identity import derive_seed, digest
from gym_core.rollout.step import Step


@frozen
class Seeds:
    run_seed: int
    run_id: str
    rollout_id: str
    submission: int = 0
    """Tells apart groups that had the same id at different times."""
    resamples: int = 0

    def for_sampling(self, step: Step) -> int:
        return derive_seed(self.run_seed, self.rollout_id, self.resamples, step.key)

    def for_session(self, steps_so_far: int) -> int:
        """The same for all members of a group."""
        group, _, index = self.rollout_id.rpartition("-")  # Another program's ids may have no index.
        return derive_seed(self.run_seed, group if group and index.isdigit() else self.rollout_id, steps_so_far)

    @property
    def session_name(self) -> str:
        """The same in every attempt, so that a server can let a new session take the place of a dead one."""
        return digest(self.run_id, self.submission, self.rollout_id)

    def idempotency_key(self, step: Step) -> str:
        return digest(self.run_id, self.submission, self.rollout_id, self.resamples, step.key)
