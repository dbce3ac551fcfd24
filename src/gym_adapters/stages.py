"""Lets the rollouts of a busy process do like work together."""

import asyncio
import time
import types
from collections.abc import Generator

_IDLE_TURN_SECONDS, _MOST_GATHER_SECONDS = 0.0001, 0.02


@types.coroutine
def next_stage() -> Generator[None, None, None]:
    """Go to the back of the event loop's queue, so that all ready tasks run the next stretch of code in a row.

    The code of a whole turn does not fit in a core's caches. A rollout that goes straight through finds each line cold,
    and the line then takes up to twice as long. In a row, only the first does.

    Other tasks run here, and a cancel can land. So never put one between finished work and its record in the journal,
    nor between a check and what relies on it.
    It stops even a task that is alone, since the order of an agent's parallel calls must not depend on other rollouts.
    """
    yield


async def while_the_loop_is_busy() -> None:
    """Before a commit or a send, which costs as much CPU as a whole step does. Work that is ready will soon add to it.

    On an idle loop it waits for one turn.
    """
    began = last = time.monotonic()
    was_busy = False
    while last - began < _MOST_GATHER_SECONDS:
        await asyncio.sleep(0)
        before, last = last, time.monotonic()
        is_busy = last - before >= _IDLE_TURN_SECONDS
        if not (is_busy or was_busy):  # A short turn may only have read a reply, whose rollout goes on in the next.
            return
        was_busy = is_busy
