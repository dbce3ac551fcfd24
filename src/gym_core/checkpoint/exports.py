"""What one participant's commit holds, and its way to the disk and back."""

from collections.abc import Callable, Iterable
from typing import Any

from attrs import define, field

from gym_core.checkpoint import files
from gym_core.checkpoint.declarations import CheckpointMode, Kind
from gym_core.checkpoint.errors import ExportFailedError, InvalidStateError
from gym_core.checkpoint.exchange import Rounds
from gym_core.checkpoint.gate import Entry
from gym_core.checkpoint.hooks import Hooks, Work
from gym_core.checkpoint.messages import Commit, Extension, Restore
from gym_core.checkpoint.phases import Phase
from gym_core.checkpoint.replies import ParticipantManifest
from gym_core.checkpoint.root import mixed
from gym_core.errors import CheckpointError, GymError
from gym_core.strict_json import JsonObject


@define
class Export:
    kind: Kind
    instance: str
    request: Commit
    folder: str
    records: list[files.Exported] = field(factory=list)
    failed: dict[str, str] = field(factory=dict)
    error: ExportFailedError | None = None
    manifest: ParticipantManifest | None = None

    def collect(self, exported: Iterable[tuple[Entry, Any]], *, is_all_or_nothing: bool) -> None:
        """Take what the `export` hook gave or raised for each entry. An episode is saved whole or not at all."""
        for entry, fields in exported:
            assert entry.episode
            try:
                if isinstance(fields, Exception):
                    raise fields
                if fields is not None:
                    self.records.append(files.Exported.of(self.kind, entry.key, entry.episode, fields))
            except Exception as error:
                self.failed[entry.capture_key] = f"{self.instance} could not export it: {cause_of(error)}"
        if self.failed and is_all_or_nothing:
            key, cause = next(iter(self.failed.items()))
            self.error = ExportFailedError(f"{key}: {cause}. Resume, retire it, and prepare under a new id.")
        self.records = [record for record in self.records if record.episode.capture_key not in self.failed]

    def reply(self, mode: CheckpointMode) -> JsonObject:
        keys = sorted({record.episode.capture_key for record in self.records})
        reply: JsonObject = {"phase": Phase.COMMITTED.value, "episode_ids": keys}
        if self.kind is Kind.AGENT and mode is CheckpointMode.EXPORTED:
            reply["run_episode_ids"] = sorted(record.episode.capture_key for record in self.records if record.is_run)
        if self.kind is Kind.MODEL:
            staged = {record.episode.capture_key: sorted(record.staging_keys) for record in self.records}
            reply |= {"staging_keys": sorted(set().union(*staged.values())), "staging_keys_by_episode": staged}
        return reply | ({"failed": self.failed} if self.failed else {})

    def write(self, hooks: Hooks, may_publish: Callable[[], None] | None) -> Rounds[Work, ParticipantManifest]:
        """`may_publish` raises to abort before the manifest. Our controller's writes come later, and have none."""
        if self.manifest:
            return self.manifest
        content = (self.kind, self.instance, self.request.checkpoint_id, self.records, may_publish is None)
        (manifest, contents), existing = yield from on_disk(
            Work("write", files.encode, content), Work("write", hooks.read, (self.folder, files.MANIFEST))
        )
        if existing is None:
            yield from on_disk(*(Work("write", hooks.write, (self.folder, *file)) for file in contents.items()))
            if may_publish:
                may_publish()
            yield from on_disk(
                Work("write", hooks.write, (self.folder, files.MANIFEST, files.manifest_bytes(manifest)))
            )
        elif files.read_manifest(existing, self.kind, self.instance) != manifest:
            raise InvalidStateError(
                f"{self.request.checkpoint_dir} holds another commit. Resume, and use a new directory."
            )
        written: ParticipantManifest = manifest
        self.manifest = written
        if may_publish is None:
            self.records = []
        return written


def read_export(
    hooks: Hooks, kind: Kind, instance: str, folder: str, request: Restore, extension: Extension | None
) -> Rounds[Work, tuple[str, list[files.Stored], dict[str, str]]]:
    """The id of its checkpoint, the records in the request's scope, and why others in it are lost."""
    [content] = yield from on_disk(Work("read", hooks.read, (folder, files.MANIFEST)))
    manifest = files.read_manifest(content, kind, instance)
    if extension and extension.source_checkpoint_id not in (None, manifest.checkpoint_id):
        raise mixed(instance, manifest.checkpoint_id, str(extension.source_checkpoint_id))
    names = (manifest.records_file, files.index_name(manifest))
    contents = yield from on_disk(*(Work("read", hooks.read, (folder, name)) for name in names))
    [(records, lost)] = yield from on_disk(Work("read", files.decode, (manifest, *contents, request.scope)))
    if lost and not extension:
        raise files.damaged(": ".join(next(iter(lost.items()))))
    return manifest.checkpoint_id, records, {key: lost[key] for key in lost if key in (request.scope or ())}


def on_disk(*work: Work) -> Rounds[Work, list[Any]]:
    outcomes = yield list(work)
    for outcome in outcomes:
        if isinstance(outcome, CheckpointError):
            raise outcome
        if isinstance(outcome, Exception):
            raise InvalidStateError(f"Storage failed: {cause_of(outcome)}. Mend that, and repeat the call.")
    return outcomes


def cause_of(error: Exception) -> str:
    if isinstance(error, TimeoutError):
        return "it did not end before the deadline"
    return (str(error) if isinstance(error, GymError) else f"{type(error).__name__}: {error}").rstrip(".")[:500]
