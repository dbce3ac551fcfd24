"""What the host does to a sandbox never becomes a score. Only processes and files that a test has made are touched."""

import errno
import itertools
import os
import re
import signal
import subprocess
import time
import uuid
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import anyio
import pytest

from gym_adapters import Bubblewrap, Rollouts, Sandbox, Unconfined
from gym_adapters.engines import ScriptedEngine
from gym_adapters.sandboxes import folders, supervising
from gym_adapters.sandboxes.endings import Endings
from gym_core import SetupError
from gym_core.sandbox.commands import Completed, TimeLimit
from support.clock import LIMIT, Clock
from support.command import wait_for
from support.harness import row, run_one, tool_outputs
from support.sandboxed import Described, commands, processes_marked_under

pytestmark = pytest.mark.anyio

KERNEL = tuple(map(int, re.findall(r"\d+", os.uname().release)[:2]))


@pytest.mark.parametrize("after", ["", "; echo went on"], ids=["by its code", "by the shell's notice"])
async def test_a_command_whose_process_the_host_kills_runs_again_on_the_same_files(after):
    name = f"nap-{uuid.uuid4().hex}"
    nap = 'mkfifo /dev/shm/pipe; trap "exit 0" USR1; while :; do read -t 0.05 <> /dev/shm/pipe; done'
    script = f"echo x >> log; (exec -a {name} bash -c '{nap}'){after}"

    def napping(but=()):
        return [pid for pid in processes_marked_under(name) if pid not in but and has_its_trap(Path("/proc", pid))]

    def has_its_trap(process):
        with suppress(OSError):
            caught = int((process / "status").read_text().partition("SigCgt:")[2].split()[0], 16)
            return (process / "cmdline").read_text().startswith(name) and caught & 1 << (signal.SIGUSR1 - 1)
        return False

    def kill_the_first_and_wake_the_second():
        [first] = wait_for(napping)
        os.kill(int(first), signal.SIGKILL)
        [second] = wait_for(lambda: napping(but=[first]))
        os.kill(int(second), signal.SIGUSR1)

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(anyio.to_thread.run_sync, kill_the_first_and_wake_the_second)
        outcome = await run_one(Described, commands(script))

    [output] = tool_outputs(outcome)
    assert "Killed" not in output and output.endswith("[exit code 0]")
    assert outcome.result["files"].endswith("seeded\nx\n")


@pytest.mark.skipif(KERNEL < (6, 15), reason="only a newer kernel tells how another's child has ended")
async def test_a_kill_that_a_program_reports_as_a_failure_is_not_scored(monkeypatch):
    name, kills, look = f"test-{uuid.uuid4().hex}", [], Endings.look
    runner = f"import subprocess as s; exit(s.call(['{name}', '3'], executable='sleep') != 0)"

    def look_and_kill(endings):
        tests = [pid for pid in processes_marked_under(f"{name}\0") if not kills]
        look(endings)
        for pid in tests:
            kills.append(pid)
            os.kill(int(pid), signal.SIGKILL)

    class Graded(Sandbox):
        async def verify(self, response):
            return (await self.run(f'python -c "{runner}"')).code == 0

    monkeypatch.setattr(Endings, "look", look_and_kill)
    assert (await run_one(Graded, commands(), max_attempts=1)).reward == 1 and len(kills) == 1


async def test_the_end_of_what_a_command_has_left_is_no_kill():
    class Graded(Sandbox):
        async def verify(self, response):
            done = await self.run("sleep 600 & sleep 0.3")
            return done.left_processes and not done.shows_a_kill

    assert (await run_one(Graded, commands())).reward == 1


@pytest.mark.parametrize("harm", [Path.unlink, lambda file: file.write_text("")], ids=["removed", "emptied"])
async def test_what_the_host_harms_in_the_base_is_made_again(tmp_path, monkeypatch, harm):
    monkeypatch.setenv("GYM_SANDBOX_DIR", str(tmp_path))
    harmed = []

    def model(request):
        for file in tmp_path.glob("*/*/*/etc/passwd"):
            harmed.append(file)
            harm(file)
        for device in tmp_path.glob("*/*/*/urandom"):  # Only root has its own.
            device.unlink()
        return commands("whoami")(request)

    assert tool_outputs(await run_one(Described, model, max_attempts=1)) == ["root\n[exit code 0]"] and harmed


