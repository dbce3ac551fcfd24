"""What the ledger and the complete-record store share: data per attempt, behind fences."""

from collections.abc import Iterable
from typing import ClassVar, Generic, TypeVar

from gym_core.fences import FENCE_OWNER, FenceStore, Removal, episodes_of
from gym_core.identity import EpisodeId
from gym_core.records import Change, Delete, records_left_by

_Data = TypeVar("_Data")


class Fenced(Generic[_Data]):
    """Each write returns changes. Apply them to your storage, in order, before you act on the write."""

    _OWNER: ClassVar[str]

    def __init__(self, changes: Iterable[Change] = (), *, fences: FenceStore | None = None) -> None:
        """Open the store on all its changes in order, or on just the puts that they have left, in any order."""
        records = records_left_by(changes)
        self.fences = FenceStore(records) if fences is None else fences
        self.fences.guard(self._remove)
        self._data: dict[str, dict[int, _Data]] = {}
        stored: dict[str, dict[str, bytes]] = {}
        for record in records:
            if record.owner.startswith(self._OWNER):
                stored.setdefault(record.owner.removeprefix(self._OWNER), {})[record.slot] = record.body
        for key, slots in stored.items():
            self._keep(EpisodeId.from_capture_key(key), self._load(slots))

    @classmethod
    def owners_of(cls, keys: Iterable[str]) -> list[str]:
        """The owners of all that a use of these keys reads. For later attempts, `-aN` follows."""
        rollout_ids = dict.fromkeys(episode.rollout_id for episode in episodes_of(keys))
        return [kind + rollout_id for rollout_id in rollout_ids for kind in (cls._OWNER, FENCE_OWNER)]

    def __len__(self) -> int:
        """How many rollouts have data."""
        return len(self._data)

    def retire(self, keys: Iterable[str]) -> Removal:
        """Fence these attempts and earlier ones, and remove their data. Later use raises `RetiredError`."""
        return self.fences.retire(keys)

    def delete(self, keys: Iterable[str]) -> Removal:
        """Remove data and fences, so that nothing of these attempts is left and their keys can be used again."""
        return self.fences.delete(keys)

    def _load(self, slots: dict[str, bytes]) -> _Data:
        raise NotImplementedError

    def _open(self, key: str) -> tuple[EpisodeId, _Data]:
        """The attempt's data, or new and empty data that is not kept until `_keep`."""
        episode = self.fences.check(key)
        data = self._data.get(episode.rollout_id, {}).get(episode.attempt)
        return episode, self._load({}) if data is None else data

    def _keep(self, episode: EpisodeId, data: _Data) -> str:
        """Returns the owner of its records."""
        self._data.setdefault(episode.rollout_id, {})[episode.attempt] = data
        return self._OWNER + episode.capture_key

    def _remove(self, episode: EpisodeId) -> list[Change]:
        attempts = self._data.pop(episode.rollout_id, {})
        if later := {attempt: data for attempt, data in attempts.items() if attempt > episode.attempt}:
            self._data[episode.rollout_id] = later
        removed = (EpisodeId(episode.rollout_id, attempt) for attempt in attempts if attempt not in later)
        return [Delete(self._OWNER + each.capture_key) for each in removed]
