"""One rollout cannot take the run down, and a dead run's processes cannot touch the next."""

import os
import signal
import textwrap

import pytest

from support.command import PATIENT, has_ended, read_jsonl, wait_for, write_jsonl
from support.harness import row

HEAD = """
import multiprocessing, os, subprocess, sys, threading, time
from pathlib import Path
from gym_adapters import Resources

class Mine(Resources):
    checkpoint_mode = "stateless"

"""


def command(gym, verify, rows, *flags):
    (gym.folder / "mine.py").write_text(HEAD + textwrap.indent(textwrap.dedent(verify), "    "))
    write_jsonl(gym.folder / "rows.jsonl", rows)
    paths = ["--input", "rows.jsonl", "--output", "out.jsonl"]
    return ["eval", "run", "--environment", "mine.py:Mine", "--engine", "scripted", *paths, *flags]


def test_a_step_that_kills_the_process_fails_and_its_neighbour_does_not(gym):
    verify = """
    def verify(self, response):
        if self.task["is_fatal"]:
            os._exit(70)
        if not Path("calm").exists():  # It is in flight at the first deaths too.
            time.sleep(100)
        return 1
    """
    run = command(gym, verify, [row(is_fatal=True), row(is_fatal=False)])
    for _ in range(3):
        gym(*run, status=70)
    (gym.folder / "calm").touch()
    for status in (70, 70, 1):
        gym(*run, status=status)
    [failure] = read_jsonl(gym.folder / "out_failures.jsonl")
    assert (failure["_ng_task_index"], failure["_ng_failure_terminal"]) == (0, True)
    assert "that the process died" in failure["_ng_failure_message"]
    assert [result["reward"] for result in gym.rows()] == [1]


def test_stopping_a_run_again_and_again_in_one_step_fails_nothing(gym):
    verify = """
    def verify(self, response):
        if not Path("calm").exists():
            Path("verifying").touch()
            time.sleep(100)
        return 1
    """
    run = command(gym, verify, [row()])
    for _ in range(6):
        process = gym.start(*run, script=PATIENT)
        wait_for((gym.folder / "verifying").exists)
        (gym.folder / "verifying").unlink()
        process.terminate()
        gym.finish(process, 143)
    (gym.folder / "calm").touch()
    assert gym.json(*run)["scored"] == 1


def test_forked_children_are_not_the_run(gym):
    verify = """
    def verify(self, response):
        child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(100,))
        child.start()
        child.terminate()
        child.join()
        if not (pid := os.fork()):
            sys.exit(3)
        return {"reward": 1, "codes": [child.exitcode, os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])]}
    """
    assert "SIGTERM" not in gym(*command(gym, verify, [row()])).stderr
    assert gym.rows()[0]["codes"] == [-15, 3]


def test_the_journal_outlives_hung_threads_that_leave_no_room_for_more(gym):
    verify = """
    def start_within_limit(thread, start=threading.Thread.start):
        if threading.active_count() >= 8:
            raise RuntimeError("can't start new thread")
        start(thread)

    threading.Thread.start = start_within_limit

    def verify(self, response):
        threading.Event().wait()
    """
    # The run stops in its second dozen. The other rows are for a machine so slow that earlier steps time out too.
    run = command(gym, verify, [row()] * 1200, "--concurrency", 12, "--step-timeout", 2, "--max-attempts", 1)
    assert "stuck in code that has timed out" in gym(*run, status=1).stderr
    assert read_jsonl(gym.folder / "out_failures.jsonl")


@pytest.mark.parametrize("flags", [[], ["--isolate"]], ids=["in_process", "isolated"])
@pytest.mark.parametrize("start", ["os.system(JOB)", "subprocess.run(JOB, shell=True, env={})"])
def test_a_killed_runs_daemon_is_gone_before_the_next_attempt(gym, start, flags):
    verify = f"""
    def verify(self, response):
        JOB = "setsid sleep 100 >/dev/null 2>&1 & echo $! >draft; mv draft pid"
        if not Path("pid").exists():
            {start}
            time.sleep(100)
        stat = Path("/proc", Path("pid").read_text().strip(), "stat")
        return float(not stat.exists() or ") Z " in stat.read_text())
    """
    process = gym.start(*(run := command(gym, verify, [row()], *flags)))
    wait_for((gym.folder / "pid").exists)
    assert not has_ended((gym.folder / "pid").read_text().strip())
    process.kill()
    process.wait()
    assert gym.json(*run)["mean_reward"] == 1


def test_what_a_run_that_ended_has_left_on_purpose_stays(gym):
    verify = """
    def verify(self, response):
        if not Path("pid").exists():
            os.system("setsid sleep 100 >/dev/null 2>&1 & echo $! >pid")
        return 1
    """
    for _ in range(2):
        gym(*command(gym, verify, [row()], "--overwrite"))
    pid = int((gym.folder / "pid").read_text())
    assert not has_ended(pid)
    os.kill(pid, signal.SIGKILL)
