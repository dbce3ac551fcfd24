"""Starts a worker on this machine, and says what the system knows of it."""

import signal
import socket
import subprocess
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from anyio.abc import ByteStream

from gym_adapters import processes
from gym_adapters.threads import in_thread
from gym_adapters.user_code import import_path
from gym_adapters.workers.link import keep_from_forks
from gym_adapters.workers.sockets import SocketStream

_START = "import sys; sys.path[:] = {path!a}; import runpy; runpy.run_module({module!a}, None, '__main__', True)"
_EXIT_SECONDS = 1.0
_LOOK_FOR_A_CRASH = "Look at what it has printed, or run without workers to see the crash."


class Launched:
    """A worker of which only its stream is known."""

    def __init__(self, stream: ByteStream) -> None:
        self.stream = stream

    def is_stopped(self) -> bool:
        """Whether it is known to be frozen, and not just busy."""
        return False

    async def explain_death(self) -> str:
        """The cause and the remedy, once its link has broken."""
        return f"It was lost, perhaps with its node or for lack of memory. {_LOOK_FOR_A_CRASH}"


class _Child(Launched):
    def __init__(self, stream: ByteStream, process: "subprocess.Popen[bytes]") -> None:
        super().__init__(stream)
        self._process = process

    def is_stopped(self) -> bool:
        return processes.is_stopped(self._process.pid)

    async def explain_death(self) -> str:
        if self.is_stopped():
            return "It was stopped by a signal. Find what sends that, such as a debugger or a job scheduler."
        try:
            status = await in_thread(self._process.wait, _EXIT_SECONDS)
        except subprocess.TimeoutExpired:
            return f"It closed its connection. {_LOOK_FOR_A_CRASH}"
        if status >= 0:
            return f"It exited with status {status}. {_LOOK_FOR_A_CRASH}"
        if status == -signal.SIGKILL:
            return "It was killed by SIGKILL, as when the machine runs out of memory. Use fewer workers, or add memory."
        return f"It was killed by {_signal_name(-status)}. {_LOOK_FOR_A_CRASH}"


def _signal_name(number: int) -> str:
    with suppress(ValueError):
        return signal.Signals(number).name
    return f"signal {number}"


def python_on_a_socket(module: str, *, stdin: int) -> tuple[socket.socket, "subprocess.Popen[bytes]"]:
    """Run a module with one end's descriptor as its argument. Returns the other end, and the process."""
    # With `-m`, a file in the working directory could take the place of one that this process has imported.
    start = _START.format(path=import_path(), module=module)
    ours, theirs = socket.socketpair()
    keep_from_forks(ours)
    with theirs:
        command = [sys.executable, "-u", "-c", start, str(theirs.fileno())]
        # A session of its own keeps Ctrl-C from it. It ends when its socket does.
        return ours, subprocess.Popen(command, pass_fds=[theirs.fileno()], stdin=stdin, start_new_session=True)


@asynccontextmanager
async def child_process() -> AsyncIterator[Launched]:
    ours, process = python_on_a_socket("gym_adapters.workers.process", stdin=subprocess.DEVNULL)
    try:
        async with await SocketStream.of(ours) as stream:
            yield _Child(stream, process)
    finally:
        process.kill()
        processes.wait_after_killing(process)
