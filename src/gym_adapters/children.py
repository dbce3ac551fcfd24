"""Servers as child processes. They end when this process does, however it ends."""

import logging
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO, Self

import httpx
from attrs import define, field

from gym_adapters.processes import wait_after_killing
from gym_core import SetupError

_log = logging.getLogger(__name__)

HOST = "127.0.0.1"
TIED_TO_STDIN = "GYM_EXIT_WITH_STDIN"
"""Tells a child that its parent holds the other end of stdin, which closes even on SIGKILL."""

_START_SECONDS = 1800.0  # Some servers download a corpus or load a model first.
_SHORT_LIFE_SECONDS, _MOST_SHORT_LIVES = 60.0, 10
_NOTE_SECONDS = 30.0
_STOP_SECONDS = 1.0
_POLL_SECONDS = 0.05
_LINES_KEPT = 20


def end_with_parent() -> None:
    def watch(descriptor: int) -> None:
        os.read(descriptor, 1)
        os.killpg(0, signal.SIGKILL)  # It leads a session, so these are its own children and itself.

    if os.environ.pop(TIED_TO_STDIN, None) and os.getsid(0) == os.getpid():
        threading.Thread(target=watch, args=(os.dup(0),), daemon=True).start()
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)


@define(eq=False)
class Child:
    name: str
    port: int
    command: Sequence[object]
    environment: Mapping[str, str] = field(repr=False)
    on_line: Callable[[str], None]
    folder: Path | None = None
    process: "subprocess.Popen[bytes]" = field(init=False)
    _last_lines: deque[str] = field(factory=lambda: deque(maxlen=_LINES_KEPT), init=False)
    _reader: threading.Thread = field(init=False)
    is_ready: bool = field(default=False, init=False)
    is_given_up: bool = field(default=False, init=False)

    @property
    def url(self) -> str:
        return f"http://{HOST}:{self.port}"

    def launch(self) -> None:
        self._last_lines.clear()
        try:
            self.process = subprocess.Popen(
                list(map(str, self.command)),
                cwd=self.folder,
                env={**self.environment, TIED_TO_STDIN: "1", "PYTHONUNBUFFERED": "1"},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                start_new_session=True,  # Ctrl-C is ours to act on.
            )
        except OSError as error:
            raise SetupError(f"The {self.name} server did not start: {error}. Check its Python.") from None
        self._reader = threading.Thread(target=self._read, args=(self.process.stdout,), daemon=True)
        self._reader.start()

    def wait_until_ready(self) -> None:
        began = noted = time.monotonic()
        with httpx.Client(trust_env=False, verify=False, timeout=1) as client:
            while self.process.poll() is None:
                now = time.monotonic()
                if now - began > _START_SECONDS:
                    raise self.error(f"was not ready in {_START_SECONDS:g} s")
                if now - noted > _NOTE_SECONDS:
                    noted = now
                    _log.warning("The %s server is still starting. %s", self.name, "".join(list(self._last_lines)[-1:]))
                with suppress(httpx.TransportError):
                    client.get(f"{self.url}/health")
                    self.is_ready = True
                    return
                time.sleep(_POLL_SECONDS)
        raise self.error("did not start")

    def error(self, what: str) -> SetupError:
        """With the end of its output."""
        self._reader.join(_STOP_SECONDS)
        output = "\n".join(self._last_lines).strip().removeprefix("error: ")
        output = output or "It said nothing. Check that its entrypoint starts a server."
        return SetupError(f"The {self.name} server {what}. {output}")

    def send(self, number: int) -> None:
        """To whatever it has started, too."""
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, number)

    def _read(self, output: IO[bytes]) -> None:
        with output:
            for raw in iter(lambda: output.readline(4096), b""):
                line = raw.decode(errors="replace").rstrip()
                self._last_lines.append(line)
                if self.is_ready:
                    self.on_line(f"{self.name}: {line}")


class Children:
    def __init__(self) -> None:
        self.all: list[Child] = []
        self._reserved = ExitStack()
        self._lock = threading.Lock()
        self._is_closing = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._is_closing = True
        running = [child for child in self.all if child.process.returncode is None]
        for child in running:
            child.send(signal.SIGTERM)
        deadline = time.monotonic() + _STOP_SECONDS
        for child in running:
            with suppress(subprocess.TimeoutExpired):
                child.process.wait(max(deadline - time.monotonic(), 0))
            child.send(signal.SIGKILL)
            wait_after_killing(child.process)
        self._reserved.close()

    def reserve(self, port: int = 0) -> int:
        """Linux lets a child listen on a port that stays bound here, so no connection takes it during a restart."""
        holder = self._reserved.enter_context(socket.socket())
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            holder.bind((HOST, port))
        except (OSError, OverflowError) as error:
            raise SetupError(f"Cannot listen on {HOST}:{port}: {error.args[-1]}. Choose another port.") from None
        port = int(holder.getsockname()[1])
        if sys.platform != "linux":
            holder.close()
        return port

    def start(self, child: Child) -> Child:
        child.launch()
        self.all.append(child)
        return child

    def wait_until_ready(self) -> None:
        for child in self.all:
            if not child.is_ready:
                child.wait_until_ready()

    def keep_running(self) -> None:
        """From now on, one that ends is started again on its port. One that does not stay up is given up."""
        for child in self.all:
            threading.Thread(target=self._restart, args=(child,), daemon=True).start()

    def first_to_end(self) -> Child:
        while not (ended := [child for child in self.all if child.process.poll() is not None]):
            time.sleep(2 * _POLL_SECONDS)
        return ended[0]

    def is_restarting(self) -> bool:
        return any(not (child.is_ready or child.is_given_up) for child in self.all)

    def _restart(self, child: Child) -> None:
        short_lives = 0
        try:
            while True:
                began = time.monotonic()
                status = child.process.wait()
                short_lives = short_lives + 1 if time.monotonic() - began < _SHORT_LIFE_SECONDS else 0
                if short_lives > _MOST_SHORT_LIVES:
                    raise child.error("keeps ending")
                with self._lock:
                    if self._is_closing:
                        return
                    child.is_ready = False
                    _log.warning("The %s server has ended with status %d, and is started again.", child.name, status)
                    child.send(signal.SIGKILL)
                    child.launch()
                child.wait_until_ready()
        except SetupError as error:
            child.is_given_up = True
            if not self._is_closing:
                _log.warning("%s", error)
                child.send(signal.SIGKILL)
