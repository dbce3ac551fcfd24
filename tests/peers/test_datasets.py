"""Rows from Hugging Face `datasets`, as it saves, lays out and caches them."""

import shutil

import datasets
import pytest

from support.command import write_jsonl

ROWS = [
    {"prompt": [{"role": "user", "content": "Add 2.", "name": "Ann"}], "initial_count": 0, "expected_count": 2},
    {"prompt": [{"role": "user", "content": "Add 0."}], "initial_count": 1, "expected_count": 1},
]
RUN = ["eval", "run", "--environment", "counter", "--engine", "scripted", "--output", "out.jsonl", "--overwrite"]
CARD = """---
configs:
- config_name: easy
  data_files:
  - {split: train, path: "a*.csv"}
  - {split: test, path: b.csv}
- config_name: hard
  data_files: b.csv
---
"""


@pytest.fixture
def results_of(gym, monkeypatch):
    monkeypatch.setenv("HF_DATASETS_CACHE", str(gym.folder / "cache"))

    def run(*arguments, status=0):
        done = gym(*RUN, "--input", *arguments, status=status)
        return done.stderr if status else gym.rows()

    return run


@pytest.mark.smoke
def test_a_saved_dataset_gives_the_results_of_json_lines(gym, results_of):
    clean = results_of(write_jsonl(gym.folder / "rows.jsonl", ROWS))
    rows = datasets.Dataset.from_list(ROWS)
    datasets.DatasetDict(train=rows.select([1]), test=rows).save_to_disk(gym.folder / "saved")
    assert results_of("saved", "--input-split", "test") == clean
    assert "one of: train, test" in results_of("saved", status=1)


def test_a_single_split_and_a_column_of_json(gym, results_of):
    clean = results_of(write_jsonl(gym.folder / "rows.jsonl", ROWS))
    counts = dict.fromkeys(("initial_count", "expected_count"), datasets.Value("int64"))
    features = datasets.Features(prompt=datasets.List(datasets.Json()), **counts)
    datasets.Dataset.from_list(ROWS, features=features).save_to_disk(gym.folder / "saved", num_shards=2)
    assert results_of("saved") == clean
    assert "Leave out --input-split" in results_of("saved", "--input-split", "test", status=1)


def test_a_folder_is_split_as_datasets_splits_it_and_its_text_stays_text(gym, results_of):
    (folder := gym.folder / "sums").mkdir()
    (folder / "README.md").write_text(CARD)
    for name, code in (("a1", "001"), ("a2", "002"), ("b", "003")):
        (folder / f"{name}.csv").write_text(f"prompt,initial_count,expected_count,code\nGo.,0,0,{code}\n")
    rows = results_of("sums", "--input-config", "easy", "--input-split", "train")
    assert [row["code"] for row in rows] == ["001", "002"]
    assert [row["code"] for row in results_of("sums", "--input-config", "hard")] == ["003"]
    said = results_of("sums", status=1)
    assert "'easy', 'hard'" in said and "--input-config" in said
    assert "which it would change" in results_of("sums", "--input-config", "hard", "-o", "sums/o.jsonl", status=1)


def test_a_name_is_read_from_the_cache_when_offline(gym, results_of):
    clean = results_of(write_jsonl(gym.folder / "rows.jsonl", ROWS))
    datasets.Dataset.from_list(ROWS).to_parquet(gym.folder / "sums/data/test-00000-of-00001.parquet")
    assert results_of("sums") == clean
    datasets.load_dataset(str(gym.folder / "sums"), cache_dir=str(gym.folder / "prepared"))
    shutil.copytree(gym.folder / "prepared/sums", gym.folder / "cache/ann___sums")
    assert results_of("hf:ann/sums", "--input-config", "default", "--input-split", "test") == clean
    assert "no split 'train'" in results_of("hf://datasets/ann/sums", "--input-split", "train", status=1)
    assert "Cannot load the dataset ann/other" in results_of("hf:ann/other", status=1)
