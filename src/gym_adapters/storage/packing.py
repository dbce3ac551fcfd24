"""Between a checkpoint's directory and the pieces of its files. These calls block."""

import hashlib
from collections.abc import Collection, Iterator
from itertools import groupby
from pathlib import Path

from gym_adapters.storage import checkpoints, copies
from gym_adapters.storage.files import reporting
from gym_core.checkpoint.files import damaged
from gym_core.checkpoint.packs import Files, PackedFile, PackManifest, pieces_of


def files_in(directory: Path) -> Files:
    """Each file is read only as its pieces are asked for."""
    paths = sorted(path for path in directory.rglob("*") if path.is_file())
    return {path.relative_to(directory).as_posix(): _pieces(path, directory) for path in paths}


def unpack(manifest: PackManifest, names: Collection[str], packs: Path, directory: Path) -> None:
    """Put these files together in `directory`. `packs` is a folder that has the opened packs, by their names."""
    for name in names:
        is_journal = name == checkpoints.JOURNAL
        path = packs / "records" if is_journal else directory / name
        with reporting(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            if _join(manifest, manifest.files[name], packs, path) != manifest.files[name].sha256:
                raise damaged(f"{name} does not match its digest")
    if checkpoints.JOURNAL in names:
        _rebuild_journal(packs / "records", directory)


def _pieces(path: Path, directory: Path) -> Iterator[bytes]:
    if path == directory / checkpoints.JOURNAL:
        # Not its pages, which all shift when one record changes. No piece spans two rollouts.
        for _, records in groupby(copies.dump(path), key=lambda each: each[0]):
            yield from pieces_of(record for _, record in records)
    else:
        with reporting(path), path.open("rb") as lines:
            yield from pieces_of(lines)


def _join(manifest: PackManifest, file: PackedFile, packs: Path, path: Path) -> str:
    whole = hashlib.sha256()
    with path.open("wb") as joined:
        for number, start, size in file.extents:
            with (packs / manifest.packs[number].name).open("rb") as pack:
                pack.seek(start)
                content = pack.read(size)
            whole.update(content)
            joined.write(content)
    return whole.hexdigest()


def _rebuild_journal(records: Path, directory: Path) -> None:
    """It has the same records on other pages, so the root manifest gets its new digest."""
    checkpoint, journal = checkpoints.load(directory), directory / checkpoints.JOURNAL
    with reporting(journal):
        with records.open("rb") as dumped:
            copies.build_from_dump(dumped, journal)
        with journal.open("rb") as built:
            digests = checkpoint.own_files | {checkpoints.JOURNAL: hashlib.file_digest(built, "sha256").hexdigest()}
    checkpoints.publish(directory, checkpoint.model_copy(update={"own_files": digests}))
