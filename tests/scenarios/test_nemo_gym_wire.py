"""Working with NeMo Gym's parts, against stand-ins. tests/peers has the same against the released package."""

import json
import os
import shutil
import signal
import sys
import threading
import uuid
from pathlib import Path

import pytest

from gym_adapters import EpisodeServer, ResourcesServer, Rollouts
from gym_adapters.children import Child, Children
from gym_adapters.engines import ScriptedEngine
from gym_adapters.workspace.roots import Workspace
from gym_adapters.workspace.workloads import Workload
from gym_core import SetupError
from support.chat_server import completion
from support.cluster import SERVED, counter_row, http
from support.command import TOKEN, children_of, free_port, has_ended, wait_for
from support.http_server import JsonServer
from support.world import tool_call

ROW = {"responses_create_params": {"input": "Play."}}
ENTRYPOINT = 'if __name__ == "__main__":\n    from gym_cli import main\n\n    main(["serve"])\n'


class Corridor(JsonServer):
    """Gymnasium style. Three moves reach the end, each worth 1. Like NeMo Gym's, it takes any cookie."""

    routes = ("/reset", "/step", "/close")

    def __init__(self):
        super().__init__()
        self.moves, self.closed, self.step_ids = {}, [], []

    def handle(self, path, body, headers):
        if path not in self.routes:
            return 404, {}
        session = headers.get("cookie") or f"session={uuid.uuid4().hex}"
        if path == "/close":
            return self.closed.append(session) or (200, {})
        if path == "/reset":
            offers = {"supports_explicit_close": True, "supports_step_idempotency": True}
            return 200, {"observation": "A corridor.", "info": offers}, {"set-cookie": session}
        self.step_ids.append(body["_ng_step_request_id"])
        moves = self.moves[session] = self.moves.get(session, 0) + 1
        calls = [item for item in body["response"]["output"] if item["type"] == "function_call"]
        info = {"moves": moves, "tool_outputs": [{"call_id": call["call_id"], "output": "looked"} for call in calls]}
        return 200, {"observation": f"At {moves}.", "reward": 1, "terminated": moves == 3, "info": info}


async def outcome_of(environment, engine=None, **options):
    async with Rollouts(environment, engine, journal=None, **options) as rollouts:
        await rollouts.submit(ROW)
        return (await rollouts.take())[0].outcomes[0]


@pytest.mark.anyio
@pytest.mark.parametrize(("max_steps", "reward", "terminated"), [(None, 3, True), (2, 2, False)])
async def test_gymnasium_server_gets_whole_turns_and_its_rewards_add_up(max_steps, reward, terminated):
    engine = ScriptedEngine(lambda request: tool_call("look") if len(request.conversation) == 2 else "walk")
    with Corridor() as server:
        outcome = await outcome_of(ResourcesServer(server.root), engine, max_steps=max_steps)
    result = outcome.result
    assert [call["reward"] for call in outcome.training_rows()[0].calls] == [1] * reward
    assert (result["reward"], result["terminated"], result["truncated"]) == (reward, terminated, not terminated)
    answers = [item.get("output") or item["content"] for item in result["response"]["output"] if "id" not in item]
    assert answers == ["A corridor.", "looked", "At 1.", "At 2."]
    assert (server.closed, len(set(server.step_ids))) == (list(server.moves), reward)


def test_the_typed_flow_refuses_a_gymnasium_server_which_it_would_score_as_zero(cluster, gym):
    agent = cluster.add("agent", "agent", "--engine", "scripted")
    cluster.start()
    with Corridor() as server:
        serve = "serve", "environment", "--port", 0, "--agent-url", agent, "--resources-url", server.root
        assert "has no /seed_session" in gym(*serve, status=1).stderr


