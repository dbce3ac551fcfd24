"""What a `Sandbox` needs of the thing that runs its commands. All of it blocks, and is called on a thread.

`contract.py` checks a backend. A fault of the backend is raised, and whatever a command does is a `Completed`.
"""

import socket
import threading
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import BinaryIO, Protocol

from attrs import field, frozen

from gym_core.parts import Parts
from gym_core.sandbox.commands import CommandLimits, Completed
from gym_core.sandbox.tree import FileTree

PORT = 8000
"""On the sandbox's own loopback, for `Command.on_listener`."""

VARIABLES = {
    "LANG": "C.UTF-8",
    # Bytecode goes by the second, so a quick edit would not always count.
    "PYTHONDONTWRITEBYTECODE": "1",
    # A restored file has another inode and ctime, and git would take it for a changed one.
    "GIT_CONFIG_PARAMETERS": "'core.checkstat=minimal' 'core.trustctime=false'",
}
"""Every backend sets these, so that a command gives the same on restored files."""


class Processes(Protocol):
    """Those of a running command. Any thread may call it, and it does not block."""

    def running(self) -> set[int]: ...

    def kill(self, pids: Iterable[int]) -> None: ...


@frozen(kw_only=True)
class Command:
    script: str
    limits: CommandLimits
    env: Mapping[str, str] = field(factory=dict)
    stdin: BinaryIO | None = None
    stop: threading.Event = field(factory=threading.Event)
    """Once it is set, nobody wants the result."""
    programs: tuple[Path, ...] = ()
    """Further files and folders of the host that it may read, under the same paths."""
    on_listener: Callable[[socket.socket, Processes], None] | None = None
    """Gets a socket that listens on `PORT` inside, before the command starts. It is the only way out."""
    is_scoring: bool = False
    """Whether a verifier runs it, so that it is worth a check of all files."""
    step_key: str = ""
    """The idempotency key of its step, which is the same in each attempt."""


class Box(Protocol):
    """One session's files. Its commands come one at a time.

    If others can reach those files, it also has `check_intact()`, which raises `Spoilt` before `verify`.
    """

    def run(self, command: Command) -> Completed:
        """When it returns, no process of the command is left, and the tree has its changes."""

    def close(self) -> None: ...


class SandboxBackend(Protocol):
    def prepare(self) -> None:
        """Raise `SetupError` unless commands can run as promised."""

    def open(self, image: Path | None, workdir: str, tree: FileTree, contents: Parts) -> Box:
        """A box with the files of `tree`, which it keeps up to date. `contents` has their pieces."""
