"""A fork has its parent's files, which are stored once."""

import random
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import anyio
import pytest

from gym_adapters import Agent, Rollouts
from gym_adapters.engines import ScriptedEngine
from gym_adapters.storage.store import Store
from support.cases import seeds_in_batches
from support.forking import Files, Trial, Writer
from support.harness import row, tool_outputs
from support.sandboxed import Described, commands, saved_contents, turn_of

pytestmark = pytest.mark.anyio


@seeds_in_batches(1, 20, size=5)
async def test_forks_at_random_turns_with_kills_and_restores_between(tmp_path, seeds):
    trials = [Trial(Files, tmp_path / str(seed), random.Random(seed)) for seed in seeds]
    assert sum([await trial.run(lives=3) for trial in trials]) > len(seeds)


async def test_members_add_no_record_for_the_files_that_they_inherit(tmp_path):
    class Many(Files):
        async def seed(self):
            await self.run("for name in $(seq 300); do echo $name > $name; done")

    def records_in(checkpoint):
        with closing(sqlite3.connect(f"file:{tmp_path / checkpoint / 'journal.sqlite'}?mode=ro", uri=True)) as database:
            return database.execute("SELECT count(*) FROM records").fetchone()[0]

    async with Rollouts(Many, Writer(), journal=tmp_path / "journal", keep_steps=True) as rollouts:
        parent = await rollouts.run(row())
        await rollouts.checkpoint(tmp_path / "before")
        await rollouts.pause()
        await rollouts.fork("0-0", turn=2, size=3)
        await rollouts.advance()
        await rollouts.checkpoint(tmp_path / "after")
        await rollouts.acknowledge(parent)
        await rollouts.resume()
        [group] = await rollouts.take()
        await rollouts.acknowledge(group)

    assert all(len(each.result["words"]) == 4 for each in group.outcomes)
    assert records_in("after") - records_in("before") < 150 and records_in("before") > 300
    assert saved_contents(tmp_path / "journal") == 0


async def fork_and_hold(size, script, while_held):
    """Forks after one command, and calls `while_held` once all members wait for their first reply."""
    waiting, all_wait = set(), anyio.Event()

    async def model(request):
        if request.rollout_id != "0-0" and not all_wait.is_set():
            waiting.add(request.rollout_id)
            if len(waiting) == size:
                while_held()
                all_wait.set()
            await all_wait.wait()
        return commands("echo inherited > file", script)(request)

    async with Rollouts(Described, ScriptedEngine(model), journal=None, keep_steps=True, max_attempts=1) as rollouts:
        [parent] = (await rollouts.run(row())).outcomes
        members = await rollouts.wait_for(await rollouts.fork("0-0", turn=1, size=size))
    return parent, members.outcomes


async def test_members_share_one_copy_that_goes_with_the_last(tmp_path, monkeypatch):
    monkeypatch.setenv("GYM_SANDBOX_DIR", str(tmp_path))
    copies, reads, read = [], [], Store.read_kept_parts
    monkeypatch.setattr(Store, "read_kept_parts", lambda *args: reads.append(args) or read(*args))

    parent, members = await fork_and_hold(
        6, "echo x >> log; rm file", lambda: copies.extend(tmp_path.glob("*/*/*/files/sandbox/file"))
    )

    assert [each.result["files"] for each in members] == [parent.result["files"]] * 6
    assert len(reads) == len(copies) == 1
    assert not list(tmp_path.rglob("log"))


@pytest.mark.parametrize(
    ("remove", "script"),
    [(Path.unlink, "true"), (Path.unlink, "echo x >> file"), (lambda file: shutil.rmtree(file.parents[1]), "true")],
    ids=["seen by verify", "by a write", "by a start that fails"],
)
async def test_harm_to_the_shared_copy_is_not_scored(tmp_path, monkeypatch, remove, script):
    monkeypatch.setenv("GYM_SANDBOX_DIR", str(tmp_path))

    def harm():
        [file] = tmp_path.glob("*/*/*/files/sandbox/file")
        remove(file)

    parent, members = await fork_and_hold(2, script, harm)
    assert [each.result["files"] for each in members] == [parent.result["files"]] * 2
    assert [tool_outputs(each) for each in members] == [tool_outputs(parent)] * 2


class Undeclared(Agent):
    """It is `restart_only`, as an author's agent is by default."""


@pytest.mark.parametrize("options", [{}, {"agent": Undeclared}])
@pytest.mark.parametrize("mishap", [None, "harm", "retry"])
async def test_a_member_keeps_its_parents_files_though_a_replay_would_give_others(
    tmp_path, monkeypatch, options, mishap
):
    monkeypatch.setenv("GYM_SANDBOX_DIR", str(tmp_path))
    script, mishaps = commands("head -c 16 /dev/urandom | base64 > key", "echo x >> log", "true"), [mishap]

    def model(request):
        if request.rollout_id != "0-0" and turn_of(request) == 2 and mishaps:
            match mishaps.pop():
                case "harm":
                    [key] = tmp_path.glob("**/files/sandbox/key")
                    key.unlink()
                case "retry":
                    raise RuntimeError("A fault that passes.")
        return script(request)

    async with Rollouts(Described, ScriptedEngine(model), journal=None, keep_steps=True, **options) as rollouts:
        [parent] = (await rollouts.run(row())).outcomes
        [member] = (await rollouts.wait_for(await rollouts.fork("0-0", turn=1))).outcomes
    assert member.result["files"] == parent.result["files"] and not mishaps
