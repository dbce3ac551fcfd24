"""A power cut, a full disk or an I/O error at each write, sync and rename of checkpoints and outputs."""

import errno
import os
import shutil
from itertools import count
from pathlib import Path

import pytest

from gym_adapters import Rollouts
from gym_adapters.engines import ScriptedEngine
from gym_adapters.evaluation.collection import Collection
from gym_adapters.evaluation.eval_rollouts import EvalRollouts
from gym_adapters.evaluation.series import Series
from gym_adapters.storage import checkpoints, files
from gym_adapters.storage.database import Database
from gym_adapters.storage.outputs import Outputs
from gym_core import InvalidStateError, StorageError
from support.cases import few_or_all
from support.command import in_order, read_jsonl, write_jsonl
from support.harness import bundled
from support.power import PowerCuts, lay_out

pytestmark = pytest.mark.anyio

COUNTER = bundled("counter")[0]
ROW = {"responses_create_params": {"input": "Count."}, "initial_count": 0, "expected_count": 1}


async def save_thrice(folder, journal, cuts):
    """Each has one more group. The third removes the first."""
    series = Series(folder / "runs/1")
    async with EvalRollouts(COUNTER, ScriptedEngine(), journal=journal) as rollouts:
        await series.resume(rollouts, may_adopt=False)
        await rollouts.pause()
        for size in (1, 2, 3):
            await rollouts.submit(ROW)
            if await series.save(rollouts):
                cuts.acknowledged = size
                cuts.cut()


async def groups_after_recovery(folder):
    async with EvalRollouts(COUNTER, ScriptedEngine(), journal=None) as rollouts:
        await Series(folder / "runs/1").resume(rollouts, may_adopt=True)
        assert all(group.outcomes[0].result for group in await rollouts.take(3))
        return len(rollouts.submitted())


async def check_checkpoints(tmp_path, monkeypatch, every=1):
    (disk := tmp_path / "disk").mkdir()
    with PowerCuts(disk, monkeypatch) as cuts:
        await save_thrice(disk, tmp_path / "journal.sqlite", cuts)
    assert len(cuts.images) > 100
    for number, (image, acknowledged) in list(enumerate(cuts.images.items()))[::every]:
        folder = lay_out(image, tmp_path / str(number))
        assert await groups_after_recovery(folder) - (acknowledged or 0) in (0, 1), sorted(dict(image))
        if acknowledged:
            checkpoints.load_whole(checkpoints.resolved(folder / "runs/1"))


@few_or_all("every", 5, 1)
async def test_a_checkpoint_is_the_old_or_the_new_and_the_new_once_acknowledged(tmp_path, monkeypatch, every):
    await check_checkpoints(tmp_path, monkeypatch, every)


@pytest.mark.parametrize("skipped", [Path.is_file, Path.is_dir])
async def test_a_skipped_sync_shows(tmp_path, monkeypatch, skipped):
    class Careless:
        def __getattr__(self, name):
            return getattr(os, name)

        def fsync(self, descriptor):
            return skipped(Path(f"/proc/self/fd/{descriptor}")) or os.fsync(descriptor)

    monkeypatch.setattr(files, "os", Careless())
    with pytest.raises((AssertionError, InvalidStateError)):
        await check_checkpoints(tmp_path, monkeypatch)


@pytest.mark.thorough
async def test_a_failing_disk_costs_at_most_the_checkpoint_being_written(tmp_path, monkeypatch):
    for call in count(12, 3):  # From when the run has begun.
        (disk := tmp_path / f"disk{call}").mkdir()
        with PowerCuts(disk, monkeypatch) as cuts:
            cuts.fail_at, cuts.cut = (call, errno.ENOSPC if call % 2 else errno.EIO), lambda: None
            await save_thrice(disk, None, cuts)
        assert await groups_after_recovery(disk) == cuts.acknowledged >= 2
        if cuts.calls < call:
            return


async def test_a_journal_that_fails_stops_the_run_and_keeps_what_was_acknowledged(tmp_path, monkeypatch):
    commit = Database.commit

    def failing(database, batch):
        if next(commits) == at:
            with database._guarded():
                database._sqlite.execute("PRAGMA query_only = ON")  # SQLite itself then refuses the write.
        commit(database, batch)

    async with Rollouts(COUNTER, ScriptedEngine(), journal=None) as rollouts:
        await rollouts.submit(ROW), await rollouts.submit(ROW)
        unbroken = {group.id: group.outcomes[0].result for group in await rollouts.take(2)}
    monkeypatch.setattr(Database, "commit", failing)
    for at in count(1):
        commits, submitted, path = count(), [], tmp_path / f"{at}.sqlite"
        try:
            async with Rollouts(COUNTER, ScriptedEngine(), journal=path) as rollouts:
                for _ in range(2):
                    submitted.append(await rollouts.submit(ROW))
                    await rollouts.wait_until_idle()
            break
        except StorageError as error:
            assert "what was saved is safe" in str(error)
        commits = count(at + 1)
        async with Rollouts(COUNTER, ScriptedEngine(), journal=path) as rollouts:
            groups = await rollouts.take(2)
        assert [(group.id, group.outcomes[0].result) for group in groups] == [(id, unbroken[id]) for id in submitted]
    assert at > 8


async def collect(folder, rows):
    outputs = Outputs(folder / "out.jsonl", "counter", capture_tokens=True)
    await Collection(environment=COUNTER, engine=ScriptedEngine(), input=rows, outputs=outputs).run(lambda _: None)
    return [
        in_order(read_jsonl(path)) for path in (outputs.results, outputs.training_rows)
    ], outputs.metrics.read_text()


@few_or_all("every", 5, 1)
async def test_outputs_come_back_whole_from_a_cut_and_from_a_cut_in_that_recovery(tmp_path, monkeypatch, every):
    rows, numbers = write_jsonl(tmp_path / "rows.jsonl", [ROW] * 3), count()
    (disk := tmp_path / "disk").mkdir()
    with PowerCuts(disk, monkeypatch) as cuts:
        expected = await collect(disk, rows)

    def after(image):
        folder = lay_out(image, tmp_path / str(next(numbers)))
        shutil.copy(disk / "out_journal.sqlite", folder)
        return folder

    torn = max(
        cuts.images, key=lambda image: len(text := dict(image).get(Path("out.jsonl"), b"")) * (text[-1:] != b"\n")
    )
    with PowerCuts(folder := after(torn), monkeypatch) as again:
        await collect(folder, rows)
    old_or_new = {None, dict(torn)[Path("out.jsonl")], (folder / "out.jsonl").read_bytes()}
    assert {dict(image).get(Path("out.jsonl")) for image in again.images} <= old_or_new
    for image in [*cuts.images, *again.images][::every]:
        assert await collect(after(image), rows) == expected
