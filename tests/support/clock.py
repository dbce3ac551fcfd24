"""A clock that a test can put forward, so that a timeout passes when the test says and never because of load."""

import asyncio
import math
import time

import anyio

from gym_adapters import timeouts

LIMIT = 40.0
"""A timeout that no test reaches by itself."""


class Clock:
    def __init__(self, monkeypatch, *, suspends=False):
        """Unless it `suspends`, a skip stands for time in which the run was awake."""
        self._skipped = 0.0
        self._loop = asyncio.get_running_loop()
        monkeypatch.setattr(timeouts, "monotonic", self.now)
        if not suspends:
            monkeypatch.setattr(timeouts, "_LONGEST_STALL", math.inf)
        self._loop.time = self.now  # For the rest of this loop's life, since its time must not go back.

    def now(self):
        return time.monotonic() + self._skipped

    def skip(self, seconds=LIMIT + 1):
        """From any thread."""
        self._skipped += seconds
        self._loop.call_soon_threadsafe(bool)

    async def hang(self):
        self.skip()
        await anyio.sleep_forever()
