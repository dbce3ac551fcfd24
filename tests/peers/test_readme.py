"""The README's commands that need a real model or NeMo Gym."""

import shlex
import subprocess

import pytest

from support.command import read_jsonl
from support.docs import ROOT, example
from support.nemo import INSTALLED, WHEEL


def recipe_of(line):
    """The last command that make would run. Those before it install."""
    plan = subprocess.check_output([*shlex.split(line, comments=True), "--dry-run", "-s"], cwd=ROOT, text=True)
    return shlex.split(plan.splitlines()[-1])


@pytest.mark.timeout(900)
def test_the_first_commands(gym):
    run, test = map(recipe_of, example("README.md", "make run").splitlines())
    assert test[0].endswith("/pytest")  # That is the suite, which CI runs.
    gym(*run[1:], timeout=800)
    assert len(read_jsonl(gym.folder / "results/guess_number.jsonl")) == 32


def test_an_environment_of_nemo_gym(gym, chat_server):
    theirs = {"path/to/Gym": WHEEL, "http://127.0.0.1:8000/v1": chat_server.url}
    words = shlex.split(example("README.md", "workplace_assistant"))[1:]
    gym(*(theirs.get(word, word) for word in words), env=INSTALLED, timeout=280)
    assert len(gym.rows()) == 5
