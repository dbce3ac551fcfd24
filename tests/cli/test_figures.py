"""The figures beside the mean reward, and the budget."""

import json

import pytest

from support.command import write_jsonl

ENVIRONMENT = """
from gym_adapters import Resources, ToolError, tool

class Quiz(Resources):
    @tool
    def look(self, good: bool):
        if not good:
            raise ToolError("No.")
        return {"error": None}

    def verify(self, response):
        if self.task.get("breaks"):
            raise KeyError("answer")
        reward = self.task["rewards"][int(response.output_text or 0)]
        components = {"right": reward, "style": self.task.get("style")}
        return {"reward": reward, "reward_components": components, "level": "replaced"}
"""
MODEL = """
from gym_core import ModelReply, items

def script(request):
    with open("calls", "a") as file:
        file.write(".")
    member = request.rollout_id.rpartition("-")[2]
    is_first = len(request.conversation) == 1
    said = items.function_call("look", {"good": member != "0"}) if is_first else items.assistant_message(member)
    return ModelReply(output=[said], input_tokens=90, output_tokens=10)
"""
TASKS = [
    {"level": 10, "about": {"kind": "a"}, "rewards": [1, 1, 1, 1]},
    {"level": 2, "about": {"kind": "a"}, "rewards": [1, 1, 0, 0]},
    {"level": 2.0, "about": {"kind": "b\x1b[2J"}, "rewards": [0, 0, 0, 0]},
]


@pytest.fixture
def run(gym):
    (gym.folder / "quiz.py").write_text(ENVIRONMENT)
    (gym.folder / "model.py").write_text(MODEL)
    write_jsonl(gym.folder / "rows.jsonl", [{"prompt": f"Task {n}.", **task} for n, task in enumerate(TASKS)])
    words = (
        "eval run --environment quiz.py:Quiz -i rows.jsonl --num-repeats 4 --engine scripted --model model.py:script"
    )
    return [*words.split(), "-o", "out.jsonl"]


def test_the_summary_and_the_metrics_have_them(gym, run):
    options = ["--prices", "2,10", "--by", "level", "--by", "about.kind", "--by", "levle"]
    summary = gym.json(*run, *options)
    assert summary["pass_hat_k"] == pytest.approx({"pass^2": (1 + 1 / 6) / 3, "pass^4": 1 / 3})
    assert (summary["no_signal_share"], summary["reward_components"]) == (2 / 3, {"right": 0.5})
    assert (summary["tool_calls"], summary["tool_errors_by_name"]) == (12, {"look": 3})
    assert (summary["input_tokens"], summary["output_tokens"]) == (24 * 90, 24 * 10)
    assert summary["cost"] == pytest.approx(24 * (90 * 2 + 10 * 10) / 1e6)
    level, kind, misspelt = summary["by"]
    assert [(each["value"], each["scored"], each["mean_reward"]) for each in level["slices"]] == [
        ("2", 8, 0.25),
        ("10", 4, 1),
    ]
    assert level["slices"][0]["standard_error"] == pytest.approx(0.25)
    assert [each["pass_at_1"] for each in kind["slices"]] == [0.75, 0] and "'level'?" in misspelt["problem"]

    [metrics] = json.loads((gym.folder / "out_aggregate_metrics.json").read_text())
    wanted = {"pass^4": 1 / 3, "tool_error_share": 0.25, "truncated_share": 0, "total/cost": summary["cost"]}
    assert (metrics["key_metrics"] | wanted, metrics["by"]) == (metrics["key_metrics"], summary["by"])
    printed = gym(*run, *options).stdout
    assert "25.0% gave an error (look 3)" in printed and "0.250 ± 0.250" in printed and "\x1b" not in printed


def test_failures_are_placed_in_the_breakdown_and_the_report_has_the_same_figures(gym, run):
    broken = [{"prompt": "Go.", "level": 2, "breaks": True}, {"prompt": "On.", "level": "<b>", "rewards": []}]
    write_jsonl(gym.folder / "rows.jsonl", [{"prompt": "Task.", **TASKS[1]}, *broken])
    summary = gym.json(*run, "--by", "level", "--prices", "2,10", status=1)
    slices = [(each["value"], each["scored"], each["left_out"]) for each in summary["by"][0]["slices"]]
    assert slices == [("2", 4, 4), ("<b>", 0, 4)]
    assert sorted(("KeyError" in each["message"], each["count"]) for each in summary["failures_by_message"]) == [
        (False, 4),
        (True, 4),
    ]
    gym("eval", "report", "out.jsonl")
    page = (gym.folder / "out_report.html").read_text()
    assert "pass^2 0.167" in page and "which cost 0.0022" in page
    assert "<td>2</td><td>1</td><td>4</td><td>4</td><td>0.500</td>" in page and "<td>&lt;b&gt;</td>" in page


