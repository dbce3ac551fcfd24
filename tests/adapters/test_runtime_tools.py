"""Tools that are given as schemas, and those of MCP servers."""

import json
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
from pydantic import BaseModel

from gym_adapters import Resources, ResourcesServer, Rollouts, ToolError, tool
from gym_adapters.asgi import resources_app
from gym_adapters.engines import ScriptedEngine
from gym_adapters.environments import mcp_config
from gym_core import DeclarationError, SetupError, items
from support.command import free_port, has_ended, wait_for
from support.in_process import listening

SERVER = str(Path(__file__).parents[1] / "support/mcp_server.py")
NUMBER = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
needs_the_sdk = pytest.mark.skipif(not mcp_config.has_the_sdk(), reason="mcp 2 needs a newer pydantic than our oldest")


def row(**fields):
    return {"responses_create_params": {"input": "Go."}, **fields}


def calling(*calls, before=lambda turn: None):
    def script(request):
        turn = sum(item.get("type") == "function_call" for item in request.conversation)
        before(turn)
        return [items.function_call(*calls[turn])] if turn < len(calls) else "Done."

    return ScriptedEngine(script)


def play(environment, engine, task=None, **options):
    with Rollouts(environment, engine, journal=None, **options) as rollouts:
        return rollouts.run(task or row()).outcomes[0]


def outputs_of(outcome):
    return [item["output"] for item in outcome.result["response"]["output"] if item["type"] == "function_call_output"]


def tools_of(outcome):
    return [each["name"] for each in outcome.result["responses_create_params"]["tools"]]


class Total(BaseModel):
    value: int = 0


class PerTask(Resources):
    checkpoint_mode = "exported"
    state: Total

    @tool
    def own(self) -> str:
        return "own"

    def tool_schemas(self):
        return self.task["tools"]

    def run_tool(self, name, arguments):
        if arguments["n"] < 0:
            raise ToolError("Too small.")
        self.state.value += arguments["n"]
        return {name: self.state.value}

    def verify(self, response):
        return self.state.value


def test_each_task_has_its_own_tools_with_checked_arguments():
    calls = ("add", {"n": 2}), ("add", {"n": "2"}), ("add", {}), ("add", {"n": -1}), ("sub", {}), ("own", {})
    in_chat_form = {"type": "function", "function": {"name": "add", "parameters": NUMBER}}
    outcome = play(PerTask, calling(*calls), row(tools=[in_chat_form]))
    assert (outcome.reward, tools_of(outcome)) == (2, ["own", "add"])
    added, *refused, own = outputs_of(outcome)
    assert (added, own) == ('{"add":2}', "own")
    assert [json.loads(each)["error"] for each in refused] == [
        "Invalid tool call arguments: n: '2' is not of type 'integer'",
        "Invalid tool call arguments: arguments: 'n' is a required property",
        "Too small.",
        "Unknown tool 'sub'. The tools are: own, add.",
    ]


def test_a_restored_session_offers_and_checks_the_same_tools():
    def fail_once(turn):
        if turn == 1 and not failed:
            failed.append(turn)
            raise RuntimeError("The model has failed.")

    failed, engine = [], calling(("add", {"n": 2}), ("add", {"n": None}), ("add", {"n": 3}), before=fail_once)
    outcome = play(PerTask, engine, row(tools=[{"name": "add", "parameters": NUMBER}]))
    assert (failed, outcome.reward, tools_of(outcome)) == ([1], 5, ["own", "add"])


@pytest.mark.anyio
async def test_they_are_offered_through_a_resources_server():
    async with (
        listening(resources_app(PerTask)) as url,
        Rollouts(ResourcesServer(url), calling(("add", {"n": 4}), ("verify", {"n": 1})), journal=None) as rollouts,
    ):
        tools = [{"name": name, "parameters": NUMBER} for name in ("add", "verify")]
        [outcome] = (await rollouts.run(row(tools=tools))).outcomes
    assert (outcome.reward, tools_of(outcome)) == (5, ["own", "add", "verify"])


@pytest.mark.parametrize(
    ("tools", "said"),
    [
        (["add"], "must be a dict with a name"),
        ([{"name": "add", "input_schema": NUMBER}], "its schema goes in 'parameters'"),
        ([{"name": "add", "parameters": {"type": "dict"}}], "are no JSON Schema"),
        ([{"name": "own"}], "to a second tool"),
    ],
)
def test_a_bad_schema_is_the_environments_failure(tools, said):
    assert said in play(PerTask, calling(), row(tools=tools)).failure.message


def test_a_schema_makes_no_request():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        tools = [{"name": "add", "parameters": {"$ref": f"http://127.0.0.1:{listener.getsockname()[1]}/schema"}}]
        assert "Unresolvable" in play(PerTask, calling(("add", {"n": 1})), row(tools=tools)).failure.message
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


class Notes(Resources):
    @property
    def mcp_servers(self):
        return {"notes": self.task["server"]}

    @tool
    def count(self) -> str:
        return "own"

    async def verify(self, response):
        with suppress(Exception):
            return int(await self.call_mcp("notes", "count"))
        return 0