async def test_a_command_that_ran_on_a_harmed_base_runs_again(tmp_path, monkeypatch):
    monkeypatch.setenv("GYM_SANDBOX_DIR", str(tmp_path))
    harmed, start = [], subprocess.Popen

    def start_on_a_harmed_base(words, **options):
        if "whoami" in words and not harmed:
            harmed.extend(file.write_text("") for file in tmp_path.glob("*/*/*/etc/passwd"))
        return start(words, **options)

    monkeypatch.setattr("gym_adapters.sandboxes.bubblewrap.subprocess", SimpleNamespace(**vars(subprocess)))
    monkeypatch.setattr("gym_adapters.sandboxes.bubblewrap.subprocess.Popen", start_on_a_harmed_base)
    outcome = await run_one(Described, commands("whoami"), max_attempts=1)
    assert tool_outputs(outcome) == ["root\n[exit code 0]"] and harmed


@pytest.mark.parametrize("chosen", [Bubblewrap, Unconfined])
async def test_a_command_that_kills_itself_is_a_result_and_counts_once(monkeypatch, chosen):
    monkeypatch.setattr(Described, "backend", chosen())
    outcome = await run_one(Described, commands("echo x >> log; kill -9 $$"), max_attempts=1)
    assert tool_outputs(outcome)[0].endswith("[exit code 137]") and outcome.result["files"].endswith("seeded\nx\n")


@pytest.mark.parametrize("victim", ["$$", "$PPID"], ids=["the command", "our shell"])
async def test_an_unconfined_kill_that_does_not_come_again_is_not_scored(tmp_path, victim):
    class Graded(Sandbox):
        backend = Unconfined()

        async def verify(self, response):
            return (await self.run(f"if mkdir {tmp_path}/once; then kill -TERM {victim}; fi")).code == 0

    assert (await run_one(Graded, commands(), max_attempts=1)).reward == 1 and (tmp_path / "once").exists()


@pytest.mark.parametrize("chosen", [Bubblewrap, Unconfined])
async def test_sandboxes_go_on_when_a_cleaner_takes_all_their_folders(tmp_path, monkeypatch, chosen):
    monkeypatch.setenv("GYM_SANDBOX_DIR", str(tmp_path))
    monkeypatch.setattr(Described, "backend", chosen())
    removed = []

    def model(request):
        if not removed:
            removed.extend(tmp_path.iterdir())
            folders.remove_tree(*removed)
        return commands("echo x >> log")(request)

    outcome = await run_one(Described, model, max_attempts=1)
    assert outcome.result["files"].endswith("seeded\nx\n") and removed


def overwrite(file):
    written = file.stat().st_mtime_ns
    while file.stat().st_mtime_ns == written:  # A file's time moves in steps.
        file.write_text("ruined\n")


@pytest.mark.parametrize(
    ("harm", "command"),
    [
        (Path.unlink, "true"),
        (Path.unlink, "grep seeded log"),
        (Path.unlink, "echo x >> log"),
        (lambda file: file.write_text(""), "cp log copy"),
        (overwrite, "cp log copy"),
    ],
    ids=["seen by verify", "by a failure", "by a write", "after it has spread", "of the same size"],
)
async def test_live_files_that_the_host_harms_are_not_scored(tmp_path, monkeypatch, harm, command):
    unharmed = await run_one(Described, commands(command))
    monkeypatch.setenv("GYM_SANDBOX_DIR", str(tmp_path))
    harms = [harm]

    def model(request):
        if harms:
            [file] = tmp_path.glob("*/*/*/saved/sandbox/log")
            harms.pop()(file)
        return commands(command)(request)

    outcome = await run_one(Described, model, max_attempts=1)
    assert outcome.result["files"] == unharmed.result["files"] and tool_outputs(outcome) == tool_outputs(unharmed)


