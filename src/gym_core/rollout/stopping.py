"""How a process stops, and what its rollouts may still do meanwhile.

A planned stop drains: no step begins, and those that are running are saved. A SIGTERM or SIGINT interrupts. It may
have killed the children of a running step too, so nothing that users' code returns is believed any more.
"""

from enum import Enum, IntEnum, auto


class RunState(IntEnum):
    """It only moves on to later ones."""

    OPEN = auto()
    DRAINING = auto()
    INTERRUPTED = auto()


class WriteKind(Enum):
    PROGRESS = auto()
    """An attempt's start or failure, or what users' code has returned."""
    OUTCOME = auto()
    SIGNAL_PROOF = auto()
    """What no signal can falsify: a model's tokens, a state from between steps, the note of a running step."""


MAY_WRITE = {
    RunState.OPEN: tuple(WriteKind),
    RunState.DRAINING: tuple(WriteKind),
    RunState.INTERRUPTED: (WriteKind.SIGNAL_PROOF,),
}
