"""What a runner is given, and what it asks of the process that owns its journal."""

from collections.abc import Awaitable, Iterable, Mapping
from typing import Protocol

from attrs import frozen

from gym_adapters.storage.store import Commit
from gym_core import Caller, StepType
from gym_core.rollout.records import Change
from gym_core.strict_json import JsonObject


@frozen
class Grant:
    """A resources session that someone else has seeded, and will score."""

    url: str | None
    cookies: dict[str, str]
    headers: dict[str, str]
    is_untouched: bool
    """Whether this activation has yet to act on the session, so that it may begin from the top."""


@frozen(kw_only=True)
class Job:
    rollout_id: str
    row: JsonObject
    records: Mapping[str, bytes]
    run_id: str
    submission: int = 0
    journal_owner: str = ""
    caller: Caller
    """How servers know it. It stays the same when the runner tries again."""
    continues: str | None = None
    """The checkpoint from which the servers were just restored for it."""
    grant: Grant | None = None


class Owner(Protocol):
    def write(self, changes: Iterable[Change]) -> Commit: ...

    def begin_step(self, ticket: int, name: str, step_type: StepType) -> Awaitable[None]:
        """Parks while a checkpoint is open."""

    def end_step(self, ticket: int) -> object: ...

    def wait_until_open(self) -> Awaitable[None]: ...

    def mark_restart(self) -> object: ...