@pytest.mark.anyio
async def test_gymnasium_server_that_restarts_is_played_again_from_its_reset():
    asked = []

    def script(request):
        asked.append(len(request.conversation))
        if asked == [2, 4]:
            server.stop()
            server.moves.clear()
            server.start()
        return "walk"

    with Corridor() as server:
        result = (await outcome_of(ResourcesServer(server.root), ScriptedEngine(script))).result
    assert (result["reward"], asked.count(2)) == (3, 1)


@pytest.mark.anyio
async def test_a_foreign_agents_result_is_dropped_if_its_resources_server_went_down():
    class ForeignAgent(JsonServer):
        def handle(self, path, body, headers):
            if path != "/run":
                return 404, {}
            if (attempt := body.get("_ng_attempt_index")) is None:
                resources.stop()
                resources.start()
            return 200, {"reward": attempt or 0, "response": {"output": []}}

    with Corridor() as resources, ForeignAgent() as agent:
        assert (await outcome_of(EpisodeServer(agent.root, resources_url=resources.root))).result["reward"] == 1


def test_children_are_started_again_on_their_port_and_say_why_they_cannot_start():
    with Children() as children:
        port = children.reserve()
        command = [sys.executable, "-m", "http.server", "--bind", "127.0.0.1", port]
        children.start(child := Child("files", port, command, os.environ, print))
        children.wait_until_ready()
        children.keep_running()
        (first := child.process).kill()
        wait_for(lambda: child.process is not first)
        child.wait_until_ready()
        assert http("GET", child.url).is_success

        children.start(Child("broken", children.reserve(), [sys.executable, "-c", "exit('no data')"], {}, print))
        with pytest.raises(SetupError, match=r"The broken server did not start\. no data"):
            children.wait_until_ready()
    assert has_ended(child.process.pid)


def block(server_type, **settings):
    return {server_type: {"ours": {"entrypoint": "app.py", "host": "127.0.0.1", "port": free_port(), **settings}}}


def settings_of(tree, name):
    [[settings]] = [each.values() for each in tree[name].values()]
    return settings


class Head(JsonServer):
    def handle(self, path, body, headers):
        self.saw_token |= "authorization" in headers
        return (200, self.instances) if path == "/server_instances" else (404, {})

    instances, saw_token = (), False


def test_servers_start_from_the_config_in_any_order_and_are_found_through_the_head(gym, chat_server):
    def reference(server_type, name):
        return {"type": server_type, "name": name}

    to_resources = reference("resources_servers", "tools")
    tree = {
        "checkpoint": {"enabled": True, "control_auth_token": TOKEN},
        "checkpoint_root": str(gym.folder),
        "policy_base_url": chat_server.url,
        "front": block(
            "environment_servers", agent_server=reference("responses_api_agents", "loop"), resources_server=to_resources
        ),
        "loop": block("responses_api_agents", model_server=reference("responses_api_models", "policy"), max_steps=2),
        "tools": block("resources_servers", entrypoint="tools.py", bonus=0.5),
        "policy": block(
            "responses_api_models",
            base_url="${policy_base_url}",
            api_key="key",
            checkpoint={"policy": True},
            gym_core={"temperature": 0.25},
        ),
    }
    (gym.folder / "app.py").write_text(ENTRYPOINT)
    (gym.folder / "tools.py").write_text(
        "from support.served import Counter\n\nclass Generous(Counter):\n    def verify(self, response):\n"
        f"        return super().verify(response) + self.settings['bonus']\n\n{ENTRYPOINT}"
    )
    chat_server.key, chat_server.reply = "key", lambda body: completion(tool_call("add", amount=2))
    names = ["front", "loop", "tools", "policy"]
    inherited = {"NEMO_GYM_CONFIG_DICT": json.dumps(tree), "PYTHONPATH": str(SERVED.parents[1]), "OPENAI_API_KEY": "x"}
    started = [
        gym.start(script=settings_of(tree, name)["entrypoint"], env=inherited | {"NEMO_GYM_CONFIG_PATH": name})
        for name in names
    ]
    for process in started:
        assert any(line.startswith("Ready") for line in process.stderr)
    urls = {name: f"http://127.0.0.1:{settings_of(tree, name)['port']}" for name in names}

    row = counter_row("a", [2, 2]) | {"_ng_rollout_id": "a"}
    assert http("POST", f"{urls['front']}/run", row).json()["reward"] == 1.5
    assert [request["temperature"] for request in chat_server.requests] == [0.25, 0.25]

    with Head() as head, Head() as older:
        command = ["checkpoint", "save", gym.folder / "saved", head.root]
        assert "lists no server" in gym(*command, env={"GYM_CONTROL_TOKEN": TOKEN}, status=1).stderr
        head.instances = [{"name": name, "url": url} for name, url in (urls | {"older": older.root}).items()]
        assert "left out: older" in gym(*command, env={"GYM_CONTROL_TOKEN": TOKEN}).stderr
    assert sorted(path.name for path in gym.folder.glob("saved/gym/*/*")) == sorted(names)
    assert not (head.saw_token or older.saw_token)


