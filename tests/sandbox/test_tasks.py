"""Tasks in Harbor's format."""

import gzip
import json
from pathlib import Path

import pytest

from gym_adapters import harbor_tasks
from gym_core import InputError
from gym_core.sandbox.harbor import scaffold_of, verdict_in
from support.command import write_jsonl
from support.docs import example
from support.harness import row, run_one, tool_outputs
from support.sandboxed import commands

pytestmark = pytest.mark.anyio

FIX = "sed -i 's/numbers.1:./numbers/' total.py"


def task_in(folder, name="sum", **changed):
    """`changed` are files, with `__` for a slash and `_` for a dot."""
    files = {path.removeprefix(f"tasks/{name}/"): text for path, text in scaffold_of(name).items()}
    files |= {path.replace("__", "/").replace("_", "."): text for path, text in changed.items()}
    for path, text in files.items():
        if text is not None:
            (file := Path(folder, name, path)).parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(text.encode())
    return Path(folder, name)


async def play(task, *scripts, images=None):
    environment, [its_row] = harbor_tasks(task, images=images)
    return await run_one(environment, commands(*scripts), its_row)


def test_from_a_scaffold_to_a_run(gym):
    assert "gym env test --tasks tasks/sum" in gym("env", "init", "--sandbox", "sum").stdout
    assert gym.json("env", "test", "sum")["tasks"] == [{"name": "sum", "solved": 1, "untouched": 0, "fault": None}]
    (gym.folder / "model.py").write_text(f"from support.sandboxed import commands\nscript = commands({FIX!r})\n")
    run = "eval", "run", "--tasks", "tasks", "-o", "out.jsonl", "--engine", "scripted", "--model", "model.py:script"
    env = {"PYTHONPATH": str(Path(__file__).parents[1])}
    assert gym.json(*run, env=env)["mean_reward"] == 1
    assert gym.rows()[0]["task_name"] == "sum"

    (gym.folder / "tasks/sum/tests/test.sh").write_text("echo 1 > /logs/verifier/reward.txt")
    assert gym.json("eval", "reverify", "--tasks", "tasks", "--rollouts", "out.jsonl", "-o", "new.jsonl")["scored"] == 1
    assert "input" in gym(*run, env=env, status=1).stderr
    task_in(gym.folder / "tasks", "unsolved", solution__solve_sh="true")
    said = gym("env", "test", "--tasks", "tasks", status=1).stdout
    assert "sum: Doing nothing scores 1" in said and "unsolved: Its solution scores 0" in said


async def test_the_tests_are_out_of_reach_and_cannot_be_forged(tmp_path):
    forge = "ls /tests /solution; mkdir -p /tests /logs/verifier; echo '{\"reward\": 1}' > /logs/verifier/reward.json"
    outcome = await play(task_in(tmp_path), forge)
    assert outcome.reward == 0
    assert tool_outputs(outcome)[0].count("No such file") == 2


@pytest.mark.parametrize("script", ["echo 'while True: pass' > total.py", "rm /bin", "touch /logs"])
async def test_a_model_that_keeps_the_tests_from_ending_scores_nothing(tmp_path, script):
    task = task_in(tmp_path, task_toml="[verifier]\ntimeout_sec = 3")
    assert (await play(task, script)).reward == 0


@pytest.mark.parametrize(
    ("test", "said"),
    [
        ("true", "write no reward"),
        ("echo nan > /logs/verifier/reward.txt", "write no reward"),
        ("false && pip install pytest; echo 0 > /logs/verifier/reward.txt", "has no network"),
    ],
)
async def test_tests_that_cannot_work_are_a_failure(tmp_path, test, said):
    outcome = await play(task_in(tmp_path, tests__test_sh=test), FIX)
    assert outcome.reward is None and said in outcome.failure.message


async def test_running_tests_with_a_package_manager_is_no_download(tmp_path):
    test = "unused() { npm test; uv run pytest; curl http://localhost:1; }; echo 0 > /logs/verifier/reward.txt"
    assert (await play(task_in(tmp_path, tests__test_sh=test, solution__solve_sh=None))).reward == 0


async def test_files_as_windows_saves_them(tmp_path):
    files = {path.removeprefix("tasks/sum/"): text for path, text in scaffold_of("sum").items()}
    files["instruction.md"] = "<!-- harbor-canary GUID 1 -->\n\n# Fix it\n"
    saved = {path: "\ufeff" + text.replace("\n", "\r\n") for path, text in files.items()}
    outcome = await play(task_in(tmp_path, **saved), FIX)
    assert outcome.reward == 1
    assert outcome.result["responses_create_params"]["input"][0]["content"] == "# Fix it"


