"""`gym eval run` beside NeMo Gym's stack, on one model server: CPU per turn, start, memory and the cost of a kill.

CPU counts all of a side's processes, from its first model call until its collector has exited. The model's is left out.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import httpx
from measuring import cpu_seconds, has_exited, missed, pss_mib, ratio, rss_mib
from work.counter import row_of

from support.command import free_port, read_jsonl, wait_for, write_jsonl
from support.nemo import Stack, their_policy

WORK, TURNS, SERVER = Path(__file__).with_name("work"), 16, "example_session_state_mgmt"
CLIENT = httpx.Client(trust_env=False, timeout=60)


@contextmanager
def running(*command, fast=True, **options):
    env = os.environ | {"GYM_FAST": str(int(fast)), "GYM_CONTROL_TOKEN": "bench"}
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([sys.executable, *map(str, command)], env=env, **quiet, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def is_up(url):
    try:
        return CLIENT.get(url).is_success
    except httpx.TransportError:
        return time.sleep(0.05)


class Model:
    def __init__(self, stack, turns, url=None):
        """`url` is that of a model that is running already."""
        self.turns, self.url = turns, url or f"http://127.0.0.1:{(port := free_port())}/v1"
        if not url:
            stack.enter_context(running(WORK / "model.py", port, turns))
        wait_for(lambda: is_up(f"{self.url}/calls"))

    def calls(self):
        return CLIENT.get(f"{self.url}/calls").json()

    def rows(self, folder, count):
        return write_jsonl(Path(folder, "rows.jsonl"), [row_of(self.turns)] * count)

    def watch(self, start, servers, output, count):
        """Milliseconds of CPU per turn, seconds to the first call, and the highest memory."""
        before, began, collector = self.calls(), time.monotonic(), start()
        wait_for(lambda: self.calls() > before or time.sleep(0.01), 300)
        first, pids = time.monotonic() - began, [collector.pid, *servers]
        cpu, most = cpu_seconds(pids), (0, 0)
        while not has_exited(collector):
            most = (rss, pss_mib(pids)) if (rss := rss_mib(pids)) > 1.02 * most[0] else most
            time.sleep(0.25)
        cpu = cpu_seconds(pids) - cpu
        assert [row["reward"] for row in read_jsonl(output)] == [1] * count
        return {"cpu": 1000 * cpu / count / self.turns, "start": first, "memory": most[0], "pss": most[1]}


def run_command(model, folder, count, concurrency, *source):
    source = source or ("--environment", f"{WORK}/counter.py:Counter", "--model-url", model.url)
    files = ("--input", model.rows(folder, count), "--output", f"{folder}/out.jsonl")
    return "-m", "gym_cli", "eval", "run", *source, *files, "--concurrency", concurrency


class Side(ExitStack):
    """The servers and the collector of one run, in a folder of their own."""

    def __init__(self, model):
        super().__init__()
        self.folder = self.enter_context(tempfile.TemporaryDirectory())
        self._model, self._servers = model, []

    def serve(self, *command):
        """Returns the server's URL once it is up. Its port is added to the command."""
        port = free_port()
        self._servers.append(self.enter_context(running(*command, "--port", port, cwd=self.folder)).pid)
        wait_for(lambda: is_up(f"http://127.0.0.1:{port}/health"))
        return f"http://127.0.0.1:{port}"

    def measure(self, command, count, **options):
        def start():
            return self.enter_context(running(*command, **options))

        return self._model.watch(start, self._servers, f"{self.folder}/out.jsonl", count)


def ours(model, count, concurrency, *, fast=True, is_served=False):
    with Side(model) as side:
        serve, source = partial(side.serve, "-m", "gym_cli", "serve"), ()
        if is_served:
            policy = serve("model", "--model-url", model.url, "--store", "model.sqlite")
            tools = serve("resources", f"{WORK}/counter.py:Counter")
            calls = ("--model-url", f"{policy}/v1", "--resources-url", tools)
            source = "--agent-url", serve("agent", *calls, "--store", "agent.sqlite")
        found = side.measure(run_command(model, side.folder, count, concurrency, *source), count, fast=fast)
        return found | {"peak": max(note["running"] for note in read_jsonl(f"{side.folder}/out_timeline.jsonl"))}


def least(model, count, concurrency, *, is_served=False):
    """See work/least.py."""
    with Side(model) as side:
        serve, source = partial(side.serve, WORK / "least.py", "serve"), ("model", model.url)
        if is_served:
            policy = serve("model", model.url)
            source = "agent", serve("agent", f"{policy}/v1", serve("resources"))
        command = (WORK / "least.py", "collect", *source, model.turns, count, concurrency)
        return side.measure(command, count, cwd=side.folder)