async def test_a_passing_fault_in_a_verifiers_write_is_not_blamed_on_the_model():
    faults = [Completed(1, b"cat: write error: Input/output error")]

    class Flaky(Bubblewrap):
        def open(self, *args):
            box = super().open(*args)
            run = box.run
            box.run = lambda command: faults.pop() if command.stdin and faults else run(command)
            return box

    class Graded(Sandbox):
        backend = Flaky()

        async def verify(self, response):
            await self.write("test.sh", "true")
            return (await self.run("sh test.sh")).code == 0

    assert (await run_one(Graded, commands())).reward == 1 and not faults


class HarmedOnce:
    """An environment that makes files, and a model that counts their bytes just after the host has harmed one."""

    def __init__(self, root, chosen, files, harm):
        self.root, self.harm, self.harmed, self.hiccups = root, harm, [], 0

        class Counted(Sandbox):
            backend = chosen()

            async def seed(self):
                await self.run(f"mkdir many; for n in $(seq {files}); do echo > many/$n; done")

            async def verify(self, response):
                return response.output_text.split()[0] == str(files)

        self.environment = Counted

    def reply(self, request):
        if request.messages[-1]["role"] != "tool":
            if not self.harmed:
                self.harmed.extend(self.root.glob("**/many/2"))
                self.harm(*self.harmed)
            return commands("cat many/* | wc -c")(request)
        if self.hiccups:
            self.hiccups -= 1
            raise RuntimeError("A fault that passes.")
        return request.messages[-1]["content"]


def truncate(file):
    file.write_text("")


HARMS = [(2, Path.unlink), (40, truncate), (1100, Path.unlink)]


@pytest.mark.parametrize("hiccups", [0, 1])
@pytest.mark.parametrize("chosen", [Bubblewrap, Unconfined])
@pytest.mark.parametrize(("files", "harm"), HARMS)
async def test_a_harmed_file_is_not_scored_even_after_a_retry(tmp_path, monkeypatch, chosen, files, harm, hiccups):
    monkeypatch.setenv("GYM_SANDBOX_DIR", str(tmp_path))
    case = HarmedOnce(tmp_path, chosen, files, harm)
    case.hiccups = hiccups
    assert (await run_one(case.environment, case.reply, max_attempts=1 + hiccups)).reward == 1
    assert case.harmed and not case.hiccups


@pytest.mark.parametrize("chosen", [Bubblewrap, Unconfined])
async def test_harm_that_comes_again_is_not_scored_either(tmp_path, monkeypatch, chosen):
    monkeypatch.setenv("GYM_SANDBOX_DIR", str(tmp_path))
    harms = [Path.unlink, Path.unlink]

    class Harmed(Sandbox):
        backend = chosen()

        async def seed(self):
            await self.run("echo 1 > answer")
            if harms:
                harms.pop()(*tmp_path.glob("**/answer"))

        async def verify(self, response):
            return (await self.run("cat answer")).output == "1\n"

    assert (await run_one(Harmed, commands(), max_attempts=1)).reward == 1 and not harms


async def test_a_file_that_is_cut_short_among_very_many_is_found_before_the_verdict(tmp_path, monkeypatch):
    monkeypatch.setenv("GYM_SANDBOX_DIR", str(tmp_path))
    case = HarmedOnce(tmp_path, Bubblewrap, 1100, truncate)
    assert (await run_one(case.environment, case.reply, max_attempts=1)).reward == 1 and case.harmed


async def test_kept_files_are_checked_before_a_members_reply_is_saved(tmp_path, monkeypatch):
    monkeypatch.setenv("GYM_SANDBOX_DIR", str(tmp_path))
    case, seen = HarmedOnce(tmp_path, Bubblewrap, 1100, truncate), set()

    def model(request):
        if request.rollout_id == "0-0":
            return "1100"
        seen.update(each["content"].split()[0] for each in request.messages if each["role"] == "tool")
        return case.reply(request)

    async with Rollouts(case.environment, ScriptedEngine(model), journal=None, keep_steps=True) as rollouts:
        await rollouts.run(row())
        [member] = (await rollouts.wait_for(await rollouts.fork("0-0", turn=0))).outcomes
    assert member.reward == 1 and case.harmed and seen == {"1100"}


