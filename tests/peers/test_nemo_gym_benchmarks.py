"""nemo-gym 0.7.0's benchmarks, prepared by their own scripts from local copies, and run by name."""

import csv
import io
import json
import re
import shlex
import shutil
import tarfile
from collections import Counter

import pytest

from support.chat_server import completion
from support.command import read_jsonl, write_jsonl
from support.docs import example
from support.nemo import INSTALLED, ROOT, WHEEL

TREE = ("--search-dir", "path/to/Gym")
QUESTIONS = ["Which is a planet?", "Which is red?", "Which is a star?"]
CHOICES = ["Mars", "Oslo", "Tea", "Vega"]
ANSWERS = [0, 0, 3]


@pytest.fixture
def tree(gym):
    """Scripts write into their tree, so this is a copy."""
    root = gym.folder / TREE[1]
    benchmarks = [f"benchmarks/{name}" for name in ("gpqa", "mmlu", "mmlu_pro", "prompts")]
    for part in (*benchmarks, "resources_servers/mcqa", "nemo_gym-0.7.0.dist-info"):
        shutil.copytree(WHEEL / part, root / part)
    return root


def as_csv(rows):
    csv.writer(text := io.StringIO()).writerows(rows)
    return text.getvalue()


def copy_of_gpqa(folder):
    header = ["Question", "Correct Answer", *(f"Incorrect Answer {number}" for number in (1, 2, 3))]
    rows = [[q, CHOICES[a], *CHOICES[:a], *CHOICES[a + 1 :]] for q, a in zip(QUESTIONS, ANSWERS, strict=True)]
    (folder / "gpqa_diamond.csv").write_text(as_csv([header, *rows]))


def copy_of_mmlu(folder):
    (folder / "rows.csv").write_text(as_csv([q, *CHOICES, "ABCD"[a]] for q, a in zip(QUESTIONS, ANSWERS, strict=True)))
    with tarfile.open(folder / "data.tar", "w") as archive:
        archive.add(folder / "rows.csv", "data/test/astronomy_test.csv")
    return "data.tar"


def copy_of_mmlu_pro(folder):
    """As a clone of its repository, with a split that must not be read."""
    (data := folder / "clone/data").mkdir(parents=True)
    rows = [
        {"question": question, "options": CHOICES, "answer": "ABCD"[answer], "category": "other"}
        for question, answer in zip(QUESTIONS, ANSWERS, strict=True)
    ]
    write_jsonl(data / "test.jsonl", rows)
    write_jsonl(data / "validation.jsonl", rows[:1])
    return "TIGER-Lab/MMLU-Pro=clone"


def always_mars(body):
    letter = re.search(r"([A-D])[:)] Mars", prompt := body["messages"][-1]["content"])[1]
    return completion(f"Answer: \\boxed{{{letter}}}" if "boxed" in prompt else f"Answer: {letter}")


def check_scores(gym, summary):
    assert summary["mean_reward"] == pytest.approx(2 / 3)
    accuracy = next(value for name, value in summary["server_metrics"].items() if name.endswith("]/accuracy"))
    assert accuracy == pytest.approx(200 / 3)
    [metrics] = json.loads((gym.folder / "out_aggregate_metrics.json").read_text())
    assert metrics["agent_metrics"]["pass@1/accuracy"] == pytest.approx(200 / 3)


@pytest.mark.smoke
def test_the_documented_commands(gym, tree, chat_server):
    copy_of_gpqa(gym.folder)
    chat_server.reply = always_mars
    block = example("docs/nemo-gym.md", "--benchmark gpqa").replace("http://127.0.0.1:8000/v1", chat_server.url)
    show, prepare, run = (shlex.split(line)[1:] for line in block.splitlines())

    assert [lack["kind"] for lack in gym.json(*show, env=INSTALLED)["lacks"]] == ["data"]
    assert gym.json(*prepare, env=INSTALLED)["rows"] == 3
    assert gym.json(*show, env=INSTALLED)["lacks"] == []
    check_scores(gym, gym.json(*run, env=INSTALLED))


