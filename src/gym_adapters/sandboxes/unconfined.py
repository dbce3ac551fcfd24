"""A backend with no confinement, for trusted commands where bubblewrap cannot run."""

import os
import signal
import stat
import subprocess
import time
from contextlib import suppress
from pathlib import Path

from gym_adapters import processes
from gym_adapters.environments import kills
from gym_adapters.processes import kills_for_memory
from gym_adapters.sandboxes import folders, host_base, scratch
from gym_adapters.sandboxes.backend import VARIABLES, Command
from gym_adapters.sandboxes.supervising import SHELL, check_the_host, read_until_done
from gym_core import FailureKind, SetupError
from gym_core.identity import digest
from gym_core.parts import Parts
from gym_core.rollout.excuses import Disturbed, Spoilt
from gym_core.sandbox.commands import Completed
from gym_core.sandbox.tree import FileTree, Node

_MARK = "GYM_SANDBOX_FOLDER"  # By this variable a command's detached processes are known.
_CLOCK_STEP_NS = 2_000_000_000  # A file that is newer than this may change again and keep its times.


class Unconfined:
    """Runs commands as you, with your files and network. Only the working folder is saved."""

    def prepare(self) -> None:
        scratch.own_folder()

    def open(self, image: Path | None, workdir: str, tree: FileTree, contents: Parts) -> "_PlainFolder":
        if image:
            raise SetupError("An image needs a backend that confines. Take out `image`, or `backend = Unconfined()`.")
        return _PlainFolder(tree, contents)


class _PlainFolder:
    def __init__(self, tree: FileTree, contents: Parts) -> None:
        self._tree = tree
        self._folder = scratch.new_folder()
        self._root = os.fsencode(self._folder)
        self._unchanged_while: dict[bytes, tuple[int, int]] = {}
        folders.write_tree(self._root, tree.nodes, contents)

    def run(self, command: Command) -> Completed:
        if command.on_listener:
            raise SetupError("A harness needs a backend that confines. Take out `backend = Unconfined()`.")
        env = {
            "PATH": f"{host_base.python_path()}:{os.environ.get('PATH', os.defpath)}",
            "HOME": str(self._folder),
            **VARIABLES,
            scratch.MARK: str(scratch.own_folder()),
            _MARK: str(self._folder),
        }
        self.check_intact()
        kills_before = kills_for_memory()
        # The shell holds this pipe and its children do not, so it closes when the command has ended.
        with subprocess.Popen(
            ["/bin/sh", "-c", f"exec 3>&2 2>&1; {{ {SHELL}; }} 3>&-; exit", "sh", command.script],
            stdin=command.stdin or subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            cwd=self._folder,
            env={**env, **command.env},
            start_new_session=True,
        ) as process:
            assert process.stdout and process.stderr
            kills.note_own(process.pid)  # Its end is judged below, where its output shows more than its status.
            try:
                output, limit = read_until_done(command, process.stdout.fileno(), process.stderr.fileno(), lambda: None)
                if not limit:
                    process.wait()
            finally:
                in_its_group = _kill_group(process.pid)
                detached = processes.end_marked(str(self._folder), _MARK)
        left_processes = in_its_group or bool(detached)
        self._scan()
        code = process.returncode if process.returncode >= 0 else 128 - process.returncode
        done = Completed.at(limit, output) if limit else Completed(code, output, left_processes=left_processes)
        check_the_host(self._folder, command, done, kills_before)
        # Nothing tells who sent a signal. But the command's own comes again, and one from the host does not.
        if done.shows_a_kill and command.step_key and _is_first_kill_in(command.step_key):
            raise Disturbed(FailureKind.SESSION_LOST, "A signal ended a process of a command.")
        return done

    def check_intact(self) -> None:
        """Between commands. A process that has hidden its mark may still be writing, so a file may grow."""
        nodes = self._tree.nodes
        if not (self._folder.is_dir() and folders.compare(self._root, nodes, nodes, _is_no_shorter).is_as_saved):
            raise Spoilt(FailureKind.SESSION_LOST, f"The files in {self._folder} changed between commands.")

    def close(self) -> None:
        folders.remove_tree(self._folder)

    def _scan(self) -> None:
        """There is no layer with the changes, so this looks at every path."""
        if not self._folder.parent.is_dir():  # A command may remove its own folder, but has no business with this one.
            raise Disturbed(FailureKind.SESSION_LOST, f"Something removed {self._folder.parent}.")
        self._folder.mkdir(exist_ok=True)
        self._folder.chmod(0o700)
        long_ago = time.time_ns() - _CLOCK_STEP_NS
        found = dict(folders.walk(self._root, unlock=True))
        for path, status in found.items():
            stamp = status.st_ino, status.st_ctime_ns
            if self._unchanged_while.get(path) != stamp:
                self._tree.put(path, folders.node_of(self._root + b"/" + path, status, self._tree))
            if status.st_ctime_ns < long_ago:
                self._unchanged_while[path] = stamp
        for path in self._tree.nodes.keys() - found.keys():
            self._tree.remove(path)
            self._unchanged_while.pop(path, None)
        for path, status in reversed(found.items()):
            if stat.S_ISDIR(status.st_mode) and status.st_mode & stat.S_IRWXU != stat.S_IRWXU:
                os.chmod(self._root + b"/" + path, stat.S_IMODE(status.st_mode))  # The walk has opened it up.


def _is_no_shorter(status: os.stat_result, node: Node) -> bool:
    return folders.size_of(status) >= node.size


def _is_first_kill_in(step_key: str) -> bool:
    """It is noted in a file, since the next attempt may be in another process."""
    try:
        (scratch.own_folder() / f"killed-{digest(step_key)}").touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def _kill_group(leader: int) -> bool:
    with suppress(ProcessLookupError):
        os.killpg(leader, signal.SIGKILL)
        return True
    return False
