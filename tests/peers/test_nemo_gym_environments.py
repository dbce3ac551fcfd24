"""nemo-gym 0.7.0's resources servers, judges and agents under `gym eval run`, by name."""

import json
import os
import signal

import pytest

from gym_adapters.workspace.roots import Workspace
from gym_adapters.workspace.workloads import Workload
from support.chat_server import ChatServer, completion
from support.command import children_of, has_ended, read_jsonl, wait_for
from support.nemo import INSTALLED, WHEEL, Stack, reference, server, their_policy
from support.recorded import Recorded, whole_completion

NAMES = [
    *(
        "example_session_state_mgmt",
        "workplace_assistant",
        "blackjack",
        "mcqa",
        "reasoning_gym",
        "example_tool_call_multireward",
    ),
    *("example_multi_step", "example_multi_turn_gymnasium", "hotpotqa_qa", "gpqa_diamond", "xlam_fc"),
]
# Their blackjack deals from the system's randomness. For a comparison, a process's Nth game gets the seed N.
SEEDED_DEALS = """
import itertools, random, sys
seeds, stock = itertools.count(), random.Random.__init__
def seeded(self, seed=None):
    stock(self, next(seeds) if sys._getframe(1).f_code.co_filename.endswith("blackjack/app.py") else seed)
random.Random.__init__ = seeded
"""


def workload_of(name):
    return Workload.named(Workspace([WHEEL]), name, "environment")


def rows_of(name):
    return (workload := workload_of(name)).rows(workload.dataset())


def script_for(name):
    return Recorded(rows_of(name), WHEEL / f"resources_servers/{name}/data/example_rollouts.jsonl")


def rewards_in(name, rows):
    return (sorted if name == "blackjack" else list)(row["reward"] for row in rows)


def run_command(name, *more):
    return ["eval", "run", "--environment", name, "--search-dir", WHEEL, "--output", "out.jsonl", *more]


@pytest.fixture(scope="module")
def seeded(tmp_path_factory):
    (folder := tmp_path_factory.mktemp("seeded")).joinpath("sitecustomize.py").write_text(SEEDED_DEALS)
    return INSTALLED | {"PYTHONPATH": str(folder)}


@pytest.fixture(scope="module")
def their_rewards(tmp_path_factory, seeded):
    """From their launcher, model server, agents, environment servers and collector."""
    workloads = {name: workload_of(name) for name in NAMES}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(*next(iter(INSTALLED.items())))
        venvs = {
            f"resources_servers/{n}": w.python_of(w.composition.resources).parents[1] for n, w in workloads.items()
        }
    configs = [
        str(w.path.with_name("config.yaml") if w.path.name == "manifest.yaml" else w.path) for w in workloads.values()
    ]
    rewards = {}
    with ChatServer() as engine:
        config = {"config_paths": configs, "policy_model": their_policy(engine.url)}
        with Stack(tmp_path_factory.mktemp("theirs"), config, venvs, seeded) as stack:
            for name, workload in workloads.items():
                engine.reply = script_for(name)
                rows = stack.collect(
                    workload.composition.agent.name, rows_of(name), f"{name}.jsonl", "--disable-aggregation"
                )
                rewards[name] = rewards_in(name, rows)
    return rewards


def with_kills(gym, command, script, env, victims):
    """Kills the run, and then each victim, while every rollout is in mid-episode."""
    script.released.clear()
    run = gym.start(*command, env=env)
    wait_for(lambda: len(script.held) == 5 or run.poll(), 120)
    servers = children_of(run, "")
    assert servers, run.communicate()
    run.kill()
    wait_for(lambda: all(map(has_ended, servers)))

    run = gym.start(*command, env=env)
    wait_for(lambda: len(script.held) == 10, 120)
    for victim in victims:
        os.kill(*children_of(run, victim), signal.SIGKILL)
    script.released.set()
    assert gym.finish(run).stderr.count("is started again") == len(victims)


@pytest.mark.timeout(1200)
@pytest.mark.parametrize("name", NAMES)
def test_rewards_are_those_of_their_own_stack_with_and_without_kills(gym, chat_server, their_rewards, seeded, name):
    script = chat_server.reply = script_for(name)
    command = run_command(name, "--model-url", chat_server.url)
    gym(*command, env=seeded)
    assert rewards_in(name, gym.rows()) == their_rewards[name]
    assert len(set(their_rewards[name])) > 1, "the comparison needs rewards that differ"

    for path in gym.folder.glob("out*"):
        path.unlink()
    with_kills(gym, command, script, seeded, [f"{name}/app.py"])
    assert rewards_in(name, gym.rows()) == their_rewards[name]


