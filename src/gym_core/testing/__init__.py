"""Tools for testing your own participant, controller, store or engine. docs/testing.md describes them."""

try:
    import hypothesis  # noqa: F401
    import pytest  # noqa: F401
except ImportError as error:
    raise ImportError(
        f'gym_core.testing needs {error.name}. Install the `testing` extra (in a clone: pip install ".[testing]").'
    ) from None

from gym_core.errors import InputError
from gym_core.testing import strategies
from gym_core.testing.contracts import EngineContract, StoreContract
from gym_core.testing.controller_machine import ControllerMachine
from gym_core.testing.participant_machine import MemoryHooks, ParticipantMachine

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


# The simulator runs the adapters, which the rest of the core never imports.
def simulate(seed: int) -> list[str]:
    """Run the schedule that `seed` stands for, and return its trace. A broken promise raises `AssertionError`."""
    from gym_adapters.simulation.plan import Plan
    from gym_adapters.simulation.schedules import Schedule

    if not isinstance(seed, int):
        raise InputError(f"The seed is {seed!r}. Give a whole number.")
    return Schedule(Plan.of(seed), seed).run(f"gym_core.testing.simulate({seed})")


def explore() -> int:
    """Run one rollout with its checkpoint at many points, each with a crash and a restore. Returns their number."""
    from gym_adapters.simulation.plan import Plan
    from gym_adapters.simulation.schedules import at_every_await

    strides = {"in process": 1, "served": 3, "legacy": 10, "typed": 10}
    return sum(at_every_await(Plan(setup=setup), "crash", stride) for setup, stride in strides.items())
