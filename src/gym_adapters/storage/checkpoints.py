"""Checkpoint directories on disk. These calls block."""

import hashlib
from contextlib import suppress
from functools import partial
from pathlib import Path

from gym_adapters.storage.copies import damage_in, is_copy
from gym_adapters.storage.files import write_durably
from gym_core import Checkpoint, InputError, InvalidStateError
from gym_core.checkpoint.files import MANIFEST, damaged
from gym_core.checkpoint.root import ROOT_MANIFEST, Findings, examine

JOURNAL = "journal.sqlite"
LATEST = "LATEST"

_WRITTEN_BY_PARTICIPANTS = (MANIFEST, "records-*.jsonl", "index-*.jsonl", ".*.jsonl.draft")


def confined(root: Path | None, *parts: str) -> Path:
    """The path under `root`, with every link followed, unless it leads outside."""
    if root is None:
        raise InvalidStateError(
            "This server has no checkpoint root. Start it with --checkpoint-root (checkpoint_root=)."
        )
    try:
        path = root.joinpath(*parts).resolve()
    except (ValueError, OSError, RuntimeError):
        raise InvalidStateError(f"{parts[0]!r:.200} is not a usable path. Name a directory under {root}.") from None
    if not path.is_relative_to(root.resolve()):
        raise InvalidStateError(f"{parts[0]!r:.200} leads outside the checkpoint root. Name a directory under {root}.")
    return path


def read(directory: Path, name: str) -> bytes | None:
    try:
        return (directory / name).read_bytes()
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise InvalidStateError(f"Cannot read {directory / name}: {error.strerror}. Check its permissions.") from None


def resolved(directory: Path) -> Path:
    """The checkpoint itself, where `directory` is a run's `--checkpoint-dir`."""
    _check_is_directory(directory)
    latest = None if (directory / ROOT_MANIFEST).exists() else read(directory, LATEST)
    return confined(directory, latest.decode(errors="replace").strip()) if latest else directory


def load(directory: Path) -> Checkpoint:
    if (content := read(directory, ROOT_MANIFEST)) is not None:
        return Checkpoint.from_bytes(content)
    folders = [(folder.parent.name, folder.name) for folder in directory.glob("gym/*/*/")]
    return Checkpoint.from_folders(folders, partial(read, directory))


def findings_in(directory: Path, checkpoint: Checkpoint) -> Findings:
    findings = examine(checkpoint, partial(read, directory), partial(_sha256, directory))
    if JOURNAL in checkpoint.own_files and not findings.faults and (cause := damage_in(directory / JOURNAL)):
        findings.faults.append(str(damaged(f"{JOURNAL} is not a sound journal ({cause})")))
    return findings


def load_whole(directory: Path, shown_as: str | None = None) -> Checkpoint:
    """The checkpoint, unless it is mixed or incomplete. Single bad records are left to the restore."""
    _check_is_directory(directory)
    try:
        checkpoint = load(directory)
        if faults := findings_in(directory, checkpoint).faults:
            raise InvalidStateError(faults[0])
    except InvalidStateError as error:
        raise InvalidStateError(f"{shown_as or directory}: {error}") from None
    return checkpoint


def check_unused(directory: Path) -> None:
    if directory.exists() and not directory.is_dir():
        raise InvalidStateError(f"{directory} is a file. Name a new directory.")
    if (directory / ROOT_MANIFEST).exists() or any(directory.glob(f"gym/*/*/{MANIFEST}")):
        raise already_used(directory)
    if (directory / JOURNAL).exists() and not is_copy(directory / JOURNAL):
        raise InvalidStateError(f"A checkpoint would write over {directory / JOURNAL}. Name a new directory.")


def check_is_no_copy(journal: Path) -> None:
    """Opening it would change it, and its checkpoint could then never be restored."""
    if journal.name == JOURNAL and {journal.with_name(ROOT_MANIFEST), journal} <= set(files_of(journal.parent)):
        raise InputError(f"{journal} belongs to a checkpoint. Give the run a journal of its own, and restore that one.")


def already_used(place: object) -> InvalidStateError:
    return InvalidStateError(f"{place} already holds a checkpoint, or part of one. Name a new directory.")


def publish(directory: Path, checkpoint: Checkpoint) -> None:
    write_durably(directory / ROOT_MANIFEST, [checkpoint.to_bytes()])


def files_of(directory: Path) -> list[Path]:
    """What we have written there, root manifest first. A run's own journal or a trainer's file may have such a name."""
    root = None
    with suppress(InvalidStateError):
        root = Checkpoint.from_bytes(read(directory, ROOT_MANIFEST))
    ours = [directory / name for name in (f".{JOURNAL}.draft", f".{JOURNAL}.draft-journal")]
    if _has_our_copy(directory, root):
        ours.append(directory / JOURNAL)
    for folder in _participant_folders(directory):
        ours += [file for pattern in _WRITTEN_BY_PARTICIPANTS for file in folder.glob(pattern)]
    if root or any(file.exists() for file in ours):  # Beside those, one that cannot be read is ours and damaged.
        ours.insert(0, directory / ROOT_MANIFEST)
    return [file for file in ours if file.exists()]


def remove(directory: Path) -> None:
    """Delete what we wrote, root manifest first, and the folders that this leaves empty."""
    if directory.is_symlink():
        return
    folders = _participant_folders(directory)
    for file in files_of(directory):
        with suppress(OSError):
            file.unlink()
    for folder in (*folders, *(folder.parent for folder in folders), directory / "gym", directory):
        with suppress(OSError):
            folder.rmdir()


def _has_our_copy(directory: Path, root: Checkpoint | None) -> bool:
    if is_copy(directory / JOURNAL):
        return True
    # Format 1 copied the file as it was, so only its digest tells it from a journal in use.
    return bool(root and JOURNAL in root.own_files and root.own_files[JOURNAL] == _sha256(directory, JOURNAL))


def _sha256(directory: Path, name: str) -> str | None:
    with suppress(OSError), (directory / name).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
    return None


def _participant_folders(directory: Path) -> list[Path]:
    return [each for each in directory.glob("gym/*/*/") if each.resolve().is_relative_to(directory.resolve())]


def _check_is_directory(directory: Path) -> None:
    if not directory.is_dir():
        raise InvalidStateError(f"{directory} is not a directory. Name a checkpoint's.")
