"""The examples of the pages on training. Those that need a real trainer are in tests/peers."""

import os
import re
import shlex
import signal
import sqlite3
import subprocess
import sys
import tempfile
import threading
from contextlib import closing
from pathlib import Path

import pytest

from gym_adapters import Rollouts
from gym_adapters.engines import ScriptedEngine
from gym_adapters.storage.database import Database
from gym_core import migrations
from support.chat_server import completion
from support.cluster import counter_row, http
from support.command import TOKEN, wait_for
from support.docs import example, python, shell
from support.forking import Notes, Writer
from support.harness import bundled, row
from support.worker import Worker, coordinates_of, staged


@pytest.fixture
def doors(tmp_path, monkeypatch):
    """The tutorial's environment, which the examples import."""
    (tmp_path / "doors.py").write_text(example("docs/tutorial.md", "class Doors("))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    yield
    sys.modules.pop("doors", None)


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
    exec(example("docs/training.md", "def train("), names)
    setting = bundled("guess_number")[0], ScriptedEngine(), [row(number=number) for number in range(99)]
    names["train"](*setting, Trainer(), 3)
    names["train"](*setting, resumed := Trainer(**published[0]), 3)
    assert len(set(resumed.trained)) == len(resumed.trained) == 24 and max(resumed.trained) < 32


@pytest.mark.slow
def test_the_slurm_script_requeues_itself_and_continues(gym, chat_server):
    script = example("docs/training.md", "#SBATCH").replace("--benchmark gsm8k", "--environment guess_number --limit 1")
    for name, line in {"scontrol": 'echo "$@" >> scontrol.log', "squeue": "echo RUNNING"}.items():
        (gym.folder / name).write_text(f"#!/bin/sh\n{line}\n")
        (gym.folder / name).chmod(0o755)
    path = os.pathsep.join([str(gym.folder), str(Path(sys.executable).parent), os.environ["PATH"]])
    slurm = {"PATH": path, "MODEL_URL": chat_server.url, "SCRATCH": str(gym.folder), "SLURM_JOB_ID": "7"}
    job = {"args": ["bash", "-c", script], "cwd": gym.folder, "env": os.environ | slurm}
    has_stalled, is_requeued = threading.Event(), threading.Event()

    def stall_in_the_second_turn(body):
        if any(message["content"] == "0" for message in body["messages"]):
            has_stalled.set()
            is_requeued.wait(60)
        return completion("0")

    chat_server.reply = stall_in_the_second_turn
    with subprocess.Popen(**job) as first:
        wait_for(lambda: has_stalled.is_set() or first.poll() is not None)
        first.terminate()
    is_requeued.set()
    assert (gym.folder / "scontrol.log").read_text() == "requeue 7\n"

    second = subprocess.run(**job, capture_output=True, text=True, check=True)
    assert "Continuing from the journal" in second.stderr and len(gym.rows("7/out.jsonl")) == 1


def test_a_group_is_played_and_acknowledged(doors, capsys):
    exec(example("docs/rollouts.md", "from doors"), names := {})
    assert re.findall(r"(0-\d) [01]\.0\n", capsys.readouterr().out) == ["0-0", "0-1", "0-2", "0-3"]
    with Rollouts(names["Doors"], ScriptedEngine(), journal="rollouts.journal") as rollouts:
        assert (rollouts.position, rollouts.submitted()) == (1, {})


def test_captured_tokens_and_the_journal_s_records(gym, monkeypatch, capsys):
    shell(gym, example("docs/tokens.md", "--capture-tokens"))
    rows = (gym.folder / "out_training_rows.jsonl").read_text().splitlines()
    assert len(rows) == len(gym.rows()) > 0 and all('"token_mask"' in line for line in rows)

    monkeypatch.chdir(gym.folder)
    exec(example("docs/storage.md", "import sqlite3"), {})
    assert len(re.findall(r"^rollout/\S+ outcome \d+$", capsys.readouterr().out, re.MULTILINE)) == len(rows)


def test_ledger(tmp_path):
    code = example("docs/tokens.md", "CaptureLedger") + "print(len(ledger), len(ledger.fences))"
    assert python(code, tmp_path) == "0 0\n"


@pytest.mark.anyio
async def test_forks(gym, monkeypatch):
    exec(example("docs/forks.md", "async def branch"), names := {})
    monkeypatch.chdir(gym.folder)
    _, leaves = await names["branch"](Notes, Writer(), row())
    assert [each.forked_from["turn"] for each in leaves.training_rows()] == [1] * 4
    shell(gym, example("docs/forks.md", "gym eval fork"))
    assert len(gym.rows("turn1.jsonl")) == 4


