"""verifiers 0.4.0, with a taskset of its usual form and with the environments that it ships."""

import json
import os
import shlex
import subprocess
from pathlib import Path

import pytest

from support.command import read_jsonl, wait_for
from support.docs import example
from support.nemo import PEERS

VENV = PEERS / "verifiers"
ENV = {
    "HOME": str(VENV / "home"),
    "UV_CACHE_DIR": str(VENV / "home/uv"),
    "PYTHONPATH": str(Path(__file__).with_name("in_verifiers")),
}
CONFIG = example("docs/bring-your-environment.md", "taskset.id")
COMMAND = example("docs/bring-your-environment.md", "verifiers:sums.toml")
SCRIPT = """
import os, threading
from gym_core import ModelReply

def script(request):
    said = [each["content"] for each in request.messages if each["role"] == "user"]
    with open("calls.log", "a") as log:
        print(said[-1], file=log)
    if said[-1] == "Add 10." and os.path.exists("hold"):
        threading.Event().wait()
    if said[-1] == "Add 10." and os.path.exists("full"):
        return ModelReply(incomplete="context_length")
    if said[-1].startswith("Hello!"):
        return "Say 11."
    if said[-1] == "11":
        return "###DONE###"
    return "Noted." if said[-1].startswith("Remember") else "11"
"""


