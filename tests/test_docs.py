"""The docs' examples run as they are written."""

import re
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import httpx
import pytest

from gym_adapters import Rollouts
from gym_adapters.engines import ScriptedEngine
from gym_core import EngineError, items
from support.cases import few_or_all
from support.cluster import counter_row
from support.command import TOKEN
from support.forking import Notes, Writer
from support.harness import bundled, row, run_one
from support.tokens import END, ToyTokenizer, trained_text
from support.worker import coordinates_of, staged

ROOT = Path(__file__).parents[1]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def python(code, folder):
    done = subprocess.run([sys.executable, "-c", code], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def shell(gym, script):
    """Runs each line, and returns what the last printed. Under `sh`, each `gym` would cost a new interpreter."""
    for line in script.replace("\\\n", "").splitlines():
        if line.startswith("gym "):
            printed = gym(*shlex.split(line, comments=True)[1:]).stdout
        else:
            printed = subprocess.check_output(line, shell=True, cwd=gym.folder, text=True)
    return printed


@pytest.fixture
def readme_command(gym):
    (gym.folder / "counter.py").write_text(blocks("README.md", "python")[0])
    write_rows, command = next(block for block in blocks("README.md", "sh") if "echo" in block).splitlines()
    subprocess.run(write_rows, shell=True, cwd=gym.folder, check=True)
    return shlex.split(command)[1:]


def test_readme(gym, readme_command):
    assert gym.json(*readme_command)["scored"] == 1
    assert python(blocks("README.md", "python")[2], gym.folder).count(",") == 7


def test_agent_and_script(gym, readme_command):
    (gym.folder / "agent.py").write_text(blocks("docs/agents.md", "python")[0])
    (gym.folder / "script.py").write_text(blocks("docs/engines.md", "python")[0])
    summary = gym.json(*readme_command, "--agent", "agent.py:BestOfThree", "--model", "script.py:script")
    assert summary["mean_reward"] == 1


@pytest.mark.anyio
async def test_a_new_kind_of_session_and_a_new_engine():
    names = {}
    for block in blocks("docs/architecture.md", "python"):
        exec(block, names)
    assert (await run_one(names["Counting"](), names["Parrot"]())).response.output_text == "Hello."

    failures = [EngineError("once")]

    def count_twice(request):
        turn = sum(message["role"] == "assistant" for message in request.messages)
        if turn == 1 and failures:
            raise failures.pop()
        return "Done." if turn == 2 else [items.function_call("count", {})]

    assert (await run_one(names["Counting"](), count_twice)).reward == 2
    assert not failures


def test_harness(gym, readme_command):
    (gym.folder / "harness.py").write_text(blocks("docs/harnesses.md", "python")[0])
    (gym.folder / "script.py").write_text(blocks("docs/engines.md", "python")[0])
    assert gym.json(*readme_command, "--agent", "harness.py:Harness", "--model", "script.py:script")["mean_reward"] == 1


@pytest.mark.anyio
async def test_trainer_controller_and_middleware(cluster, monkeypatch):
    monkeypatch.chdir(cluster.folder)
    monkeypatch.setenv("GYM_CONTROL_TOKEN", TOKEN)
    urls, names = cluster.lay_out().start().urls, {}
    for page in ("checkpoints", "protocol", "serving"):
        exec(blocks(f"docs/{page}.md", "python")[0], names)
    await names["train"](urls["agent"], [urls["model"], urls["resources"]], counter_row("a"))
    names["save"](urls.values(), TOKEN, cluster.folder / "by-hand", [])
    assert len(list(cluster.folder.glob("**/checkpoint.json"))) == 2

    async with httpx.AsyncClient(
        transport=httpx.ASGITransport(names["app"]), base_url="http://x/ng-rollout/a"
    ) as agent:
        replies = [await agent.post(route, json={"item": "tea"}) for route in ("/seed_session", "/buy", "/verify")]
    assert (replies[-1].json(), names["carts"]) == ({"reward": 1}, {})


def test_onboarding_and_the_example_manifest(gym):
    shell(gym, blocks("docs/onboarding.md", "sh")[0])
    with (gym.folder / "resources_servers/totals/tests/verifier_cases.jsonl").open("a") as cases:
        cases.write(blocks("docs/onboarding.md", "json")[0])
    assert len(gym.json("env", "test", "totals")["cases"]) == 4

    gym("env", "init", "--benchmark", "sums", "--domain", "math")
    for name, text in zip(("manifest", "config"), blocks("docs/manifests.md", "yaml"), strict=True):
        (gym.folder / f"benchmarks/sums/{name}.yaml").write_text(text)
    (gym.folder / "benchmarks/sums/data/example.jsonl").rename(gym.folder / "benchmarks/sums/data/test.jsonl")
    assert gym.json("env", "validate", "sums", "--strict")["ok"]


def test_trust(gym):
    printed = shell(gym, blocks("docs/trust.md", "sh")[0])
    assert printed.splitlines()[-1].split()[:3] == ["totals", "environment", "validated"]


def test_workers(gym, monkeypatch):
    shell(gym, blocks("docs/workers.md", "sh")[0])
    assert len(gym.rows()) > 4
    monkeypatch.chdir(gym.folder)
    names = {"GuessNumber": bundled("guess_number")[0], "engine": ScriptedEngine(), "row": row(highest=5)}
    exec(blocks("docs/workers.md", "python")[0].replace("workers=8", "workers=2"), names)
    assert len(names["group"].training_rows()) == 8


def test_further_figures(gym):
    printed = shell(gym, next(block for block in blocks("docs/running.md", "sh") if "--prices" in block))
    assert "which cost" in printed and re.search(r"^highest +Tasks", printed, re.MULTILINE)


def test_seeing(gym):
    printed = shell(gym, blocks("docs/seeing.md", "sh")[0])
    assert "B is lower" in printed and (gym.folder / "a_report.html").exists()
    assert "with 4 rollouts" in shell(gym, blocks("docs/seeing.md", "sh")[1])


@pytest.mark.anyio
async def test_rows(gym):
    shell(gym, blocks("docs/rows.md", "sh")[0])
    assert [(each["_ng_task_index"], each["expected_count"]) for each in gym.rows("sums.jsonl")] == [(0, 2), (2, 5)]

    exec(blocks("docs/rows.md", "python")[0], names := {})
    async with Rollouts(bundled("guess_number")[0], ScriptedEngine(), journal=None) as rollouts:
        await names["run_all"](rollouts, ({"prompt": "Guess."} for _ in range(2)))
        assert rollouts.progress.finished == 2


def test_tables(gym):
    run, export, _ = blocks("docs/running.md", "sh")
    assert shell(gym, run + export) == f"Wrote blackjack.csv, with {len(gym.rows('results/blackjack.jsonl'))} rows.\n"
    timeline = gym.folder / "results/blackjack_timeline.jsonl"
    timeline.write_text(timeline.read_text().splitlines(keepends=True)[0])  # As a kill leaves it.
    assert "The run is unfinished" in gym(*shlex.split(export)[1:], "--overwrite").stderr


def test_mounting(gym, readme_command):
    client = "from starlette.testclient import TestClient\nwith TestClient(app) as client:\n"
    client += "    client.post('/counter/seed_session', json={'expected_count': 3})\n"
    client += "    print(client.post('/counter/add', json={'count': 3}).text)"
    assert python(blocks("README.md", "python")[3] + client, gym.folder) == "3\n"


def test_text_game(gym, readme_command):
    (gym.folder / "nim.py").write_text(blocks("docs/environments.md", "python")[0])
    gym(*readme_command, "--environment", "nim.py:Nim")
    assert gym.rows()[0]["response"]["output"][-1]["content"] == "0 are left."


def test_own_engine(gym, readme_command):
    loop = blocks("README.md", "python")[2].replace("ScriptedEngine()", "Shouting()")
    loop = loop.replace("outcome.reward", "outcome.response.output_text")
    assert "COUNT TO 3." in python(blocks("docs/engines.md", "python")[1] + loop, gym.folder)


def test_training_loop_resumes_with_each_task_once(tmp_path, monkeypatch):
    class Trainer:
        def __init__(self, step=0, trained=(), rollouts_folder=None):
            self.step, self.trained, self.rollouts_folder = step, list(trained), rollouts_folder

        def update(self, groups):
            self.step, self.trained = self.step + 1, self.trained + [group.row["number"] for group in groups]

        def new_folder(self):
            self.rollouts_folder = tempfile.mkdtemp(dir=tmp_path)
            return self.rollouts_folder

        def publish(self):
            published.append(vars(self).copy())

    names, published = {}, []
    monkeypatch.chdir(tmp_path)
    exec(blocks("docs/training.md", "python")[0], names)
    setting = bundled("guess_number")[0], ScriptedEngine(), [row(number=number) for number in range(99)]
    names["train"](*setting, Trainer(), 3)
    names["train"](*setting, resumed := Trainer(**published[0]), 3)
    assert len(set(resumed.trained)) == len(resumed.trained) == 24 and max(resumed.trained) < 32


def test_receipt(capsys):
    exec(blocks("docs/nemo-rl.md", "python")[0], names := {})
    admission = {"rollout_id": "r", "model_call_id": "c", "prev_len": 0, "mode": "text"}
    snapshot = staged(admission | dict.fromkeys(("parent_call_id", "parent_chain_hash")), [], [1], [2])
    manifest = {"rollout_id": "r", "records": [coordinates_of(snapshot) | {"mode": "text", "response_id": "id"}]}
    assert names["training_row"](manifest, {"reward": 1}, {"r/c": snapshot})["token_ids"] == [1, 2]
    names["training_row"](manifest, {"reward": 1}, {"r/c": snapshot | {"token_ids_delta": [1, 3]}})
    assert capsys.readouterr().out == "corrupt_digest\n"


def pytest_on(code, folder, examples=100):
    (folder / "test_example.py").write_text(code)
    seeded = "from hypothesis import settings as s\n"
    seeded += f"s.register_profile('p', derandomize=True, deadline=None, max_examples={examples})\n"
    (folder / "conftest.py").write_text(seeded + "s.load_profile('p')")
    return subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "no:schemathesis"], cwd=folder, capture_output=True, text=True
    )


