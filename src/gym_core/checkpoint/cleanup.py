"""What ended attempts have left on the servers, until it is retired and forgotten."""

from attrs import define, field

from gym_core.identity import EpisodeId
from gym_core.wire_ids import own_id


@define
class Clearing:
    retired: list[EpisodeId] = field(factory=list)
    forgotten: list[EpisodeId] = field(factory=list)
    """Each after the retirements."""

    @property
    def rollout_ids(self) -> set[str]:
        return {episode.rollout_id for episode in self.retired + self.forgotten}

    def __bool__(self) -> bool:
        return bool(self.retired or self.forgotten)


@define
class PendingCleanup:
    _due: Clearing = field(factory=Clearing)
    _ending: set[str] = field(factory=set)
    _failed: dict[str, EpisodeId] = field(factory=dict)

    def __contains__(self, rollout_id: str) -> bool:
        """Whether a rollout with this id must wait, since the clearing would hit it."""
        return rollout_id in self._ending

    def ended(self, rollout_id: str, episode: EpisodeId | None, *, has_result: bool, is_over: bool) -> None:
        """A first attempt with a result has closed its sessions. A failure keeps its journals, for a retry."""
        failed = self._failed.pop(own_id(rollout_id), None)
        if episode and (episode.attempt or not has_result):
            self.retire(episode)
        if is_over:
            self._due.forgotten.append(episode or failed or EpisodeId(rollout_id))
        elif episode:
            self._failed[own_id(rollout_id)] = episode
        self._ending.add((episode or failed or EpisodeId(rollout_id)).rollout_id)

    def retire(self, episode: EpisodeId) -> None:
        self._due.retired.append(episode)

    def take(self) -> Clearing:
        clearing, self._due = self._due, Clearing()
        return clearing

    def cleared(self, clearing: Clearing) -> None:
        self._ending -= clearing.rollout_ids - self._due.rollout_ids

    def put_back(self, clearing: Clearing) -> None:
        """After a failure. Whoever waited to retire a running rollout's attempt has heard of it, and asks again."""
        self._due.retired += [each for each in clearing.retired if each.rollout_id in self._ending]
        self._due.forgotten += clearing.forgotten
