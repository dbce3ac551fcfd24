"""The guides to building environments, agents and servers: their examples run as they are written."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tarfile

import httpx
import pytest
from omegaconf import OmegaConf

from gym_adapters import Sandbox, Unconfined, harbor_tasks
from gym_core import items
from support.cases import few_or_all
from support.chat_server import completion
from support.cluster import http
from support.command import TOKEN, free_port, write_jsonl
from support.docs import ROOT, example, readme_command, shell
from support.harness import in_turn, row, run_one
from support.sandboxed import commands

ENGINE_URL = "http://127.0.0.1:8000/v1"
SECRET = {"GYM_CONTROL_TOKEN": "choose-a-secret"}
ADD_THREE = """
def script(request):
    if request.messages[-1]["role"] == "tool":
        return "Done."
    return {"tool_calls": [{"function": {"name": "add", "arguments": {"count": 3}}}]}
"""

needs_bubblewrap = pytest.mark.skipif(
    not (os.environ.get("GYM_BWRAP") or shutil.which("bwrap")), reason="needs bubblewrap"
)


class Terminal:
    """Runs the docs' commands for servers, each on a free port in place of the one that is shown."""

    def __init__(self, gym):
        self.gym, self.variables = gym, {}
        self.ports = {shown: str(free_port()) for shown in ("8100", "8101", "8102")}

    def with_free_ports(self, text):
        return re.sub(r"(?<=[: ])810[012]\b", lambda shown: self.ports[shown[0]], text)

    def serve(self, script):
        started = []
        for line in self.with_free_ports(script).replace("\\\n", "").splitlines():
            program, *words = shlex.split(line.removesuffix("&"))
            if program == "export":
                self.variables.update(word.split("=") for word in words)
            else:
                started.append(self.gym.start(*words, env=self.variables))
        for process in started:
            wait_until_ready(process)

    def post(self, url, body):
        reply = http("POST", self.with_free_ports(url), body)
        assert reply.status_code == 200, reply.text
        return reply.json()


def wait_until_ready(process):
    said = process.stderr.readline()
    assert said.startswith("Ready"), said + process.stderr.read()


@pytest.fixture
def terminal(gym):
    return Terminal(gym)


def reward_with(gym, agent):
    (gym.folder / "script.py").write_text(ADD_THREE)
    return gym.json(*readme_command(gym), "--agent", agent, "--model", "script.py:script")["mean_reward"]


def test_text_game(gym):
    (gym.folder / "nim.py").write_text(example("docs/environments.md", "class Nim"))
    gym(*readme_command(gym), "--environment", "nim.py:Nim")
    assert gym.rows()[0]["response"]["output"][-1]["content"] == "0 are left."


def test_a_resources_server_that_is_already_running(gym, terminal, chat_server):
    terminal.serve("gym serve resources counter --port 8101")
    write_jsonl(gym.folder / "example.jsonl", [row(initial_count=0, expected_count=count) for count in (0, 1)])
    command = example("docs/environments.md", "--resources-url").replace(":9001", ":8101")
    shell(gym, terminal.with_free_ports(command).replace(ENGINE_URL, chat_server.url))
    assert [each["reward"] for each in gym.rows()] == [1, 0]


@pytest.mark.anyio
async def test_tools_that_are_known_only_at_run_time():
    exec(example("docs/bring-your-environment.md", "class CallTheApi"), names := {})
    task = row(functions=[{"name": "ping"}], expected=[["ping", {}]])
    assert (await run_one(names["CallTheApi"], in_turn([items.function_call("ping", {})], "Done."), task)).reward == 1


def test_agent_and_script(gym):
    (gym.folder / "agent.py").write_text(example("docs/agents.md", "class BestOfThree"))
    assert reward_with(gym, "agent.py:BestOfThree") == 1


def test_harness(gym):
    (gym.folder / "harness.py").write_text(example("docs/agents.md", "class Harness"))
    assert reward_with(gym, "harness.py:Harness") == 1


