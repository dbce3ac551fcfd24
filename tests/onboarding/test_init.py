import itertools
import os
import subprocess
import sys
from pathlib import Path

import pytest

from gym_adapters import load_manifest
from support.cases import thorough, thorough_except
from support.files import METADATA, edit, snapshot

PROFILES = ["custom-gym-verifier", "custom-gym-agent-loop", "external-agent-loop", "external-rollout-driver"]
KINDS = ["environment", "benchmark"]
CONTRACT = ["--reward-range", 0, 1, "--higher-is-better"]
SCRIPT = """
def answer(request):
    if not request.params.get("tools"):
        return "42" if "6 x 7" in request.messages[0]["content"] else "?"
    call = {"function": {"name": "add", "arguments": '{"amount": 42}'}}
    return "Done." if request.messages[1:] else {"tool_calls": [call]}
"""


SCAFFOLDS = list(itertools.product(KINDS, PROFILES, ["plain", "stateful", "reused"]))


@pytest.mark.parametrize(
    "scaffold", thorough_except([("benchmark", "custom-gym-verifier", "stateful")], SCAFFOLDS), ids="-".join
)
def test_every_scaffold_validates_passes_its_cases_and_runs(quick, gym, scaffold):
    kind, profile, variant = scaffold
    options = {"plain": [], "stateful": ["--stateful"], "reused": ["--reuse-verifier", "shared", *CONTRACT]}[variant]
    if variant == "reused":
        quick("env", "init", "--resources-server", "shared", "--stateful")
    quick("env", "init", f"--{kind}", "demo", "--profile", profile, *options)

    report = quick.json("env", "validate", "demo")
    is_placeholder = "agent-loop" in profile
    assert (report["inferred_profile"], len(report["warnings"])) == (
        "unknown" if is_placeholder else profile,
        is_placeholder,
    )
    assert [each["rows"] for each in report["datasets"]] == [1]
    assert [case["observed_rewards"] for case in quick.json("env", "test", "demo")["cases"]] == [[1], [0], []]
    Path("script.py").write_text(SCRIPT)
    run = ["eval", "run", f"--{kind}", "demo", "--engine", "scripted", "--model", "script.py:answer", "-o", "out.jsonl"]
    assert gym.json(*run)["mean_reward"] == 1


