"""`gym eval export`, from a run's files."""

import csv
import json
import tracemalloc

import pytest
from pyarrow import parquet

from gym_adapters import Resources
from gym_adapters.engines import ScriptedEngine
from gym_adapters.evaluation.collection import Collection
from gym_adapters.storage.export import export_run
from gym_adapters.storage.outputs import Outputs
from gym_adapters.storage.runs import Run
from gym_core import InputError
from support.command import in_order, read_jsonl, write_jsonl
from support.tables import CHANGED_BY_SPREADSHEETS, LEFT_BY_SPREADSHEETS, result


class Graded(Resources):
    checkpoint_mode = "stateless"

    def verify(self, response):
        if self.task["status"] == "broken":
            raise RuntimeError("No grader.")
        return {"reward": 0.5, "mask_sample": self.task["status"] == "unclear", "reward_components": {"format": 0.5}}


@pytest.fixture
async def run(tmp_path):
    tasks = [{"prompt": f"Task {each}.", "status": each} for each in ("fine", "broken", "unclear")]
    await Collection(
        environment=Graded,
        engine=ScriptedEngine(lambda request: "Done."),
        input=write_jsonl(tmp_path / "rows.jsonl", tasks),
        outputs=Outputs(tmp_path / "out.jsonl", "graded", capture_tokens=True),
        repeats=2,
        options={"capture_tokens": True, "max_attempts": 1},
    ).run(print)
    return Run(tmp_path / "out.jsonl")


def exported(run, name="table.parquet", **options):
    path = run.outputs.results.with_name(name)
    count = export_run(run, path, **options)
    if path.suffix == ".csv":
        with path.open(encoding="utf-8-sig", newline="") as file:
            rows = list(csv.DictReader(file))
    else:
        rows = parquet.read_table(path).to_pylist()
    assert len(rows) == count
    return rows


def run_with(folder, values):
    return Run(write_jsonl(folder / "out.jsonl", [result(index, value=value) for index, value in enumerate(values)]))


@pytest.mark.anyio
async def test_each_rollout_has_a_row_and_only_a_scored_one_has_a_reward(run):
    rows = exported(run)
    shown = [(row["task_index"], row["rollout_index"], row["status"], row["reward"]) for row in rows]
    outcomes = [(0, "scored", 0.5), (1, "failed", None), (2, "masked", None)]
    assert shown == [(task, index, status, reward) for task, status, reward in outcomes for index in (0, 1)]
    scored, failed, masked = rows[::2]
    assert (scored["input_text"], scored["output_text"], scored["field/status"]) == ("Task fine.", "Done.", "fine")
    assert (scored["reward_components/format"], masked["masked_reward"]) == (0.5, 0.5)
    assert (
        json.loads(scored["response"])["output"] == in_order(read_jsonl(run.outputs.results))[0]["response"]["output"]
    )
    assert failed["failure_kind"] == read_jsonl(run.outputs.failures)[0]["failure_kind"]
    assert "No grader." in failed["failure_message"]
    assert (failed["field/status"], failed["input_text"], failed["response"]) == ("broken", "Task broken.", None)
    assert [row["reward"] for row in exported(run, "table.csv")] == ["0.5", "0.5", "", "", "", ""]


@pytest.mark.anyio
async def test_training_rows_keep_their_exact_tokens(run):
    written = in_order(read_jsonl(run.outputs.training_rows))
    assert written[0]["logprobs"] and written[-1]["untrainable"]
    tables = exported(run, training_rows=True), exported(run, "table.csv", training_rows=True)
    for line, row, cells in zip(written, *tables, strict=True):
        for name in ("token_ids", "token_mask", "logprobs"):
            assert row[name] == json.loads(cells[name]) == line[name]
        assert (row["reward"], json.loads(row["calls"])) == (line["reward"], line["calls"])


@pytest.mark.parametrize(
    ("values", "kind", "read_back"),
    [
        ([None, 1, 2.5], "double", [None, 1.0, 2.5]),
        ([1, 2**60 + 1], "int64", [1, 2**60 + 1]),
        ([0.5, 2**60 + 1], "string", ["0.5", str(2**60 + 1)]),
        ([10**30], "string", [str(10**30)]),
        ([True, None], "bool", [True, None]),
        ([True, 1, "007", {"a": None}], "string", ["true", "1", "007", '{"a":null}']),
        ([[], [1], [0.5]], "list<element: double>", [[], [1.0], [0.5]]),
        ([[1], ["a"]], "string", ["[1]", '["a"]']),
        (["cut \ud83d"], "string", ["cut \ufffd"]),
    ],
)
def test_a_column_gets_a_type_that_loses_nothing(tmp_path, values, kind, read_back):
    assert [row["value"] for row in exported(run_with(tmp_path, values))] == read_back
    assert str(parquet.read_schema(tmp_path / "table.parquet").field("value").type) == kind


def test_text_that_a_spreadsheet_would_change_gets_an_apostrophe_in_csv_alone(tmp_path, caplog):
    values = [*CHANGED_BY_SPREADSHEETS, *LEFT_BY_SPREADSHEETS]
    run = run_with(tmp_path, values)
    assert [row["value"] for row in exported(run)] == values
    cells = [row["value"] for row in exported(run, "table.csv")]
    assert cells == [*(f"'{text}" for text in CHANGED_BY_SPREADSHEETS), *LEFT_BY_SPREADSHEETS]
    assert (tmp_path / "table.csv").read_bytes().startswith(b"\xef\xbb\xbf") and not caplog.text

    cells = [row["value"] for row in exported(run_with(tmp_path, [-0.5, 2**60, "x" * 40_000]), "other.csv")]
    assert cells == ["-0.5", f"'{2**60}", "x" * 40_000] and "the 1 that are longer" in caplog.text


def test_no_file_is_replaced_by_accident(tmp_path):
    run = run_with(tmp_path, [1])
    (tmp_path / "link.csv").symlink_to(run.outputs.failures)
    (tmp_path / "hard.csv").hardlink_to(run.outputs.results)
    (tmp_path / "old.csv").write_text("mine")
    for name, options, said in (
        ("link.csv", {"overwrite": True}, "is the run's own file"),
        ("hard.csv", {"overwrite": True}, "is the run's own file"),
        ("old.csv", {}, "add --overwrite"),
        ("table.xlsx", {}, r"ends in \.parquet or \.csv"),
        ("table.csv", {"training_rows": True}, "with --capture-tokens"),
    ):
        with pytest.raises(InputError, match=said):
            exported(run, name, **options)
    write_jsonl(run.outputs.failures, ["no failure"])
    with pytest.raises(InputError, match=r"out_failures\.jsonl, line 1"):
        exported(run, "old.csv", overwrite=True)
    assert (tmp_path / "old.csv").read_text() == "mine"
    run.outputs.failures.unlink()
    assert len(exported(run, "old.csv", overwrite=True)) == 1


@pytest.mark.slow
@pytest.mark.parametrize("name", ["table.parquet", "table.csv"])
def test_a_long_run_is_not_held_in_memory(tmp_path, name):
    run = run_with(tmp_path, ["x" * 30_000] * 2000)
    tracemalloc.start()
    try:
        assert export_run(run, tmp_path / name) == 2000
        assert tracemalloc.get_traced_memory()[1] < run.outputs.results.stat().st_size / 2
    finally:
        tracemalloc.stop()