def test_a_figure_says_what_it_leaves_out(gym, run):
    tasks = [{"rewards": [1, 1, 1, 1], "style": 0.5}, {"rewards": [0, 0, 0]}]  # The last rollout fails.
    write_jsonl(gym.folder / "rows.jsonl", [{"prompt": "Task.", **task} for task in tasks])
    printed = gym(*run, "--prices", "20,100", status=1).stdout
    gym("eval", "report", "out.jsonl")
    page = (gym.folder / "out_report.html").read_text()
    for text in (
        "pass^2 0.500, pass^4 1.000 (only 1 task)",
        "right 0.571, style 0.500 (only 4 rollouts)",
        "which cost 0.0392; failed rollouts took another 180 in and 20 out, which cost 0.0056",
    ):
        assert text in printed and text in page
    assert "pass@2 0.500, pass@4 1.000 (only 1 task)" in printed and "pass@4 (only 1 task)" in page
    [metrics] = json.loads((gym.folder / "out_aggregate_metrics.json").read_text())
    counts = {name: count for name, count in metrics["key_metrics"].items() if name.startswith("tasks/")}
    assert counts == {"tasks/pass@4": 1, "tasks/pass^4": 1}


def test_replies_without_token_counts_are_not_taken_to_be_free(gym, run):
    (gym.folder / "model.py").write_text(MODEL.replace("input_tokens=90, output_tokens=10", ""))
    done = gym(*run, "--prices", "2,10", "--max-tokens-total", 100, "--json")
    summary = json.loads(done.stdout)
    assert (summary["cost"], summary["without_token_counts"]) == (None, 12)
    assert done.stderr.count("no token counts") == 1


def test_a_fork_counts_reasoning_within_a_message_as_part_of_its_turn(gym):
    (gym.folder / "model.py").write_text("def script(request): return '<think>Hm.</think>0'")
    options = ["--environment", "guess_number", "--engine", "scripted", "--model", "model.py:script", "--max-steps", 2]
    gym("eval", "run", *options, "--limit", 1, "-o", "out.jsonl")
    refused = gym("eval", "fork", "out.jsonl", "0-0", "--turn", 2, *options, "-o", "fork.jsonl", status=1)
    assert "from 0 to 1." in refused.stderr
    assert gym.json("eval", "fork", "out.jsonl", "0-0", "--turn", 1, *options, "-o", "fork.jsonl")["scored"] == 4


def test_truncation_is_told_by_its_reason(gym, run):
    assert "100.0% (max_steps 12)" in gym(*run, "--max-steps", 1).stdout


@pytest.mark.parametrize("prices", ["2", "a,b", "1,-1", "0,15,0,60", "nan,1"])
def test_prices_that_cannot_be_read_are_refused(gym, run, prices):
    assert "two numbers" in gym(*run, "--prices", prices, status=2).stderr


@pytest.mark.parametrize("where", [[], pytest.param(["--workers", 1], marks=pytest.mark.slow)])
def test_a_run_stops_at_its_budget_and_continues_under_a_larger_one(gym, run, where):
    calls, run = gym.folder / "calls", [*run, "--concurrency", 1, *where]
    for budget, made in ((450, 5), (450, 5), (500, 5), (1000, 10)):
        error = gym.json(*run, "--max-tokens-total", budget, status=1)["error"]
        assert (error["code"], len(calls.read_text()), len(gym.rows())) == ("budget", made, made // 2)
        assert f"has used {100 * made:,} tokens" in error["detail"]
    assert "its budget" in gym("eval", "status", "out.jsonl").stdout
    assert gym.json(*run, "--max-tokens-total", 2400)["scored"] == 12
    assert len(calls.read_text()) == 24


def test_a_budget_counts_the_results_of_a_run_that_had_none(gym, run):
    gym(*run, "--limit", 1)
    assert "has used 800 tokens" in gym(*run, "--max-tokens-total", 800, status=1).stderr


def test_results_without_indices_are_compared_by_their_prompts(gym, run):
    gym(*run)
    others = [{key: value for key, value in row.items() if not key.startswith("_")} for row in gym.rows()[::-1]]
    write_jsonl(gym.folder / "b.jsonl", [row | {"reward": row["reward"] + 0.5} for row in others])
    found = gym.json("eval", "compare", "out.jsonl", "b.jsonl")
    assert (found["tasks"], found["difference"], found["higher"]) == (3, 0.5, 3)
    assert found["doubts"] == ["some results have no task index, so those with one prompt count as one task"]
