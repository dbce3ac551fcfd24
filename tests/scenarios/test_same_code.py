"""Every worker runs the code that the run began with, or is not used."""

import os
import signal
import subprocess
from pathlib import Path

import pytest

from support.command import children_of, free_port

REWARD = "def reward():\n    return {}\n"
ENVIRONMENT = """
from gym_adapters import Resources
{at_the_top}

class Graded(Resources):
    def verify(self, response):
        {in_verify}
        return grading.reward()
"""
TRAINER = """
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).with_name("elsewhere")))
import settings
from graded import Graded
from gym_adapters import ProcessExecutor, Rollouts
from gym_adapters.engines import ScriptedEngine

with Rollouts(Graded, ScriptedEngine(), journal=None, {options}) as rollouts:
    while sys.stdin.readline():
        print(rollouts.run(dict(prompt="Go.")).outcomes[0].reward, flush=True)
"""


def lay_out(folder, *, options="workers=1", helper="grading.py", is_late=False):
    files = {
        "train.py": TRAINER.format(options=options),
        "settings.py": "",
        "graded.py": ENVIRONMENT.format(at_the_top="" if is_late else "import grading", in_verify="import grading"),
        helper: REWARD.format(1),
    }
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def reward_from(trainer):
    print(file=trainer.stdin, flush=True)
    return float(trainer.stdout.readline() or trainer.stderr.read())


def kill_the_workers(process):
    workers = children_of(process, "gym_adapters.workers.process")
    assert workers
    for pid in workers:
        os.kill(pid, signal.SIGKILL)


def complaint_of(process):
    return next(line for line in process.stderr if "could not start" in line)


@pytest.mark.parametrize("options", ["workers=1", "executor=ProcessExecutor()"])
@pytest.mark.parametrize("helper", ["grading.py", "elsewhere/grading.py"])
def test_a_file_of_the_same_name_does_not_take_a_module_s_place(gym, options, helper):
    lay_out(gym.folder / "code", options=options, helper=helper)
    (gym.folder / "grading.py").write_text(REWARD.format(0))
    (gym.folder / "random.py").write_text("raise SystemExit")
    assert reward_from(gym.start(script="code/train.py", stdin=subprocess.PIPE, env={"GYM_TEST_FORK": "0"})) == 1


@pytest.mark.parametrize(
    ("edited", "layout"),
    [
        ("graded.py", {}),
        ("grading.py", {}),
        ("grading.py", {"is_late": True}),
        ("elsewhere/grading.py", {"helper": "elsewhere/grading.py"}),
    ],
)
def test_a_worker_that_finds_edited_code_is_not_used_until_that_is_put_back(gym, edited, layout):
    lay_out(gym.folder, **layout)
    trainer = gym.start(script="train.py", stdin=subprocess.PIPE)
    assert reward_from(trainer) == 1
    (file := gym.folder / edited).write_text(file.read_text().replace("return ", "return 0 * "))
    kill_the_workers(trainer)
    assert f"A worker has other code in {file}" in complaint_of(trainer)
    lay_out(gym.folder, **layout)
    assert reward_from(trainer) == 1


def test_an_isolated_session_does_not_import_edited_code(gym):
    lay_out(gym.folder, options="executor=ProcessExecutor()", is_late=True)
    trainer = gym.start(script="train.py", stdin=subprocess.PIPE)
    assert reward_from(trainer) == 1
    (gym.folder / "graded.py").write_text("")  # It is in memory already.
    assert reward_from(trainer) == 1
    (gym.folder / "grading.py").write_text(REWARD.format("0.0"))
    rewards, said = trainer.communicate("\n")
    assert not rewards and f"A worker has other code in {gym.folder / 'grading.py'}" in said


def test_a_lazy_module_is_left_unloaded(gym):
    lay_out(gym.folder)
    (gym.folder / "optional.py").write_text("raise SystemExit")
    (gym.folder / "settings.py").write_text(
        "import sys, importlib.util as util\n"
        "spec = util.find_spec('optional')\n"
        "sys.modules['optional'] = module = util.module_from_spec(spec)\n"
        "util.LazyLoader(spec.loader).exec_module(module)\n"
    )
    assert reward_from(gym.start(script="train.py", stdin=subprocess.PIPE)) == 1


def test_the_trainer_s_own_code_may_be_edited(gym):
    lay_out(gym.folder)
    trainer = gym.start(script="train.py", stdin=subprocess.PIPE)
    assert reward_from(trainer) == 1
    for name in ("train.py", "settings.py"):
        (gym.folder / name).write_text("raise SystemExit")
    kill_the_workers(trainer)
    assert reward_from(trainer) == 1


@pytest.mark.parametrize("words", [["resources"], ["agent", "--engine", "scripted", "--environment"]])
def test_a_server_s_workers_are_held_to_its_code_too(gym, words):
    lay_out(gym.folder)
    server = gym.start("serve", *words, "graded.py:Graded", "--workers", 2, "--port", free_port())
    assert server.stderr.readline().startswith("Ready")
    Path(gym.folder, "grading.py").write_text(REWARD.format("0.0"))
    kill_the_workers(server)
    assert "A worker has other code in" in complaint_of(server)
