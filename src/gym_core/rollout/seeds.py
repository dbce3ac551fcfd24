"""Seeds and keys of a rollout's steps. A recovered rollout must derive the same ones, so their form is fixed."""

from attrs import frozen

from gym_core.identity import derive_seed, digest
from gym_core.rollout.outcome import split_rollout_id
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
        return derive_seed(self.run_seed, split_rollout_id(self.rollout_id)[0], steps_so_far)

    def idempotency_key(self, step: Step) -> str:
        return digest(self.run_id, self.submission, self.rollout_id, self.resamples, step.key)
