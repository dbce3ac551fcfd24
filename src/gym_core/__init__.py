"""The rules of gym-core, free of I/O: time, ids and stored bytes are arguments."""

from gym_core.checkpoint.declarations import StepType
from gym_core.conversation import Conversation
from gym_core.errors import (
    DeclarationError,
    EngineError,
    GymError,
    InputError,
    RunChangedError,
    SetupError,
    StaleAttemptError,
    StorageError,
)
from gym_core.identity import EpisodeId
from gym_core.model_call import ModelReply, ModelRequest, Response
from gym_core.rollout.outcome import Failure, FailureKind, Group, Outcome

__all__ = [
    "Conversation",
    "DeclarationError",
    "EngineError",
    "EpisodeId",
    "Failure",
    "FailureKind",
    "Group",
    "GymError",
    "InputError",
    "ModelReply",
    "ModelRequest",
    "Outcome",
    "Response",
    "RunChangedError",
    "SetupError",
    "StaleAttemptError",
    "StepType",
    "StorageError",
]
