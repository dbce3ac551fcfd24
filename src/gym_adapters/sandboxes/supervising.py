"""Reads a running command's output, stops it at its limits, and notices when the host was what ran short."""

import os
import select
import time
from collections.abc import Callable
from pathlib import Path

from gym_adapters.processes import kills_for_memory
from gym_adapters.sandboxes.backend import Command
from gym_adapters.sandboxes.scratch import full_disk_error
from gym_core import FailureKind
from gym_core.rollout.excuses import Disturbed
from gym_core.sandbox.commands import FLOOD_BYTES, MIB, Clipped, Completed, Limit, TimeLimit

_LOOK_SECONDS = 0.05
_READ_BYTES = 1 << 16

SHELL = 'if command -v bash >/dev/null; then bash -c "$1" bash; else sh -c "$1" sh; fi'
"""Runs the script in `$1`."""


def read_until_done(
    command: Command, stream: int, done: int, over_limit: Callable[[], Limit | None]
) -> tuple[bytes, Limit | None]:
    """Returns once `done` can be read, or the command has to be stopped, which is the caller's job."""
    output = Clipped(command.limits.output_bytes)
    time_limit = TimeLimit(command.limits.seconds)
    now, cpu = time.monotonic(), time.thread_time()
    next_look = now + _LOOK_SECONDS
    poller = select.poll()
    poller.register(stream, select.POLLIN)
    poller.register(done, select.POLLIN)
    while True:
        ready = dict(poller.poll(_LOOK_SECONDS * 1000))
        before, cpu_before = now, cpu
        now, cpu = time.monotonic(), time.thread_time()
        time_limit.note(now - before, busy=cpu - cpu_before)
        if stream in ready:
            data = os.read(stream, _READ_BYTES)
            output.add(data)
            if not data:
                poller.unregister(stream)
        elif done in ready:
            time_limit.check_ended_in_time()
            return output.kept(), None
        if output.total > max(FLOOD_BYTES, command.limits.output_bytes):
            return output.kept(), Limit.OUTPUT
        if command.stop.is_set() or time_limit.is_over:
            return output.kept(), Limit.TIME
        if now > next_look:
            if limit := over_limit():
                return output.kept(), limit
            next_look = time.monotonic() + _LOOK_SECONDS


def check_the_host(folder: Path, command: Command, done: Completed, kills_before: int) -> None:
    """A command that the host could not give its limits may have failed for that, so its result is not used."""
    status = os.statvfs(folder)
    free_mib = status.f_bavail * status.f_frsize // MIB
    may_have_been_full = free_mib < command.limits.disk_mib and b"No space left on device" in done.raw_output
    if not free_mib or may_have_been_full or (status.f_files and not status.f_favail):
        raise full_disk_error()
    if kills_for_memory() != kills_before and not done.limit:
        raise Disturbed(FailureKind.SESSION_LOST, "The machine ran out of memory while a command was running.")
