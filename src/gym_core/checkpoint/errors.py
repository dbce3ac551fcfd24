"""The protocol's refusals: one class for each code, with its HTTP status."""

from gym_core.errors import CheckpointError


class StaleCheckpointError(CheckpointError):
    """The checkpoint id was resumed, and an id is used only once."""

    code, status = "checkpoint_stale", 409


class ConflictError(CheckpointError):
    """Another checkpoint is open, or a repeated call changed its directory or scope."""

    code, status = "checkpoint_conflict", 409


class InvalidPhaseError(CheckpointError):
    """The operation has no place in the participant's phase."""

    code, status = "checkpoint_invalid_phase", 409


class DeadlineExceededError(CheckpointError):
    """The operation's deadline has passed."""

    code, status = "checkpoint_deadline_exceeded", 409


class AdmissionClosedError(CheckpointError):
    """A new episode arrived while a checkpoint is open. Send it again after the resume."""

    code, status = "checkpoint_admission_closed", 409


class RetireIncompleteError(CheckpointError):
    """A marked attempt still has live state. Retire it again, then forget it."""

    code, status = "checkpoint_retire_incomplete", 409


class ExportFailedError(CheckpointError):
    """This checkpoint can never be committed. Resume, and use a new id."""

    code, status = "checkpoint_export_failed", 409


class RestartInScopeError(CheckpointError):
    """The commit's scope names an attempt that cannot be saved."""

    code, status = "checkpoint_restart_in_scope", 409


class ActivationOutOfOrderError(CheckpointError):
    """An activation's index is neither the last finished nor the next."""

    code, status = "checkpoint_activation_out_of_order", 409


class RolloutIdRequiredError(CheckpointError):
    """The request needs a `/ng-rollout/<key>` prefix."""

    code, status = "checkpoint_rollout_id_required", 400


class InvalidRolloutIdError(CheckpointError):
    """The request's prefix is not a capture key."""

    code, status = "checkpoint_invalid_rollout_id", 400


class UnauthorizedError(CheckpointError):
    """The control token is missing or wrong."""

    code, status = "checkpoint_unauthorized", 401


class InvalidStateError(CheckpointError):
    """A checkpoint's files cannot be written or read."""

    code, status = "checkpoint_invalid_state", 422


class CoordinatorUnavailableError(CheckpointError):
    """A worker cannot reach its server's coordinator."""

    code, status = "checkpoint_coordinator_unavailable", 503


class RestoreRecoveryPendingError(CheckpointError):
    """A failed restore is still being undone."""

    code, status = "checkpoint_restore_recovery_pending", 503


class WorkerLostError(CheckpointError):
    """A worker that the operation needs is dead or silent."""

    code, status = "checkpoint_worker_lost", 409


class RestoredClaimSettlingError(CheckpointError):
    """Another claim holds the restored record. Try again."""

    code, status = "checkpoint_restored_claim_settling", 503


class RollbackIncompleteError(CheckpointError):
    """A worker has not undone a failed restore. Resume again."""

    code, status = "checkpoint_rollback_incomplete", 503


class SessionLostError(CheckpointError):
    """The server does not hold the session, or holds an older state of it. This code is gym-core's own."""

    code, status = "session_lost", 409


class NotAParticipantError(CheckpointError):
    """The server has no control routes. This code is gym-core's own."""

    code, status = "checkpoint_not_a_participant", 404


class NoAnswerError(CheckpointError):
    """The server is down or has failed, so it neither did what was asked nor refused it."""


def error_for(code: str, detail: str) -> CheckpointError:
    """The error that a participant's refusal stands for. A code from a later revision gives the base class."""
    ours = (kind for kind in CheckpointError.__subclasses__() if kind.__module__.startswith("gym_core."))
    return {kind.code: kind for kind in ours if "code" in vars(kind)}.get(code, CheckpointError)(detail)
