"""`--isolate`: whatever one session does to its process, it costs one rollout."""

import os
import signal

import pytest

from gym_adapters import ProcessExecutor, Resources, Rollouts
from gym_adapters.engines import ScriptedEngine
from support.command import PATIENT, WORLD, has_ended, wait_for, write_jsonl
from support.harness import row

ENVIRONMENT = """
import ctypes, os, re, subprocess, threading
from gym_adapters import Resources
from support.world import log

class Hostile(Resources):
    def verify(self, response):
        log("pid", os.getpid())
        match self.task["does"]:
            case "spin":
                log("pid", subprocess.Popen(["sleep", "600"]).pid)
                re.match("(a+)+b", "a" * 99)  # It holds the interpreter's lock.
            case "wait":
                log("waiting", os.getpid())
                threading.Event().wait()
            case "crash":
                ctypes.string_at(0)
            case "hoard":
                self.hoard = [bytearray(2**24) for _ in range(2**7)]
        return 1
"""
ENV = {"PYTHONPATH": str(WORLD.parents[1])}
RUN = ["eval", "run", "--engine", "scripted", "--output", "out.jsonl", "--isolate"]


def lay_out(gym, deeds):
    (gym.folder / "hostile.py").write_text(ENVIRONMENT)
    write_jsonl(
        gym.folder / "rows.jsonl", [{"responses_create_params": {"input": "Hi"}, "does": each} for each in deeds]
    )
    return [*RUN, "--environment", "hostile.py:Hostile", "--input", "rows.jsonl"]


def all_have_ended(gym):
    return all(has_ended(pid) for _, pid in gym.logged("pid"))


@pytest.mark.slow
def test_each_hostile_verifier_costs_its_own_rollout(gym):
    command = lay_out(gym, ["spin", "crash", "hoard", *["score"] * 7])
    assert "Raise the limit" in gym(*command, "--isolate-memory", 20, env=ENV, status=1).stderr
    limits = ["--isolate-memory", 400, "--step-timeout", 3600, "--max-attempts", 1]
    process = gym.start(*command, *limits, env=ENV, script=PATIENT)
    wait_for(lambda: (len(gym.rows()), len(gym.rows("out_failures.jsonl")), len(gym.logged("pid"))) == (7, 2, 11))
    gym.skip(3601)  # Only the one that spins is left.
    ran = gym.finish(process, 1)
    assert "Segmentation fault" in ran.stderr and "in verify" in ran.stderr
    failures = gym.rows("out_failures.jsonl")
    assert [row["failure_kind"] for row in failures] == ["environment_timeout", "session_lost", "environment_error"]
    assert "MemoryError" in failures[2]["_ng_failure_message"]
    assert [row["reward"] for row in gym.rows()] == [1] * 7
    wait_for(lambda: all_have_ended(gym))


def test_a_session_that_is_sent_sigint_dies_of_it(gym):
    run = gym.start(*lay_out(gym, ["wait", "score"]), "--max-attempts", 1, env=ENV)
    [[_, pid]] = wait_for(lambda: gym.logged("waiting"))
    os.kill(pid, signal.SIGINT)
    assert "Traceback" not in gym.finish(run, 1).stderr
    assert [row["failure_kind"] for row in gym.rows("out_failures.jsonl")] == ["session_lost"]
    assert [row["reward"] for row in gym.rows()] == [1]


def test_a_killed_run_leaves_no_process(gym):
    run = gym.start(*lay_out(gym, ["spin"]), env=ENV)
    wait_for(lambda: len(gym.logged("pid")) == 2)
    run.kill()
    wait_for(lambda: all_have_ended(gym))


@pytest.mark.parametrize("name", ["counter", "blackjack"])
def test_results_are_those_of_one_process(gym, name):
    gym(*RUN, "--environment", name, "--num-repeats", 3)
    isolated = gym.rows()
    gym(*RUN[:-1], "--environment", name, "--num-repeats", 3, "--overwrite")
    assert isolated == gym.rows()


def test_sessions_print_and_draw_their_own_numbers(gym):
    command = lay_out(gym, ["score"] * 3)
    drawing = ENVIRONMENT.replace("return 1", "print('said'); return DICE.random()")
    (gym.folder / "hostile.py").write_text(f"import random\nDICE = random.Random()\n{drawing}")
    assert gym(*command, env=ENV | {"PYTHONUNBUFFERED": ""}).stderr.count("said") == 3
    assert len({row["reward"] for row in gym.rows()}) == 3


def test_a_thread_that_a_fork_would_lack_is_refused(gym):
    command = lay_out(gym, ["score"])
    pool = "from concurrent.futures import ThreadPoolExecutor\n(POOL := ThreadPoolExecutor()).submit(int)"
    (gym.folder / "hostile.py").write_text(pool + ENVIRONMENT)
    assert "starts a thread" in gym(*command, env=ENV, status=1).stderr


def test_a_class_of_the_main_script_is_sent_along():
    scripted = type("Mine", (Resources,), {"verify": lambda self, response: os.getpid(), "__module__": "__main__"})
    with Rollouts(scripted, ScriptedEngine(), journal=None, executor=ProcessExecutor()) as rollouts:
        [outcome] = rollouts.run(row()).outcomes
    assert outcome.reward not in (None, os.getpid())
