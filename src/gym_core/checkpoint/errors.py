"""The protocol's refusals: one class for each code. The HTTP status is 409 where a class names no other."""

from gym_core.errors import CheckpointError


class StaleCheckpointError(CheckpointError):
    """The checkpoint id was resumed, and an id is used only once."""

    code = "checkpoint_stale"


class ConflictError(CheckpointError):
    """Another checkpoint is open, or a repeated call changed its directory or scope."""

    code = "checkpoint_conflict"


class InvalidPhaseError(CheckpointError):
    """The operation has no place in the participant's phase."""

    code = "checkpoint_invalid_phase"


class DeadlineExceededError(CheckpointError):
    """The operation's deadline has passed."""

    code = "checkpoint_deadline_exceeded"


class AdmissionClosedError(CheckpointError):
    """A new episode arrived while a checkpoint is open. Send it again after the resume."""

    code = "checkpoint_admission_closed"


class RetireIncompleteError(CheckpointError):
    """A marked attempt still has live state. Retire it again, then forget it."""

    code = "checkpoint_retire_incomplete"


class ExportFailedError(CheckpointError):
    """This checkpoint can never be committed. Resume, and use a new id."""

    code = "checkpoint_export_failed"


class RestartInScopeError(CheckpointError):
    """The commit's scope names an attempt that cannot be saved."""

    code = "checkpoint_restart_in_scope"


class ActivationOutOfOrderError(CheckpointError):
    """An activation's index is neither the last finished nor the next."""

    code = "checkpoint_activation_out_of_order"


class RolloutIdRequiredError(CheckpointError):
    """The request needs a `/ng-rollout/<key>` prefix."""

    code = "checkpoint_rollout_id_required"
    status = 400


class InvalidRolloutIdError(CheckpointError):
    """The request's prefix is not a capture key."""

    code = "checkpoint_invalid_rollout_id"
    status = 400


class UnauthorizedError(CheckpointError):
    """The control token is missing or wrong."""

    code = "checkpoint_unauthorized"
    status = 401


class InvalidStateError(CheckpointError):
    """A checkpoint's files cannot be written or read."""

    code = "checkpoint_invalid_state"
    status = 422


class CoordinatorUnavailableError(CheckpointError):
    """A worker cannot reach its server's coordinator."""

    code = "checkpoint_coordinator_unavailable"
    status = 503


class RestoreRecoveryPendingError(CheckpointError):
    """A failed restore is still being undone."""

    code = "checkpoint_restore_recovery_pending"
    status = 503


class WorkerLostError(CheckpointError):
    """A worker that the operation needs is dead or silent."""

    code = "checkpoint_worker_lost"


class RestoredClaimSettlingError(CheckpointError):
    """Another claim holds the restored record. Try again."""

    code = "checkpoint_restored_claim_settling"
    status = 503


class RollbackIncompleteError(CheckpointError):
    """A worker has not undone a failed restore. Resume again."""

    code = "checkpoint_rollback_incomplete"
    status = 503


class SessionLostError(CheckpointError):
    """The server does not hold the session, or holds an older state of it. This code is gym-core's own."""

    code = "session_lost"


class NotAParticipantError(CheckpointError):
    """The server has no control routes. This code is gym-core's own."""

    code = "checkpoint_not_a_participant"
    status = 404


class NoAnswerError(CheckpointError):
    """The server is down or has failed, so it neither did what was asked nor refused it."""


def error_for(code: str, detail: str) -> CheckpointError:
    """The error that a participant's refusal stands for. A code from a later revision gives the base class."""
    ours = (kind for kind in CheckpointError.__subclasses__() if kind.__module__.startswith("gym_core."))
    return {kind.code: kind for kind in ours if "code" in vars(kind)}.get(code, CheckpointError)(detail)
