"""gym-core's token store inside NeMo Gym. docs/nemo-gym.md shows how to name it in a config."""

import os
import uuid
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from gym_adapters.storage.shared import SharedDatabase
from gym_adapters.threads import in_thread
from gym_core import FrozenError, RecordStore, RetiredError, SetupError
from gym_core.fences import Removal
from gym_core.records import Change
from gym_core.staging import entry_digest
from gym_core.staging.record_store import BODY

__all__ = ["TokenStore"]

_T = TypeVar("_T")


class TokenStore:
    """A sink, a source and a lineage resolver in one SQLite file, which any number of processes may share."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        try:
            from nemo_gym.token_id_capture import protocols, records
        except ImportError as error:
            raise SetupError(f"TokenStore runs inside NeMo Gym ({error}). Install both in one environment.") from None
        self._protocols, self._records = protocols, records
        self._path = Path(path).expanduser().absolute()
        self._database: SharedDatabase | None = SharedDatabase(self._path)  # A wrong path must stop the server's start.

    async def begin_call(self, rollout_id: str, model_call_id: str) -> None:
        await self._change(rollout_id, lambda store: store.begin_call(rollout_id, model_call_id))

    async def put(self, entry: Any) -> None:
        fields = entry.model_dump(mode="json")
        await self._change(entry.rollout_id, lambda store: store.put(entry.rollout_id, fields))

    async def mark_incomplete(self, rollout_id: str, model_call_id: str = "") -> None:
        await self._change(rollout_id, lambda store: store.mark_incomplete(rollout_id))

    async def resolve(self, rollout_id: str, request_items: list[dict[str, Any]]) -> Any:
        found, token_ids = await self._use(
            [rollout_id], lambda store: (store.resolve(rollout_id, request_items), []), writes=False
        )
        match = found.call_id and self._protocols.LineageMatch(
            found.call_id, tuple(token_ids), entry_digest(token_ids), prev_len=len(token_ids)
        )
        return self._protocols.LineageResolution(
            self._records.ParentResolutionStatus(found.status), match, found.reason
        )

    async def freeze(self, rollout_id: str) -> Any:
        snapshot = await self._use([rollout_id], lambda store: store.freeze(rollout_id, uuid.uuid4().hex), without=None)
        entries = tuple(map(self._records.TokenEntry.model_validate, snapshot.entries))
        return self._protocols.TokenCaptureSnapshot(
            rollout_id, entries, snapshot.incomplete, snapshot.snapshot_id, snapshot.version
        )

    async def drop(self, rollout_id: str, *, snapshot_id: str, version: int) -> bool:
        return await self._change(
            rollout_id, lambda store: store.drop(rollout_id, snapshot_id=snapshot_id, version=version)
        )

    async def retire(self, rollout_ids: Sequence[str]) -> dict[str, list[str]]:
        """Remove these keys' records, and refuse later writes under them."""
        return await self._remove(rollout_ids, RecordStore.retire)

    async def delete(self, rollout_ids: Sequence[str]) -> dict[str, list[str]]:
        """Remove these keys' records and fences, so that they can be used again."""
        return await self._remove(rollout_ids, RecordStore.delete)

    def is_process_shared(self) -> bool:
        return True

    async def close(self) -> None:
        """A later call opens the file again."""
        database, self._database = self._database, None
        if database:
            await in_thread(database.close)

    async def _change(self, key: str, action: Callable[[RecordStore], list[Change]]) -> bool:
        def change(store: RecordStore) -> tuple[bool, list[Change]]:
            changes = action(store)
            return bool(changes), changes

        return await self._use([key], change)

    async def _remove(
        self, keys: Sequence[str], action: Callable[[RecordStore, Sequence[str]], Removal]
    ) -> dict[str, list[str]]:
        if isinstance(keys, str):
            raise TypeError(f"Expected a list of keys. Write [{keys!r:.80}].")
        removal = await self._use(keys, lambda store: (done := action(store, keys), done.changes))
        return {"removed": removal.removed, "absent": removal.absent}

    async def _use(
        self,
        keys: Sequence[str],
        action: Callable[[RecordStore], tuple[_T, list[Change]]],
        *,
        writes: bool = True,
        without: str | None = BODY,
    ) -> _T:
        def run() -> _T:
            self._database = self._database or SharedDatabase(self._path)
            owners = RecordStore.owners_of(keys)
            with self._database.transaction(owners, writes=writes, without=without) as (records, batch):
                answer, changes = action(RecordStore(records))
                batch.add(changes)
            return answer

        try:
            return await in_thread(run)
        except FrozenError as error:
            raise RuntimeError(f"{self._path}: {error}") from None  # What NeMo Gym expects.
        except RetiredError as error:
            kind = getattr(self._protocols, "TokenCaptureRetiredError", RuntimeError)  # It came after 0.7.0.
            raise kind(f"{self._path}: {error}") from None
