"""A fork's first member builds on the files that its parent has laid out, which go when the parent's steps do."""

import shutil
from pathlib import Path

import anyio
import pytest

from gym_adapters import Rollouts, Sandbox
from gym_adapters.engines import ScriptedEngine
from gym_adapters.sandboxes import bubblewrap
from gym_adapters.storage.store import Store
from gym_core.sandbox.stacking import MOST_LAYERS, layer_for
from gym_core.sandbox.tree import Node
from support.command import wait_for
from support.harness import row, tool_outputs
from support.sandboxed import DESCRIBE, Described, commands, turn_of

pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("scratch")]

FILL = "mkdir -p many; for name in $(seq 40); do echo $name > many/$name; done"


class Filled(Described):
    async def seed(self):
        await self.run(self.task.get("seed", FILL))


@pytest.fixture
def parts_read(monkeypatch):
    """How many each read of the journal has given."""
    counts, read = [], Store.read_kept_parts

    async def counted(*args):
        parts = await read(*args)
        counts.append(len(parts))
        return parts

    monkeypatch.setattr(Store, "read_kept_parts", counted)
    return counts


def copies_in(scratch):
    """Of one file. Nothing is listed in a folder that may be going."""
    return [each for folder in scratch.glob("*/*/*") if (each := folder / "files/sandbox/many/7").exists()]


async def until_copies(scratch, count):
    await anyio.to_thread.run_sync(wait_for, lambda: len(copies_in(scratch)) == count)


def opened(model, environment=Filled, **options):
    options = {"journal": None, "keep_steps": True, "max_attempts": 1} | options
    return Rollouts(environment, ScriptedEngine(model), **options)


async def member_of(rollouts, parent, turn):
    [member] = (await rollouts.wait_for(await rollouts.fork(parent.rollout_id, turn=turn))).outcomes
    return member


async def test_the_first_member_reads_only_what_has_changed_since_the_large_step(parts_read):
    # The copy has content that an earlier step has saved.
    scripts = "cp many/1 copy; rm many/2; echo x >> many/3", "rm -r many; echo y >> copy", DESCRIBE
    async with opened(commands(*scripts)) as rollouts:
        [parent] = (await rollouts.run(row())).outcomes
        members = [await member_of(rollouts, parent, turn) for turn in (0, 1)]
        assert len(parts_read) == 1 and parts_read[0] < 10
        members += [await member_of(rollouts, parent, turn) for turn in (2, 3)]

    assert [each.result["files"] for each in members] == [parent.result["files"]] * 4
    assert [tool_outputs(each) for each in members] == [tool_outputs(parent)] * 4


async def test_a_running_parent_and_its_members_do_not_see_each_others_changes():
    reached, forked = anyio.Event(), anyio.Event()

    async def model(request):
        if request.rollout_id == "0-0" and turn_of(request) == 0:
            reached.set()
            await forked.wait()
        return commands(f"echo {request.rollout_id} >> many/1; cat many/1 many/2; rm many/2")(request)

    async with opened(model) as rollouts:
        await rollouts.submit(row())
        await reached.wait()
        early = await rollouts.wait_for(await rollouts.fork("0-0", turn=0, size=2))
        forked.set()
        parent = await rollouts.wait_for("0")
        late = await rollouts.wait_for(await rollouts.fork("0-0", turn=0))

    for each in (*early.outcomes, *parent.outcomes, *late.outcomes):
        assert tool_outputs(each) == [f"1\n{each.rollout_id}\n2\n[exit code 0]"]


@pytest.mark.parametrize("workers", [None, 1])
async def test_kept_files_go_with_the_steps_and_at_the_close(scratch, workers):
    async with opened(commands("echo x >> log"), workers=workers) as rollouts:
        first, _ = await rollouts.run(row()), await rollouts.run(row())
        fork = await rollouts.wait_for(await rollouts.fork("0-0", turn=1))
        assert len(copies_in(scratch)) == 2
        await rollouts.acknowledge(first, fork)
        await until_copies(scratch, 1)
    if workers:
        await until_copies(scratch, 0)
    assert not list(scratch.glob("*/*/*/files"))


async def test_nothing_is_sealed_without_keep_steps(scratch):
    seen = []

    def model(request):
        seen.append((len(list(scratch.glob("*/*/*/saved/sandbox/many/7"))), copies_in(scratch)))
        return "Done."

    async with opened(model, keep_steps=False) as rollouts:
        await rollouts.run(row())
        assert seen == [(1, [])] and not copies_in(scratch)


async def test_the_oldest_make_room_and_are_then_laid_out_from_the_journal(scratch, monkeypatch, parts_read):
    monkeypatch.setattr("gym_adapters.environments.kept_parts._MOST_ROOM", 500_000)
    async with opened(commands()) as rollouts:
        parents = [(await rollouts.run(row())).outcomes[0] for _ in range(4)]
        await rollouts.run(row() | {"seed": f"{FILL}; seq 200000 > too-large"})
        await until_copies(scratch, 2)
        for parent in parents:
            assert (await member_of(rollouts, parent, 0)).result["files"] == parent.result["files"]
    assert len(parts_read) == 2 and min(parts_read) > 40


