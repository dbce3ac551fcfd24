"""Every error that gym-core raises on purpose. Each message names the cause and the remedy."""

import difflib
from collections.abc import Iterable
from typing import ClassVar


class GymError(Exception):
    """Base class. `code` is stable; the message is for people."""

    code: ClassVar[str] = "error"


class InputError(GymError, ValueError):
    """A row, id or argument was refused before anything ran."""

    code = "invalid_input"


class DeclarationError(GymError, TypeError):
    """A `Resources` or `Agent` class is declared wrongly."""

    code = "invalid_declaration"


class SetupError(GymError):
    """No rollout can succeed as things are set up: a wrong URL, key or model name, or a missing package."""

    code = "bad_setup"


class MismatchError(SetupError):
    """A component lacks what another needs, or differs from its workload's lock."""

    code = "mismatch"


class RunChangedError(GymError):
    """The journal was written under other settings."""

    code = "run_changed"


class StorageError(GymError):
    """The journal or an output cannot be read or written."""

    code = "storage_failed"


class CheckpointError(GymError):
    """A refusal in the checkpoint protocol. `status` is its HTTP status."""

    code = "checkpoint_error"
    status: ClassVar[int] = 409


class StaleAttemptError(CheckpointError):
    """The attempt has ended or was replaced, so it can change nothing."""

    code = "checkpoint_stale_attempt"


class RetiredError(StaleAttemptError):
    """The capture key is behind a fence, and its data is gone."""


class FrozenError(GymError):
    """The rollout's records were frozen for hand-off."""

    code = "capture_frozen"


class EngineError(GymError):
    """An engine could not answer one call. The rollout is retried from its recovery point if `retryable`."""

    code = "engine_failed"

    def __init__(self, message: str, *, retryable: bool = True) -> None:
        super().__init__(message)
        self.retryable = retryable


class UnavailableError(EngineError):
    """The engine is down or rate-limiting. The call waits and is made again, at no cost in attempts."""

    code = "engine_unavailable"

    def __init__(self, message: str, *, retry_after: float = 0.0) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class ServerFaultError(EngineError):
    """An engine's server broke down on a call. The cause may be this one request, or an outage."""


class GatewayError(ServerFaultError):
    """A proxy got no reply from the engine behind it."""


class BudgetError(GymError):
    """A run has used the tokens that it was allowed. It can be continued with more."""

    code = "budget"


class OutageError(SetupError):
    """A model, a judge or a server stayed away for longer than the run waits. No task is lost."""

    code = "outage"


def closest(word: str, choices: Iterable[str], *, cutoff: float = 0.7) -> str | None:
    """The choice that `word` most likely misspells, ignoring case and outer spaces."""
    by_folded = {choice.strip().casefold(): choice for choice in choices}
    matches = difflib.get_close_matches(word.strip().casefold(), by_folded, n=1, cutoff=cutoff)
    return by_folded[matches[0]] if matches else None


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence to append to an error, or nothing."""
    match = closest(word, choices)
    return f" Did you mean {match!r}?" if match else ""
