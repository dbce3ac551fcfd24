"""Capabilities, and `gym env probe`."""

import pytest

from gym_adapters import Agent, Resources, Rollouts, tool
from gym_adapters.engines import ScriptedEngine
from gym_core import DeclarationError, MismatchError
from support.chat_server import ChatServer
from support.command import free_port
from support.files import edit, snapshot


class Shell(Resources):
    checkpoint_mode = "stateless"
    provides = ("sandbox:docker",)

    @tool
    def bash(self): ...

    def verify(self, response):
        return 1


def opened(resources=Shell, needs=(), **options):
    agent = type("Coder", (Agent,), {"needs": needs})
    with Rollouts(resources, ScriptedEngine(), journal=None, agent=agent, **options) as rollouts:
        return rollouts.mismatches


def test_needs_that_are_met():
    assert opened(needs=["tool:bash", "token_ids", "modality:text", "sandbox:docker", "checkpoint:exported"]) == []


@pytest.mark.parametrize(
    ("need", "said"),
    [
        ("tool:edit", r"agent Coder needs tool:edit, which is missing from the resources Shell \(it has tool:bash\)"),
        ("modality:image", "missing from the model scripted"),
        ("sandbox:apptainer", "it has sandbox:docker"),
    ],
)
def test_a_need_that_is_not_met_is_refused_by_name(need, said):
    with pytest.raises(MismatchError, match=said):
        opened(needs=[need])
    assert len(opened(needs=[need], allow_mismatch=True)) == 1


def test_resources_may_need_an_agent_that_resumes():
    with pytest.raises(MismatchError, match="missing from the agent Coder"):
        opened(type("Costly", (Shell,), {"needs": ["checkpoint:exported"]}))


@pytest.mark.parametrize(("needs", "said"), [("token_ids", "Make it a list"), (["token-ids"], "Did you mean")])
def test_a_misspelt_need(needs, said):
    with pytest.raises(DeclarationError, match=said):
        opened(needs=needs)


def verdicts(report):
    return {each["probe"]: each["verdict"] for each in report["probes"] if each["verdict"] != "passed"}


def test_a_config_declares_needs_and_an_override_is_in_the_results(gym):
    gym("env", "init", "--environment", "demo")
    edit(
        config := gym.folder / "environments/demo/config.yaml",
        "    simple_agent:\n",
        "    simple_agent:\n      needs: [tool:x]\n",
    )
    run = ["eval", "run", "--environment", "demo", "--engine", "scripted", "--output", "out.jsonl"]
    assert "needs tool:x" in gym(*run, status=1).stderr
    assert verdicts(gym.json("env", "probe", "demo", "--engine", "scripted", status=1))["capabilities"] == "failed"
    gym(*run, "--allow-mismatch")
    assert "needs tool:x" in gym.rows()[0]["_gym_mismatches"][0]
    edit(config, "tool:x", "tools")
    assert "is no capability" in gym("env", "validate", "demo", status=1).stderr


def test_a_ready_run_passes_and_leaves_nothing(gym):
    report = gym.json("env", "probe", "counter", "--engine", "scripted", "--capture-tokens", "--output", "a/out.jsonl")
    assert (verdicts(report), len(report["probes"]), snapshot(gym.folder)) == ({}, 7, {})


def test_each_fault_is_found_in_one_go(gym):
    gym("env", "init", "--environment", "demo", "--stateful")
    gym("env", "lock", "demo")
    edit(gym.folder / "resources_servers/demo/app.py", "    @tool", "    def close(self): 1 / 0\n    @tool")
    (gym.folder / "file").touch()
    dead = f"http://127.0.0.1:{free_port()}"
    with ChatServer() as server:
        probe = ["env", "probe", "demo", "--model-url", server.url, "--capture-tokens"]
        report = gym.json(*probe, "--judge", f"grader={dead}/v1", "--output", "file/out.jsonl", status=1)
        assert verdicts(report) == dict.fromkeys(
            ["lock", "judge grader", "token ids", "seed and close", "output"], "failed"
        )
        assert verdicts(gym.json(*probe, "--model", "misspelt", status=1))["model"] == "failed"
    served = gym.json("env", "probe", "counter", "--engine", "scripted", "--resources-url", dead, status=1)
    assert [verdicts(served)[name] for name in ("resources", "seed and close")] == ["failed", "skipped"]
