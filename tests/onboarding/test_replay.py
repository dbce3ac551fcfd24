"""Recorded rollouts against today's environment, and their new scores."""

import json
import shutil

import pytest

from gym_adapters.workspace.roots import BUNDLED
from gym_core import InputError, items
from gym_core.rollout.recording import Recording
from gym_core.rollout.results import Tasks
from support.chat_server import ChatServer, completion
from support.cluster import http
from support.command import free_port, wait_for, write_jsonl
from support.files import edit

RECORD = ["eval", "run", "--engine", "scripted", "--output", "old.jsonl", "--num-repeats", 2, "--max-steps", 5]
REVERIFY = ["eval", "reverify", "--rollouts", "old.jsonl", "--output", "new.jsonl"]
ROW = {"responses_create_params": {"input": "Go."}}


@pytest.fixture
def counter(gym):
    """The source of a copy of the bundled counter, which has been run."""
    shutil.copytree(BUNDLED, gym.folder, dirs_exist_ok=True)
    gym(*RECORD, "--environment", "counter")
    return gym.folder / "resources_servers/counter/app.py"


@pytest.mark.parametrize("name", ["blackjack", "guess_number"])
def test_a_game_of_chance_replays_with_its_seed(gym, name):
    gym(*RECORD, "--environment", name, "--seed", 5)
    assert gym.json("env", "test", name, "--replay", "old.jsonl")["different"] == []
    edit(gym.folder / "old.jsonl", ',"_gym_seed":5', "")
    assert gym.json("env", "test", name, "--replay", "old.jsonl", "--seed", 5)["different"] == []
    assert gym.json("env", "test", name, "--replay", "old.jsonl", status=1)["different"]


def test_changed_observations_and_rewards_are_reported(gym, counter):
    edit(counter, '{"success": True}', '{"success": "yes"}')
    edit(counter, "return float(", "return 2 + float(")
    report = gym.json("env", "test", "counter", "--replay", "old.jsonl", status=1)
    changes = {(each["field"], each["now"]) for rollout in report["different"] for each in rollout["changes"]}
    assert len(report["different"]) == 10 and {("output.success", "yes"), ("reward", 2)} <= changes
    edit(counter, "self.state.count += count", "raise KeyError('gone')")
    said = gym("env", "test", "counter", "--replay", "old.jsonl", status=1).stdout
    assert "It failed: The tool increment_counter raised KeyError: 'gone' (app.py" in said


def final_counts(rows):
    def added(row):
        calls = (each for each in row["response"]["output"] if each.get("name") == "increment_counter")
        return sum(json.loads(call["arguments"])["count"] for call in calls)

    return [row["initial_count"] + added(row) for row in rows]


@pytest.mark.parametrize("is_served", [False, True])
def test_a_verifier_with_state_scores_the_state_that_the_calls_left(gym, counter, is_served):
    edit(counter, "float(self.state.count == self.task.expected_count)", "self.state.count")
    source, before = ["--environment", "counter"], (gym.folder / "old.jsonl").read_bytes()
    if is_served:
        server = gym.start("serve", "resources", "counter", "--port", port := free_port())
        wait_for(lambda: server.stderr.readline().startswith("Ready"))
        source = ["--resources-url", f"http://127.0.0.1:{port}"]
        assert http("GET", f"{source[1]}/reverify_mode").json() == "unsupported"
    assert gym.json(*REVERIFY, *source)["reverify_mode"] == "unsupported"
    old, new = gym.rows("old.jsonl"), gym.rows("new.jsonl")
    assert [row["reward"] for row in new] == final_counts(old) != [row["initial_count"] for row in old]
    assert [(row["_gym_previous_reward"], row["response"]) for row in new] == [
        (r["reward"], r["response"]) for r in old
    ]
    assert (gym.folder / "old.jsonl").read_bytes() == before


def test_a_session_that_answers_otherwise_is_scored_only_by_force(gym, counter):
    edit(counter, '{"success": True}', '{"success": False}')
    failed = gym.json(*REVERIFY, "--environment", "counter", status=1)["failed"]
    assert {row["failure_kind"] for row in gym.rows("new_failures.jsonl")} == {"session_lost"}
    assert "--overwrite" in gym(*REVERIFY, "--environment", "counter", status=1).stderr
    gym(*REVERIFY, "--environment", "counter", "--overwrite", "--force")
    assert sum("_gym_changes" in row for row in gym.rows("new.jsonl")) == failed
    assert (
        "over its input" in gym(*REVERIFY[:-1], "old.jsonl", "--environment", "counter", "--overwrite", status=1).stderr
    )


STATELESS = """
from gym_adapters import Resources, tool
from support.world import log

class Graded(Resources):
    checkpoint_mode = "stateless"
    @tool
    def search(self): log("tool"); return "found"
    def verify(self, response): return {"reward": self.task.get("bonus", self.task["answer"]), "answer": "", "bonus": 1}
"""


