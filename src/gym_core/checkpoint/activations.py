"""The order of an agent session's activations.

An environment may be saved before a reply and its agent after it. The restored environment then sends the same
activation again, and must get the saved reply, not a second run on the same session.
"""

from attrs import define

from gym_core.checkpoint.errors import ActivationOutOfOrderError
from gym_core.errors import CheckpointError


@define
class Activations:
    """Which of an agent session's activations has ended, so that a repeated one gets its saved reply."""

    completed: int = 0
    """The index of the last activation that finished."""
    running: int | None = None
    """The index of the one that is running. 0 stands for one that was sent without an index."""
    has_saved_reply: bool = False

    @staticmethod
    def index_from(header: str | None) -> int:
        if header is None:
            return 0
        if not (header.isascii() and header.isdigit() and len(header) < 10 and int(header)):
            raise ActivationOutOfOrderError(f"An activation's index is a whole number from 1, not {header!r:.40}.")
        return int(header)

    def answered_from_saved_reply(self, index: int) -> bool:
        return index == self.completed and self.has_saved_reply

    def begin(self, index: int) -> bool:
        """Admit an activation that has no saved reply. False means that it is running already: share its reply."""
        if index and index != self.completed + 1:
            raise ActivationOutOfOrderError(f"Activation {index} is out of order. The next is {self.completed + 1}.")
        if self.running is None:
            self.running, self.has_saved_reply = index, False
            return True
        if not index or index != self.running:
            raise CheckpointError("Another activation of this session is running. Wait for its reply.")
        return False

    def end(self, *, replied: bool) -> None:
        if replied and self.running:
            self.completed, self.has_saved_reply = self.running, True
        self.running = None