@pytest.mark.anyio
async def test_rewards():
    exec(example("docs/rewards.md", "class Debate"), names := {})
    outcome = await run_one(names["Debate"], lambda request: "I agree.", agent=names["SelfPlay"])
    rows = [(each.seat, each.reward, each.calls[0]["reward"]) for each in outcome.training_rows()]
    assert rows == [("pro", 1, 0.1)] * 2 + [("con", -1, 0.1)] * 2


@needs_bubblewrap
@pytest.mark.parametrize(("command", "reward"), [("sed -i s/1/2/ app.py", 1), ("true", 0)])
@pytest.mark.anyio
async def test_a_sandbox_scores_the_fix(command, reward):
    exec(example("docs/sandboxes.md", "# fix.py"), names := {})
    tests = "import unittest, app\nclass T(unittest.TestCase):\n    def test(self): assert app.two == 2\n"
    outcome = await run_one(names["FixTheBug"], commands(command), row(source="two = 1\n", tests=tests))
    assert outcome.reward == reward


@pytest.mark.anyio
async def test_what_a_step_changed_has_the_form_that_is_shown():
    class Built(Sandbox):
        backend = Unconfined()

        async def seed(self):
            await self.write("build/old", "")

        def verify(self, response):
            return 0

    outcome = await run_one(Built, commands("rm -r build; mkdir src; head -c 412 /dev/zero > src/fix.py"))
    [shown], [real] = json.loads(example("docs/sandboxes.md", '"written"')), outcome.response["_gym_files"]
    assert real == shown | {"turn": real["turn"], "call_id": real["call_id"]}


@needs_bubblewrap
def test_tasks_in_harbors_format(gym):
    shell(gym, example("docs/sandboxes.md", "gym env init --sandbox"))
    assert [(each["task_name"], each["reward"]) for each in gym.rows()] == [("sum", 0)]


def test_an_image_is_unpacked_where_a_task_looks_for_it(gym, monkeypatch):
    """A script stands in for Docker, which would need a daemon and a registry."""
    with tarfile.open(gym.folder / "exported.tar", "w") as archive:
        archive.addfile(tarfile.TarInfo("bin/sh"))
    docker = gym.folder / "docker"
    docker.write_text(
        '#!/bin/sh\ncase "$*" in "create python:3.11-slim") echo c1;; "export c1") cat exported.tar;; esac\n'
    )
    docker.chmod(0o755)
    monkeypatch.setenv("PATH", f"{gym.folder}:{os.environ['PATH']}")
    assert shutil.which("docker") == str(docker)
    gym("env", "init", "--sandbox", "sum")
    with (gym.folder / "tasks/sum/task.toml").open("a") as config:
        config.write('[environment]\ndocker_image = "python:3.11-slim"\n')

    shell(gym, example("docs/sandboxes.md", "docker export"))

    assert (gym.folder / "images/python_3.11-slim/bin/sh").exists()
    _, rows = harbor_tasks(gym.folder / "tasks", images=gym.folder / "images")
    assert [each["task_name"] for each in rows] == ["sum"]


def test_three_servers_conform_and_play_a_rollout_and_so_does_a_served_harness(gym, terminal):
    terminal.serve(example("docs/serving.md", "gym serve resources counter"))
    token, _, *conform = terminal.with_free_ports(example("docs/testing.md", "checkpoint conform")).split()
    rules = gym.json(*conform, env=[token.split("=")])["rules"]
    assert [rule["verdict"] for rule in rules] == ["kept"] * 18

    task = row(initial_count=0, expected_count=-1)
    assert terminal.post("http://127.0.0.1:8102/run", task | {"_ng_rollout_id": "stock"})["reward"] == 0

    (gym.folder / "harness.py").write_text(example("docs/agents.md", "class Harness"))
    terminal.ports["8102"] = str(free_port())
    terminal.serve(example("docs/agents.md", "gym serve agent"))
    result = terminal.post("http://127.0.0.1:8102/run", task | {"_ng_rollout_id": "own"})
    assert (result["reward"], result["response"]["output"][-1]["role"]) == (0, "assistant")


