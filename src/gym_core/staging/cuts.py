"""Asking a worker to stage the prefixes of its running generations, and reading its answer."""

from collections.abc import Iterable
from typing import Annotated, Any, Literal

from attrs import define
from pydantic import Field

from gym_core.checkpoint.data_plane import json_digest
from gym_core.errors import InputError
from gym_core.identity import EpisodeId
from gym_core.staging.lineage import Items
from gym_core.staging.records import SCHEMA, Count, Digest, Name, Wire, read
from gym_core.strict_json import JsonObject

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
