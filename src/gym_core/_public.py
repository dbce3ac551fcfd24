"""The public names of `gym_core`."""

from gym_core.capture.call import Call, Span
from gym_core.capture.ledger import CaptureLedger
from gym_core.capture.rows import TrainingRow
from gym_core.checkpoint.activations import Activations
from gym_core.checkpoint.controller import ControlCall, Controller, PrepareResult, RestoreResult
from gym_core.checkpoint.declarations import StepType
from gym_core.checkpoint.errors import (
    ActivationOutOfOrderError,
    AdmissionClosedError,
    ConflictError,
    CoordinatorUnavailableError,
    DeadlineExceededError,
    ExportFailedError,
    InvalidPhaseError,
    InvalidRolloutIdError,
    InvalidStateError,
    NotAParticipantError,
    RestartInScopeError,
    RestoredClaimSettlingError,
    RestoreRecoveryPendingError,
    RetireIncompleteError,
    RollbackIncompleteError,
    RolloutIdRequiredError,
    SessionLostError,
    StaleCheckpointError,
    UnauthorizedError,
    WorkerLostError,
)
from gym_core.checkpoint.exchange import Exchange
from gym_core.checkpoint.gate import Entry, Request, legacy_run
from gym_core.checkpoint.hooks import Hooks
from gym_core.checkpoint.marks import RetiredAttempts
from gym_core.checkpoint.participant import Participant
from gym_core.checkpoint.root import Checkpoint
from gym_core.checkpoint.settings import ModelCheckpointConfig, TrainerSettings
from gym_core.checkpoint.wire import Caller, resources_verify_step_type
from gym_core.conversation import Conversation
from gym_core.errors import (
    CheckpointError,
    DeclarationError,
    EngineError,
    FrozenError,
    GymError,
    InputError,
    MismatchError,
    OutageError,
    RetiredError,
    RunChangedError,
    SetupError,
    StaleAttemptError,
    StorageError,
    UnavailableError,
)
from gym_core.fences import FenceStore
from gym_core.identity import EpisodeId
from gym_core.manifest.faults import ManifestError
from gym_core.manifest.model import Manifest
from gym_core.model_call import ModelReply, ModelRequest, Response
from gym_core.records import Delete, Put
from gym_core.rollout.outcome import Failure, FailureKind, Group, Outcome
from gym_core.staging.record_store import RecordStore

__all__ = [
    "ActivationOutOfOrderError",
    "Activations",
    "AdmissionClosedError",
    "Call",
    "Caller",
    "CaptureLedger",
    "Checkpoint",
    "CheckpointError",
    "ConflictError",
    "ControlCall",
    "Controller",
    "Conversation",
    "CoordinatorUnavailableError",
    "DeadlineExceededError",
    "DeclarationError",
    "Delete",
    "EngineError",
    "Entry",
    "EpisodeId",
    "Exchange",
    "ExportFailedError",
    "Failure",
    "FailureKind",
    "FenceStore",
    "FrozenError",
    "Group",
    "GymError",
    "Hooks",
    "InputError",
    "InvalidPhaseError",
    "InvalidRolloutIdError",
    "InvalidStateError",
    "Manifest",
    "ManifestError",
    "MismatchError",
    "ModelCheckpointConfig",
    "ModelReply",
    "ModelRequest",
    "NotAParticipantError",
    "OutageError",
    "Outcome",
    "Participant",
    "PrepareResult",
    "Put",
    "RecordStore",
    "Request",
    "Response",
    "RestartInScopeError",
    "RestoreRecoveryPendingError",
    "RestoreResult",
    "RestoredClaimSettlingError",
    "RetireIncompleteError",
    "RetiredAttempts",
    "RetiredError",
    "RollbackIncompleteError",
    "RolloutIdRequiredError",
    "RunChangedError",
    "SessionLostError",
    "SetupError",
    "Span",
    "StaleAttemptError",
    "StaleCheckpointError",
    "StepType",
    "StorageError",
    "TrainerSettings",
    "TrainingRow",
    "UnauthorizedError",
    "UnavailableError",
    "WorkerLostError",
    "legacy_run",
    "resources_verify_step_type",
]
