"""The `gym` command, with no deadline that a slow machine could miss. Start it with `script=PATIENT`.

Its clock goes forward when the test calls `Gym.skip`, and after a signal it has as long to stop as it needs.
"""

import asyncio
import math
import os
import time
from pathlib import Path

import gym_cli
from gym_adapters import timeouts
from gym_cli import evaluate, watch

SKIPS = Path("skips")
"""It grows by a byte for each second that is skipped."""
_monotonic, _new_event_loop = time.monotonic, asyncio.events.new_event_loop


def now():
    return _monotonic() + SKIPS.stat().st_size


def new_event_loop():
    loop = _new_event_loop()
    loop.time = now

    def wake():
        loop.call_later(0.01, wake)

    wake()
    return loop


if __name__ == "__main__":
    SKIPS.touch()
    os.environ["GYM_FAST"] = "0"  # uvloop has a clock of its own.
    timeouts.monotonic, asyncio.events.new_event_loop = now, new_event_loop
    timeouts._LONGEST_STALL = math.inf  # A skip stands for time in which the run was awake.
    evaluate._STOP_SECONDS = watch._STOP_SECONDS = 3600
    gym_cli.main()