@pytest.mark.parametrize(
    ("words", "name", "tree", "said"),
    [
        ([], "polcy", {"policy": block("responses_api_models")}, "Did you mean 'policy'?"),
        (["agent"], "policy", {"policy": block("responses_api_models")}, "of the kind model"),
        ([], "policy", {"policy": block("responses_api_models", gym_core={"stor": "x"})}, "Did you mean 'store'?"),
        (
            [],
            "policy",
            {"policy": block("responses_api_models"), "checkpoint": {"enabled": True}},
            "auth_token is empty",
        ),
        (
            [],
            "a",
            {"a": block("responses_api_agents", model_server={"type": "responses_api_models", "name": "m"})},
            "no server named 'm'",
        ),
        ([], "a", [], "holds a list"),
    ],
)
def test_a_wrong_config_is_refused_by_name(gym, words, name, tree, said):
    env = {"NEMO_GYM_CONFIG_DICT": json.dumps(tree), "NEMO_GYM_CONFIG_PATH": name}
    assert said in gym("serve", *words, env=env, status=1).stderr


FOREIGN = """
import json, os, re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.request import urlopen, Request
import yaml

class SimpleServer:
    ray_enabled = None

    @classmethod
    def run_webserver(cls):
        tree = yaml.safe_load(os.environ["NEMO_GYM_CONFIG_DICT"])
        def settings_of(name):
            [[settings]] = [each.values() for each in tree[name].values()]
            return settings
        own = settings_of(os.environ["NEMO_GYM_CONFIG_PATH"])
        judge = settings_of(own["judge_model_server"]["name"])

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                self.rfile.read(int(self.headers.get("content-length", 0)))
                reply = {"secrets": [name for name in os.environ if re.fullmatch("GYM_.*(KEY|TOKEN)", name)]}
                if self.path == "/verify":
                    asked = Request(f"http://{judge['host']}:{judge['port']}/v1/responses", b'{"input": "Grade."}')
                    try:
                        grade = float(json.load(urlopen(asked))["output"][0]["content"][0]["text"])
                    except OSError:
                        grade = 0
                    reply["reward"] = grade + own["bonus"]
                self.send_response(200)
                self.end_headers()
                self.wfile.write(json.dumps(reply).encode())
            do_GET = do_POST
        ThreadingHTTPServer((own["host"], own["port"]), Handler).serve_forever()
"""
CONFIG = """
judged:
  resources_servers:
    judged:
      entrypoint: app.py
      domain: other
      bonus: ???
      judge_model_server: {type: responses_api_models, name: grader}
judged_agent:
  responses_api_agents:
    simple_agent:
      entrypoint: app.py
      resources_server: {type: resources_servers, name: judged}
      model_server: {type: responses_api_models, name: policy_model}
      datasets: [{name: example, type: example, jsonl_fpath: rows.jsonl}]
"""


