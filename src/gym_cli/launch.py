"""Servers as child processes. They end when this process does, however it ends."""

import os
import re
import subprocess
import sys
import threading
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Self

from gym_cli import output
from gym_core.errors import SetupError

TIED_TO_STDIN = "GYM_EXIT_WITH_STDIN"

_STOP_SECONDS = 5.0


def end_with_parent() -> None:
    """In a child. Its parent holds the other end of stdin, which closes even on SIGKILL."""

    def watch(descriptor: int) -> None:
        os.read(descriptor, 1)
        os._exit(1)

    if os.environ.pop(TIED_TO_STDIN, None):
        threading.Thread(target=watch, args=(os.dup(0),), daemon=True).start()
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)


class Servers:
    def __init__(self, roots: Sequence[Path]) -> None:
        self.urls: dict[str, str] = {}
        self.processes: dict[str, subprocess.Popen[str]] = {}
        self._environment = {"NEMO_GYM_EXTRA_ROOTS": os.pathsep.join(map(str, roots)), TIED_TO_STDIN: "1"}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for process in self.processes.values():
            process.terminate()
        deadline = time.monotonic() + _STOP_SECONDS
        for process in self.processes.values():
            with suppress(subprocess.TimeoutExpired):
                process.wait(max(deadline - time.monotonic(), 0))
            process.kill()
            process.wait()

    def start(self, kind: str, *arguments: object, python: Path | None = None, **secrets: str) -> str:
        """Returns its URL once it is ready."""
        process = self.processes[kind] = subprocess.Popen(
            [str(python or sys.executable), "-m", "gym_cli", "serve", kind, *map(str, arguments)],
            env=os.environ | self._environment | secrets,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            start_new_session=True,  # Ctrl-C is ours to act on.
        )
        lines, said = process.stdout or (), list[str]()
        for line in lines:
            if ready := re.match(r"Ready\. .*?(http://[^/\s]+)", line):
                threading.Thread(target=_pass_on, args=(kind, said, lines), daemon=True).start()
                return self.urls.setdefault(kind, ready[1])
            said.append(line)
        cause = "".join(said[-20:]).strip().removeprefix("error: ")
        raise SetupError(f"The {kind} server did not start. {cause}")

    def first_to_end(self) -> str:
        while not (ended := [kind for kind, process in self.processes.items() if process.poll() is not None]):
            time.sleep(0.1)
        return ended[0]


def _pass_on(kind: str, *sources: Iterable[str]) -> None:
    for lines in sources:
        for line in lines:
            output.note(f"{kind}: {line.rstrip()}")
