"""One rollout's ledger when inference workers keep the tokens: a row for each call, which says where they are.

A call takes three steps. `begin` finds its parent among the rows and makes the admission that the worker is sent. The
worker stages the tokens and answers with their coordinates. `deliver` checks those and adds the row, before the reply
leaves. A call that goes wrong, or that ends in `abandon`, adds a failure row instead.

At a checkpoint, a worker is asked to stage the prefixes of its running generations. Those are the *cuts*.

Rows are only appended. The trainer reads them as the `manifest`, and builds a receipt from that (`receipts.py`).
"""

from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal

from attrs import define
from pydantic import Field

from gym_core import strict_json
from gym_core.capture.draft import cut_regenerate_reason
from gym_core.checkpoint.data_plane import json_digest
from gym_core.checkpoint.segments import kind_of_agent
from gym_core.errors import InputError, RetiredError
from gym_core.identity import EpisodeId, check_not_replaced
from gym_core.records import Change, Delete, Put
from gym_core.rollout.journal import owner_of
from gym_core.staging import lineage, records
from gym_core.staging.lineage import Ending, Items
from gym_core.staging.records import SCHEMA, CallRecord, Coordinates, Count, Digest, Name, Placed, Versioned, Wire, read
from gym_core.strict_json import JsonObject

_KEY_ATTEMPT, _ROW, _CUT, _CLOSED = "key_attempt", "row/", "cut", "closed"
_SOURCE = "source_capture_key"
CUT_PATH = "/ng-control/v1/generation-cut"


@define(eq=False)
class StagedCall:
    """A call from its admission until it is delivered."""

    episode: EpisodeId
    id: str
    admitted_at: float
    request: Items
    request_digest: str
    is_continuable: bool
    agent_instance: str | None = None
    admission: JsonObject | None = None
    """What the worker is sent as `ng_capture`. None if the call's parent is unknown."""

    @property
    def ticket(self) -> JsonObject:
        named = {"rollout_id": self.episode.rollout_id, "attempt": self.episode.attempt, "model_call_id": self.id}
        return {"ticket_id": self.id, **named, "admitted_at": self.admitted_at}


class _Prefix(Wire):
    staging_keys: Annotated[list[Name], Field(min_length=1)]
    prefix_token_count: Count
    prefix_digest: Digest
    effective_output_limit: Annotated[int, Field(ge=1)]
    terminal_finish_reason: Literal["stop", "length"] | None = None
    terminal_stop_reason: str | int | None = None


class _Continuation(_Prefix):
    schema_version: Literal[2]
    source_capture_key: Name
    source_model_call_id: Name


class Cut(Wire):
    """As a checkpoint's record holds it."""

    model_call_id: Name
    request_digest: Digest
    continuation: _Continuation


class _CutReply(Wire):
    checkpoint_id: str
    inventory_digest: str
    prefixes: list[dict[str, Any]]


def inventory_of(checkpoint_id: str, server_name: str, calls: Iterable[StagedCall]) -> JsonObject:
    tickets = [call.ticket for call in sorted(calls, key=lambda call: call.id)]
    inventory = {"checkpoint_id": checkpoint_id, "server_name": server_name, "active_prefixes": tickets}
    return inventory | {"inventory_digest": json_digest(inventory)}


def cuts_in(answer: Any, inventory: JsonObject, calls: Iterable[StagedCall]) -> dict[StagedCall, Cut]:
    """The cuts that the worker has made durable. An answer with any fault is refused whole."""
    said, calls = read(_CutReply, answer), list(calls)
    if (said.checkpoint_id, said.inventory_digest) != (inventory["checkpoint_id"], inventory["inventory_digest"]):
        raise InputError("It answers another request.")
    acks = {str(ack.get("ticket_id")): ack for ack in said.prefixes}
    if len(said.prefixes) != len(calls) or not all(
        call.ticket.items() <= acks.get(call.id, {}).items() for call in calls
    ):
        raise InputError("It does not answer each ticket exactly once.")
    return {call: _cut(call, acks[call.id]) for call in calls if acks[call.id].get("disposition") == "durable_prefix"}


def _cut(call: StagedCall, ack: JsonObject) -> Cut:
    source = {"source_capture_key": call.episode.capture_key, "source_model_call_id": call.id}
    continuation = SCHEMA | source | read(_Prefix, ack).model_dump()
    return read(Cut, {"model_call_id": call.id, "request_digest": call.request_digest, "continuation": continuation})


class _Row(CallRecord):
    """With what it takes to find the call as a parent."""

    context_len: Count
    context_digest: Digest


class _FailureRow(Wire):
    model_call_id: Name
    failure_reason: Name