@pytest.mark.thorough
def test_the_carts_bug_is_found_and_shrunk(tmp_path):
    found = pytest_on(blocks("docs/testing.md", "python")[0], tmp_path).stdout
    assert blocks("docs/testing.md", "text")[0] in found
    steps = re.findall(r"^E +state\.(?!is_as|start|teardown)(\w+)", found, re.MULTILINE)
    assert steps in (
        ["checkpoint_at_each_step"],
        ["seed", "checkpoint", "crash_and_restore"],
        ["seed", "prepare", "commit", "crash_and_restore"],
    )


@few_or_all("examples", 5, 100)
@pytest.mark.slow
def test_the_mended_cart_and_the_other_examples_pass(tmp_path, examples):
    cart, controller, engine = blocks("docs/testing.md", "python")
    mended = cart.replace("set(entry.value)", "entry.value") + controller + engine + blocks("README.md", "python")[4]
    assert "7 passed" in pytest_on(mended, tmp_path, examples).stdout


def test_each_promise_names_tests_that_exist():
    named = set(re.findall(r"`(test_\w+)`", (ROOT / "docs/promises.md").read_text()))
    written = {name for file in ROOT.glob("tests/**/*.py") for name in re.findall(r"def (test_\w+)", file.read_text())}
    assert named and not named - written