class Project:
    def __init__(self, folder):
        self.folder = folder
        self.started = []
        (folder / "script.py").write_text(SCRIPT)
        self.configure()

    def configure(self, *lines):
        (self.folder / "sums.toml").write_text(CONFIG + "\n".join(lines))

    def start(self, program, *arguments):
        command = [VENV / "bin" / program, *map(str, arguments)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        self.started.append(subprocess.Popen(command, cwd=self.folder, env=os.environ | ENV, text=True, **pipes))
        return self.started[-1]

    def start_run(self, *more):
        return self.start(*shlex.split(COMMAND), "--model", "script.py:script", "--json", *more)

    def run(self, *more, status=0):
        out, err = (process := self.start_run(*more)).communicate(timeout=240)
        assert process.returncode == status and "Traceback" not in err, out + err
        return json.loads(out)

    def calls(self):
        return (log.read_text() if (log := self.folder / "calls.log").exists() else "").splitlines()

    def read(self, name):
        return sorted(read_jsonl(self.folder / f"out{name}.jsonl"), key=lambda row: row["_ng_task_index"])


@pytest.fixture
def project(tmp_path):
    yield (made := Project(tmp_path))
    for process in made.started:
        process.kill()
        process.wait()


def text_of(row, mask=(0, 1)):
    """The scripted engine's ids are bytes, with 256 after each turn."""
    kept = (token for token, is_sampled in zip(row["token_ids"], row["token_mask"], strict=True) if is_sampled in mask)
    return "".join("|" if token == 256 else chr(token) for token in kept)


@pytest.mark.smoke
def test_a_killed_episode_reuses_its_replies_and_gives_exact_rows(project):
    (project.folder / "hold").touch()
    run = project.start_run("--limit", 1)
    wait_for(lambda: "Add 10." in project.calls() or run.poll() is not None, 180)
    assert run.poll() is None, run.communicate()
    run.kill()
    run.wait()
    (project.folder / "hold").unlink()

    summary = project.run("--limit", 1)

    assert (summary["mean_reward"], summary["recovery"]["turns_saved"]) == (1, 1)
    assert project.calls() == ["Remember 1.", "Add 10.", "Add 10."]
    [row] = project.read("_training_rows")
    assert (text_of(row), text_of(row, [1]), row["reward"]) == ("Remember 1.|Noted.|Add 10.|11|", "Noted.|11|", 1)


@pytest.mark.parametrize("more", [(), ("--workers", 2)])
def test_episodes_that_run_together_keep_their_own_tokens_and_rewards(project, more):
    project.run(*more)
    results, rows = project.read(""), project.read("_training_rows")
    assert [each["reward_components"] for each in results] == [{"correct": c, "brief": 0.25} for c in (0.75, 0)]
    assert [(text_of(row)[:11], row["reward"]) for row in rows] == [("Remember 1.", 1), ("Remember 2.", 0.25)]
    project.configure("agent.max_turns = 9")
    assert "environment settings" in project.run(*more, status=1)["error"]["detail"]


@pytest.mark.parametrize(
    ("mark", "setting", "cause"),
    [
        ("scorer_is_down", "", "the scorer is down"),
        ("scorer_hangs", "agent.timeout.scoring = 0.1", "timeout"),
        ("nothing", "agent.sampling.logprobs = true", "refused"),
    ],
)
def test_an_errored_episode_is_a_failure_and_no_reward(project, mark, setting, cause):
    project.configure(setting)
    (project.folder / mark).touch()
    summary = project.run("--limit", 1, "--max-attempts", 1, status=1)
    assert (summary["scored"], project.read(""), project.read("_training_rows")) == (0, [], [])
    assert cause in project.read("_failures")[0]["_ng_failure_message"]
    if mark == "scorer_is_down":
        (project.folder / mark).unlink()
        assert (project.run("--limit", 1)["mean_reward"], len(project.calls())) == (1, 2)


def test_a_full_context_ends_the_episode_and_is_scored(project):
    (project.folder / "full").touch()
    assert project.run("--limit", 1)["mean_reward"] == 0
    assert [text_of(row, [1]) for row in project.read("_training_rows")] == ["Noted.|"]


def test_its_simulated_user_is_not_trained(project):
    config = '[env]\nid = "user-sim"\ntaskset.id = "sums"\nassistant.harness.id = "null"'
    (project.folder / "sums.toml").write_text(config)
    assert project.run("--limit", 1)["mean_reward"] == 1
    rows = {row["seat"]: row for row in project.read("_training_rows")}
    assert (text_of(rows["assistant"], [1]), rows["assistant"]["reward"]) == ("11|", 1)
    assert rows["user"]["untrainable"] and not rows["user"]["token_ids"]


def test_each_try_of_its_best_of_n_is_a_seat(project):
    project.configure('id = "best-of-n"', "n = 2")
    project.run("--limit", 1)
    assert project.read("")[0]["seat_rewards"] == {"agent": 0, "agent#2": 0}
    assert [(row["seat"], text_of(row, [1])) for row in project.read("_training_rows")] == [
        ("agent", "Noted.|"),
        ("agent#2", "Noted.|"),
    ]


def test_the_python_example(project):
    out, err = project.start("python", "-c", example("docs/bring-your-environment.md", "VerifiersAgent")).communicate(
        timeout=240
    )
    assert out == "[0.25, 0.25]\n", err


REFUSALS = """
from gym_adapters.integrations.verifiers import VerifiersEnvironment
from gym_core import InputError

chat = {"taskset": {"id": "sums"}, "agent": {"harness": {"id": "null"}}}
for config in [
    "sums",
    "no-such-taskset",
    "absent.toml",
    "whole.toml",
    chat | {"agnet": {}},
    chat | {"agent": chat["agent"] | {"model": "other"}},
    chat | {"taskset": {"id": "sums", "task": {"judges": [{"id": "reference"}]}}},
    chat,
]:
    try:
        list(VerifiersEnvironment(config).rows())
    except InputError as error:
        print(" ".join(str(error).split()))
"""


def test_hosted_defaults_and_wrong_configs_are_refused(project):
    (project.folder / "whole.toml").write_text('model = "other"\n' + CONFIG)
    out, err = project.start("python", "-c", REFUSALS).communicate(timeout=240)
    causes = ["runs the model's commands", "not found", "Cannot read", "only [env]", "env.agnet", "policy would answer"]
    causes += ["hosted models", "--limit"]
    assert len(lines := out.splitlines()) == len(causes), out + err
    assert [cause for cause, line in zip(causes, lines, strict=True) if cause not in line] == [], out
