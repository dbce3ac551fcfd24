"""Who may ask a full server for a session, and when the wait has become an outage.

A session that ends hands its place to the first in line. Since other runs may free places too, the first also tries
after each pause, and if it gets in, so does the next.
"""

from attrs import define

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.5, 30.0


@define
class Room:
    waiting: int = 0
    sessions: int = 0
    """Those of this process that the server has taken."""
    tries: int = 0
    """How many in line may ask without a pause."""
    pause: float = _SHORTEST_PAUSE
    _handovers: int = 0
    _shut_out_since: float | None = None

    def note_left(self) -> None:
        self.sessions -= 1
        self._allow_a_try()
        self._handovers = min(self._handovers + 1, max(self.waiting, 1))

    def note_admitted(self) -> None:
        self.sessions += 1
        self._shut_out_since = None
        if self._handovers:  # The next would only be refused, and lose its place in line.
            self._handovers -= 1
        else:
            self._allow_a_try()

    def note_refused(self, now: float, retry_after: float, timeout: float) -> bool:
        """Returns whether it has outlasted the timeout. However long the line is, it moves while we have sessions."""
        self.pause = min(max(retry_after, _SHORTEST_PAUSE), _LONGEST_PAUSE)
        self._handovers = max(self._handovers - 1, 0)
        if self.sessions:
            return False
        if self._shut_out_since is None:
            self._shut_out_since = now
        if now - self._shut_out_since <= timeout:
            return False
        self._shut_out_since = None
        return True

    def _allow_a_try(self) -> None:
        self.tries = min(self.tries + 1, max(self.waiting, 1))
