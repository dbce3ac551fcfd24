"""The rules of gym-core, free of I/O: time, ids and stored bytes are arguments."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gym_core._public import *  # noqa: F403
else:
    from gym_core._lazy import public_names_of

    __getattr__, __dir__ = public_names_of(__name__)