def stdio(tmp_path):
    return row(server={"command": sys.executable, "args": [SERVER], "env": {"DIED": str(tmp_path / "died")}})


@pytest.mark.slow
@needs_the_sdk
def test_each_session_has_its_own_server_and_outlives_its_death(tmp_path, monkeypatch):
    monkeypatch.setenv("GYM_MODEL_API_KEY", "secret")
    calls = [("note", {"text": text}) for text in ("a", "", 7, "die")]
    calls += [("picture", {}), ("variable", {"name": "GYM_MODEL_API_KEY"}), ("count", {}), ("notes_count", {})]
    with Rollouts(Notes, calling(*calls), journal=None) as rollouts:
        outcomes = rollouts.run(stdio(tmp_path), size=2).outcomes
    assert (tmp_path / "died").exists()
    for outcome in outcomes:
        first, empty, number, last, picture, *rest = outputs_of(outcome)
        assert (outcome.reward, first, last, rest) == (2, "1 kept", "2 kept", ["unset", "own", "2"])
        assert "cannot be empty" in json.loads(empty)["error"] and "not of type" in json.loads(number)["error"]
        assert [part["type"] for part in picture] == ["input_text", "input_image"]


@pytest.mark.slow
@needs_the_sdk
def test_what_a_server_has_started_ends_with_its_session(tmp_path):
    [pid] = outputs_of(play(Notes, calling(("start_helper", {})), stdio(tmp_path)))
    wait_for(lambda: has_ended(int(pid)), 10)


@pytest.mark.slow
@needs_the_sdk
def test_a_dead_server_is_no_reward_even_if_the_verifier_catches_it(tmp_path):
    failure = play(Notes, calling(("note", {"text": "fatal"})), stdio(tmp_path), max_attempts=1).failure
    assert failure.kind == "session_lost" and "Out of notes." in failure.message


@pytest.mark.slow
@pytest.mark.parametrize("is_back_in_time", [False, True])
@needs_the_sdk
def test_a_server_at_a_url_that_restarts_is_noticed_and_waited_for(caplog, is_back_in_time):
    def start():
        servers.append(subprocess.Popen([sys.executable, SERVER, str(port)], stderr=subprocess.DEVNULL))

    def is_up():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    def kill_once(turn):
        if turn == 1 and len(servers) == 1:
            servers[0].kill()
            servers[0].wait()
            if is_back_in_time:
                start()
                wait_for(is_up)

    port, servers = free_port(), []
    engine = calling(("note", {"text": "a"}), ("note", {"text": "b"}), before=kill_once)
    try:
        start()
        wait_for(is_up)
        with Rollouts(Notes, engine, journal=None, max_attempts=1) as rollouts:
            rollouts.submit(row(server={"url": f"http://127.0.0.1:{port}/mcp"}))
            if not is_back_in_time:
                wait_for(lambda: "Rollouts wait for the MCP server notes" in caplog.text)
                start()
            [outcome] = rollouts.take(1)[0].outcomes
    finally:
        for server in servers:
            server.kill()
            server.wait()
    # The new server keeps what the lost attempt has sent it, so only the replay's last answer is known.
    assert outcome.reward == 2 + is_back_in_time and outputs_of(outcome)[-1] == f"{outcome.reward:g} kept"


@pytest.mark.parametrize(
    "server", [{"command": "no-such-program"}, {"url": "http://127.0.0.1:PORT/hunter22/mcp?key=hunter22"}]
)
@needs_the_sdk
def test_a_server_that_was_never_there_stops_the_run(server):
    server = {key: value.replace("PORT", str(free_port())) for key, value in server.items()}
    with pytest.raises(SetupError, match="Cannot open the MCP server notes") as refused:
        play(Notes, calling(), row(server=server))
    assert "hunter22" not in str(refused.value)


@pytest.mark.parametrize(
    ("own", "said"),
    [
        ({"mcp_servers": {"a": {"cmd": "x"}}}, r"mcp_servers\.a\.cmd"),
        ({"mcp_servers": {"a": {}}}, "either a command or a url"),
        ({"mcp_servers": {"a": {"command": "x"}}, "checkpoint_mode": "stateless"}, "would lose what its MCP servers"),
        ({"tool_schemas": lambda self: []}, "needs run_tool"),
    ],
)
@needs_the_sdk
def test_a_wrong_declaration_is_refused(own, said):
    with pytest.raises(DeclarationError, match=said):
        play(type("Wrong", (Resources,), {"verify": lambda self, response: 0, **own}), calling())


def test_the_first_version_of_the_sdk_is_refused_at_once(tmp_path, monkeypatch):
    monkeypatch.setattr(mcp_config, "has_the_sdk", mcp_config.has_the_sdk.__wrapped__)
    monkeypatch.setattr(mcp_config.metadata, "version", lambda name: "1.12.4")
    with pytest.raises(SetupError, match=r"2\.0 or later"):
        play(Notes, calling(), stdio(tmp_path))
