"""A debugger, a profiler or coverage traces the process in which a tool times out."""

import subprocess
import sys

import pytest

SCRIPT = """
import asyncio, sys, threading
from gym_adapters import threads

async def main(stops):
    loop, began, may_end, stop_sent = asyncio.get_running_loop(), asyncio.Event(), threading.Lock(), asyncio.Event()

    def blocks_in_c():
        loop.call_soon_threadsafe(began.set)
        may_end.acquire()

    may_end.acquire()
    call = asyncio.create_task(threads.in_users_thread(blocks_in_c, stops=stops))
    await began.wait()
    call.cancel()
    await asyncio.wait([call])
    loop.call_later(0.001, stop_sent.set)  # Timers fire in order, so the stop comes first.
    await stop_sent.wait()
    may_end.release()
    while threads.any_unfinished():
        await asyncio.sleep(0)
    print(await threads.in_users_thread(lambda: "goes on"))

threads._SECONDS_TO_RETURN = 0
sys.setprofile(lambda *event: None)
asyncio.run(main(sys.argv[1] == "True"))
"""


@pytest.mark.parametrize("stops", [False, True])
def test_an_abandoned_thread_does_not_freeze_it(stops):
    done = subprocess.run([sys.executable, "-c", SCRIPT, str(stops)], capture_output=True, text=True, timeout=60)
    assert done.stdout == "goes on\n", done.stderr