def collect(stack, servers, model, output, count, concurrency):
    """One run of NeMo Gym's collector."""
    words = (f"{SERVER}_simple_agent", model.rows(stack.folder, count), output, "--concurrency", concurrency)
    plain = ("--no-health-check", "--disable-aggregation")
    return model.watch(lambda: stack.start_collecting(*words, *plain)[0], servers, output, count)


def theirs(model, work):
    """One start of the stack, and a collection for each count and concurrency."""
    config = {
        "config_paths": [f"resources_servers/{SERVER}/configs/{SERVER}.yaml"],
        "policy_model": their_policy(model.url),
    }
    began, found = time.monotonic(), []
    with tempfile.TemporaryDirectory() as folder, Stack(Path(folder), config) as stack:
        ready, servers = time.monotonic() - began, stack.pids
        idle = rss_mib(servers)
        for count, concurrency in work:
            run = collect(stack, servers, model, f"{folder}/{count}-{concurrency}.jsonl", count, concurrency)
            found.append(run | {"start": ready + run["start"], "idle": idle})
    return found


def repeated_after_a_kill(model, count):
    with tempfile.TemporaryDirectory() as folder:
        before, command = model.calls(), run_command(model, folder, count, count)
        with running(*command):
            wait_for(lambda: model.calls() - before > count * model.turns / 2 or time.sleep(0.02))
        made = model.calls() - before
        with running(*command) as again:
            assert again.wait() == 0
        return model.calls() - before - count * model.turns, made


def column(runs, name):
    return [run[name] for run in runs]


def at_ten_times_the_rollouts(model):
    usual, large = ours(model, 512, 512), ours(model, 5120, 5120)
    ratio("Start to first call, 5,120 at once / 512", [large["start"]], [usual["start"]], "s")
    ratio("Memory at 5,120 / 512", [large["memory"]], [usual["memory"]], "MiB")
    repeated, made = repeated_after_a_kill(model, 5120)
    ratio(f"Calls repeated, of {made} before a SIGKILL / the concurrency", [repeated], [5120], "calls", at_most=1)


def main(rounds):
    with ExitStack() as stack:
        model, runs = Model(stack, TURNS), {}
        for _ in range(rounds):
            peer, crowded = theirs(model, [(256, 64), (512, 512)])
            one_round = {
                "peer": peer,
                "peer 512": crowded,
                "fast": ours(model, 256, 64),
                "plain": ours(model, 256, 64, fast=False),
                "served": ours(model, 256, 64, is_served=True),
                "least": least(model, 256, 64),
                "least served": least(model, 256, 64, is_served=True),
                "512": ours(model, 512, 512),
                "idle": ours(model, 16, 1),
            }
            for name, run in one_round.items():
                runs.setdefault(name, []).append(run)
        cpu = {name: column(each, "cpu") for name, each in runs.items()}
        ratio("CPU per turn, NeMo Gym / ours with fast", cpu["peer"], cpu["fast"], "ms", at_least=10)
        ratio("CPU per turn, NeMo Gym / ours on httpx", cpu["peer"], cpu["plain"], "ms", at_least=4)
        ratio("CPU per turn, NeMo Gym / our three servers", cpu["peer"], cpu["served"], "ms", at_least=3)
        ratio("CPU per turn, NeMo Gym / the least in one process", cpu["peer"], cpu["least"], "ms")
        ratio("CPU per turn, NeMo Gym / the least as three servers", cpu["peer"], cpu["least served"], "ms")
        ratio("Start to first call", column(runs["peer"], "start"), column(runs["fast"], "start"), "s", at_least=20)
        ratio("Memory, idle", column(runs["peer"], "idle"), column(runs["idle"], "memory"), "MiB", at_least=15)
        ratio("Memory at 512", column(runs["peer 512"], "memory"), column(runs["512"], "memory"), "MiB", at_least=15)
        ratio("The same in proportional set size", column(runs["peer 512"], "pss"), column(runs["512"], "pss"), "MiB")
        crowd = ours(model, 8192, 8192)
        assert crowd["peak"] == 8192, crowd
        ratio("CPU per turn, 8,192 in flight / 64", [crowd["cpu"]] * rounds, cpu["fast"], "ms", at_most=1.5)
        repeated, made = repeated_after_a_kill(model, 512)
        ratio(f"Calls repeated, of {made} before a SIGKILL / the concurrency", [repeated], [512], "calls", at_most=1)
        at_ten_times_the_rollouts(model)
        long = Model(stack, 10 * TURNS)
        for name, options in {"fast": {}, "plain": {"fast": False}, "served": {"is_served": True}}.items():
            ratio(f"CPU per turn, {name}, 160 turns / 16", [ours(long, 16, 16, **options)["cpu"]], cpu[name][-1:], "ms")
    return bool(missed)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    sys.exit(main(parser.parse_args().rounds))
