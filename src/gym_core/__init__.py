"""The rules of gym-core, free of I/O: time, ids and stored bytes are arguments."""

from gym_core.capture.call import Call, Span
from gym_core.capture.ledger import CaptureLedger
from gym_core.capture.record_store import RecordStore
from gym_core.capture.rows import TrainingRow
from gym_core.checkpoint.declarations import StepType
from gym_core.conversation import Conversation
from gym_core.errors import (
    DeclarationError,
    EngineError,
    FrozenError,
    GymError,
    InputError,
    RetiredError,
    RunChangedError,
    SetupError,
    StaleAttemptError,
    StorageError,
)
from gym_core.fences import FenceStore
from gym_core.identity import EpisodeId
from gym_core.model_call import ModelReply, ModelRequest, Response
from gym_core.rollout.outcome import Failure, FailureKind, Group, Outcome
from gym_core.rollout.records import Delete, Put

__all__ = [
    "Call",
    "CaptureLedger",
    "Conversation",
    "DeclarationError",
    "Delete",
    "EngineError",
    "EpisodeId",
    "Failure",
    "FailureKind",
    "FenceStore",
    "FrozenError",
    "Group",
    "GymError",
    "InputError",
    "ModelReply",
    "ModelRequest",
    "Outcome",
    "Put",
    "RecordStore",
    "Response",
    "RetiredError",
    "RunChangedError",
    "SetupError",
    "Span",
    "StaleAttemptError",
    "StepType",
    "StorageError",
    "TrainingRow",
]
