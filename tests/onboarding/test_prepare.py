"""`gym eval prepare` on a tree that is laid out like NeMo Gym's, and on a benchmark of ours."""

import json
import os
import signal
import sys
from pathlib import Path

import pytest

from support.command import children_of, has_ended, read_jsonl, wait_for
from support.files import edit

CONFIG = """
prepare_script_args: {scale: 2}
quiz:
  resources_servers:
    quiz:
      entrypoint: app.py
      domain: math
      judge_model_server: {type: responses_api_models, name: judge_that_nobody_gave}
quiz_agent:
  responses_api_agents:
    simple_agent:
      entrypoint: app.py
      resources_server: {type: resources_servers, name: quiz}
      model_server: {type: responses_api_models, name: policy_model}
      datasets:
      - name: quiz
        type: benchmark
        jsonl_fpath: benchmarks/quiz/data/rows.jsonl
        prepare_script: benchmarks/quiz/prepare.py
"""
SCRIPT = """
import json, os, threading, urllib.request
from pathlib import Path
from benchmarks.quiz.helper import scaled

def prepare(scale, urls=["http://127.0.0.1:1/v1/numbers.txt"], then=""):
    assert __name__ == "benchmarks.quiz.prepare" and "GYM_MODEL_API_KEY" not in os.environ
    output = Path("benchmarks/quiz/data/rows.jsonl")
    with output.open("w") as file:
        for url in urls:
            for line in urllib.request.urlopen(url):
                print(json.dumps({"n": scaled(int(line), scale)}), file=file, flush=True)
        exec(then)
    return output
"""
PREPARE = ("eval", "prepare", "--benchmark", "quiz", "--search-dir", "Gym")


@pytest.fixture
def rows(tmp_path, monkeypatch):
    """The path of the rows. The tree has the `.venv` of a checkout, so nothing is built."""
    monkeypatch.setenv("GYM_MODEL_API_KEY", "secret")
    files = {
        "benchmarks/quiz/config.yaml": CONFIG,
        "benchmarks/quiz/prepare.py": SCRIPT,
        "benchmarks/quiz/helper.py": "def scaled(number, scale):\n    return number * scale",
        "resources_servers/quiz/app.py": "import nemo_gym",
        "nemo_gym/__init__.py": "",
        ".venv/lib/python3/site-packages/nemo_gym-0.7.0.dist-info/METADATA": "",
        ".venv/bin/activate": "",
    }
    for name, text in files.items():
        (path := tmp_path / "Gym" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    (tmp_path / "Gym/.venv/bin/python").symlink_to(sys.executable)
    (tmp_path / "numbers.txt").write_text("1\n2\n")
    return tmp_path / "Gym/benchmarks/quiz/data/rows.jsonl"


def names_beside(path):
    return [each.name for each in path.parent.iterdir()]


def numbers_in(path):
    return [row["n"] for row in read_jsonl(path)]


def test_a_script_gets_its_dotted_name_its_arguments_and_local_copies(gym, quick, rows):
    assert gym.json(*PREPARE, "--source", "numbers.txt") == {"path": str(rows), "rows": 2}
    assert numbers_in(rows) == [2, 4]

    Path("a=b.txt").write_text("7")
    urls = json.dumps(["http://127.0.0.1:1/x?v=1", "http://127.0.0.1:1/second.txt"])
    named = ("--source", "second.txt=numbers.txt", "--source", "http://127.0.0.1:1/x?v=1=a=b.txt")
    quick(*PREPARE, *named, "--arg", "scale=10", "--arg", f"urls={urls}")
    assert (numbers_in(rows), names_beside(rows)) == ([70, 10, 20], ["rows.jsonl"])


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["--arg", "then=1/0"], "ZeroDivisionError"),
        (["--arg", "then=import absent_package"], "Add --with PACKAGE"),
        (["--arg", "then=os._exit(3)"], "ended with status 3"),
        (["--arg", "then=file.write('{')"], "rows.jsonl"),
        (["--arg", "then=file.truncate(0)"], "wrote no rows"),
        (["--arg", "urls=[]"], "numbers.txt was not read"),
        (["--arg", 'urls=["http://127.0.0.1:1/a", "http://127.0.0.1:1/b"]'], "--source http://127.0.0.1:1/b=PATH"),
        (["--arg", "unknown=1"], "--arg NAME=VALUE"),
        (["--arg", "scale"], "is not NAME=VALUE"),
        (["--source", "name=absent.txt"], "There is no file or folder absent.txt"),
        (["--source", "Gym/benchmarks/quiz/data/rows.jsonl"], "would write over its source"),
    ],
)
def test_a_failure_says_why_and_keeps_the_earlier_rows(quick, rows, words, said):
    rows.parent.mkdir()
    rows.write_text('{"n": 99}\n')
    assert said in quick(*PREPARE, "--source", "numbers.txt", *words, status=1).stderr
    assert (numbers_in(rows), names_beside(rows)) == ([99], ["rows.jsonl"])


@pytest.mark.parametrize("script_dies_too", [False, True])
def test_a_kill_leaves_nothing_that_passes_for_the_rows(gym, quick, rows, script_dies_too):
    process = gym.start(*PREPARE, "--source", "numbers.txt", "--arg", "then=threading.Event().wait()")
    wait_for(lambda: len(read_jsonl(rows)) == 2)
    assert "Another process is preparing" in quick(*PREPARE, status=1).stderr
    [script] = children_of(process, "run_prepare")
    if script_dies_too:
        process.send_signal(signal.SIGSTOP)
        os.kill(script, signal.SIGKILL)
    process.kill()
    process.wait()
    wait_for(lambda: has_ended(script))

    assert rows.exists() == script_dies_too
    run = ("eval", "run", *PREPARE[2:], "--judge", "judge_that_nobody_gave=http://127.0.0.1:1/v1", "-o", "out.jsonl")
    assert "that was stopped. Run: gym eval prepare" in gym(*run, status=1).stderr
    assert quick.json("list", "benchmarks", "quiz", *PREPARE[4:])["lacks"][0]["kind"] == "data"
    quick(*PREPARE, "--source", "numbers.txt", "--arg", "then=1/0", status=1)
    assert names_beside(rows) == []


def test_a_script_of_ours_is_guarded_too(quick):
    quick("env", "init", "--benchmark", "demo")
    before = (rows := Path("benchmarks/demo/data/example.jsonl")).read_text()
    edit("benchmarks/demo/prepare.py", "    return output", "    output.write_text('{}')\n    raise OSError('late')")
    assert "OSError: late" in quick("eval", "prepare", "--benchmark", "demo", status=1).stderr
    assert "Check --arg" in quick("eval", "prepare", "--benchmark", "demo", "--arg", "n=1", status=1).stderr
    assert rows.read_text() == before


@pytest.mark.slow
def test_prepare_dependencies_are_installed_apart(gym, tmp_path):
    gym("env", "init", "--benchmark", "demo")
    script = "prepare_script: benchmarks/demo/prepare.py"
    edit(tmp_path / "benchmarks/demo/config.yaml", script, f"{script}\n        prepare_dependencies: [roman==4.2]")
    edit(tmp_path / "benchmarks/demo/prepare.py", "import json", "import json\nimport roman, gym_core")
    prepared = gym.json("eval", "prepare", "--benchmark", "demo", env={"XDG_CACHE_HOME": str(tmp_path / "cache")})
    assert prepared["rows"] == 1 and list(tmp_path.glob("cache/**/roman-4.2.dist-info"))
