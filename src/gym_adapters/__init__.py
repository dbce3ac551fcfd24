"""Running rollouts: all of gym-core's I/O, on anyio."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gym_adapters._public import *  # noqa: F403
    from gym_adapters._public_later import *  # noqa: F403
else:
    from gym_core._lazy import public_names_of

    __getattr__, __dir__ = public_names_of(__name__, "_public_later")
