"""The real mini-swe-agent and the real Codex CLI, in a sandbox, killed midway."""

import os
import shlex
from pathlib import Path

import pytest

from gym_core.sandbox.harbor import scaffold_of
from support.command import read_jsonl, wait_for
from support.docs import example

pytestmark = pytest.mark.smoke

CODEX = Path(__file__).parents[2] / ".peers/codex/node_modules/.bin"
MODEL = """
import os, time
from gym_core import items

COMMANDS = ["cat total.py", "echo x >> log", "echo x >> log", "sed -i 's/numbers.1:./numbers/' total.py", "cat log"]

def script(request):
    turn = sum(item.get("type") == "function_call" for item in request.conversation)
    with open("turns", "a") as file:
        file.write(str(turn))
    if turn == 3 and os.environ.get("HANG"):
        time.sleep(600)
    if "bash" in [tool["name"] for tool in request.params["tools"]]:
        command = [*COMMANDS, "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"][turn]
        return [items.function_call("bash", {"command": command})]
    return "Done." if turn == len(COMMANDS) else [items.function_call("exec_command", {"cmd": COMMANDS[turn]})]
"""


# Codex puts a random id and a time into each tool output, so only its first request is ever the same again.
@pytest.mark.parametrize(("harness", "asked_again"), [("mini-swe-agent", "345"), ("codex", "12345")])
def test_it_is_killed_midway_and_gives_one_trainable_row(gym, harness, asked_again):
    for path, text in (scaffold_of("sum") | {"model.py": MODEL, "turns": ""}).items():
        (gym.folder / path).parent.mkdir(parents=True, exist_ok=True)
        (gym.folder / path).write_text(text)
    documented = example("docs/agents.md", "--harness codex").replace("codex", harness)
    scripted = documented.replace("--model-url http://127.0.0.1:8000/v1", "--engine scripted --model model.py:script")
    run = shlex.split(scripted)[1:]
    env = {"PATH": f"{CODEX}:{os.environ['PATH']}", "MSWEA_GLOBAL_CONFIG_DIR": str(gym.folder / "mini")}
    turns = gym.folder / "turns"

    first = gym.start(*run, env=env | {"HANG": "1"})
    wait_for(lambda: turns.read_text() == "0123" or first.poll() is not None, 120)
    first.kill()
    assert turns.read_text() == "0123", first.communicate()

    assert gym.json(*run, env=env)["mean_reward"] == 1
    assert turns.read_text() == "0123" + asked_again
    [result] = gym.rows()
    outputs = [item["output"] for item in result["response"]["output"] if item["type"] == "function_call_output"]
    assert outputs[4].replace("\\n", "\n").count("x\n") == 2
    [trained] = read_jsonl(next(gym.folder.glob("out_train*.jsonl")))
    assert not trained.get("untrainable") and sum(trained["token_mask"]) > 0
