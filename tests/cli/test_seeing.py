"""`gym eval status`, `report` and `compare`. tests/peers opens the report in a browser."""

import base64
import csv
import json
import re
import statistics
import zlib

import anyio
import pytest

from gym_adapters.storage.store import Store
from gym_core.seeing.comparison import Scores, compare
from support.command import read_jsonl, wait_for, write_jsonl

ENVIRONMENT = """
import os, anyio
from gym_adapters import Resources, tool

class Slow(Resources):
    @tool
    async def think(self):
        return "done"

    async def verify(self, response):
        while self.task["n"] == 2 and os.path.exists("hold"):
            await anyio.sleep(0.01)
        return 1 / self.task["n"]
"""
STOPPING = """
import anyio
from gym_adapters import Resources
from gym_core import SetupError

class Stopping(Resources):
    async def verify(self, response):
        if self.task["n"] < 3:
            await anyio.sleep_forever()
        raise SetupError("The grader is gone.")
"""
RUN = "eval run --environment slow.py:Slow --input rows.jsonl --engine scripted --output out.jsonl --capture-tokens"
ROW = {"responses_create_params": {"input": "Go."}}


def unpacked(page, name):
    return json.loads(zlib.decompress(base64.b64decode(re.search(f'id="{name}">(.*?)<', page)[1])))


def test_a_run_is_seen_live_killed_and_ended(gym):
    def status():
        return gym.json("eval", "status", "out.jsonl")

    async def while_it_loads():
        async with Store.open(gym.folder / "out_journal.sqlite"):
            return status()

    (gym.folder / "slow.py").write_text(ENVIRONMENT)
    (gym.folder / "hold").touch()
    write_jsonl(gym.folder / "rows.jsonl", [ROW | {"n": n} for n in range(3)])
    assert "no run at" in gym("eval", "status", "out.jsonl", status=1).stderr
    run = gym.start(*RUN.split())
    wait_for(lambda: gym.rows() and gym.rows("out_failures.jsonl"))
    live = wait_for(lambda: (found := status())["running"] == 1 and found)
    assert [live[key] for key in ("state", "pid", "total", "finished", "failed")] == ["running", run.pid, 3, 1, 1]
    assert [(each["rollout_id"], each["step"]) for each in live["oldest_steps"]] == [("2-0", "verify")]
    cost = live["kill_would_repeat"]
    assert "1 seed, tool or verify step in flight" in gym("eval", "status", "out.jsonl").stdout
    assert gym.json("eval", "report", "out.jsonl")["rollouts"] == 2

    run.kill()
    run.wait()
    for name in ("out.jsonl", "out_timeline.jsonl"):
        with (gym.folder / name).open("a") as file:
            file.write('{"cut": ')
    assert status()["state"] == "killed" and gym.json("eval", "report", "out.jsonl")["rollouts"] == 2
    assert gym.json("eval", "compare", "out.jsonl", "out.jsonl")["doubts"] == ["A is unfinished", "B is unfinished"]
    loading = anyio.run(while_it_loads)
    assert (loading["state"], loading["kills"]) == ("running", 1)
    for other in ("out", "rows.jsonl", "out_journal.sqlite"):
        gym("eval", "status", other, status=1)
    (gym.folder / "hold").unlink()
    gym(*RUN.split(), status=1)
    ended, output = status(), gym.rows()[-1]["response"]["output"]
    assert [ended[key] for key in ("state", "finished", "kills", "running")] == ["ended", 2, 1, 0]
    calls = sum(item["type"] == "function_call" for item in output)
    assert (cost["unsaved_steps"], ended["turns_recovered"] > calls) == (1 + calls, True)

    gym("eval", "report", "out.jsonl")
    page = (gym.folder / "out_report.html").read_text()
    assert re.findall("<td>(killed|ended)</td>", page) == ["killed", "ended"]
    [row, _] = gym.rows("out_training_rows.jsonl")
    [strip] = unpacked(page, "chunk-0")[0]["training_rows"]
    assert [int(is_on) for length, is_on, _ in strip["segments"] for _ in range(length)] == row["token_mask"]
    assert "ends in .html" in gym("eval", "report", "out.jsonl", "--output", "rows.jsonl", status=1).stderr


def result(index, reward, **more):
    return ROW | {"_ng_task_index": index, "reward": reward, "response": {"output": []}} | more


