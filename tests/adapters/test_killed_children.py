"""A child that something outside has killed gives no score. One that ends so by itself still does."""

import asyncio
import os
import signal
import subprocess
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest

from gym_adapters import Agent, ProcessExecutor, Resources, ResourcesServer, tool
from gym_adapters.asgi import resources_app
from support.harness import in_turn, run_one, tool_outputs
from support.in_process import listening
from support.world import tool_call

pytestmark = pytest.mark.anyio


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("gym_adapters.environments.spawned._SECONDS_AFTER_A_SIGNAL", 0.01)
    monkeypatch.setattr("gym_adapters.environments.spawned._SECONDS_AFTER_A_FAILURE", 0.01)


def killed_once(name="KILL"):
    """To this process, a shell that signals itself is one that something else has signalled."""
    return f"echo >>runs; test -e struck || {{ touch struck; kill -{name} $$; }}"


ALWAYS_KILLED = "echo >>runs; kill -KILL $$"


def runs():
    return len(Path("runs").read_text())


def graded_by(command, *, check=False):
    class Graded(Resources):
        def verify(self, response):
            return float(subprocess.run(["sh", "-c", command], check=check).returncode == 0)

    return Graded


async def reward_of(environment, **options):
    return (await run_one(environment, in_turn("Done."), **{"max_attempts": 1} | options)).reward


@pytest.mark.parametrize("name", ["KILL", "TERM", "HUP", "USR1", "USR2"])
@pytest.mark.parametrize("check", [False, True])
async def test_a_killed_grader_runs_again_at_no_cost(name, check):
    assert (await reward_of(graded_by(killed_once(name), check=check)), runs()) == (1, 2)


@pytest.mark.parametrize("options", [{}, {"workers": 1}, {"executor": ProcessExecutor()}])
@pytest.mark.parametrize(("command", "reward"), [(killed_once(), 1), (ALWAYS_KILLED, 0)])
async def test_only_a_kill_that_comes_again_is_scored(options, command, reward):
    assert (await reward_of(graded_by(command), **options), runs()) == (reward, 2)


@pytest.mark.parametrize("command", ["exit 1", "exit 129", "kill -SEGV $$"])
async def test_a_failure_of_its_own_is_scored_at_once(command):
    assert (await reward_of(graded_by(f"echo >>runs; {command}")), runs()) == (0, 1)


@pytest.mark.parametrize("end", [subprocess.Popen.kill, lambda child: os.killpg(child.pid, signal.SIGKILL)])
async def test_a_child_that_its_verifier_kills_is_scored_at_once(end):
    class Impatient(Resources):
        def verify(self, response):
            with subprocess.Popen(["sleep", "100"], start_new_session=True) as child:
                end(child)
            codes.append(child.returncode)
            return 0

    codes = []
    assert (await reward_of(Impatient), codes) == (0, [-signal.SIGKILL])


@pytest.mark.parametrize("way", ["own pool", "shared pool", "thread", "clean-up"])
async def test_a_kill_is_seen_however_the_grader_runs_its_child(way):
    def grade():
        with subprocess.Popen(["sh", "-c", killed_once()], start_new_session=True) as child:
            codes.append(child.wait())
            if way == "clean-up":
                with suppress(ProcessLookupError):
                    os.killpg(child.pid, signal.SIGKILL)

    class Graded(Resources):
        def verify(self, response):
            if way == "thread":
                (thread := threading.Thread(target=grade)).start()
                thread.join()
            elif way == "clean-up":
                grade()
            else:
                with ThreadPoolExecutor(1) as own:
                    (own if way == "own pool" else shared).submit(grade).result()
            return float(codes[-1] == 0)

    codes = []
    with ThreadPoolExecutor(1) as shared:
        shared.submit(bool).result()
        assert (await reward_of(Graded), codes) == (1, [-9, 0])


@pytest.mark.parametrize(
    ("mode", "name", "reward"),
    [("restart_only", "KILL", 0), ("restart_only", "TERM", 0), ("restart_only", "USR1", 1), ("stateless", "KILL", 1)],
)
async def test_a_sigkill_never_has_tools_replayed_which_could_give_a_second_sample(mode, name, reward):
    class Timed(graded_by(killed_once(name))):
        checkpoint_mode = mode

        @tool
        def look(self) -> str:
            return uuid.uuid4().hex

    script = in_turn(tool_call("look"), "Done.")
    assert (await run_one(Timed, script, max_attempts=1)).reward == reward
    assert name == "USR1" or len(script.requests) == 2


async def test_a_sigkill_gives_no_second_sample_to_an_agent_that_does_not_repeat_itself():
    class Straying(Agent):
        async def run(self, episode):
            return (await episode.model(uuid.uuid4().hex)).output_text

    assert (await reward_of(graded_by(killed_once()), agent=Straying), runs()) == (0, 1)


@pytest.mark.parametrize(("command", "reward"), [(killed_once(), 1), (ALWAYS_KILLED, 0)])
async def test_behind_a_server_the_repeat_costs_no_attempt_either(command, reward):
    async with listening(resources_app(graded_by(command))) as url:
        assert (await reward_of(ResourcesServer(url)), runs()) == (reward, 2)


async def test_a_kill_under_os_system_runs_again():
    class Graded(Resources):
        def verify(self, response):
            return float(os.system(killed_once()) == 0)

    assert await reward_of(Graded) == 1


@pytest.mark.parametrize("anyio_backend", ["asyncio", ("asyncio", {"use_uvloop": True})])
@pytest.mark.parametrize("is_own", [False, True])
async def test_children_of_asyncio_are_judged_alike(anyio_backend, is_own):
    class Graded(Resources):
        async def verify(self, response):
            child = await asyncio.create_subprocess_shell("exec sleep 100" if is_own else killed_once())
            if is_own:
                child.kill()
            codes.append(await child.wait())
            return float(codes[-1] == 0)

    codes = []
    assert (await reward_of(Graded), codes) == ((0, [-9]) if is_own else (1, [-9, 0]))


async def test_a_step_during_which_memory_ran_out_runs_again(monkeypatch):
    """Here the child hides that one of its own was killed."""
    monkeypatch.setattr("gym_adapters.processes.kills_for_memory", lambda: 10**9 if Path("struck").exists() else 0)
    assert await reward_of(graded_by(f"sh -c '{killed_once()}' || exit 1")) == 1


async def test_memory_that_ran_out_before_a_step_is_not_held_against_it(monkeypatch):
    monkeypatch.setattr("gym_adapters.processes.kills_for_memory", lambda: 10**9)
    assert (await reward_of(graded_by("echo >>runs")), runs()) == (1, 1)


async def test_a_tool_that_always_ends_so_costs_one_repeat():
    class Running(Resources):
        @tool
        def run(self) -> int:
            return subprocess.run(["sh", "-c", ALWAYS_KILLED]).returncode

        def verify(self, response):
            return 1

    outcome = await run_one(Running, in_turn(*[tool_call("run")] * 3, "Done."), max_attempts=1)
    assert (tool_outputs(outcome), runs()) == (["-9"] * 3, 4)


async def test_an_agent_s_own_step_runs_again():
    class Asking(Agent):
        async def run(self, episode):
            return str(await episode.step("ask", lambda: subprocess.run(["sh", "-c", killed_once()]).returncode))

    class Echo(Resources):
        def verify(self, response):
            return int(response.output_text)

    assert (await reward_of(Echo, agent=Asking), runs()) == (0, 2)
