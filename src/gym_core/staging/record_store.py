"""The complete-record store: whole token records as NeMo Gym's model server writes them, and their hand-off.

A consumer freezes a rollout, stores the snapshot on its side, and then drops it. The drop succeeds only if nothing
has changed since the freeze, so a late sign of trouble is never lost with the data.
"""

from collections.abc import Mapping
from typing import Any

from attrs import define, evolve, field, frozen

from gym_core import strict_json
from gym_core.capture.call import Call
from gym_core.capture.tree import CallTree
from gym_core.errors import FrozenError, InputError, RetiredError
from gym_core.fences import Fenced
from gym_core.identity import EpisodeId, sha256
from gym_core.records import Change, Put
from gym_core.staging.lineage import FINGERPRINT_VERSION, Ending, Items, Resolution, resolve
from gym_core.strict_json import JsonObject

BODY = "body/"
_HEAD, _ENTRY, _INTENT = "head", "entry/", "intent/"
_TOKEN_FIELDS = ("prompt_token_ids", "generation_token_ids", "generation_log_probs")
_ENDING_FIELDS = ("continuation_fingerprint", "continuation_context_len", "continuation_context_digest")


@frozen
class FrozenRollout:
    key: str
    entries: tuple[JsonObject, ...]
    incomplete: bool
    """It was marked so, or a call began and left no entry."""
    snapshot_id: str
    version: int


@define
class _Rollout:
    entries: dict[str, JsonObject] = field(factory=dict)
    """By call id, in the order of writing: the fields that a lookup needs, and a digest of the rest."""
    bodies: dict[str, bytes] = field(factory=dict)
    """The rest, without the tokens. MoE routes make it far larger than they are, so only a freeze reads it."""
    tree: CallTree = field(factory=CallTree)
    intents: set[str] = field(factory=set)
    version: int = 0
    marked: bool = False
    snapshot_id: str | None = None

    def whole(self, call_id: str) -> JsonObject:
        entry: JsonObject = strict_json.loads(self.bodies[call_id], any_depth=True)
        call = self.tree.calls[call_id]
        inherited = self.tree.tokens(None if entry.get("prompt_is_delta") else call.parent)
        arrays = ((inherited + call.prompt).tolist(), call.generated.tolist(), call.logprobs.tolist())
        return entry | dict(zip(_TOKEN_FIELDS, arrays, strict=True))


class RecordStore(Fenced[_Rollout]):
    """Whole token records by capture key, as NeMo Gym's model server writes them."""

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
        rest = strict_json.dumps({name: entry[name] for name in entry if name not in _TOKEN_FIELDS}, sort_keys=True)
        call = _call_of(entry, rollout.tree)
        whole = sha256(
            rest, *(strict_json.dumps(list(entry[name])) for name in _TOKEN_FIELDS[:2]), call.logprobs.tobytes()
        )
        if call.id in rollout.entries:
            if rollout.entries[call.id]["content"] != whole:
                raise InputError(f"Call {call.id!r} was already stored with other content. Give each call its own id.")
            return []
        rollout.tree.add(call)
        looked_up = (*_ENDING_FIELDS, "digest", "fingerprint_version")
        index = {name: entry[name] for name in looked_up if name in entry} | {"content": whole}
        rollout.entries[call.id] = index
        rollout.bodies[call.id] = rest
        indexed = strict_json.with_attachment(strict_json.dumps(index), call.pack())
        return self._changed(episode, rollout, (f"{_ENTRY}{rollout.version}", indexed), (BODY + call.id, rest))

    def resolve(self, key: str, request_items: Items) -> tuple[Resolution, list[int]]:
        """The entry that a request continues, by the entries' `continuation_` fields, and all the ids to its end."""
        _, rollout = self._open(key)
        endings = (
            Ending._make((call_id, *(entry[name] for name in _ENDING_FIELDS), entry.get("digest") or call_id))
            for call_id, entry in rollout.entries.items()
            if entry.keys() >= set(_ENDING_FIELDS) and entry.get("fingerprint_version") in (None, FINGERPRINT_VERSION)
        )
        resolution = resolve(endings, request_items)
        return resolution, rollout.tree.tokens(resolution.call_id).tolist()

    def mark_incomplete(self, key: str) -> list[Change]:
        """Say that some call's tokens are missing. After a freeze, it makes that snapshot's drop fail."""
        episode, rollout = self._open(key)
        rollout.marked = True
        return self._changed(episode, rollout)

    def freeze(self, key: str, snapshot_id: str) -> tuple[FrozenRollout, list[Change]]:
        """Refuse further calls, and return what there is. `snapshot_id` is a new, unique id; the first one stays."""
        episode, rollout = self._open(key)
        changes = []
        if rollout.snapshot_id is None:
            rollout.snapshot_id = snapshot_id
            changes = self._changed(episode, rollout)
        entries = tuple(map(rollout.whole, rollout.entries))
        incomplete = rollout.marked or not rollout.intents <= rollout.entries.keys()
        return FrozenRollout(key, entries, incomplete, rollout.snapshot_id, rollout.version), changes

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
        rollout.intents = {slot.removeprefix(_INTENT) for slot in slots if slot.startswith(_INTENT)}
        rollout.bodies = {slot.removeprefix(BODY): body for slot, body in slots.items() if slot.startswith(BODY)}
        for version in sorted(int(slot.removeprefix(_ENTRY)) for slot in slots if slot.startswith(_ENTRY)):
            text, packed = strict_json.split_attachment(slots[f"{_ENTRY}{version}"])
            [call] = Call.unpack(packed)
            rollout.tree.add(call)
            rollout.entries[call.id] = strict_json.loads(text, any_depth=True)
        return rollout


def _call_of(entry: Mapping[str, Any], tree: CallTree) -> Call:
    """Only what the entry adds to its parent's tokens, where its prompt begins with those."""
    call = Call(entry["model_call_id"], None, *map(entry.__getitem__, _TOKEN_FIELDS))
    parent = entry.get("parent_call_id")
    if entry.get("prompt_is_delta"):
        return evolve(call, parent=parent)
    if parent in tree.calls and call.prompt[: len(inherited := tree.tokens(parent))] == inherited:
        return evolve(call, parent=parent, prompt=call.prompt[len(inherited) :])
    return call
