"""The attempts that a restore chose, until they start."""

from collections.abc import Iterable

from gym_core.checkpoint.controller import RestoreResult
from gym_core.identity import EpisodeId


class RestoredAttempts:
    def __init__(self, restored: RestoreResult | None = None, checkpoint_id: str | None = None) -> None:
        restarts, continued = (restored.restarts, restored.continued) if restored else ((), ())
        self._by_rollout: dict[str, tuple[EpisodeId | None, str | None]] = {
            **{episode.rollout_id: (episode, None) for episode in restarts},
            **{episode.rollout_id: (episode, checkpoint_id) for episode in continued},
        }

    def take(self, rollout_id: str) -> tuple[EpisodeId | None, str | None]:
        """Its attempt, if the restore chose one, and the checkpoint that this continues."""
        return self._by_rollout.pop(rollout_id, (None, None))

    def in_flight_with(self, running: Iterable[EpisodeId | None]) -> list[EpisodeId]:
        """What a checkpoint must save. The servers already hold state for a continued attempt that has not begun."""
        return list(filter(None, [*running, *(episode for episode, source in self._by_rollout.values() if source)]))
