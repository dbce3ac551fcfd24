"""What a runner is given. It is plain data, so that it can go to another process."""

from collections.abc import Mapping
from typing import NamedTuple

from attrs import frozen

from gym_core.checkpoint.wire import Caller
from gym_core.rollout.history import History
from gym_core.strict_json import JsonObject

WHOLE_ROLLOUT = "run"


class EnvironmentAttempt(NamedTuple):
    """What our environment server says with an activation. Each of its attempts has one, in place of any earlier."""

    run_id: str
    """The same in each. The agent takes it as its own, so its calls keep their keys and get their saved replies."""
    number: int


@frozen
class Grant:
    """A resources session that someone else has seeded, and will score."""

    url: str | None
    cookies: dict[str, str]
    headers: dict[str, str]
    is_untouched: bool
    """Whether this activation has yet to act on the session, so that it may begin from the top."""
    environment_attempt: EnvironmentAttempt | None = None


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
    history: History | None = None
    """For a rollout that keeps its steps, or is a fork's member."""
    seed: int | None = None
    """In place of the run's, for a replay of another run's rollout."""

    @property
    def loop_name(self) -> str:
        """For a policy server, which trains on one loop of each name. Someone else's environment may run several."""
        if self.grant is None:
            return WHOLE_ROLLOUT
        attempt = self.grant.environment_attempt
        return self.run_id if attempt is None else f"{WHOLE_ROLLOUT}/{attempt.number}"
