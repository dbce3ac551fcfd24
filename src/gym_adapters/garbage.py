"""Keeps Python's garbage collector in proportion to the rollouts in flight.

It runs after every few hundred new objects, and now and then looks at all of them. With thousands of rollouts that
takes a quarter of the CPU and frees nothing, since a rollout that ends is freed without it. So while rollouts run, the
next collection waits for a share of what the heap has grown by. The work then stays linear, and garbage stays bounded.
"""

import gc
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_LEAST_OBJECTS = 20_000
_SHARE_OF_BLOCKS = 0.25  # About half of a rollout's blocks are objects that the collector counts.


class _Pacing:
    """One for the process, however many runs it has."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._runs = 0
        self._blocks_at_first = self._own_threshold = 0
        self._our_threshold: int | None = None

    def begin(self) -> None:
        with self._lock:
            self._runs += 1
            if self._runs == 1:
                self._blocks_at_first, self._our_threshold = sys.getallocatedblocks(), None
                self._adjust("stop", {})
                gc.callbacks.append(self._adjust)

    def end(self) -> None:
        with self._lock:
            self._runs -= 1
            if not self._runs:
                gc.callbacks.remove(self._adjust)
                if gc.get_threshold()[0] == self._our_threshold:
                    gc.set_threshold(self._own_threshold)

    def _adjust(self, phase: str, _: object) -> None:
        if phase != "stop":
            return
        if gc.get_threshold()[0] != self._our_threshold:  # The program has set its own.
            self._own_threshold = gc.get_threshold()[0]
        if self._own_threshold:  # Zero turns the collector off.
            growth = sys.getallocatedblocks() - self._blocks_at_first
            self._our_threshold = max(self._own_threshold, _LEAST_OBJECTS, int(growth * _SHARE_OF_BLOCKS))
            gc.set_threshold(self._our_threshold)


_pacing = _Pacing()


@contextmanager
def paced_collections() -> Iterator[None]:
    """The program's own threshold is never lowered, and it holds again afterwards."""
    _pacing.begin()
    try:
        yield
    finally:
        _pacing.end()