def test_ledger(tmp_path):
    assert python(blocks("docs/tokens.md", "python")[0] + "print(len(ledger), len(ledger.fences))", tmp_path) == "0 0\n"


@pytest.mark.anyio
async def test_own_token_engine():
    class Model:
        version = 7

        async def generate(self, prompt_ids, max_tokens):
            for token in [*b"hello", END][:max_tokens]:
                yield token, -1.0, token == END

    names = {"my_model": Model()}
    exec(blocks("docs/engines.md", "python")[2], names)
    counter = bundled("counter")[0]
    for limit, said in ((9, "hello¶"), (2, "he")):
        engine, task = names["Mine"](ToyTokenizer()), row(initial_count=0, expected_count=0)
        [only] = (await run_one(counter, engine, task, sampling={"max_output_tokens": limit})).training_rows()
        assert (trained_text(only), only.weight_version_spans[0].version) == (said, 7)


@pytest.mark.parametrize("page", ["README.md", *(f"docs/{page.name}" for page in sorted(ROOT.glob("docs/*.md")))])
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", (ROOT / page).read_text()):
        target = (ROOT / page).parent / file if file else ROOT / page
        assert target.exists()
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
    assert (ROOT / page).read_text().count("```") % 2 == 0


@pytest.mark.anyio
async def test_forks(gym, monkeypatch):
    names = {}
    exec(blocks("docs/forks.md", "python")[0], names)
    monkeypatch.chdir(gym.folder)
    _, leaves = await names["branch"](Notes, Writer(), row())
    assert [each.forked_from["turn"] for each in leaves.training_rows()] == [1] * 4
    shell(gym, blocks("docs/forks.md", "sh")[0])
    assert len(gym.rows("turn1.jsonl")) == 4


@pytest.mark.anyio
async def test_rewards():
    exec(blocks("docs/rewards.md", "python")[0], names := {})
    outcome = await run_one(names["Debate"], lambda request: "I agree.", agent=names["SelfPlay"])
    rows = [(each.seat, each.reward, each.calls[0]["reward"]) for each in outcome.training_rows()]
    assert rows == [("pro", 1, 0.1)] * 2 + [("con", -1, 0.1)] * 2
