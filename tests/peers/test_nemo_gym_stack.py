"""Our servers under nemo-gym 0.7.0's launcher, agent, environment servers and collector."""

import json
import sys
import threading
from collections import Counter
from itertools import product

import pytest

from support.cluster import AUTHORIZED, counter_row, http
from support.command import TOKEN, free_port, read_jsonl, wait_for, write_jsonl
from support.nemo import ROOT, WHEEL, Stack, reference, server, their_policy
from support.recorded import whole_completion
from support.world import tool_call

pytestmark = pytest.mark.timeout(900)

MODELS, AGENTS, RESOURCES, FRONTS = (
    "responses_api_models",
    "responses_api_agents",
    "resources_servers",
    "environment_servers",
)
ENTRYPOINT = 'if __name__ == "__main__":\n    from gym_cli import main\n\n    main(["serve"])\n'
ADD = {"type": "function", "name": "add", "parameters": {"type": "object"}, "strict": False}


def stack_of(folder, config):
    """Each kind of server has an implementation named `ours`."""
    for kind in (MODELS, AGENTS, RESOURCES, FRONTS):
        (folder / kind / "ours").mkdir(parents=True)
        code = "from support.served import Counter\n" * (kind == RESOURCES)
        (folder / kind / "ours/app.py").write_text(code + ENTRYPOINT)
        (folder / kind / "ours/requirements.txt").write_text(f"gym-core @ {ROOT.as_uri()}")
    venvs = {f"{kind}/ours": sys.prefix for kind in (MODELS, AGENTS, RESOURCES, FRONTS)}
    return Stack(folder, config, venvs, {"PYTHONPATH": str(ROOT / "tests"), "EVENTS": str(folder / "events.log")})


class Adder:
    """The prompt is a name and the amounts to add, one per turn."""

    def __init__(self, tool="add", argument="amount", hold_turn=None):
        self.calls, self.released = Counter(), threading.Event()
        self._tool, self._argument, self._hold_turn = tool, argument, hold_turn

    def __call__(self, body):
        name, *amounts = body["messages"][0]["content"].split()
        turn = sum(message["role"] == "tool" for message in body["messages"])
        self.calls[name, turn] += 1
        if turn == self._hold_turn:
            self.released.wait()
        if turn < len(amounts):
            return whole_completion(tool_call(self._tool, **{self._argument: int(amounts[turn])}))
        return whole_completion({"content": "Done."})


def test_any_mix_of_their_servers_and_ours_under_their_collector(gym, chat_server):
    chat_server.reply = Adder()
    to_resources = {"resources_server": reference(RESOURCES, "counter")}
    config = {
        "counter": server(RESOURCES, "ours", domain="agent"),
        "our_model": server(MODELS, "ours", base_url=chat_server.url),
        "their_model": their_policy(chat_server.url),
    }
    fronts = {"ours": to_resources, "single_agent_turn_legacy": to_resources, "legacy_agent": {}}
    mixes = [(f"{agent}_{front}", agent, front) for agent, front in product(("simple_agent", "ours"), fronts)]
    for name, agent, front in mixes:
        model = reference(MODELS, "their_model" if name == "ours_ours" else "our_model")
        config[name] = server(AGENTS, agent, model_server=model, **to_resources)
        typed = {
            "resources_tool_transports": ["direct_http"],
            "default_episode_timeout_seconds": 60,
            "cleanup_timeout_seconds": 9,
        }
        own = fronts[front] | (typed if front == "single_agent_turn_legacy" else {})
        config[f"{name}_front"] = server(FRONTS, front, agent_server=reference(AGENTS, name), **own)
    rows = [counter_row("right"), counter_row("wrong") | {"expected": 0}]
    for row in rows:
        row["responses_create_params"] = {
            "input": [{"role": "user", "content": row["responses_create_params"]["input"]}],
            "tools": [ADD],
        }
    write_jsonl(gym.folder / "rows.jsonl", rows)

    with stack_of(gym.folder, config) as stack:
        for name, *_ in mixes:
            assert [row["reward"] for row in stack.collect(name, "rows.jsonl", f"{name}.jsonl")] == [1, 0], name
            [metrics] = json.loads((gym.folder / f"{name}_aggregate_metrics.json").read_text())
            assert metrics["key_metrics"]["mean/reward"] == 0.5


def test_their_collector_and_agent_repeat_only_the_calls_in_flight_after_a_kill_of_everything(gym, chat_server):
    name, port = "example_session_state_mgmt", free_port()
    script = chat_server.reply = Adder("increment_counter", "count", hold_turn=3)
    own = {
        "port": port,
        "checkpoint": {"policy": True},
        "gym_core": {"store": str(gym.folder / "policy.sqlite"), "reuse_replies": True},
    }
    config = {
        "config_paths": [f"resources_servers/{name}/configs/{name}.yaml"],
        "policy_model": server(MODELS, "ours", base_url=chat_server.url, **own),
        "token_id_capture": {"enabled": True, "all_agents": True, "rebuild_response": False},
        "checkpoint": {"enabled": True, "control_auth_token": TOKEN},
        "checkpoint_root": str(gym.folder),
    }
    request = read_jsonl(WHEEL / f"resources_servers/{name}/data/example.jsonl")[0]["responses_create_params"]
    prompts = [f"t{number} 1 2" if number < 4 else f"t{number} 1 2 3 4 5" for number in range(16)]
    rows = [
        {"responses_create_params": request | {"input": [{"role": "user", "content": prompt}]}, "initial_count": 0}
        | {"expected_count": sum(map(int, prompt.split()[1:]))}
        for prompt in prompts
    ]
    collection = [f"{name}_simple_agent", write_jsonl(gym.folder / "rows.jsonl", rows), "out.jsonl"]

    with stack_of(gym.folder, config) as stack:
        found = gym.json("checkpoint", "status", f"http://127.0.0.1:{stack.head}", env={"GYM_CONTROL_TOKEN": TOKEN})
        assert [each["instance"] for each in found["participants"]] == ["policy_model"]
        stack.start_collecting(*collection)
        wait_for(lambda: sum(turn == 3 for _, turn in list(script.calls)) == 12, 120)
        wait_for(lambda: len(read_jsonl(gym.folder / "out.jsonl")) == 4)
        stack.kill()
        script.released.set()
        assert [row["reward"] for row in stack.start().collect(*collection, "--resume")] == [1] * 16
        ledger = f"http://127.0.0.1:{port}/training-token-capture/control/rollouts/15-0/calls"
        assert len(http("GET", ledger, headers=AUTHORIZED).json()["used"]) == 6

    assert len(script.calls) == 4 * 3 + 12 * 6
    assert {call: count for call, count in script.calls.items() if count > 1} == {(f"t{n}", 3): 2 for n in range(4, 16)}
