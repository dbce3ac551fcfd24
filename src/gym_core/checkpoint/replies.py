"""Replies of the control routes. They are read leniently, since each side may add keys."""

from typing import Any

from pydantic import BaseModel, ConfigDict, create_model

from gym_core.checkpoint.declarations import CheckpointMode, Kind, StepType
from gym_core.checkpoint.messages import CaptureKey, Name
from gym_core.checkpoint.phases import Phase

EXTENSION = "gym-core/1"
"""In a status's `features`: the participant serves the routes under `gym-core/`."""


class Lenient(BaseModel):
    model_config = ConfigDict(extra="allow", frozen=True, defer_build=True)


class Straggler(Lenient):
    """An attempt whose `wait` step outlasted the deadline."""

    key: CaptureKey
    instance: str
    step: str
    age_seconds: float
    has_recovery_point: bool
    """Whether this participant can save it as it was before the step."""

    def __str__(self) -> str:
        return f"{self.key} had spent {self.age_seconds:.1f} s in {self.step!r} on {self.instance}"


class Report(Lenient):
    ready: bool
    blockers: list[str] = []
    blocker_count: int = 0
    counts: dict[str, int] = {}
    restarts: list[CaptureKey] = []
    stragglers: list[Straggler] = []


class Status(Lenient):
    kind: Kind
    mode: CheckpointMode
    instance: Name
    phase: Phase
    checkpoint_id: str | None = None
    lease_expires_at: float | None = None
    retired_rollouts: int = 0
    report: Report
    verify: StepType | None = None
    keeps_external_state: bool = False
    features: list[str] = []
    epoch: int = 0
    checkpoint_root: str | None = None
    stores_pauses: bool = False
    """Whether a model server comes back from a restart in the trainer's pause and version."""
    calls: list[Kind] = []
    """The kinds of participant that it calls."""


class PrepareReply(Lenient):
    phase: Phase
    report: Report
    episode_ids: list[CaptureKey] | None = None
    """All that the participant holds."""


class ParticipantManifest(Lenient):
    schema_version: int
    checkpoint_id: str
    kind: Kind
    instance: Name
    record_count: int
    records_file: str
    records_sha256: str


class CommitReply(Lenient):
    phase: Phase
    manifest: ParticipantManifest | None = None
    """Absent while the write is put off."""
    episode_ids: list[CaptureKey]
    failed: dict[CaptureKey, str] = {}


class RestoreReply(Lenient):
    phase: Phase
    source_checkpoint_id: str
    restored: list[CaptureKey]
    failed: dict[CaptureKey, str] = {}


class ErrorDetail(Lenient):
    code: str
    detail: Any


class ErrorReply(Lenient):
    error: ErrorDetail


REPLIES: dict[str, type[Lenient]] = {
    "status": Status,
    "prepare": PrepareReply,
    "renew": create_model("RenewReply", __base__=Lenient, lease_expires_at=float),
    "commit": CommitReply,
    "restore": RestoreReply,
    "resume": create_model("ResumeReply", __base__=Lenient, phase=Phase, idempotent=bool),
    "retire": create_model("RetireReply", __base__=Lenient, retired_count=int),
    "forget": create_model("ForgetReply", __base__=Lenient, forgotten_count=int),
    "release": create_model("ReleaseReply", __base__=Lenient, released=bool),
    "write": create_model("WriteReply", __base__=Lenient, manifest=ParticipantManifest),
    "reset": create_model("ResetReply", __base__=Lenient, epoch=int),
}
