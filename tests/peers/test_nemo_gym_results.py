"""The results that NeMo Gym ships, whose shapes vary from agent to agent."""

import json
from pathlib import Path

from gym_adapters.storage.export import export_run
from gym_adapters.storage.runs import Run

WHEEL = Path(__file__).parents[2] / ".peers/nemo-gym-wheel"


def test_every_results_file_of_nemo_gym_has_a_report_scores_and_a_table(tmp_path):
    def is_results(path):
        with path.open() as file:
            first = file.readline()
        row = json.loads(first) if first.startswith("{") and first.rstrip().endswith("}") else {}
        return "reward" in row if "rollout" not in path.name else not {"reward", "response"}.isdisjoint(row)

    found = [path for path in WHEEL.rglob("*.jsonl") if "materialized" not in path.name and is_results(path)]
    assert len(found) > 190
    for path in found:
        lines = sum(not line.isspace() for line in path.read_bytes().splitlines(keepends=True))
        assert Run(path).write_report(tmp_path / "report.html") == lines
        assert Run(path).scores().finished == lines
        assert export_run(Run(path), tmp_path / "table.csv", overwrite=True) == lines