class StagedLedger:
    """It holds the latest attempt only. A later one starts empty, unless a restore has carried the rows over."""

    def __init__(self, rollout_id: str, stored: Mapping[str, bytes]) -> None:
        self.rollout_id = rollout_id
        self.is_served = False
        self._owner = owner_of(rollout_id)
        self._cut: Cut | None
        """A restored one that no delivered call has continued."""
        self._continuing: StagedCall | None
        self._load(stored)

    def admit(self, episode: EpisodeId) -> list[Change]:
        check_not_replaced(episode, self.key_attempt, RetiredError)
        self.is_served = True
        if episode.attempt == self.key_attempt:
            return []
        attempt = str(episode.attempt).encode()
        self._load({_KEY_ATTEMPT: attempt})
        return [Delete(self._owner), Put(self._owner, _KEY_ATTEMPT, attempt)]

    def close_admission(self, episode: EpisodeId, running: Iterable[StagedCall]) -> list[Change]:
        """The attempt keeps its rows, and gets no more. Running calls are listed, since a worker may yet stage them."""
        changes = self.admit(episode)
        for call in running:
            changes += self.abandon(call)
        self._is_closed = True
        return [*changes, Put(self._owner, _CLOSED, b"1")]

    def begin(
        self,
        episode: EpisodeId,
        call_id: str,
        now: float,
        request: Items,
        params: JsonObject,
        agent_instance: str | None = None,
    ) -> StagedCall:
        if self._is_closed:
            raise RetiredError(f"The trainer has closed {episode.capture_key} to new calls. Use a later attempt.")
        is_continuable, request_digest = cut_regenerate_reason(params) is None, lineage.context_digest(request)
        call = StagedCall(episode, call_id, now, request, request_digest, is_continuable, agent_instance)
        own = [row for row in self._staged.values() if row.agent_instance == agent_instance]
        resolution = lineage.resolve(map(_ending_of, own), request)
        if resolution.status == "unresolved" and own:  # Before any call, assistant turns are examples.
            return call
        parent = self._staged.get(resolution.call_id or "")
        call.admission = SCHEMA | {
            "rollout_id": episode.capture_key,
            "model_call_id": call_id,
            "parent_call_id": resolution.call_id,
            "prev_len": parent.cum_len if parent else 0,
            "mode": records.mode_of(parent is None),
            "required_prefix_token_ids": [],
            "staging_chain": self._chain_of(parent),
            "parent_chain_hash": parent and parent.chain_hash,
        }
        if self._cut and not self._continuing and is_continuable and self._cut.request_digest == call.request_digest:
            self._continuing = call
            call.admission["generation_cut"] = self._cut.continuation.model_dump()
        return call

    def deliver(self, call: StagedCall, coordinates: Any, response_id: str, output: Items) -> list[Change]:
        """The call's reply is about to leave. `coordinates` is what the worker gave as `ng_commit_coords`."""
        if not self._holds(call):
            raise RetiredError(f"{call.episode.capture_key} was retired during the call. Use a later attempt.")
        changes: list[Change] = [self._add(_row_for(call, coordinates, response_id, output))]
        if self._continuing is call:
            self._cut = self._continuing = None
            changes.append(Delete(self._owner, _CUT))
        return changes

    def abandon(self, call: StagedCall) -> list[Change]:
        """The call has ended with no reply. A retry may take its cut."""
        if self._continuing is call:
            self._continuing = None
        if not self._holds(call):
            return []
        return [self._add(_FailureRow(model_call_id=call.id, failure_reason=records.UNFINISHED))]

    def settle(self, response_ids: Iterable[str]) -> list[Change]:
        """A loop has ended, and used these replies. Without one of them, sampled turns would pass for prompt."""
        missing = sorted(set(response_ids) - {row.response_id for row in self._staged.values()})
        return [self._add(_FailureRow(model_call_id=each, failure_reason=records.CALLS_LOST)) for each in missing[:1]]

    def manifest(self, episode: EpisodeId) -> JsonObject:
        check_not_replaced(episode, self.key_attempt, RetiredError)
        rows = self._rows if episode.attempt == self.key_attempt else []
        index = _Row.model_fields.keys() - CallRecord.model_fields.keys()
        return SCHEMA | {
            "rollout_id": episode.capture_key,
            "records": [row.to_json(*index) for row in rows if isinstance(row, _Row)],
            "failures": [
                SCHEMA | {"model_call_id": row.model_call_id, "reason": row.failure_reason}
                for row in rows
                if isinstance(row, _FailureRow)
            ],
        }

    def exported(self, episode: EpisodeId, cuts: Mapping[StagedCall, Cut]) -> JsonObject | None:
        """A checkpoint's record, in NeMo Gym's row format. It has the cut of the latest call, or the restored one."""
        latest = max(filter(self._holds, cuts), key=lambda call: call.admitted_at, default=None)
        cut = cuts[latest] if latest else self._cut
        if episode.attempt != self.key_attempt or not (self._rows or cut):
            return None
        return {"rows": list(map(self._on_the_wire, self._rows)), "generation_cuts": [cut.model_dump()] if cut else []}

    @staticmethod
    def carried_over(record: JsonObject, episode: EpisodeId) -> dict[str, bytes]:
        """What to store so that `episode` goes on from the record of the attempt before it."""
        source = EpisodeId(episode.rollout_id, episode.attempt - 1).capture_key
        stored = {_KEY_ATTEMPT: str(episode.attempt).encode()}
        known: set[str | None] = {None}
        for number, given in enumerate(record["rows"]):
            if not (isinstance(given, dict) and "model_call_id" in given):
                raise InputError("It was saved without external staging. Restore it to a server of that kind.")
            row = _row_from({_SOURCE: source} | given | {"digest": given.get("staging_digest")})
            if isinstance(row, _Row):
                if row.parent_call_id not in known or row.model_call_id in known:
                    raise InputError(f"Its call {row.model_call_id} is listed twice, or before its parent.")
                known.add(row.model_call_id)
            stored[f"{_ROW}{number}"] = row.model_dump_json().encode()
        cuts = record["generation_cuts"]
        return stored | ({_CUT: read(Cut, cuts[-1]).model_dump_json().encode()} if cuts else {})

    def remove(self, episode: EpisodeId) -> list[Change]:
        """Discard everything, unless a later attempt than `episode` has taken it over."""
        if self.key_attempt is None or self.key_attempt > episode.attempt:
            return []
        self.close()
        return [Delete(self._owner)]

    def close(self) -> None:
        """Calls that are still running can add nothing."""
        self.is_served = False
        self._load({})

    def _load(self, stored: Mapping[str, bytes]) -> None:
        self.key_attempt = int(stored[_KEY_ATTEMPT]) if _KEY_ATTEMPT in stored else None
        count = sum(slot.startswith(_ROW) for slot in stored)
        self._rows = [_row_from(strict_json.loads(stored[f"{_ROW}{number}"])) for number in range(count)]
        self._staged = {row.model_call_id: row for row in self._rows if isinstance(row, _Row)}
        self._cut = read(Cut, strict_json.loads(stored[_CUT])) if _CUT in stored else None
        self._continuing = None
        self._is_closed = _CLOSED in stored

    def _add(self, row: _Row | _FailureRow) -> Put:
        self._rows.append(row)
        if isinstance(row, _Row):
            self._staged[row.model_call_id] = row
        return Put(self._owner, f"{_ROW}{len(self._rows) - 1}", row.model_dump_json().encode())

    def _holds(self, call: StagedCall) -> bool:
        parent = call.admission and call.admission["parent_call_id"]
        is_open = call.episode.attempt == self.key_attempt and not self._is_closed
        return is_open and (parent is None or parent in self._staged)

    def _chain_of(self, row: _Row | None) -> list[str]:
        keys = []
        while row:
            keys.append(row.staging_key)
            row = self._staged.get(row.parent_call_id or "")
        return keys[::-1]

    def _on_the_wire(self, row: _Row | _FailureRow) -> JsonObject:
        if isinstance(row, _FailureRow):
            return row.model_dump()
        return row.to_json(*Versioned.model_fields, "capture_key") | {
            "staging_digest": row.digest,
            "digest": row.cumulative_hash,
            "fingerprint": row.continuation_fingerprint or "",
            "staging_chain": self._chain_of(row),
            **({_SOURCE: row.capture_key} if row.capture_key else {}),
        }