def test_a_stateless_verifier_runs_no_tool_and_gets_the_task_s_own_fields(gym):
    (gym.folder / "graded.py").write_text(STATELESS)
    write_jsonl(gym.folder / "rows.jsonl", [ROW | {"answer": 7}])
    source, env = ["--environment", "graded.py:Graded"], {"PYTHONPATH": str(BUNDLED.parents[2] / "tests")}
    gym(*RECORD, *source, "--input", "rows.jsonl", env=env)
    calls = gym.logged("tool")
    assert gym.json(*REVERIFY, *source, env=env)["mean_reward"] == 7 and gym.logged("tool") == calls != []
    write_jsonl(gym.folder / "rows.jsonl", [ROW | {"answer": 8}])
    assert gym.json(*REVERIFY, *source, "--input", "rows.jsonl", "--overwrite", env=env)["rewards_changed"] == 2
    assert "line 1: It has no response" in gym("env", "test", "counter", "--replay", "rows.jsonl", status=1).stderr


def test_steps_that_an_agent_may_hide_are_not_guessed(gym):
    gym("env", "init", "--environment", "demo", "--stateful", "--profile", "custom-gym-agent-loop")
    gym(*RECORD, "--environment", "demo")
    assert "no transcript shows" in gym(*REVERIFY, "--environment", "demo", status=1).stderr


def result_of(*output, **fields):
    return ROW | fields | {"response": {"output": list(output)}, "reward": 1}


def test_steps_are_told_from_a_transcript():
    say, hear = items.assistant_message, items.user_message
    calls = [items.function_call("a", arguments, name) for name, arguments in (("1", "{}"), ("2", "not JSON"))]
    outputs = [items.function_call_output(name, "{cut") for name in "12"]
    result = result_of(hear("Open."), *calls, *outputs, say("x"), say("y"), hear("Go on."), say("z"))
    kinds = {
        style: [each.kind for each in Recording.of(result, None, style).actions] for style in ("tools", "game", "turns")
    }
    assert kinds == {
        "tools": ["seed", "tool"],
        "game": ["seed", "tool", "move", "move", "move"],
        "turns": ["seed", "turn", "turn", "turn"],
    }
    for style in kinds:
        recording = Recording.of(result, None, style)
        assert recording.response() == result["response"] and recording.changes_to(recording) == []


def test_a_result_finds_its_task():
    rows = [ROW | {"answer": 1}, ROW | {"answer": 2}]
    tasks, opened = Tasks([rows], are_all=True), {"input": [items.user_message("Go."), items.user_message("Open.")]}
    for result in (
        result_of(_ng_task_index=1),
        result_of(answer=2),
        result_of(answer=2, responses_create_params=opened),
    ):
        assert tasks.row_of(result) == rows[1]
    other = result_of(responses_create_params={"input": "Other."})
    assert Tasks([rows]).row_of(other) is None
    for result, said in (
        (result_of(), "cannot be told"),
        (result_of(_ng_task_index=0, answer=2), "cannot be told"),
        (other, "No task"),
    ):
        with pytest.raises(InputError, match=said):
            tasks.row_of(result)


def test_a_judge_gets_the_seed_that_it_had_and_a_close_that_fails_costs_no_score(gym):
    (gym.folder / "judged.py").write_text(
        "from gym_adapters import Resources\n"
        "class Judged(Resources):\n"
        "    async def verify(self, response): return float(await self.judge('grader', 'Well?'))\n"
        "    def close(self): raise OSError('gone')\n"
    )
    write_jsonl(gym.folder / "rows.jsonl", [ROW] * 3)
    with ChatServer() as judge:
        judge.reply = lambda body: completion(str(body["seed"] % 1000))
        source = ["--environment", "judged.py:Judged", "--judge", f"grader={judge.url}"]
        gym(*RECORD, *source, "--input", "rows.jsonl")
        assert gym.json(*REVERIFY, *source)["rewards_changed"] == 0
    assert len({row["reward"] for row in gym.rows("new.jsonl")}) == 6


def test_another_program_s_failure_is_scored_again_only_if_just_its_judge_had_failed(gym, counter):
    lost, unjudged, *_ = gym.rows("old.jsonl")
    lost |= {"reward": 0, "response": {"output": []}, "_ng_failure_class": "agent_run_error"}
    failed = unjudged | {"reward": 0, "mask_sample": True, "_ng_failure_class": "judge_failed"}
    write_jsonl(gym.folder / "old.jsonl", [lost, failed])
    gym(*REVERIFY, "--environment", "counter", status=1)
    [result], [failure] = gym.rows("new.jsonl"), gym.rows("new_failures.jsonl")
    assert (result["reward"], result["_gym_previous_reward"]) == (unjudged["reward"], None)
    assert "agent_run_error" in failure["_ng_failure_message"]
    status = gym.json("eval", "compare", "new.jsonl", "new.jsonl")
    assert (status["tasks"], status["failed_in_a"]) == (1, 1)
