"""Lets the rollouts of a busy process take each stage of a turn together.

The code of a whole turn does not fit in a core's caches. So a rollout that goes straight through it finds every line
cold, which doubles the time that the line takes. At the start of a stage, a task therefore goes to the back of the
event loop's queue. All that are ready then run that short stretch one after another, and only the first finds it cold.

A stage is a place where others can run and a cancel can land. So put one only where a slower peer would have the
same effect, such as next to a request. Never put one before a step takes its place in the journal's order.
"""

import asyncio
import time
import types
from collections.abc import Generator

_IDLE_TURN_SECONDS = 0.0001
_PASSES_WHEN_ALONE = 6  # A turn of the event loop is wasted on one task, so then few of the stages stop.


class Crowd:
    """It only saves time, so event loops on several threads may share it."""

    __slots__ = ("free_passes", "moves")

    def __init__(self) -> None:
        self.free_passes = 0
        self.moves = 0
        """Counts each task that stops at a stage, and each that goes on from one."""


_crowd = Crowd()


@types.coroutine
def next_stage() -> Generator[None, None, None]:
    crowd = _crowd
    if crowd.free_passes > 0:
        crowd.free_passes -= 1
        return
    moves = crowd.moves = crowd.moves + 1
    yield
    if crowd.moves == moves:  # Nobody else has come or gone meanwhile.
        crowd.free_passes = _PASSES_WHEN_ALONE
    crowd.moves += 1


async def while_the_loop_is_busy(most_seconds: float) -> None:
    """Before a commit or a send, which costs as much CPU as a whole step does. Work that is ready will soon add to it.

    On an idle loop it waits for one turn.
    """
    began = last = time.monotonic()
    was_busy = False
    while last - began < most_seconds:
        await asyncio.sleep(0)
        before, last = last, time.monotonic()
        is_busy = last - before >= _IDLE_TURN_SECONDS
        if not (is_busy or was_busy):  # A short turn may only have read a reply, whose rollout goes on in the next.
            return
        was_busy = is_busy
