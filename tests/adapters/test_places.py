"""What checkpoints in buckets need that no bucket is needed for. tests/buckets has the rest."""

import subprocess
import sys
from pathlib import Path

import pytest

from gym_adapters import Rollouts
from gym_adapters.engines import ScriptedEngine
from gym_adapters.storage import checkpoints, database, packing, places
from gym_adapters.storage.staging import staging_in
from gym_core import InvalidStateError, SetupError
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
    assert list(database.dump(unpacked / checkpoints.JOURNAL)) == list(database.dump(original / checkpoints.JOURNAL))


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