def test_the_documented_run_of_an_environment(gym, tree, chat_server):
    chat_server.reply = lambda body: completion("Answer: \\boxed{A}")
    block = example("docs/nemo-gym.md", "--environment mcqa").replace("http://127.0.0.1:8000/v1", chat_server.url)
    show, run = (shlex.split(line)[1:] for line in block.splitlines())
    assert "mcqa" in gym(*show, env=INSTALLED).stdout
    summary = gym.json(*run, env=INSTALLED)
    assert summary["scored"] == len(read_jsonl(tree / "resources_servers/mcqa/data/example.jsonl"))


@pytest.mark.parametrize(("name", "copy_of"), [("mmlu", copy_of_mmlu), ("mmlu_pro", copy_of_mmlu_pro)])
def test_a_benchmark_is_prepared_from_a_copy_and_run(gym, tree, chat_server, name, copy_of):
    prepare = ("eval", "prepare", "--benchmark", name, *TREE)
    assert "To use a local copy, add --source" in gym(*prepare, env=INSTALLED, status=1).stderr
    assert gym.json(*prepare, "--source", copy_of(gym.folder), env=INSTALLED)["rows"] == 3
    chat_server.reply = always_mars
    run = ("eval", "run", "--benchmark", name, *TREE, "--model-url", chat_server.url, "--output", "out.jsonl")
    check_scores(gym, gym.json(*run, env=INSTALLED))


EVERY_WAY = """
import json
from pathlib import Path

def prepare():
    import datasets, pandas, requests
    from huggingface_hub import hf_hub_download, snapshot_download

    found = [
        requests.get("https://example.invalid/a/one.json").json()["n"],
        int(pandas.read_csv("https://example.invalid/b/two.csv")["n"][0]),
        json.loads(Path(hf_hub_download("org/files", "a/one.json", repo_type="dataset")).read_text())["n"],
        len(list(Path(snapshot_download("org/files", local_dir="snapshot")).rglob("*.*"))),
        datasets.load_dataset("org/rows")["test"][0]["n"],
        datasets.get_dataset_config_names("org/clone"),
    ]
    try:
        datasets.load_dataset("org/rows", "another_language")
    except ConnectionError:
        found.append("not given")
    output = Path("benchmarks/mmlu/data/mmlu_benchmark.jsonl")
    output.write_text(json.dumps({"found": found}) + "\\n")
    return output
"""


def test_copies_answer_each_kind_of_download(gym, tree):
    (tree / "benchmarks/mmlu/prepare.py").write_text(EVERY_WAY)
    (gym.folder / "files/a").mkdir(parents=True)
    (gym.folder / "files/a/one.json").write_text('{"n": 1}')
    (gym.folder / "files/two.csv").write_text("n\n2\n")
    (gym.folder / "rows.tsv").write_text("m\tn\n0\t3\n")
    sources = ["https://example.invalid=files", "org/files=files", "org/rows=rows.tsv", "org/clone=files/a"]
    given = [word for each in sources for word in ("--source", each)]
    written = gym.json("eval", "prepare", "--benchmark", "mmlu", *TREE, *given, env=INSTALLED)["path"]
    assert read_jsonl(written) == [{"found": [1, 2, 1, 2, 3, ["default"], "not given"]}]


def test_the_documented_counts(gym):
    listed = gym.json("list", "--search-dir", WHEEL, env={"PATH": "", "RAY_ADDRESS": ""})
    theirs = [each for each in listed if each["name"] not in ("counter", "guess_number", "humaneval")]
    counts = Counter(each["kind"] for each in theirs if {x["kind"] for x in each["lacks"]} <= {"data", "packages"})
    told = f"{counts['environment']} of its 201 environments and {counts['benchmark']} of its 184 benchmarks"
    assert told in (ROOT / "docs/onboarding.md").read_text()