@pytest.mark.anyio
async def test_middleware(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GYM_CONTROL_TOKEN", TOKEN)
    exec(example("docs/serving.md", "CheckpointMiddleware"), names := {})
    transport = httpx.ASGITransport(names["app"])
    async with httpx.AsyncClient(transport=transport, base_url="http://x/ng-rollout/a") as agent:
        replies = [await agent.post(route, json={"item": "tea"}) for route in ("/seed_session", "/buy", "/verify")]
    assert (replies[-1].json(), names["carts"]) == ({"reward": 1}, {})


def check_that_a_second_attempt_gets_the_saved_reply(url, chat_server):
    asked = {"model": "any", "messages": [{"role": "user", "content": "Which number?"}]}
    for key, engine_says in (("7-0", "Seven."), ("7-0-a1", "Eight.")):
        chat_server.reply = lambda body, text=engine_says: completion(text)
        reply = http("POST", f"{url}/ng-rollout/{key}/v1/chat/completions", asked)
        assert reply.json()["choices"][0]["message"]["content"] == "Seven."


def test_the_model_server_reuses_replies(terminal, chat_server):
    terminal.serve(example("docs/model-server.md", "gym serve model").replace(ENGINE_URL, chat_server.url))
    check_that_a_second_attempt_gets_the_saved_reply(terminal.with_free_ports("http://127.0.0.1:8100"), chat_server)


def test_the_server_folder_and_the_configs_for_nemo_gyms_launcher(gym, chat_server):
    (gym.folder / "app.py").write_text(example("docs/nemo-gym.md", 'main(["serve"])'))
    served = example("docs/nemo-gym.md", "entrypoint: app.py").replace("/runs/1", str(gym.folder))
    checkpoints = example("docs/nemo-gym.md", "control_auth_token").replace("/runs", str(gym.folder))
    from_launcher = {"policy_base_url": chat_server.url, "policy_api_key": "key", "policy_model_name": "tiny"}
    config = OmegaConf.to_container(
        OmegaConf.merge(*map(OmegaConf.create, (served, checkpoints, from_launcher))), resolve=True
    )
    config["policy_model"]["responses_api_models"]["gym_core"] |= {"host": "127.0.0.1", "port": (port := free_port())}
    chat_server.key = "key"

    launched = {"NEMO_GYM_CONFIG_DICT": json.dumps(config), "NEMO_GYM_CONFIG_PATH": "policy_model"}
    wait_until_ready(gym.start(script="app.py", env=launched))

    check_that_a_second_attempt_gets_the_saved_reply(url := f"http://127.0.0.1:{port}", chat_server)
    gym("checkpoint", "save", "c1", url, env=SECRET)
    assert (gym.folder / "policy.sqlite").exists()
    assert list(gym.folder.glob("c1/gym/*/policy_model/manifest.json"))


def pytest_on(code, folder, examples=100):
    (folder / "test_example.py").write_text(code)
    seeded = "from hypothesis import settings as s\n"
    seeded += f"s.register_profile('p', derandomize=True, deadline=None, max_examples={examples})\n"
    (folder / "conftest.py").write_text(seeded + "s.load_profile('p')")
    return subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "no:schemathesis"], cwd=folder, capture_output=True, text=True
    )


@pytest.mark.thorough
def test_the_carts_bug_is_found_and_shrunk(tmp_path):
    found = pytest_on(example("docs/testing.md", "# test_cart.py"), tmp_path).stdout
    assert (
        re.search(r"^What the participant holds.*\n", (ROOT / "docs/testing.md").read_text(), re.MULTILINE)[0] in found
    )
    steps = re.findall(r"^E +state\.(?!is_as|start|teardown)(\w+)", found, re.MULTILINE)
    assert steps in (
        ["checkpoint_at_each_step"],
        ["seed", "checkpoint", "crash_and_restore"],
        ["seed", "prepare", "commit", "crash_and_restore"],
    )


@few_or_all("examples", 5, 100)
@pytest.mark.slow
def test_the_mended_cart_and_the_other_examples_pass(tmp_path, examples):
    mended = example("docs/testing.md", "# test_cart.py").replace("set(entry.value)", "entry.value")
    others = example("docs/testing.md", "# test_controller.py") + example("docs/testing.md", "# test_engine.py")
    stock = example("README.md", "TestMine")
    assert "7 passed" in pytest_on(mended + others + stock, tmp_path, examples).stdout