async def test_a_file_that_is_cut_short_among_very_many_is_not_scored_after_a_retry(tmp_path, monkeypatch):
    monkeypatch.setenv("GYM_SANDBOX_DIR", str(tmp_path))
    case = HarmedOnce(tmp_path, Bubblewrap, 1100, truncate)
    case.hiccups = 1
    assert (await run_one(case.environment, case.reply, max_attempts=2)).reward == 1 and case.harmed


async def test_a_disk_that_is_too_full_for_a_members_files_stops_the_run(monkeypatch):
    def write_to_a_full_disk(*args):
        raise OSError(errno.ENOSPC, "No space left on device")

    environment = HarmedOnce(None, Bubblewrap, 2, None).environment
    with pytest.raises(SetupError, match="is full"):
        async with Rollouts(
            environment, ScriptedEngine(lambda request: "2"), journal=None, keep_steps=True
        ) as rollouts:
            await rollouts.run(row())
            monkeypatch.setattr("gym_adapters.sandboxes.folders.write_tree", write_to_a_full_disk)
            await rollouts.wait_for(await rollouts.fork("0-0", turn=0))


async def test_an_unconfined_file_may_grow_between_commands():
    class Logging(Sandbox):
        backend = Unconfined()

        async def seed(self):
            Path((await self.run("touch log; pwd")).output.strip(), "log").write_text("As a daemon does.")

        async def verify(self, response):
            return 1

    assert (await run_one(Logging, commands("ls"), max_attempts=1)).reward == 1


@pytest.mark.parametrize(("files", "harm"), HARMS)
async def test_a_fork_does_not_inherit_a_reply_that_was_made_from_harmed_files(tmp_path, monkeypatch, files, harm):
    monkeypatch.setenv("GYM_SANDBOX_DIR", str(tmp_path))
    case, reached, forked = HarmedOnce(tmp_path, Bubblewrap, files, harm), anyio.Event(), anyio.Event()

    async def model(request):
        if request.messages[-1]["role"] == "tool" and request.rollout_id == "0-0":
            reached.set()
            await forked.wait()
        return case.reply(request)

    async with Rollouts(case.environment, ScriptedEngine(model), journal=None, keep_steps=True) as rollouts:
        await rollouts.submit(row())
        await reached.wait()
        [member] = (await rollouts.wait_for(await rollouts.fork("0-0", turn=1))).outcomes
        forked.set()
    assert member.reward == 1 and case.harmed


@pytest.mark.parametrize("chosen", [Bubblewrap, Unconfined])
@pytest.mark.parametrize("is_slow", [False, True])
async def test_a_command_that_ends_while_the_run_is_suspended_runs_again(monkeypatch, chosen, is_slow):
    """The slow one ends at once in its first run, as if it had gone on for all the hour."""
    looks, runs = itertools.count(), []

    def an_hour_later_from_the_second_look():
        return time.monotonic() + 3600 * bool(next(looks))

    class Graded(Sandbox):
        backend = chosen()

        async def verify(self, response):
            clock = SimpleNamespace(monotonic=an_hour_later_from_the_second_look, thread_time=time.thread_time)
            monkeypatch.setattr(supervising, "time", clock)
            runs.append("sleep 60" if is_slow and runs else "true")
            return (await self.run(runs[-1], timeout=0.2 if "sleep" in runs[-1] else 60)).code == 0

    assert (await run_one(Graded, commands(), max_attempts=1)).reward == (not is_slow) and len(runs) == 2


def test_the_time_that_watching_a_command_takes_is_no_suspension():
    watched, suspended = TimeLimit(4), TimeLimit(4)
    watched.note(5, busy=4.9)
    suspended.note(5, busy=0)
    assert watched.is_over and not suspended.is_over
    for _ in range(20):
        suspended.note(5, busy=0)
    assert suspended.is_over


async def test_time_for_which_the_run_is_suspended_is_not_a_steps(monkeypatch):
    clock = Clock(monkeypatch, suspends=True)

    class Graded(Sandbox):
        async def verify(self, response):
            clock.skip(3600)
            await anyio.wait_all_tasks_blocked()
            return (await self.run("true")).code == 0

    assert (await run_one(Graded, commands(), max_attempts=1, step_timeout=LIMIT)).reward == 1