@pytest.fixture
def foreign_tree(gym):
    files = {
        "nemo_gym/server_utils.py": FOREIGN,
        "resources_servers/judged/app.py": "from nemo_gym.server_utils import *\nSimpleServer.run_webserver()",
        "resources_servers/judged/configs/judged.yaml": CONFIG,
        "rows.jsonl": json.dumps(ROW),
        "env.yaml": "judged: {resources_servers: {judged: {bonus: 0.5}}}",
    }
    for name, text in files.items():
        (path := Path(gym.folder, name)).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    return ["eval", "run", "--environment", "judged", "--output", "out.jsonl"]


def test_a_foreign_server_gets_its_judge_and_no_secret_and_ends_with_the_run(gym, foreign_tree, chat_server):
    command, release = [*foreign_tree, "--model-url", chat_server.url], threading.Event()
    assert "--judge grader=URL" in gym(*command, status=1).stderr
    command += ["--judge", f"grader={chat_server.url}"]
    chat_server.reply = lambda body: release.wait() and completion("7")
    secrets = {"GYM_JUDGE_API_KEY": "judge-key", "GYM_MODEL_API_KEY": "model-key"}

    run = gym.start(*command, env=secrets)
    wait_for(lambda: chat_server.requests)
    servers = children_of(run, "")
    assert len(servers) == 2
    run.kill()
    wait_for(lambda: all(map(has_ended, servers)))

    run = gym.start(*command, env=secrets)
    wait_for(lambda: len(chat_server.requests) == 2)
    os.kill(*children_of(run, "app.py"), signal.SIGKILL)
    release.set()
    assert "is started again" in gym.finish(run).stderr
    assert [(row["reward"], row["secrets"]) for row in gym.rows()] == [(7.5, [])]


def test_a_zero_that_came_of_a_dead_judge_server_is_not_kept(gym, foreign_tree, chat_server):
    release = threading.Event()
    chat_server.reply = lambda body: release.wait() and completion("7")
    run = gym.start(*foreign_tree, "--engine", "scripted", "--judge", f"grader={chat_server.url}")
    wait_for(lambda: chat_server.requests)
    os.kill(*children_of(run, "gym_cli"), signal.SIGKILL)
    release.set()
    gym.finish(run)
    assert [row["reward"] for row in gym.rows()] == [7.5]


def test_a_configs_judge_and_a_servers_prompts_belong_to_the_run(gym, foreign_tree):
    def sources(**settings):
        grader = {"responses_api_models": {"judge": {"entrypoint": "app.py", "model": "a"} | settings}}
        bonus = {"judged": {"resources_servers": {"judged": {"bonus": 1}}}}
        (gym.folder / "env.yaml").write_text(json.dumps(bonus | {"grader": grader}))
        return Workload.named(Workspace([gym.folder]), "judged", None).sources()

    shutil.copytree(gym.folder / "resources_servers/judged", gym.folder / "responses_api_models/judge")
    (prompt := gym.folder / "resources_servers/judged/prompts/judge.txt").parent.mkdir()
    prompt.write_text("Grade it.")
    before = sources()
    assert before == sources(base_url="http://127.0.0.1:9/v1", api_key="new")
    assert "the model behind grader" in gym(*foreign_tree, "--engine", "scripted", status=1).stderr
    prompt.write_text("Grade it kindly.")
    assert dict(sources(model="b").items() - before.items()).keys() == {"grader settings", "environment prompts"}


def test_a_foreign_server_that_needs_ray_says_so(gym, foreign_tree, chat_server):
    (gym.folder / "nemo_gym/server_utils.py").write_text(FOREIGN.replace("ray_enabled = None", "ray_enabled = True"))
    refused = gym(*foreign_tree, "--engine", "scripted", "--judge", f"grader={chat_server.url}", status=1)
    assert "needs Ray" in refused.stderr