def with_own_agent(folder, code):
    """Writes the workload `own`, and returns the name of its resources server."""
    name, agent = NAMES[0], folder / "responses_api_agents/own_agent"
    agent.mkdir(parents=True)
    (agent / "app.py").write_text(code)
    (agent / "requirements.txt").write_text("nemo-gym==0.7.0")
    config = (WHEEL / f"resources_servers/{name}/configs/{name}.yaml").read_text()
    (folder / "environments/own").mkdir(parents=True)
    (folder / "environments/own/config.yaml").write_text(config.replace(" simple_agent:", " own_agent:"))
    return name


@pytest.mark.parametrize(
    "victims", [pytest.param(["session_state_mgmt/app.py"], marks=pytest.mark.smoke), ["own_agent/app.py"], ["--store"]]
)
def test_their_agent_runs_as_a_process_on_our_policy_server(gym, chat_server, victims):
    name = with_own_agent(
        gym.folder, "from responses_api_agents.simple_agent.app import *\nSimpleAgent.run_webserver()"
    )
    script = chat_server.reply = script_for(name)
    command = run_command("own", "--model-url", chat_server.url)

    with_kills(gym, command, script, INSTALLED, victims)

    assert [row["reward"] for row in gym.rows()] == [1, 1, 0, 1, 1]
    first_turns = [request for request in chat_server.requests if len(request["messages"]) == 1]
    assert len({json.dumps(request["messages"]) for request in first_turns}) == 5
    assert len(first_turns) <= 4 + 3, "only the task that was held in its first call makes that call again"
    assert "Changed: seed" in gym(*command, "--seed", 1, env=INSTALLED, status=1).stderr
    if victims == ["--store"]:
        chat_server.reply = lambda body: completion("No.")
        assert gym.json(*command, "--overwrite", env=INSTALLED)["mean_reward"] == 0


def test_their_agent_gives_training_rows(gym, chat_server):
    name = "single_step_tool_use_with_argument_comparison"
    assert workload_of(name).has_foreign_agent
    refused = gym(*run_command(name, "--model-url", chat_server.url, "--capture-tokens"), env=INSTALLED, status=1)
    assert "gives text" in refused.stderr
    gym(*run_command(name, "--engine", "scripted", "--capture-tokens", "--limit", 2), env=INSTALLED)
    assert [any(row["token_mask"]) for row in read_jsonl(gym.folder / "out_training_rows.jsonl")] == [True, True]


def test_an_agent_that_names_no_rollout_is_captured_too(gym):
    code = """
from responses_api_agents.simple_agent.app import *

class Bare(SimpleAgent):
    async def run(self, request: Request, body: SimpleAgentRunRequest) -> SimpleAgentVerifyResponse:
        params = body.responses_create_params
        reply = await self.server_client.post("policy_model", url_path="/v1/responses", json=params)
        return SimpleAgentVerifyResponse(**body.model_dump(), response=await reply.json(), reward=1)

Bare.run_webserver()
"""
    with_own_agent(gym.folder, code)
    gym(*run_command("own", "--engine", "scripted", "--capture-tokens", "--limit", 1), env=INSTALLED)
    assert [len(row["calls"]) for row in read_jsonl(gym.folder / "out_training_rows.jsonl")] == [1]


def test_a_judge_comes_from_a_flag_or_from_the_config_and_its_failure_is_no_reward(gym, chat_server):
    command = run_command("simpleqa", "--engine", "scripted", "--limit", 2, "--max-attempts", 1)
    chat_server.reply = lambda body: (400, {"error": "down"})
    failed = gym.json(*command, "--judge", f"genrm_model={chat_server.url}", env=INSTALLED, status=1)
    assert (failed["scored"], [row["failure_kind"] for row in gym.rows("out_failures.jsonl")]) == (
        0,
        ["judge_failed"] * 2,
    )
    chat_server.reply = lambda body: completion("A")
    assert gym.json(*command, "--judge", f"genrm_model={chat_server.url}", env=INSTALLED)["mean_reward"] == 1

    chat_server.reply, chat_server.requests = lambda body: whole_completion({"content": "B"}), []
    (gym.folder / "env.yaml").write_text(json.dumps({"genrm_model": their_policy(chat_server.url)}))
    assert (gym.json(*command, "--overwrite", env=INSTALLED)["mean_reward"], len(chat_server.requests)) == (0, 2)

    to_policy = {"judge_model_server": reference("responses_api_models", "policy_model")}
    (gym.folder / "env.yaml").write_text(json.dumps({"simpleqa": server("resources_servers", "simpleqa", **to_policy)}))
    (gym.folder / "script.py").write_text("def script(request):\n    return 'A'")
    summary = gym.json(*command, "--overwrite", "--model", "script.py:script", "--capture-tokens", env=INSTALLED)
    assert summary["mean_reward"] == 1
    assert [len(row["calls"]) for row in read_jsonl(gym.folder / "out_training_rows.jsonl")] == [1, 1]