@pytest.mark.parametrize("workers", [None, 1])
async def test_a_restore_gives_the_same_places_to_other_files(tmp_path, workers):
    async with opened(commands(), journal=tmp_path / "journal", workers=workers) as rollouts:
        await rollouts.checkpoint(tmp_path / "empty")
        await rollouts.run(row())
        await rollouts.restore(tmp_path / "empty")
        [parent] = (await rollouts.run(row() | {"seed": "echo other > file"})).outcomes
        assert parent.rollout_id == "0-0"
        assert (await member_of(rollouts, parent, 0)).result["files"] == parent.result["files"]


def clean_up_old_files(file):
    for each in (file, file.parents[3] / "bait"):
        each.unlink()


@pytest.mark.parametrize(
    "harm",
    [
        lambda file: shutil.rmtree(file.parents[3]),
        lambda file: shutil.rmtree(file.parents[2]),
        clean_up_old_files,
        Path.unlink,
        lambda file: file.write_text(""),
    ],
    ids=["all", "the layer", "a cleaner", "one file", "its content"],
)
async def test_harmed_kept_files_are_taken_from_the_journal(scratch, harm):
    seeded = []

    class Counted(Filled):
        async def seed(self):
            seeded.append(True)
            await super().seed()

    async with opened(commands("echo x >> log", "ls many"), Counted) as rollouts:
        [parent] = (await rollouts.run(row())).outcomes
        [file] = copies_in(scratch)
        harm(file)
        members = [await member_of(rollouts, parent, 1) for _ in range(2)]

    assert [each.result["files"] for each in members] == [parent.result["files"]] * 2
    assert [tool_outputs(each) for each in members] == [tool_outputs(parent)] * 2
    assert len(seeded) == 1


async def test_a_kept_folder_that_goes_during_a_command_is_noticed_without_a_verifiers_help(scratch, monkeypatch):
    scripts, harms, read_until_done = [], [], bubblewrap.read_until_done

    class Unchecked(Filled):
        async def verify(self, response):
            return 1

    def read_and_remove(command, *args):
        scripts.append(command.script)
        ended = read_until_done(command, *args)
        if harms:
            shutil.rmtree(harms.pop().parents[3])
        return ended

    monkeypatch.setattr(bubblewrap, "read_until_done", read_and_remove)
    async with opened(commands("ls many"), Unchecked) as rollouts:
        [parent] = (await rollouts.run(row())).outcomes
        harms += copies_in(scratch)
        scripts.clear()
        assert tool_outputs(await member_of(rollouts, parent, 0)) == tool_outputs(parent)
    assert scripts == ["ls many", "ls many"]


async def test_a_file_that_the_host_brings_back_from_a_lower_layer_is_not_scored(scratch):
    def model(request):
        if request.rollout_id != "0-0" and not harmed:
            harmed.extend(each for each in scratch.glob("*/*/*/files/sandbox/many/1") if each.is_char_device())
            harmed[0].unlink()
        return commands("rm many/1")(request)

    harmed = []
    async with opened(model) as rollouts:
        [parent] = (await rollouts.run(row())).outcomes
        assert (await member_of(rollouts, parent, 1)).result["files"] == parent.result["files"] and harmed


async def test_forks_of_forks_do_not_pile_up_layers(scratch, monkeypatch):
    monkeypatch.setattr("gym_core.sandbox.stacking._LEAST_SEALED_ROOM", 0)
    turns = MOST_LAYERS + 3

    class Deep(Sandbox):
        async def verify(self, response):
            mount = (await self.run("grep ' / / ' /proc/self/mountinfo")).output
            return {"reward": 1, "log": await self.read("log"), "layers": mount.count("/files")}

    async with opened(commands(*(f"echo {turn} >> log" for turn in range(turns))), Deep) as rollouts:
        outcomes = list((await rollouts.run(row())).outcomes)
        for turn in (2, turns - 2, turns):
            outcomes.append(await member_of(rollouts, outcomes[-1], turn))

    assert {each.result["log"] for each in outcomes} == {"".join(f"{turn}\n" for turn in range(turns))}
    assert max(each.result["layers"] for each in outcomes) == MOST_LAYERS


@pytest.mark.parametrize("path", [b"../out", b"/out", b"link/out", b"missing/out", b"folder/..", b"folder/../../out"])
def test_a_changed_path_cannot_lead_out(path):
    before = {b"link": Node(0o120777, 0, target=b"/"), b"folder": Node(0o40755, 0)}
    with pytest.raises(ValueError, match="not in a saved folder"):
        layer_for({path: Node(0o100644, 0)}, before.get)
