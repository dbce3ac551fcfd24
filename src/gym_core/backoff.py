"""How all the callers of one server back off together while it is down or rate-limiting.

Calls go out in rounds. The first failure of a round ends it and begins a pause, twice as long as the last. After
the pause one caller gets a head start as a probe, so that a server which is still down sees one call and not all.
"""

import math

from attrs import define

OUTAGE_TIMEOUT = 1800.0
"""The default for how long an outage is waited out, in seconds."""

_FIRST_PAUSE, _LONGEST_PAUSE, _HEAD_START = 0.25, 10.0, 1.0


@define
class Backoff:
    timeout: float
    round: int = 0
    down_since: float | None = None
    """When the failures began that no success has followed."""
    _until: float = -math.inf
    _pause: float = 0.0
    _needs_probe: bool = False

    def wait(self, now: float) -> float:
        """How long a caller must wait before it asks again. With 0 it goes now, in the present `round`."""
        if now < self._until:
            return self._until - now
        if self._needs_probe:
            self._needs_probe, self._until = False, now + _HEAD_START
        return 0.0

    def succeeded(self, sent_in: int) -> None:
        self.down_since, self._pause = None, 0.0
        if sent_in == self.round:  # A reply to an earlier call does not lift a rate limit.
            self._until, self._needs_probe = -math.inf, False

    def failed(self, sent_in: int, now: float, retry_after: float = 0.0) -> bool:
        """Returns whether the outage has now outlasted the timeout."""
        if self.down_since is None:
            self.down_since = now
        deadline = self.down_since + self.timeout
        if now >= deadline:
            self.down_since = None
            return True
        if sent_in == self.round:
            self.round += 1
            self._pause = min(max(2 * self._pause, _FIRST_PAUSE), _LONGEST_PAUSE)
            self._until, self._needs_probe = now + self._pause, True
        self._until = min(max(self._until, now + retry_after), deadline)
        return False

    def nobody_waits(self) -> None:
        """Time in which nothing is asked, such as a pause for training, is no part of an outage."""
        self.down_since = None
