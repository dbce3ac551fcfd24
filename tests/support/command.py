"""Runs the real `gym` command in a folder."""

import json
import math
import os
import random
import re
import socket
import subprocess
import sys
import time
from contextlib import suppress
from itertools import cycle, islice
from pathlib import Path

from support import forks

WORLD = Path(__file__).with_name("world.py")
PATIENT = Path(__file__).with_name("patient.py")
TOKEN, CAPTURE_TOKEN = "control-secret", "capture-secret"
TOKENS = {"GYM_CONTROL_TOKEN": TOKEN, "NEMO_GYM_TOKEN_CAPTURE_CONTROL_TOKEN": CAPTURE_TOKEN}

# Each test worker has its own ports, above those of Ray and NeMo Gym and below those that the kernel hands out.
_WORKER = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
_OWN_PORTS = range(20_001 + _WORKER % 32, 32_768, 32)
_next_ports = cycle(random.Random().sample(_OWN_PORTS, len(_OWN_PORTS)))


def wait_for(condition, seconds=60):
    deadline, used = time.monotonic() + seconds, time.thread_time()
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.002 + min(0.05, 9 * (time.thread_time() - used)))  # Leaves the cores to what is waited for.
        used = time.thread_time()
    return value


def stop_measured(processes):
    """Under `make coverage`, a process that is killed leaves no counts."""
    if "COVERAGE_RUN" in os.environ:
        for process in processes:
            process.terminate()
        for process in processes:
            with suppress(subprocess.TimeoutExpired):
                process.wait(3)


def free_port():
    """Not the kernel's choice: it may give that port again, or to a connection, before the server listens."""
    for port in islice(_next_ports, len(_OWN_PORTS)):
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port
    raise OSError(f"No port is free in {_OWN_PORTS}.")


def read_jsonl(path):
    return [json.loads(line) for line in Path(path).read_bytes().split(b"\n")[:-1]] if Path(path).exists() else []


def write_jsonl(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def in_order(rows):
    return sorted(rows, key=lambda row: (row["_ng_task_index"], row["_ng_rollout_index"]))


class Gym:
    def __init__(self, folder):
        self.folder = folder
        self.events = folder / "events.log"
        self._started = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        stop_measured(self._started)
        for process in self._started:
            process.kill()
            process.communicate()

    def start(self, *arguments, env=(), script=None, **options):
        process = subprocess.Popen(
            [sys.executable, *([script] if script else ["-m", "gym_cli"]), *map(str, arguments)],
            cwd=self.folder,
            env=os.environ | {"EVENTS": str(self.events)} | dict(env),
            text=True,
            **{"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options,
        )
        self._started.append(process)
        return process

    def __call__(self, *arguments, status=0, timeout=120, **options):
        return self.finish(self.start(*arguments, **options), status, timeout)

    def serve_model(self, *arguments, port=0, **options):
        """The process and its URL, once it is ready."""
        process = self.start("serve", "model", "--port", port, *arguments, env=TOKENS, **options)
        ready = process.stderr.readline()
        assert ready.startswith("Ready"), ready + process.stderr.read()
        return process, re.search(r"http://[\d.:]+", ready)[0]

    def finish(self, process, status=0, timeout=120):
        out, err = process.communicate(timeout=timeout)
        assert process.returncode == status, out + err
        assert "Traceback" not in err, err
        return subprocess.CompletedProcess(process.args, status, out, err)

    def skip(self, seconds):
        """Puts forward the clock of the commands that were started with `script=PATIENT`."""
        with (self.folder / "skips").open("ab") as skips:
            skips.write(bytes(math.ceil(seconds)))

    def json(self, *arguments, **options):
        return json.loads(self(*arguments, "--json", **options).stdout)

    def rows(self, name="out.jsonl"):
        return in_order(read_jsonl(self.folder / name))

    def logged(self, kind=None):
        return [event for event in read_jsonl(self.events) if kind in (None, event[0])]


def children_of(process, word):
    """The ids of its children whose command has this word."""
    commands = forks.started_by(process.pid)
    for folder in Path("/proc").glob("[0-9]*"):
        parent = _read(folder / "stat").rpartition(")")[2].split()[1:2]
        if parent == [str(process.pid)]:
            commands[int(folder.name)] = _read(folder / "cmdline")
    return [pid for pid, command in commands.items() if word in command]


def has_ended(pid):
    return ") Z " in (status := _read(Path(f"/proc/{pid}/stat"))) or not status


def _read(path):
    try:
        return path.read_text()
    except OSError:
        return ""