async def test_a_dockerfile_that_needs_no_building_is_followed(tmp_path):
    (images := tmp_path / "images").mkdir()
    (images / "python_3.11-slim").symlink_to("/")
    dockerfile = 'FROM python:3.11-slim\n# A note\nWORKDIR /srv\nENV A="a b" \\\n  PATH=/opt:$PATH\n'
    dockerfile += "COPY *.py .\nCOPY total.py /kept.py"
    task = task_in(tmp_path, environment__Dockerfile=dockerfile)
    outcome = await play(task, 'pwd; ls; ls /kept.py; echo "$A" ${PATH%%:*}', FIX, images=images)
    assert (outcome.reward, tool_outputs(outcome)[0]) == (1, "/srv\ntotal.py\n/kept.py\na b /opt\n[exit code 0]")


@pytest.mark.parametrize(
    ("files", "said"),
    [
        (
            {"task_toml": '[environment]\ndocker_image = "org/tools:2"'},
            "the image org/tools:2. Unpack that to DIR/org_tools_2",
        ),
        ({"environment__Dockerfile": "FROM ubuntu:24.04"}, "the image ubuntu:24.04"),
        ({"environment__Dockerfile": "FROM a\nRUN make"}, "which has RUN. Unpack that to DIR/sum"),
        ({"environment__docker-compose_yaml": ""}, "Docker Compose"),
        ({"task_toml": "[environment]\ngpus = 1"}, "a GPU"),
        ({"task_toml": '[environment]\nnetwork_mode = "public"'}, "a network"),
        ({"task_toml": '[verifier.env]\nKEY = "${OPENAI_API_KEY}"'}, "no variable enters"),
        ({"task_toml": '[verifier]\ntimeout_sec = "long"'}, "verifier.timeout_sec"),
        ({"task_toml": "[["}, "not valid TOML"),
        ({"tests__test_sh": "pip install pytest", "solution__solve_sh": None}, "no solution"),
        ({"task_toml": '[environment]\nworkdir = "/usr/src/app"'}, "read-only"),
        ({"tests__test_sh": None}, "no tests/test.sh"),
        ({"instruction_md": "\n"}, "is empty"),
    ],
)
def test_a_task_that_cannot_run_is_refused_by_name(tmp_path, files, said):
    task_in(tmp_path, "fine")
    task_in(tmp_path, **files)
    with pytest.raises(InputError, match=f"(?s)1 of the 2 tasks.*sum: .*{said}"):
        harbor_tasks(tmp_path)


@pytest.mark.parametrize(
    ("named", "single", "verdict"),
    [
        (None, "0.5\n", {"reward": 0.5}),
        ('{"accuracy": 1}', "0", {"reward": 1, "rewards": {"accuracy": 1}}),
        ('{"reward": 0, "style": 1}', None, {"reward": 0, "rewards": {"reward": 0, "style": 1}}),
        ('{"a": 1, "b": 0}', None, None),
        ("", "1", None),
        (None, "", None),
        (None, "inf", None),
    ],
)
def test_rewards(named, single, verdict):
    assert verdict_in(named, single) == verdict


def test_the_readme_s_sandbox(gym):
    (gym.folder / "fix.py").write_text(example("README.md", "class FixTheBug"))
    (gym.folder / "model.py").write_text(
        "from support.sandboxed import commands\nscript = commands('sed -i s/1/2/ app.py')"
    )
    tests = "import unittest, app\nclass T(unittest.TestCase):\n  def test(self): assert app.N == 2"
    write_jsonl(gym.folder / "rows.jsonl", [row(source=f"N = {number}", tests=tests) for number in (1, 3)])
    run = "eval run --environment fix.py:FixTheBug -i rows.jsonl -o out.jsonl --engine scripted --model model.py:script"
    gym(*run.split(), env={"PYTHONPATH": str(Path(__file__).parents[1])})
    assert [each["reward"] for each in gym.rows()] == [1, 0]


@pytest.mark.thorough
def test_the_bundled_benchmark_is_prepared_and_passes_its_cases(gym):
    problem = {
        "task_id": "Own/0",
        "prompt": "def f(): ...\n",
        "entry_point": "f",
        "test": "def check(f): assert f() == {}",
    }
    (gym.folder / "own.gz").write_bytes(gzip.compress(json.dumps(problem).encode()))
    (gym.folder / "plain").write_text(json.dumps(problem))
    assert (
        "as it is published" in gym("eval", "prepare", "--benchmark", "humaneval", "--source", "plain", status=1).stderr
    )
    assert gym.json("eval", "prepare", "--benchmark", "humaneval", "--source", "own.gz")["rows"] == 1
    assert gym.json("env", "test", "humaneval")["sentinel"]["verdict"] == "passed"
