"""The complete-record store: whole token records as NeMo Gym's model server writes them, and their hand-off.

A consumer freezes a rollout, stores the snapshot on its side, and then drops it. The drop succeeds only if nothing
has changed since the freeze, so a late sign of trouble is never lost with the data.
"""

from collections.abc import Mapping
from typing import Any

from attrs import define, field, frozen

from gym_core import strict_json
from gym_core.capture.call import Call
from gym_core.capture.fenced import Fenced
from gym_core.errors import FrozenError, InputError, RetiredError
from gym_core.identity import EpisodeId
from gym_core.rollout.records import Change, Put
from gym_core.strict_json import JsonObject

_HEAD, _ENTRY, _INTENT = "head", "entry/", "intent/"
_TOKEN_FIELDS = {"prompt_token_ids": "prompt", "generation_token_ids": "generated", "generation_log_probs": "logprobs"}


@frozen
class Snapshot:
    key: str
    entries: tuple[JsonObject, ...]
    incomplete: bool
    """It was marked so, or a call began and left no entry."""
    snapshot_id: str
    version: int


@define
class _Rollout:
    entries: dict[str, tuple[int, bytes]] = field(factory=dict)
    """By call id: the version that wrote it, and the entry."""
    intents: set[str] = field(factory=set)
    version: int = 0
    marked: bool = False
    snapshot_id: str | None = None


class RecordStore(Fenced[_Rollout]):
    _OWNER = "records/"

    def begin_call(self, key: str, call_id: str) -> list[Change]:
        """Note a call before it is made, so that a crash during it shows."""
        episode, rollout = self._open_unfrozen(key)
        if call_id in rollout.intents:
            return []
        rollout.intents.add(call_id)
        return self._changed(episode, rollout, (_INTENT + call_id, b""))

    def put(self, key: str, entry: Mapping[str, Any]) -> list[Change]:
        """Store an entry with `model_call_id` and the three token arrays. Its other fields are kept as they are."""
        episode, rollout = self._open_unfrozen(key)
        if missing := {"model_call_id", *_TOKEN_FIELDS} - entry.keys():
            raise InputError(f"The entry lacks {', '.join(sorted(missing))}.")
        call = Call(entry["model_call_id"], **{ours: entry[theirs] for theirs, ours in _TOKEN_FIELDS.items()})
        rest = {name: value for name, value in entry.items() if name not in _TOKEN_FIELDS}
        body = strict_json.with_attachment(strict_json.dumps(rest, sort_keys=True), call.pack())
        if call.id in rollout.entries:
            if rollout.entries[call.id][1] != body:
                raise InputError(f"Call {call.id!r} was already stored with other content. Give each call its own id.")
            return []
        rollout.entries[call.id] = rollout.version, body
        return self._changed(episode, rollout, (f"{_ENTRY}{rollout.version}/{call.id}", body))

    def mark_incomplete(self, key: str) -> list[Change]:
        """Say that some call's tokens are missing. It works after a freeze too, and spoils that snapshot's drop."""
        episode, rollout = self._open(key)
        rollout.marked = True
        return self._changed(episode, rollout)

    def freeze(self, key: str, snapshot_id: str) -> tuple[Snapshot, list[Change]]:
        """Refuse further calls, and return what there is. `snapshot_id` is a new, unique id; the first one stays."""
        episode, rollout = self._open(key)
        changes = []
        if rollout.snapshot_id is None:
            rollout.snapshot_id = snapshot_id
            changes = self._changed(episode, rollout)
        entries = tuple(_entry_from(body) for _, body in sorted(rollout.entries.values()))
        incomplete = rollout.marked or not rollout.intents <= rollout.entries.keys()
        return Snapshot(key, entries, incomplete, rollout.snapshot_id, rollout.version), changes

    def drop(self, key: str, *, snapshot_id: str, version: int) -> list[Change]:
        """Retire the key if it still is that snapshot. No changes come back if it is not."""
        try:
            _, rollout = self._open(key)
        except RetiredError:
            return []
        matches = rollout.snapshot_id is not None and (rollout.snapshot_id, rollout.version) == (snapshot_id, version)
        return self.retire([key]).changes if matches else []

    def _open_unfrozen(self, key: str) -> tuple[EpisodeId, _Rollout]:
        episode, rollout = self._open(key)
        if rollout.snapshot_id is not None:
            raise FrozenError(f"{key} is frozen, so it takes no more calls. Use a later attempt.")
        return episode, rollout

    def _changed(self, episode: EpisodeId, rollout: _Rollout, *slots: tuple[str, bytes]) -> list[Change]:
        rollout.version += 1
        head = {"version": rollout.version, "marked": rollout.marked, "snapshot_id": rollout.snapshot_id}
        owner = self._keep(episode, rollout)
        return [Put(owner, slot, body) for slot, body in (*slots, (_HEAD, strict_json.dumps(head)))]

    def _load(self, slots: dict[str, bytes]) -> _Rollout:
        rollout = _Rollout(**strict_json.loads(slots.get(_HEAD, b"{}")))
        for slot, body in slots.items():
            if slot.startswith(_INTENT):
                rollout.intents.add(slot.removeprefix(_INTENT))
            elif slot.startswith(_ENTRY):
                _, version, call_id = slot.split("/", 2)
                rollout.entries[call_id] = int(version), body
        return rollout


def _entry_from(body: bytes) -> JsonObject:
    text, packed = strict_json.split_attachment(body)
    [call] = Call.unpack(packed)
    entry: JsonObject = strict_json.loads(text, any_depth=True)
    return entry | {theirs: getattr(call, ours).tolist() for theirs, ours in _TOKEN_FIELDS.items()}
