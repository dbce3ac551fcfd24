"""What a runner is given. It is plain data, so that it can go to another process."""

from collections.abc import Mapping

from attrs import frozen

from gym_core.checkpoint.wire import Caller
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
    environment: str = ""
    """Its name, where a run has several."""
    submission: int = 0
    journal_owner: str = ""
    caller: Caller
    """How servers know it. It stays the same when the runner tries again."""
    continues: str | None = None
    """The checkpoint from which the servers were just restored for it."""
    grant: Grant | None = None
