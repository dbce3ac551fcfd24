"""Fences: tombstones that keep a late writer from bringing removed data back.

One rule serves every store. The fence is written before the data goes, and a write behind a fence is refused.
A fence covers an attempt and all earlier ones, so a rollout has at most one, and `delete` takes it away again.
"""

from collections.abc import Callable, Iterable
from typing import ClassVar, Generic, TypeVar

from attrs import frozen

from gym_core.errors import InputError, RetiredError
from gym_core.identity import EpisodeId
from gym_core.records import Change, Delete, Put, records_left_by

FENCE_OWNER, FENCE = "fence/", "fence"

Remove = Callable[[EpisodeId], list[Change]]
"""Frees a store's data for this attempt and earlier ones. It returns no change if there was none."""
_Data = TypeVar("_Data")


@frozen
class Removal:
    """The keys that had data, those that had none, and what to make durable."""

    removed: list[str]
    absent: list[str]
    changes: list[Change]


class FenceStore:
    """The highest retired attempt of each rollout. Pass the changes that it gave out to open it again."""

    def __init__(self, changes: Iterable[Change] = ()) -> None:
        records = records_left_by(changes)
        self._highest = {r.owner.removeprefix(FENCE_OWNER): int(r.body) for r in records if r.slot == FENCE}
        self._guarded: list[Remove] = []

    def guard(self, remove: Remove) -> None:
        """Put a store behind these fences. Retiring or deleting a key then frees its data there too."""
        self._guarded.append(remove)

    def __len__(self) -> int:
        return len(self._highest)

    def check(self, key: str | EpisodeId) -> EpisodeId:
        """The attempt that a capture key names, unless it is retired."""
        episode = key if isinstance(key, EpisodeId) else EpisodeId.from_capture_key(key)
        if episode.attempt <= (highest := self._highest.get(episode.rollout_id, -1)):
            fenced = EpisodeId(episode.rollout_id, highest).capture_key
            raise RetiredError(
                f"{episode.capture_key} is retired. Use an attempt after {fenced}, or delete {fenced} first."
            )
        return episode

    def retire(self, keys: Iterable[str]) -> Removal:
        """Fence these attempts, used or not, and then remove their data. It is safe to repeat."""

        removal = Removal([], [], [])
        for episode in episodes_of(keys):
            highest = max(episode.attempt, self._highest.get(episode.rollout_id, 0))
            self._highest[episode.rollout_id] = highest
            removal.changes.append(Put(FENCE_OWNER + episode.rollout_id, FENCE, str(highest).encode()))
            self._remove_data(episode, removal)
        return removal

    def delete(self, keys: Iterable[str]) -> Removal:
        """Remove these attempts' data, and then their fences. Do it once no writer of theirs can be left."""

        removal = Removal([], [], [])
        for episode in episodes_of(keys):
            self._remove_data(episode, removal)
            if 0 <= self._highest.get(episode.rollout_id, -1) <= episode.attempt:
                del self._highest[episode.rollout_id]
                removal.changes.append(Delete(FENCE_OWNER + episode.rollout_id))
        return removal

    def _remove_data(self, episode: EpisodeId, removal: Removal) -> None:
        changes = [change for remove in self._guarded for change in remove(episode)]
        removal.changes.extend(changes)
        keys = removal.removed if changes else removal.absent
        keys.append(episode.capture_key)


class Fenced(Generic[_Data]):
    """Data per attempt, behind fences: what the ledger and the complete-record store share.

    Each write returns changes. Apply them to your storage, in order, before you act on the write.
    """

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


def episodes_of(keys: Iterable[str]) -> list[EpisodeId]:
    """Distinct attempts, earliest first. One bad key refuses them all."""
    if isinstance(keys, str):
        raise InputError(f"Expected a list of keys, not the string {keys!r:.80}.")
    return sorted(dict.fromkeys(map(EpisodeId.from_capture_key, keys)), key=lambda episode: episode.attempt)