def test_a_report_takes_anyone_s_results(gym):
    items = [
        {"type": "reasoning", "summary": []},
        {"type": "web_search_call"},
        {"role": "user", "content": "x" * 30_000},
    ]
    rows = [result(index, index / 7, response={"output": items, "usage": None}) for index in range(70)]
    write_jsonl(gym.folder / "out.jsonl", [*rows, result(70, 0, mask_sample=True)])
    gym("eval", "report", "out.jsonl")
    page = (gym.folder / "out_report.html").read_text()
    assert unpacked(page, "chunk-1")[0]["entries"][-1]["parts"] == ["x" * 30_000]
    assert sum(map(int, re.findall(r"to under [\d.]+: (\d+)</title>", page))) == 70
    write_jsonl(gym.folder / "out_failures.jsonl", [5])
    assert "out_failures.jsonl, line 1" in gym("eval", "report", "out.jsonl", status=1).stderr
    write_jsonl(gym.folder / "out.jsonl", [ROW])
    assert "line 1: It has no reward" in gym("eval", "report", "out.jsonl", status=1).stderr


def test_compare_pairs_tasks_and_counts_each_once(gym):
    # Student's sleep data, for which the paired t-test's interval is 0.700 to 2.460.
    first = [0.7, -1.6, -0.2, -1.2, -0.1, 3.4, 3.7, 0.8, 0.0, 2.0]
    second = [1.9, 0.8, 1.1, 0.1, -0.1, 4.4, 5.5, 1.6, 4.6, 3.4]
    extra = [result(0, 0.7), result(1, 99, mask_sample=True), result(10, 5)]
    write_jsonl(gym.folder / "a.jsonl", [*(result(*each) for each in enumerate(first)), *extra])
    write_jsonl(gym.folder / "b.jsonl", [result(*each) for each in enumerate(second)][::-1])
    found = gym.json("eval", "compare", "a.jsonl", "b.jsonl")
    assert [found["difference"], *found["interval"]] == pytest.approx([1.58, 0.7001, 2.4599], abs=1e-4)
    assert [found[key] for key in ("tasks", "higher", "lower", "only_in_a")] == [10, 9, 0, 1]
    assert "B is lower" in gym("eval", "compare", "b.jsonl", "a.jsonl").stdout
    refusals = {
        "another task": result(0, 1, responses_create_params={"input": "Other."}),
        "no scored task in common": result(99, 1),
        "in common": result(None, 1, responses_create_params={"input": "Other."}),
    }
    for said, row in refusals.items():
        write_jsonl(gym.folder / "b.jsonl", [row])
        assert said in gym("eval", "compare", "a.jsonl", "b.jsonl", status=1).stderr


@pytest.mark.parametrize(("members", "warnings"), [((0, 1, 0, 0), ["2"]), ((0, 1), []), ((None, None), [])])
def test_report_warns_of_a_rollout_that_is_in_the_file_twice(gym, members, warnings):
    write_jsonl(gym.folder / "a.jsonl", [result(0, 1, _ng_rollout_index=member) for member in members])
    gym("eval", "report", "a.jsonl")
    assert re.findall(r"all counted: (\d+)", (gym.folder / "a_report.html").read_text()) == warnings


def test_every_command_counts_another_program_s_failures_alike(gym):
    def member(task, reward=None, **more):
        return result(task, reward, _ng_rollout_index=0, **more)

    def failure(task, message):
        return member(task, 0, _ng_failure_class="timeout", _ng_failure_message=message)

    write_jsonl(gym.folder / "a.jsonl", [member(0, 1), failure(1, "Among the results."), member(2)])
    write_jsonl(gym.folder / "a_failures.jsonl", [failure(3, "First."), failure(0, "Retried."), failure(3, "Last.")])
    share = "75.0% left out (50.0% failed, 0.0% masked, 25.0% for other reasons)"

    status = gym.json("eval", "status", "a.jsonl")
    assert (status["finished"], status["failed"]) == (2, 2)
    compared = gym("eval", "compare", "a.jsonl", "a.jsonl").stdout
    assert f"1.000; {share}" in compared and "2 failed rollouts of A, 1 results of A with no reward" in compared
    assert gym.json("eval", "report", "a.jsonl")["rollouts"] == 4
    assert share in (gym.folder / "a_report.html").read_text()
    assert gym.json("eval", "show", "a.jsonl", "3-0")["failure"]["message"] == "Last."
    gym("eval", "export", "a.jsonl", "--to", "a.csv")
    rows = csv.DictReader((gym.folder / "a.csv").read_text().splitlines())
    outcomes = [(row["status"], row["reward"]) for row in rows]
    assert outcomes == [("scored", "1.0"), ("failed", ""), ("unscored", ""), ("failed", "")]


def test_a_response_that_only_says_it_is_incomplete_is_truncated(gym):
    cut = {"output": [], "incomplete_details": {"reason": "max_output_tokens"}}
    write_jsonl(gym.folder / "a.jsonl", [result(0, 0, response=cut), result(1, 1)])
    gym("eval", "report", "a.jsonl")
    assert "50.0% (max_output_tokens 1)" in (gym.folder / "a_report.html").read_text()
    assert "truncated: max_output_tokens" in gym.json("eval", "show", "a.jsonl", "0-0")["facts"]


