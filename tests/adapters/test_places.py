"""What checkpoints in buckets need that no bucket is needed for. tests/buckets has the rest."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from gym_adapters import Rollouts
from gym_adapters.engines import ScriptedEngine
from gym_adapters.storage import checkpoints, copies, packing, places
from gym_adapters.storage.staging import staging_in
from gym_core import InputError, InvalidStateError, SetupError
from gym_core.checkpoint.packs import PACK_FOLDER, PACK_MANIFEST, PackManifest
from support.moving import Endless

DATA = Path(__file__).parents[1] / "data"


def test_stored_packs_give_back_their_checkpoint(tmp_path):
    manifest = PackManifest.from_bytes((DATA / "packs_1" / PACK_MANIFEST).read_bytes())
    for pack in manifest.packs:
        (tmp_path / pack.name).write_bytes(pack.opened((DATA / "packs_1" / PACK_FOLDER / pack.name).read_bytes()))
    packing.unpack(manifest, list(manifest.files), tmp_path, tmp_path / "unpacked")
    unpacked, original = tmp_path / "unpacked", DATA / "format_2/of_rollouts"
    assert checkpoints.load_whole(unpacked).continued == checkpoints.load_whole(original).continued
    assert list(copies.dump(unpacked / checkpoints.JOURNAL)) == list(copies.dump(original / checkpoints.JOURNAL))


@pytest.mark.anyio
async def test_without_the_extra_an_address_is_refused_and_no_folder_is_made(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "obstore", None)
    async with Rollouts(Endless, ScriptedEngine(), journal=None) as rollouts:
        for method in (rollouts.checkpoint, rollouts.start_checkpoint, rollouts.restore):
            with pytest.raises(SetupError, match="`buckets` extra"):
                await method("s3://bucket/run")
    assert not list(tmp_path.iterdir())


def test_obstore_is_imported_only_for_an_address():
    code = "import sys; from gym_adapters import Rollouts; print('obstore' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


def test_only_abandoned_staging_folders_are_cleared(tmp_path):
    abandoned, theirs = tmp_path / f".gym-staging-{'0' * 32}", tmp_path / ".gym-staging-notes"
    for folder in (abandoned, theirs):
        folder.mkdir()
        (folder / "lock").touch()
    with staging_in(tmp_path) as first, staging_in(tmp_path) as second:
        assert set(tmp_path.iterdir()) == {first, second, theirs}
    assert list(tmp_path.iterdir()) == [theirs]


@pytest.mark.anyio
async def test_deleting_a_directory_s_checkpoint_leaves_other_files(tmp_path):
    async with Rollouts(Endless, ScriptedEngine(), journal=None) as rollouts:
        await rollouts.checkpoint(tmp_path)
    (tmp_path / "weights.bin").touch()
    await places.delete(places.place_of(tmp_path, 60))
    assert [path.name for path in tmp_path.iterdir()] == ["weights.bin"]
    with pytest.raises(InvalidStateError, match="holds no checkpoint"):
        await places.delete(places.place_of(tmp_path, 60))


async def submitted_to(journal, *names):
    async with Rollouts(Endless, ScriptedEngine(), journal=journal) as rollouts:
        await rollouts.pause()
        for name in names:
            await rollouts.submit({"prompt": "Go."}, group_id=name)
        return set(rollouts.submitted())


@pytest.mark.anyio
async def test_a_checkpoint_is_never_written_over_a_journal(tmp_path):
    await submitted_to(tmp_path / "other/journal.sqlite", "theirs")
    async with Rollouts(Endless, ScriptedEngine(), journal=tmp_path / "own/journal.sqlite") as rollouts:
        for name in ("own", "other"):
            with pytest.raises(InvalidStateError, match="would write over"):
                await rollouts.checkpoint(tmp_path / name)
    assert await submitted_to(tmp_path / "other/journal.sqlite") == {"theirs"}


@pytest.mark.anyio
async def test_files_that_only_have_a_checkpoint_s_names_are_not_deleted(tmp_path):
    await submitted_to(tmp_path / "journal.sqlite", "kept")
    (tmp_path / "checkpoint.json").write_text('{"step": 7}')
    with pytest.raises(InvalidStateError, match="holds no checkpoint"):
        await places.delete(places.place_of(tmp_path, 60))
    assert await submitted_to(tmp_path / "journal.sqlite") == {"kept"} and (tmp_path / "checkpoint.json").exists()


@pytest.mark.anyio
async def test_a_journal_beside_a_checkpoint_of_servers_outlasts_it(tmp_path):
    shutil.copytree(DATA / "format_2/of_servers", tmp_path, dirs_exist_ok=True)
    await submitted_to(tmp_path / "journal.sqlite", "kept")
    await places.delete(places.place_of(tmp_path, 60))
    assert [path.name for path in tmp_path.iterdir()] == ["journal.sqlite"]


@pytest.mark.anyio
@pytest.mark.parametrize("stored", ["format_1", "format_2"])
async def test_a_checkpoint_s_copy_is_not_opened_as_a_journal_and_is_deleted_with_it(tmp_path, stored):
    saved = shutil.copytree(DATA / stored / "of_rollouts", tmp_path / "saved")
    with pytest.raises(InputError, match="belongs to a checkpoint"):
        await submitted_to(saved / "journal.sqlite")
    checkpoints.load_whole(saved)
    await places.delete(places.place_of(saved, 60))
    assert not saved.exists()


@pytest.mark.anyio
async def test_what_is_no_place_is_refused():
    async with Rollouts(Endless, ScriptedEngine(), journal=None) as rollouts:
        with pytest.raises(InputError, match="no place for a checkpoint"):
            await rollouts.checkpoint(None)
