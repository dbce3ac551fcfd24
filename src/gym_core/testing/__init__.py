"""Tools for testing your own participant, controller, store or engine. docs/testing.md describes them."""

try:
    import hypothesis  # noqa: F401
    import pytest  # noqa: F401
except ImportError as error:
    raise ImportError(
        f'gym_core.testing needs {error.name}. Install the `testing` extra (in a clone: pip install ".[testing]").'
    ) from None

from gym_core.testing import strategies
from gym_core.testing.contracts import EngineContract, StoreContract
from gym_core.testing.controller_machine import ControllerMachine
from gym_core.testing.participant_machine import MemoryHooks, ParticipantMachine
from gym_core.testing.simulation.schedules import explore, simulate

__all__ = [
    "ControllerMachine",
    "EngineContract",
    "MemoryHooks",
    "ParticipantMachine",
    "StoreContract",
    "explore",
    "simulate",
    "strategies",
]
