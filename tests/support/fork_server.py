"""Imports the product once, and forks for each command that `forks.py` sends. It ends when its stdin does.

A connection carries one command. The fork answers with its id, and the server later adds the exit status.
"""

import atexit
import fcntl
import gc
import importlib
import io
import os
import pickle
import pkgutil
import random
import resource
import runpy
import select
import signal
import socket
import sys
import threading
from contextlib import suppress
from pathlib import Path

import pydantic

from gym_cli import app
from support import forks

# Left out: what runs when it is imported, what no command uses, and what loads a heavy optional library.
_LEFT_OUT = {"__main__", "bundled", "integrations", "simulation", "testing"}
_IMPORTED_LATE = [
    "anyio._backends._asyncio",
    "encodings.idna",
    "httpcore",
    "pydantic.type_adapter",
    "uvicorn.lifespan.on",
    "uvicorn.loops.asyncio",
    "uvicorn.protocols.http.auto",
    "uvicorn.protocols.http.h11_impl",
    "uvicorn.protocols.websockets.auto",
]
_MOST_DESCRIPTORS = 16


def import_package(name):
    package = importlib.import_module(name)
    for module in pkgutil.iter_modules(getattr(package, "__path__", [])):
        if module.name not in _LEFT_OUT:
            with suppress(ImportError):  # It needs an extra.
                import_package(f"{name}.{module.name}")


def build_models(base):
    """Pydantic leaves some of them until their first use."""
    for model in base.__subclasses__():
        if model.__module__.startswith("gym_"):
            model.model_rebuild(raise_errors=False)
        build_models(model)


def build_commands():
    """Typer would read the signature of every command in each fork."""
    commands = [app.commands(word) for word in app.FIRST_WORDS]
    while commands:
        command = commands.pop()
        commands.extend(getattr(command, "commands", {}).values())
        for parameter in command.params:
            getattr(parameter, "get_runtime_param", bool)()  # Older versions of Typer build nothing late.


def save_coverage():
    """Or each fork would write the lines of the imports again."""
    if "coverage" in sys.modules and (measuring := sys.modules["coverage"].Coverage.current()):
        measuring.save()


def serve(listener, folder):
    """Returns only in a fork, with the connection that asked for it."""
    woken, waker = socket.socketpair()
    waker.setblocking(False)
    signal.set_wakeup_fd(waker.fileno())
    signal.signal(signal.SIGCHLD, lambda *_: None)
    connections = {}
    while True:
        ready, _, _ = select.select([sys.stdin, listener, woken], [], [])
        if sys.stdin in ready:
            sys.exit()
        if woken in ready:
            woken.recv(4096)
            report_ended(connections, folder)
        if listener in ready:
            connection, _ = listener.accept()
            if pid := os.fork():
                connections[pid] = connection
                continue
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            for each in (listener, woken, waker, *connections.values()):
                each.close()
            return connection


def report_ended(connections, folder):
    while connections:
        pid, status = os.waitpid(-1, os.WNOHANG)
        if not pid:
            return
        for note in folder.glob(f"*-{pid}"):
            note.unlink()
        with connections.pop(pid) as connection, suppress(OSError):  # Whoever asked may have been killed.
            connection.sendall(forks.NUMBER.pack(os.waitstatus_to_exitcode(status)))


def take_request(connection, folder):
    """Makes this process what `Popen` would have started, and returns the words after `python`."""
    length, received, _, _ = socket.recv_fds(connection, forks.NUMBER.size, _MOST_DESCRIPTORS)
    if not length:
        os._exit(1)  # Whoever asked was killed.
    request = pickle.loads(connection.recv(forks.NUMBER.unpack(length)[0], socket.MSG_WAITALL))
    if request["new_session"]:
        os.setsid()
    os.chdir(request["folder"])
    os.environ.clear()
    os.environ.update(request["environment"])
    resource.setrlimit(resource.RLIMIT_NOFILE, request["open_files"])
    (folder / f"{request['parent']}-{os.getpid()}").write_bytes(os.fsencode(" ".join(request["words"])))
    with connection, suppress(BrokenPipeError):
        connection.sendall(forks.NUMBER.pack(os.getpid()))
    renumber(received, request["descriptors"])
    return request["words"]


def renumber(descriptors, numbers):
    # First out of the way, since one may have the number that another is to get.
    copies = [fcntl.fcntl(each, fcntl.F_DUPFD, max(numbers) + 1) for each in descriptors]
    for each in descriptors:
        os.close(each)
    for copy, number in zip(copies, numbers, strict=True):
        os.dup2(copy, number)
        os.close(copy)


def reopen_streams(is_unbuffered):
    """As Python opens them. The objects stay the same, since imported modules hold on to them."""
    for number, stream in enumerate((sys.stdin, sys.stdout, sys.stderr)):
        is_direct = is_unbuffered and number > 0
        file = open(number, "wb" if number else "rb", buffering=0 if is_direct else -1, closefd=False)  # noqa: SIM115
        by_line = not is_direct and (number == 2 or file.isatty())
        io.TextIOWrapper.__init__(stream, file, stream.encoding, stream.errors, "\n", by_line, is_direct)


def run(words):
    flag = words.pop(0) if words[0] in forks.FLAGS else None
    reopen_streams(flag == "-u" or bool(os.environ.get("PYTHONUNBUFFERED")))
    if flag == "-B":
        sys.dont_write_bytecode = True
    if "PYTHONPATH" not in os.environ:
        sys.path.remove(forks.TESTS)
    if words[0] == "-m":
        sys.path.insert(0, str(Path.cwd()))
        sys.argv = words[1:]
        if not hasattr(sys.modules.get(words[1]), "__path__"):
            sys.modules.pop(words[1], None)  # It runs as __main__ instead.
        runpy.run_module(words[1], run_name="__main__", alter_sys=True)
    elif words[0] == "-c":  # A worker, which names its module in the code.
        sys.argv = ["-c", *words[2:]]
        for name in [name for name in sys.modules if f"run_module({name!r}" in words[1]]:
            del sys.modules[name]
        exec(words[1], {})
    else:
        sys.path.insert(0, str(Path(words[0]).resolve().parent))
        sys.argv = words
        runpy.run_path(str(Path(words[0]).absolute()), run_name="__main__")


def run_and_exit(words):
    """Ends as Python does, but frees no modules. That would copy most pages, and cost more than a short command."""
    status = 0
    try:
        run(words)
    except SystemExit as ended:
        if not isinstance(ended.code, int | None):
            raise
        status = ended.code or 0
    threading._shutdown()
    atexit._run_exitfuncs()
    for stream in (sys.stdout, sys.stderr):
        if not stream.closed:
            stream.flush()
    os._exit(status)


def main():
    listener = socket.socket(fileno=int(sys.argv[1]))
    folder = Path(listener.getsockname()).parent
    forks.use_server_in(folder)
    gc.disable()
    for name in ("gym_core", "gym_adapters", "gym_cli", *_IMPORTED_LATE):
        import_package(name)
    build_models(pydantic.BaseModel)
    build_commands()
    save_coverage()
    generators = [each for each in gc.get_objects() if type(each) is random.Random]
    gc.freeze()  # A collection in a fork would copy every page that it looks at.
    gc.enable()

    words = take_request(serve(listener, folder), folder)
    for generator in generators:
        generator.seed()
    run_and_exit(words)


if __name__ == "__main__":
    main()