def _row_for(call: StagedCall, coordinates: Any, response_id: str, output: Items) -> _Row | _FailureRow:
    def failure(reason: str) -> _FailureRow:
        return _FailureRow(model_call_id=call.id, failure_reason=reason)

    if call.admission is None:
        return failure(records.UNRESOLVED_PARENT)
    if coordinates is None:
        return failure(records.NO_COORDINATES)
    if isinstance(coordinates, dict) and coordinates.get("disposition") == "capture_failed":
        return failure(records.CAPTURE_FAILED)
    try:
        staged = read(Coordinates, coordinates)
    except InputError:
        return failure(records.BAD_COORDINATES)
    agreed = ("rollout_id", "model_call_id", "parent_call_id", "prev_len")
    if any(getattr(staged, name) != call.admission[name] for name in agreed):
        return failure(records.BAD_COORDINATES)
    return _Row(
        **staged.model_dump(include={*Placed.model_fields, "staging_key"}),
        mode=call.admission["mode"],
        response_id=response_id,
        admitted_at=call.admitted_at,
        agent_instance=call.agent_instance,
        agent_kind=kind_of_agent(call.agent_instance),
        output_fingerprint=lineage.fingerprint(output) or None,
        continuation_fingerprint=lineage.fingerprint([*call.request, *output]) or None,
        fingerprint_version=lineage.FINGERPRINT_VERSION,
        context_len=len(call.request),
        context_digest=call.request_digest,
    )


def _row_from(given: JsonObject) -> _Row | _FailureRow:
    return read(_FailureRow, given) if given.get("failure_reason") else read(_Row, given)


def _ending_of(row: _Row) -> Ending:
    # After a reply in which the model said nothing, the same request again is a retry and not its continuation.
    is_findable = row.fingerprint_version == lineage.FINGERPRINT_VERSION and row.output_fingerprint
    fingerprint = row.continuation_fingerprint if is_findable else None
    return Ending(row.model_call_id, fingerprint or "", row.context_len, row.context_digest, row.cumulative_hash)
