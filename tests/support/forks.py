"""Makes `subprocess.Popen` fork the product's processes from one that has done the imports.

Imports are most of what a short command costs. After `install()`, a command that starts this Python on a module
of ours or on a script is handed to the fork server (`fork_server.py`), and so are those that it starts in turn.
Each is a real process with its own id, signals, pipes, folder, environment and exit status. Three things differ:

- Its parent is the fork server, so `os.waitpid` does not know it. `Popen.wait` and `children_of` do.
- The product's modules are already imported.
- It has the hash seed of the other forks.

A command whose environment has `FRESH` gets a new interpreter, and so does all that it starts.
"""

import atexit
import os
import pickle
import resource
import select
import shutil
import socket
import struct
import subprocess
import sys
import tempfile
import threading
import weakref
from pathlib import Path

FRESH = {"GYM_TEST_FORK": "0"}
FLAGS = {"-u", "-B"}
TESTS = str(Path(__file__).parents[1])
NUMBER = struct.Struct("<q")

# Python reads these as it starts, which a fork does not do again.
_READ_AT_START = ("PYTHON", "LANG", "LC_", "COVERAGE_PROCESS")
_APPLIED_BY_THE_FORK = ("PYTHONPATH", "PYTHONUNBUFFERED")

_execute_child = subprocess.Popen._execute_child
_server = None


def install():
    """The server starts at the first command that can use it."""
    global _server
    _server = _Server(dict(os.environ))
    subprocess.Popen._execute_child = _fork_or_execute


def started_by(parent):
    """The command of each fork that this process has asked for and that has not ended, by its id."""
    commands = {}
    if _server and _server.folder:
        for note in _server.folder.glob(f"{parent}-*"):
            try:
                commands[int(note.name.partition("-")[2])] = note.read_text()
            except FileNotFoundError:
                continue
    return commands


def use_server_in(folder):
    """For the server itself, so that its forks ask it for theirs."""
    install()
    _server.folder = folder


class _Server:
    def __init__(self, environment):
        self.environment, self.folder = environment, None
        self._lock = threading.Lock()

    def connect(self):
        with self._lock:
            if self.folder is None:
                self._start()
        connection = socket.socket(socket.AF_UNIX)
        connection.connect(str(self.folder / "socket"))
        return connection

    def _start(self):
        folder = Path(tempfile.mkdtemp(prefix="gym-forks-"))
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(str(folder / "socket"))
            listener.listen(128)
            self._process = subprocess.Popen(
                [sys.executable, "-m", "support.fork_server", str(listener.fileno())],
                cwd=TESTS,
                env=self.environment,
                stdin=subprocess.PIPE,
                pass_fds=[listener.fileno()],
            )
        self.folder = folder
        atexit.register(self._stop)

    def _stop(self):
        self._process.communicate()
        shutil.rmtree(self.folder, ignore_errors=True)


class _Fork(subprocess.Popen):
    """The server writes the exit status to the connection. Each waiter only peeks, so that all of them see it."""

    def poll(self):
        return self._status_within(0)

    def wait(self, timeout=None):
        if self._status_within(timeout) is None:
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.returncode

    def _status_within(self, seconds):
        if self.returncode is None:
            poller = select.poll()
            poller.register(self._connection, select.POLLIN)
            if poller.poll(None if seconds is None else max(seconds, 0) * 1000):
                self.returncode = read_number(self._connection, socket.MSG_PEEK)
        return self.returncode


def read_number(connection, flags=0):
    received = connection.recv(NUMBER.size, flags | socket.MSG_WAITALL)
    if not received:
        raise ChildProcessError("The fork server has ended, or the fork could not be set up.")
    return NUMBER.unpack(received)[0]


def _fork_or_execute(process, *arguments):
    # Popen has made the pipes by now, and passes all of its options by position.
    names = _execute_child.__code__.co_varnames[1 : len(arguments) + 1]
    options = dict(zip(names, arguments, strict=True))
    environment = dict(os.environ if options["env"] is None else options["env"])
    if not _can_fork(options, environment):
        return _execute_child(process, *arguments)

    descriptors = {number: number for number in options["pass_fds"]}
    for number, name in enumerate(("p2cread", "c2pwrite", "errwrite")):
        descriptors[number] = number if options[name] == -1 else options[name]
    request = {
        "words": [os.fspath(word) for word in options["args"][1:]],
        "folder": Path(options["cwd"] or ".").absolute(),
        "environment": environment,
        "descriptors": list(descriptors),
        "new_session": options["start_new_session"],
        "open_files": resource.getrlimit(resource.RLIMIT_NOFILE),
        "parent": os.getpid(),
    }
    connection = _server.connect()
    weakref.finalize(process, connection.close).atexit = False  # A daemon thread may still be waiting on it.
    body = pickle.dumps(request)
    socket.send_fds(connection, [NUMBER.pack(len(body))], list(descriptors.values()))
    connection.sendall(body)

    process.pid = read_number(connection)
    process.__class__, process._connection = _Fork, connection
    process._close_pipe_fds(
        *(options[name] for name in ("p2cread", "p2cwrite", "c2pread", "c2pwrite", "errread", "errwrite"))
    )
    return None


def _can_fork(options, environment):
    if options["shell"] or options["preexec_fn"] or FRESH.items() <= environment.items():
        return False
    # Another path could hide a module that the server has imported.
    if environment.get("PYTHONPATH", TESTS) != TESTS:
        return False
    if _read_at_start(environment) != _read_at_start(_server.environment):
        return False
    if not isinstance(options["args"], list | tuple):
        return False
    program, *words = map(os.fspath, options["args"])
    if program != sys.executable or not words:
        return False
    if words[0] in FLAGS:
        del words[0]
    if words[0] == "-m":
        return words[1].startswith(("gym_", "support.served"))
    if words[0] == "-c":
        return "run_module('gym_" in words[1]
    return words[0].endswith(".py")


def _read_at_start(environment):
    names = [name for name in environment if name.startswith(_READ_AT_START)]
    return {name: environment[name] for name in names if name not in _APPLIED_BY_THE_FORK}
