"""Many games draw from the global generators of `random` and NumPy, so each game gets a state of its own in them.

That lets one game at a time run in a process. The time in which a step waits for another does not count for it, and a
game that hangs is put out when its session is closed.
"""

import math
import random
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

from gym_adapters.environments.resources import CurrentStep

_LOOK_AGAIN_SECONDS = 0.5  # The thread that was woken may have been stopped.


class OwnGenerators:
    _changed: ClassVar = threading.Condition()
    _in_use: ClassVar["OwnGenerators | None"] = None

    def __init__(self, seed: int) -> None:
        import numpy

        self._numpy = numpy.random
        self._set_aside = random.Random(seed).getstate(), numpy.random.RandomState(seed).get_state()
        """Its own state, or while that is in place, the process's."""

    @contextmanager
    def in_place(self, step: CurrentStep | None = None) -> Iterator[None]:
        _allow(step, math.inf)
        try:
            with self._changed:
                while OwnGenerators._in_use:
                    self._changed.wait(_LOOK_AGAIN_SECONDS)
                self._swap(self)
            _allow(step, 0.0)
            yield
        finally:
            self.put_out()

    def put_out(self) -> None:
        with self._changed:
            if OwnGenerators._in_use is self:
                self._swap(None)
                self._changed.notify()

    def _swap(self, user: "OwnGenerators | None") -> None:
        of_python, of_numpy = self._set_aside
        self._set_aside = random.getstate(), self._numpy.get_state()
        random.setstate(of_python)
        self._numpy.set_state(of_numpy)
        OwnGenerators._in_use = user


def _allow(step: CurrentStep | None, seconds: float) -> None:
    """Without waiting for the event loop, which may itself be waiting to try a game."""
    if step:
        loop: Any = step.loop.native_token
        loop.call_soon_threadsafe(step.driver.allow, seconds)
