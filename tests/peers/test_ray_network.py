"""Whole rollouts on a real Ray cluster whose two nodes are in network namespaces of their own, with one link."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from collections import Counter
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import pytest

from gym_adapters.storage.status import read_status
from support.command import WORLD, has_ended, read_jsonl, wait_for, write_jsonl
from support.harness import row

COUNT, PATIENCE = 6, 240
HEAD, OTHER, PORT = "10.77.0.1", "10.77.0.2", 6379
_RAY, _STARTED = (sys.executable, "-u", "-m", "ray.scripts.scripts"), "Ray runtime started"
_NOTICE_DEATH_SOON = {"health_check_period_ms": 1000, "health_check_timeout_ms": 3000}

LOCATED = """
import os
from support import world
from gym_adapters import tool

class Located(world.Walk):
    @tool
    def move(self, turn: int, size: int, who: str):
        world.log("at", turn, who, os.getpid(), os.readlink("/proc/self/ns/net"))
        return super().move(turn, size, who)
"""


class Host:
    """A network namespace with nothing in it but what the test starts there."""

    def __init__(self, stack, address, folder, env):
        self.address, self._folder, self._env, self._started = address, folder, env, []
        self._holder = subprocess.Popen(["unshare", "--net", "cat"], stdin=subprocess.PIPE)
        stack.callback(self._close)
        self.pid = self._holder.pid
        wait_for(lambda: self.name != str(Path("/proc/self/ns/net").readlink()))
        self.ip("link set lo up")

    @property
    def name(self):
        return str(Path(f"/proc/{self.pid}/ns/net").readlink())

    def start(self, *command):
        inside = ["nsenter", f"--net=/proc/{self.pid}/ns/net", *map(str, command)]
        with (self._folder / f"{self.address}.log").open("a") as log:
            self._started.append(subprocess.Popen(inside, cwd=self._folder, env=self._env, stdout=log, stderr=log))
        return self._started[-1]

    def ip(self, words):
        assert self.start("ip", *words.split()).wait() == 0

    def start_ray(self, *options):
        small = ["--num-cpus=1", f"--object-store-memory={100 * 2**20}", f"--node-ip-address={self.address}"]
        log = self._folder / f"{self.address}.log"
        before = log.read_text().count(_STARTED)
        ray = self.start(*_RAY, "start", "--block", *small, *options)
        wait_for(lambda: log.read_text().count(_STARTED) > before or ray.poll() is not None, PATIENCE)
        assert ray.poll() is None, log.read_text()
        return ray

    def _close(self):
        for process in self._started:
            kill_with_descendants(process)
        self._holder.communicate()


def kill_with_descendants(process):
    if process.poll() is None:
        for each in [*psutil.Process(process.pid).children(recursive=True), process]:
            with suppress(psutil.NoSuchProcess):
                each.kill()
    process.wait()


@pytest.fixture
def hosts(gym):
    with ExitStack() as stack:
        home = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")  # Without it, Ray asks for cloud metadata.
        env = os.environ | {"HOME": home, "RAY_TMPDIR": home, "RAY_ADDRESS": f"{HEAD}:{PORT}"}
        env |= {"EVENTS": str(gym.events), "PATH": f"{os.environ['PATH']}:/usr/sbin:/sbin"}
        env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(Path(__file__).parents[1]), env.get("PYTHONPATH")]))
        head, other = (Host(stack, address, gym.folder, env) for address in (HEAD, OTHER))
        head.ip(f"link add wire type veth peer name wire netns {other.pid}")
        for host in (head, other):
            host.ip(f"address add {host.address}/24 dev wire")
            host.ip("link set wire up")
        assert head.start(*_RAY, "get-auth-token", "--generate").wait() == 0
        config = f"--system-config={json.dumps(_NOTICE_DEATH_SOON)}"
        head.start_ray("--head", f"--port={PORT}", "--include-dashboard=false", config)
        yield head, other


@pytest.mark.timeout(1200)
def test_a_worker_a_node_the_link_and_the_owner_fail_and_every_rollout_ends_once(gym, hosts):
    def while_the_run_lives(condition):
        found = wait_for(lambda: condition() or owner.poll() is not None, PATIENCE)
        assert owner.poll() is None, (gym.folder / f"{HEAD}.log").read_text()
        return found

    def held_on(host, turn):
        """The worker there, once every rollout has come to that turn on it."""

        def worker():
            seen = [(who, pid) for _, at, who, pid, name in gym.logged("at") if (at, name) == (turn, host.name)]
            living = Counter(pid for _, pid in set(seen) if not has_ended(pid))
            return next((pid for pid, count in living.items() if count == COUNT), None)

        return while_the_run_lives(worker)

    def wait_for_two_workers():
        def count():
            status = read_status(gym.folder / "out_journal.sqlite")
            return len(status.get("pace", {}).get("workers_busy", ()))

        while_the_run_lives(lambda: count() == 2)

    def release(turn):
        (gym.folder / f"hold-tool-{turn}").unlink()

    head, other = hosts
    (gym.folder / "located.py").write_text(LOCATED)
    write_jsonl(gym.folder / "rows.jsonl", [row(f"task-{index}", name=f"task-{index}") for index in range(COUNT)])
    command = ["eval", "run", "--environment", "located.py:Located", "--input", "rows.jsonl", "--capture-tokens"]
    command += ["--engine", "scripted", "--model", f"{WORLD}:walk_script", "--max-attempts", 1, "--output"]
    gym(*command, "whole.jsonl", env={"PYTHONPATH": str(Path(__file__).parents[1])})
    gym.events.unlink()
    for turn in range(5):  # A turn for each fault: a step that meets several would be suspected of causing them.
        (gym.folder / f"hold-tool-{turn}").touch()
    on_ray = [sys.executable, "-m", "gym_cli", *command, "out.jsonl", "--executor", "ray", "--workers"]
    node, owner = other.start_ray(f"--address={HEAD}:{PORT}"), head.start(*on_ray, 2)

    while_the_run_lives(lambda: sum(event[1] == 0 for event in gym.logged("at")) == COUNT)
    os.kill(next(pid for *_, pid, name in gym.logged("at") if name == head.name), signal.SIGKILL)
    held_on(other, 0)
    release(0)

    held_on(other, 1)
    kill_with_descendants(node)
    held_on(head, 1)
    release(1)

    on_the_head = held_on(head, 2)
    other.start_ray(f"--address={HEAD}:{PORT}")
    wait_for_two_workers()
    os.kill(on_the_head, signal.SIGKILL)
    held_on(other, 2)
    release(2)

    cut_off = held_on(other, 3)
    other.ip("link set wire down")
    held_on(head, 3)
    release(3)  # The worker that is cut off finishes this step too, and has writes to send when the link is back.
    held_on(head, 4)
    other.ip("link set wire up")
    wait_for(lambda: has_ended(cut_off), PATIENCE)

    last = held_on(head, 4)
    owner.kill()
    wait_for(lambda: has_ended(last), PATIENCE)
    release(4)
    assert head.start(*on_ray, 1).wait() == 0

    assert gym.rows() == gym.rows("whole.jsonl") and len(gym.rows()) == COUNT
    rows = [read_jsonl(gym.folder / f"{name}_training_rows.jsonl") for name in ("out", "whole")]
    assert sorted(rows[0], key=str) == sorted(rows[1], key=str)
    assert (len(gym.logged("model")), len(gym.logged("verify"))) == (6 * COUNT, COUNT)  # No finished step ran again.
