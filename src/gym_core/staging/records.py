"""The wire records of worker-staged capture.

Newer NeMo Gym versions add fields under the same schema version, and older ones refuse those. So unknown fields
are ignored on reading, and a newer field is written only where it has a value.
"""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, model_validator

from gym_core.checkpoint.messages import parsed
from gym_core.strict_json import JsonObject

SCHEMA = {"schema_version": 2}

UNRESOLVED_PARENT = "unresolved_parent"
CAPTURE_FAILED = "worker_capture_failed"
NO_COORDINATES = "worker_response_missing_commit_coordinates"
BAD_COORDINATES = "invalid_worker_commit_coordinates"
CALLS_LOST = "ledger_lacks_a_used_call"
"""gym-core's own: one of our agents went on from a reply that has no row."""
UNFINISHED = "request_finished_without_staged_coordinates"
"""The only failure that does not poison its rollout: the agent got no reply to go on from."""

Name = Annotated[str, Field(min_length=1)]
Count = Annotated[int, Field(ge=0, lt=2**64)]
Digest = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
Key = Annotated[Name, Field(validation_alias=AliasChoices("rollout_id", "capture_key"))]

_Record = TypeVar("_Record", bound=BaseModel)


class Wire(BaseModel):
    model_config = ConfigDict(strict=True, frozen=True, allow_inf_nan=False, defer_build=True)


class Versioned(Wire):
    schema_version: Literal[2] = 2
    digest_version: Literal[2] = 2
    extras_digest_version: Literal[1] = 1


class Placed(Versioned):
    """Where a call's tokens lie in their chain, and their digests."""

    model_call_id: Name
    parent_call_id: Name | None = None
    prev_len: Count
    delta_len: Count
    cum_len: Count
    weight_version: Count
    digest: Digest
    extras_digest: Digest
    chain_hash: Digest
    cumulative_hash: Digest

    @model_validator(mode="after")
    def _is_contiguous(self) -> Self:
        if not self.delta_len or self.cum_len != self.prev_len + self.delta_len:
            raise ValueError("delta_len must be above 0, and cum_len must be prev_len + delta_len")
        is_root = self.parent_call_id is None
        if is_root != (self.prev_len == 0) or getattr(self, "mode", mode_of(is_root)) != mode_of(is_root):
            raise ValueError("a call without a parent, and only such a call, has prev_len 0 and the mode text")
        return self


class Coordinates(Placed):
    """A worker's word that it has staged a call."""

    rollout_id: Key
    disposition: Literal["staged"] = "staged"
    staging_key: Name


class CallRecord(Placed):
    staging_key: Name
    mode: str
    response_id: Name
    admitted_at: float | None = None
    output_fingerprint: Digest | None = None
    continuation_fingerprint: Digest | None = None
    fingerprint_version: Count = 0
    capture_key: Name | None = Field(None, validation_alias=AliasChoices("capture_key", "source_capture_key"))
    """The key that it was staged under, if a restore has carried it to a later attempt."""
    agent_instance: Name | None = None
    agent_kind: Name | None = None

    def to_json(self, *left_out: str) -> JsonObject:
        unset = [name for name in ("capture_key", "agent_instance", "agent_kind") if getattr(self, name) is None]
        return self.model_dump(exclude={*left_out, *unset})


class StagedSnapshot(Placed):
    """A call as it lies in the trainer's store."""

    rollout_id: Key
    mode: str
    token_ids_delta: list[Count]
    token_mask_delta: list[float]
    generation_log_probs_delta: list[float]

    @model_validator(mode="after")
    def _is_aligned(self) -> Self:
        arrays = (self.token_ids_delta, self.token_mask_delta, self.generation_log_probs_delta)
        if any(len(each) != self.delta_len for each in arrays):
            raise ValueError("its ids, mask and logprobs must each have delta_len entries")
        if any(mask != 1 and (mask or logprob) for mask, logprob in zip(*arrays[1:], strict=True)):
            raise ValueError("a mask is 1, or it is 0 and so is the logprob")
        return self


class ManifestFailure(Wire):
    model_call_id: Name
    reason: Name


class RolloutManifest(Versioned):
    rollout_id: Key
    records: list[CallRecord]
    failures: list[ManifestFailure] = Field(default_factory=list)


class Receipt(Versioned):
    rollout_id: Key
    reward: float | None = None
    terminal_model_call_id: Name | None = None
    manifest: list[CallRecord]
    capture_poisoned: bool = False
    failure_reason: str | None = None
    terminal_selection: Literal["declared", "response_id", "content", "heuristic"] | None = None
    terminal_attribution_reason: str | None = None


def mode_of(is_root: bool) -> str:
    return "text" if is_root else "token_in"


def read(model: type[_Record], given: Any) -> _Record:
    """From JSON values, or from one of NeMo Gym's own models."""
    plain = given.model_dump() if isinstance(given, BaseModel) else given
    return parsed(model, dict(plain) if isinstance(plain, Mapping) else plain)
