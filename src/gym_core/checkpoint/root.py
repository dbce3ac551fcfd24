"""The root manifest. It is written last and names all parts, so a directory that has one was once complete."""

from collections.abc import Callable, Iterable
from typing import NamedTuple, Self

from pydantic import Field

from gym_core import migrations
from gym_core.checkpoint import files
from gym_core.checkpoint.declarations import LOOP_OWNERS
from gym_core.checkpoint.errors import InvalidStateError
from gym_core.checkpoint.messages import CaptureKey, Name
from gym_core.checkpoint.replies import Lenient, ParticipantManifest, Straggler

ROOT_MANIFEST = "checkpoint.json"


class Part(Lenient):
    manifest: ParticipantManifest
    episodes: list[CaptureKey]
    """The attempts that have a record there."""
    has_index: bool


class Checkpoint(Lenient):
    """What a checkpoint holds. Attempts are named as they were when it was taken."""

    format_version: int = migrations.ROOT_MANIFEST.version
    checkpoint_id: str
    created_at: float | None = None
    participants: list[Part]
    continued: list[CaptureKey]
    restarts: list[CaptureKey] = Field(default_factory=list)
    """They could not be saved, and run again from their input."""
    replying: list[CaptureKey] = Field(default_factory=list)
    """No server held them: their reply, or their `/run`, was on its way."""
    stragglers: list[Straggler] = Field(default_factory=list)
    failed: dict[CaptureKey, str] = Field(default_factory=dict)
    """The restarts whose export failed, and why."""
    own_files: dict[Name, str] = Field(default_factory=dict)
    """The controller's own files, with their SHA-256."""
    run_id: str | None = None

    def to_bytes(self) -> bytes:
        return self.model_dump_json(indent=1).encode() + b"\n"

    @classmethod
    def from_bytes(cls, content: bytes | None) -> Self:
        return files.read_versioned(cls, content, ROOT_MANIFEST, migrations.ROOT_MANIFEST)

    @classmethod
    def from_folders(cls, folders: Iterable[tuple[str, str]], read: Callable[[str], bytes | None]) -> Self:
        """For a stock controller's directory, from its `(kind, instance)` folders. A missing one cannot be seen."""
        parts = []
        for kind, instance in sorted(folders):
            folder = files.folder_of(kind, instance)
            manifest = files.read_manifest(read(f"{folder}/{files.MANIFEST}"), kind, instance)
            index = read(f"{folder}/{files.index_name(manifest)}")
            if index and files.read_index(index)[0].expects_root_manifest:
                raise files.damaged(f"{ROOT_MANIFEST} is missing")
            stored, lost = files.decode(manifest, read(f"{folder}/{manifest.records_file}"), index, None)
            episodes = sorted({each.episode.capture_key for each in stored} | lost.keys())
            parts.append(Part(manifest=manifest, episodes=episodes, has_index=index is not None))
        if not parts:
            raise files.damaged(f"it has no {ROOT_MANIFEST} and no participant's folder")
        owners = [part for part in parts if part.manifest.kind in LOOP_OWNERS] or parts
        continued = sorted({key for part in owners for key in part.episodes})
        return cls(checkpoint_id=parts[0].manifest.checkpoint_id, participants=parts, continued=continued)


class Findings(NamedTuple):
    faults: list[str]
    """Each makes the checkpoint unusable."""
    lost: dict[str, str]
    """Bad records by capture key. Each costs its rollout alone."""


def examine(
    checkpoint: Checkpoint, read: Callable[[str], bytes | None], sha256: Callable[[str], str | None]
) -> Findings:
    """Check every file against the root manifest. The two functions take paths within the directory."""
    findings = Findings([], {})
    for name, expected in checkpoint.own_files.items():
        if (found := sha256(name)) != expected:
            cause = "does not match its digest" if found else "is missing"
            findings.faults.append(str(files.damaged(f"{name} {cause}")))
    for part in checkpoint.participants:
        try:
            findings.lost.update(_lost_in(part, read))
        except InvalidStateError as error:
            findings.faults.append(str(error))
    return findings


def _lost_in(part: Part, read: Callable[[str], bytes | None]) -> dict[str, str]:
    expected = part.manifest
    folder = files.folder_of(expected.kind, expected.instance)
    manifest = files.read_manifest(read(f"{folder}/{files.MANIFEST}"), expected.kind, expected.instance)
    if manifest.checkpoint_id != expected.checkpoint_id:
        raise mixed(folder, manifest.checkpoint_id, expected.checkpoint_id)
    if manifest != expected:
        raise files.damaged(f"{folder}/{files.MANIFEST} is not the one that was committed")
    index = read(f"{folder}/{files.index_name(manifest)}")
    if part.has_index and index is None:
        raise files.damaged(f"{folder}/{files.index_name(manifest)} is missing")
    stored, lost = files.decode(manifest, read(f"{folder}/{manifest.records_file}"), index, None)
    absent = set(part.episodes) - {each.episode.capture_key for each in stored}
    return dict.fromkeys(sorted(absent), f"its record in {folder} is gone") | lost


def mixed(folder: str, found: str, expected: str) -> InvalidStateError:
    return InvalidStateError(
        f"The checkpoint is mixed: {folder} is from {found}, and the rest from {expected}. Use another checkpoint."
    )