def test_workers(gym, doors):
    shell(gym, example("docs/workers.md", "--workers 2"))
    assert len(gym.rows()) > 4
    exec(example("docs/workers.md", "workers=8").replace("workers=8", "workers=2"), names := {})
    assert len(names["group"].training_rows()) == 8


def test_a_run_on_three_servers_saves_checkpoints(gym, cluster):
    model = cluster.add("model", "model", "--engine", "scripted")
    resources = cluster.add("resources", "resources", "counter")
    agent = cluster.add("agent", "agent", "--model-url", f"{model}/v1", "--resources-url", resources)
    cluster.start()
    script = example("docs/checkpoints.md", "--agent-url").replace("--checkpoint-every 2", "--checkpoint-every 0.1")
    for port, url in ((8100, model), (8101, resources), (8102, agent)):
        script = script.replace(f"http://127.0.0.1:{port}", url)
    write_rows, command = script.replace("\\\n", "").splitlines()
    shell(gym, write_rows)

    run = gym.start(*shlex.split(command)[1:], env={"GYM_CONTROL_TOKEN": TOKEN})
    latest = gym.folder / "checkpoints/LATEST"
    wait_for(lambda: latest.exists() or run.poll() is not None)
    run.terminate()
    gym.finish(run, status=128 + signal.SIGTERM)
    saved = latest.with_name(latest.read_text().strip())
    gym("checkpoint", "verify", saved)
    assert sorted(each.name for each in (saved / "gym").iterdir()) == ["agent", "model", "resources"]


@pytest.mark.anyio
async def test_trainer_and_controller(cluster, monkeypatch):
    monkeypatch.chdir(cluster.folder)
    monkeypatch.setenv("GYM_CONTROL_TOKEN", TOKEN)
    urls, names = cluster.lay_out().start().urls, {}
    exec(example("docs/checkpoints.md", "async def train"), names)
    exec(example("docs/protocol.md", "def save("), names)
    await names["train"](urls["agent"], [urls["model"], urls["resources"]], counter_row("a"))
    names["save"](urls.values(), TOKEN, cluster.folder / "by-hand", [])
    assert len(list(cluster.folder.glob("**/checkpoint.json"))) == 2


def test_worker_staging(gym):
    exported, command = example("docs/nemo-rl.md", "--external-staging").splitlines()
    tokens = dict(word.split("=") for word in exported.split()[1:])
    with Worker() as worker:
        command = command.replace("http://worker-1:8000", worker.root).replace("8100", "0").replace("/runs", ".")
        server = gym.start(*shlex.split(command)[1:], env=tokens)
        url = re.search(r"http://[\d.:]+", server.stderr.readline())[0]
        call = {"messages": [{"role": "user", "content": "a"}]}
        http("POST", f"{url}/ng-rollout/r/training-token-capture/v1/chat/completions", call).raise_for_status()

    for token in tokens.values():
        route = f"{url}/training-token-capture/control/rollouts/r/manifest"
        manifest = http("GET", route, headers={"authorization": f"Bearer {token}"}).json()
        assert [record["staging_key"] for record in manifest["records"]] == list(worker.store) != []


def test_receipt(capsys):
    exec(example("docs/nemo-rl.md", "build_receipt"), names := {})
    admission = {"rollout_id": "r", "model_call_id": "c", "prev_len": 0, "mode": "text"}
    snapshot = staged(admission | dict.fromkeys(("parent_call_id", "parent_chain_hash")), [], [1], [2])
    manifest = {"rollout_id": "r", "records": [coordinates_of(snapshot) | {"mode": "text", "response_id": "id"}]}
    assert names["training_row"](manifest, {"reward": 1}, {"r/c": snapshot})["token_ids"] == [1, 2]
    names["training_row"](manifest, {"reward": 1}, {"r/c": snapshot | {"token_ids_delta": [1, 3]}})
    assert capsys.readouterr().out == "corrupt_digest\n"


def test_the_migration_upgrades_a_journal(tmp_path, monkeypatch):
    journal, game = tmp_path / "journal", bundled("guess_number")[0]
    with Rollouts(game, ScriptedEngine(), journal=journal) as rollouts:
        rollouts.run(row())

    exec(example("docs/storage.md", "def rename_head"), names := dict(vars(migrations)))
    for name in ("JOURNAL", "BOUNDARY"):
        assert names[name].migrations[:-1] == getattr(migrations, name).migrations
    monkeypatch.setattr(migrations.JOURNAL, "migrations", names["JOURNAL"].migrations)
    Database(journal).close()  # Not `Rollouts`, whose reader would have to know the new slot.

    with closing(sqlite3.connect(journal)) as upgraded:
        slots = {slot for [slot] in upgraded.execute("SELECT slot FROM records")}
        assert upgraded.execute("PRAGMA user_version").fetchone() == (3,)
    assert "summary" in slots and "head" not in slots