@pytest.mark.parametrize("with_mypy", [False, thorough(True)])
def test_generated_code_passes_ruff_mypy_and_its_own_tests(quick, gym, with_mypy):
    for index, (kind, profile) in enumerate(itertools.product(KINDS, PROFILES)):
        quick("env", "init", f"--{kind}", f"demo_{index}", "--profile", profile, *["--stateful"] * (index % 2))
    quick("env", "init", "--resources-server", "task")
    tools = [
        ["ruff", "check", "--isolated", "--select", "E,F,I,B,UP,SIM,RUF", "."],
        ["ruff", "format", "--isolated", "--check", "."],
        *[["mypy", "--strict", "--explicit-package-bases", "."]] * with_mypy,
        ["pytest", "-q", "-p", "no:cacheprovider", "-p", "no:schemathesis"],
    ]
    for tool in tools:
        done = subprocess.run([sys.executable, "-m", *tool], capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
    assert "9 passed" in done.stdout
    before = snapshot("benchmarks/demo_4/data")
    assert gym.json("eval", "prepare", "--benchmark", "demo_4")["rows"] == 1
    assert snapshot("benchmarks/demo_4/data") == before
    assert (
        gym.json("eval", "run", "--environment", "resources_servers/task", "--engine", "scripted", "-o", "o")["scored"]
        == 1
    )


def test_options_reach_the_manifest_as_text(quick):
    description = 'Sums: "1.10" # ${no} größe'
    quick("env", "init", "--environment", "demo", *METADATA, "--author", "No", "--description", description)
    manifest = load_manifest("environments/demo/manifest.yaml")
    assert (manifest.authors, manifest.licensing, manifest.description) == (["Ada", "No"], "MIT", description)
    assert quick.json("env", "validate", "demo", "--strict")["ok"]


def test_a_rerun_is_a_no_op_and_a_conflict_or_a_dry_run_writes_nothing(quick):
    planned = quick.json("env", "init", "--benchmark", "demo", "--dry-run")["created"]
    assert snapshot() == {}
    assert quick.json("env", "init", "--benchmark", "demo")["created"] == planned
    assert quick.json("env", "init", "--benchmark", "demo")["created"] == []

    edit("benchmarks/demo/prompt.yaml", "user", "system")
    Path("benchmarks/demo/README.md").unlink()
    Path("responses_api_agents").write_text("")
    before = snapshot()
    said = quick("env", "init", "--benchmark", "demo", "--profile", "external-agent-loop", status=1).stderr
    assert "prompt.yaml has other content" in said and "responses_api_agents is not a folder" in said
    assert snapshot() == before


def test_links_are_refused_and_a_failure_midway_is_undone(quick, monkeypatch, tmp_path_factory):
    Path("resources_servers").symlink_to(elsewhere := tmp_path_factory.mktemp("elsewhere"))
    assert "symbolic link" in quick("env", "init", "--environment", "demo", status=1).stderr
    assert (list(snapshot()), snapshot(elsewhere)) == (["resources_servers"], {})

    Path("resources_servers").unlink()
    make = os.mkdir

    def full_disk(path, *more):
        if Path(path).name == "tests":
            raise OSError(28, "No space left on device")
        make(path, *more)

    monkeypatch.setattr(os, "mkdir", full_disk)
    assert "No space left" in quick("env", "init", "--environment", "demo", status=1).stderr
    assert snapshot() == {}


@pytest.mark.parametrize(
    ("options", "said"),
    [
        (["--environment", "My Env"], "my_env, for example"),
        (["--environment", "../up"], "cannot be a name"),
        (["--environment", "class"], "env_class, for example"),
        (["--environment", "a-b"], "a_b, for example"),
        (["--environment", ""], "cannot be a name"),
        (["--environment", "a", "--license", "Apache 2.0"], "Did you mean 'Apache-2.0'?"),
        (["--resources-server", "a", "--domain", "maths"], "Did you mean 'math'?"),
        (["--environment", "a", "--reuse-verifier", "counter"], "need each other"),
        (["--environment", "a", *CONTRACT], "need each other"),
        (["--environment", "a", "--reuse-verifier", "countr", *CONTRACT], "Did you mean 'counter'?"),
        (
            ["--environment", "a", "--reuse-verifier", "counter", "--reward-range", 1, 0, "--lower-is-better"],
            "Swap its ends",
        ),
    ],
)
def test_bad_options_write_nothing(quick, options, said):
    assert said in quick.json("env", "init", *options, status=1)["error"]["detail"]
    assert snapshot() == {}


def test_reuse_takes_any_name_and_a_server_with_its_own_datasets(quick):
    quick("env", "init", "--environment", "count-2.x", "--reuse-verifier", "counter", *CONTRACT)
    assert len(quick.json("env", "test", "count-2.x")["cases"]) == 4

    quick("env", "init", "--resources-server", "own")
    config = "resources_servers/own/configs/own.yaml"
    edit(
        config,
        "      verified: false\n",
        "      grading_mode: 2\n      datasets: [{name: d, type: example, jsonl_fpath: d}]\n",
    )
    quick("env", "init", "--environment", "own", "--reuse-verifier", "own", *CONTRACT)
    assert quick.json("env", "validate", "own", "--strict")["grading_mode"] == "2"

    edit(config, "simple_agent:\n      entry", "other_agent:\n      entry")
    assert (
        "at most one agent"
        in quick("env", "init", "--environment", "b", "--reuse-verifier", "own", *CONTRACT, status=1).stderr
    )


def test_help_explains_each_profile(quick):
    assert all(profile in quick("env", *command, "--help").stdout for profile in PROFILES for command in ([], ["init"]))
