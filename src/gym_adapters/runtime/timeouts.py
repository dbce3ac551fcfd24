"""Deadlines that can stand still."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import anyio


class Timeouts:
    def __init__(self) -> None:
        self._left: dict[anyio.CancelScope, float] = {}
        self._holders: set[str] = set()

    @contextmanager
    def pausable(self, seconds: float) -> Iterator[anyio.CancelScope]:
        with anyio.CancelScope() as scope:
            self.renew(scope, seconds)
            try:
                yield scope
            finally:
                del self._left[scope]

    def renew(self, scope: anyio.CancelScope, seconds: float) -> None:
        self._left[scope], scope.deadline = seconds, math.inf if self._holders else anyio.current_time() + seconds

    def hold(self, is_held: bool, holder: str = "checkpoint") -> None:
        was_held = bool(self._holders)
        (self._holders.add if is_held else self._holders.discard)(holder)
        if was_held != bool(self._holders):
            now = anyio.current_time()
            for scope, left in self._left.items():
                self.renew(scope, left if was_held else scope.deadline - now)
