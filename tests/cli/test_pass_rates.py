"""One rule says what a pass is, in every command that shows a pass rate."""

import json

import yaml

from support.command import write_jsonl
from support.harness import row

ENVIRONMENT = """
from gym_adapters import Resources

class Given(Resources):
    checkpoint_mode = "stateless"

    def verify(self, response):
        return {"reward": 10 / self.task["n"], "mask_sample": self.task["n"] < 0}
"""
RUN = ("eval", "run", "--input", "rows.jsonl", "--engine", "scripted")


def test_with_no_scale_the_rate_needs_a_threshold_and_the_mean_has_its_share(gym):
    (gym.folder / "given.py").write_text(ENVIRONMENT)
    write_jsonl(gym.folder / "rows.jsonl", [row(n=n) for n in (1, 5, 0, -1)])
    run = (*RUN, "--environment", "given.py:Given", "--output", "out.jsonl")
    said, share = gym(*run, status=1).stdout, "50.0% left out (25.0% failed, 25.0% masked)"
    assert "pass@" not in said and "--pass-threshold" in said and share in said
    compared = gym("eval", "compare", "out.jsonl", "out.jsonl").stdout
    assert f"6.000; {share}" in compared and "pass@" not in compared
    assert gym.json(*run, "--pass-threshold", "5", status=1)["pass_at_k"] == {"pass@1": 0.5}
    assert gym.json("eval", "compare", "out.jsonl", "out.jsonl")["pass_at_k_in_b"] == {"pass@1": 0.5}
    assert "finite" in gym(*run, "--pass-threshold", "nan", status=2).stderr


def test_the_manifest_s_direction_holds_everywhere(gym):
    gym("env", "init", "--environment", "cost")
    manifest = gym.folder / "environments/cost/manifest.yaml"
    scale = {"reward": {"range": [1, 10], "higher_is_better": False}}
    manifest.write_text(yaml.safe_dump(yaml.safe_load(manifest.read_text()) | scale))
    (gym.folder / "resources_servers/cost/app.py").write_text(ENVIRONMENT)
    write_jsonl(gym.folder / "rows.jsonl", [row(f"Task {n}.", n=n) for n in (10, 5, 2, 1)])

    assert gym.json(*RUN, "--environment", "cost", "--output", "a.jsonl")["pass_at_k"] == {"pass@1": 0.25}
    assert json.loads((gym.folder / "a_aggregate_metrics.json").read_text())[0]["key_metrics"]["pass@1"] == 0.25
    reverify = ("eval", "reverify", "--environment", "cost", "--rollouts", "a.jsonl", "--output", "b.jsonl")
    assert "pass@1 0.750 (a reward of 5 or less passes)" in gym(*reverify, "--pass-threshold", "5").stdout

    gym("eval", "report", "b.jsonl")
    assert "<b>0.750</b><small>pass@1: a reward of 5 or less" in (gym.folder / "b_report.html").read_text()

    compare = ("eval", "compare", "a.jsonl", "b.jsonl")
    assert "differ in what a pass is" in gym(*compare).stdout
    said = gym(*compare, "--pass-threshold", "2").stdout
    assert said.count("pass@1 0.500") == 2 and "lower is better" in said