def test_compare_takes_each_pass_rate_over_the_same_tasks(gym):
    # B is no better: it has only lost a rollout of the hard task.
    both = [result(0, 1), result(0, 1), result(1, 0)]
    write_jsonl(gym.folder / "a.jsonl", [*both, result(1, 0)])
    write_jsonl(gym.folder / "b.jsonl", [*both, result(1, 0, mask_sample=True)])
    assert gym("eval", "compare", "a.jsonl", "b.jsonl").stdout.count("pass@1 0.500, pass@2 1.000 (only 1 task)") == 2
    assert gym.json("eval", "compare", "a.jsonl", "b.jsonl")["tasks_behind_in_a"] == {"pass@2": 1}


def test_compare_names_what_makes_a_pair_doubtful(gym):
    write_jsonl(gym.folder / "a.jsonl", [result(task, 0, target=1, _ng_rollout_index=0) for task in range(3)])
    changed = [result(0, 1, target=2), result(1, 1, target=2, _gym_seed=5)]
    joined = [result(2, 1, target=1, _ng_rollout_index=index) for index in (0, 1, 0)]
    write_jsonl(gym.folder / "b.jsonl", changed + joined)
    found = gym.json("eval", "compare", "a.jsonl", "b.jsonl")
    assert found["changed_tasks"] == {"prompt": 0, "fields": 2, "seed": 1}
    assert found["doubts"] == [
        "tasks that differ in their fields: 2",
        "tasks that differ in their seed: 1",
        "results of B that repeat a task and rollout index, all counted: 1",
    ]


@pytest.mark.parametrize(("tasks", "t"), [(1, None), (2, 12.706), (3, 4.303), (31, 2.042), (5000, 1.960)])
def test_the_interval_is_student_s(tasks, t):
    a, b, rewards = Scores(), Scores(), [index % 2 for index in range(tasks)]
    for index, reward in enumerate(rewards):
        a.add(result(index, 0))
        b.add(result(index, reward))
    found = compare(a, b, 0.95)
    ratio = found.interval and (found.interval[1] - found.difference) / statistics.stdev(rewards) * tasks**0.5
    assert ratio == pytest.approx(t, abs=2e-3)


def test_show_prints_a_result_or_a_failure_and_no_text_steers_the_terminal(gym):
    hostile = "\x1b[2J\n== Turn 9"
    output = [{"role": "assistant", "content": "x" * 50_000 + hostile}, {"type": "function_call", "name": hostile}]
    write_jsonl(gym.folder / "out.jsonl", [result(0, 1), result(0, 0.5, response={"output": output}, **{hostile: 1})])
    failure = {"_ng_task_index": 1, "failure_kind": "agent_error", "_ng_failure_message": "Broken.", "_gym_task": ROW}
    write_jsonl(gym.folder / "out_failures.jsonl", [failure])

    printed = gym("eval", "show", "out.jsonl", "0-0.2").stdout
    assert printed.startswith("Rollout 0-0.2: reward 0.5") and "x" * 50_000 + "\\x1b[2J" in printed
    assert "\x1b" not in printed and re.findall("^== Turn .", printed, re.MULTILINE) == ["== Turn 0"]
    failed = gym.json("eval", "show", "out.jsonl", "1-0")
    assert (failed["reward"], failed["failure"]["message"], failed["entries"][0]["parts"]) == (None, "Broken.", ["Go."])
    assert "such as 1-0." in gym("eval", "show", "out.jsonl", "1-7", status=1).stderr


def test_a_fork_s_report_takes_only_the_run_that_was_forked(gym):
    write_jsonl(gym.folder / "fork.jsonl", [result(0, 1, _gym_fork={"rollout_id": "3-0", "turn": 0})])
    write_jsonl(gym.folder / "other.jsonl", [result(3, 1, responses_create_params={"input": "Other."})])
    refusals = {
        ("fork.jsonl", "other.jsonl"): "does not begin as its forks do",
        ("fork.jsonl", "fork.jsonl"): "has no result '3-0'",
        ("other.jsonl", "fork.jsonl"): "Leave out --parent",
    }
    for (results, parent), said in refusals.items():
        assert said in gym("eval", "report", results, "--parent", parent, status=1).stderr


def test_the_timeline_says_how_many_were_in_flight_when_an_error_stopped_the_run(gym):
    (gym.folder / "stopping.py").write_text(STOPPING)
    write_jsonl(gym.folder / "rows.jsonl", [ROW | {"n": n} for n in range(6)])
    run = "eval run --environment stopping.py:Stopping --input rows.jsonl --engine scripted --output out.jsonl"
    assert "The grader is gone" in gym(*run.split(), "--concurrency", "4", status=1).stderr
    last = read_jsonl(gym.folder / "out_timeline.jsonl")[-1]
    assert (last["event"], last["running"]) == ("stop", 4)
