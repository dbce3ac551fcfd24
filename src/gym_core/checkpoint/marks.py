"""Marks: a participant's refusal of attempts that were replaced, and of sessions that were closed."""

from collections import OrderedDict
from collections.abc import Iterable, Mapping
from typing import Any

from gym_core.errors import CheckpointError, StaleAttemptError
from gym_core.identity import EpisodeId

_CLOSED_IDS_REMEMBERED = 65536


class RetiredAttempts:
    """The highest refused attempt of each rollout. A mark covers earlier attempts too, and lasts until `forget`."""

    def __init__(self, highest: Mapping[str, int] | None = None) -> None:
        self.highest = dict(highest or {})
        self._rollout_of_session: dict[str, str] = {}

    def __len__(self) -> int:
        return len(self.highest)

    def __contains__(self, episode: EpisodeId) -> bool:
        return episode.attempt <= self.highest.get(episode.rollout_id, -1)

    @property
    def retired_sessions(self) -> int:
        return len(self._rollout_of_session)

    def mark_retired(self, episodes: EpisodeId | Iterable[EpisodeId]) -> None:
        for episode in [episodes] if isinstance(episodes, EpisodeId) else episodes:
            if episode not in self:
                self.highest[episode.rollout_id] = episode.attempt

    def mark_retired_sessions(self, episode: EpisodeId, session_ids: Iterable[str]) -> None:
        """Also refuse requests that name no attempt, but only one of these sessions."""
        self.mark_retired(episode)
        self._rollout_of_session.update(dict.fromkeys(session_ids, episode.rollout_id))

    def forget(self, rollout_ids: str | Iterable[str]) -> None:
        forgotten = {rollout_ids} if isinstance(rollout_ids, str) else set(rollout_ids)
        for rollout_id in forgotten:
            self.highest.pop(rollout_id, None)
        self._rollout_of_session = {
            session: rollout for session, rollout in self._rollout_of_session.items() if rollout not in forgotten
        }

    def check(self, episode: EpisodeId) -> None:
        if episode in self:
            later = self.highest[episode.rollout_id] + 1
            raise StaleAttemptError(f"{episode.capture_key} was retired. Use attempt {later} or a later one.")

    def check_session(self, session_id: str) -> None:
        if rollout_id := self._rollout_of_session.get(session_id):
            raise StaleAttemptError(f"This session of {rollout_id} was retired. Seed a new one under a later attempt.")


class ClosedIds(OrderedDict[str, Any]):
    """The replies of sessions that were closed lately, so that a seed which arrives late does not bring one back."""

    def add(self, session_id: str, reply: Any = None) -> None:
        self[session_id] = reply
        if len(self) > _CLOSED_IDS_REMEMBERED:
            self.popitem(last=False)

    def check(self, session_id: str) -> None:
        if session_id in self:
            raise CheckpointError(f"The session {session_id!r} was closed. Seed one under a new id.")
