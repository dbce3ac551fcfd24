"""A participant's part of a checkpoint directory: NeMo Gym's manifest and records, and our index beside them."""

import hashlib
import json
import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from typing import Any, Self, TypeVar

from attrs import frozen
from pydantic import Field

from gym_core import strict_json
from gym_core.checkpoint.declarations import Kind
from gym_core.checkpoint.errors import InvalidStateError
from gym_core.checkpoint.messages import Strict, WireEpisodeId, parsed
from gym_core.checkpoint.replies import Lenient, ParticipantManifest
from gym_core.identity import EpisodeId, digest
from gym_core.strict_json import JsonObject

_Model = TypeVar("_Model", bound=Lenient)

MANIFEST = "manifest.json"
SCHEMA_VERSION = INDEX_VERSION = 1
SIDE = "side"
"""A key of exported fields that goes into the index, because the record's own fields are fixed."""


class Record(Strict):
    episode_id: WireEpisodeId


class EnvironmentRecord(Record):
    task_digest: str
    boundary: Any


class ModelRecord(Record):
    rows: list[Any]
    generation_cuts: list[Any] = Field(default_factory=list)


class AgentRecord(Record):
    session_key: str
    session: Any
    boundary: Any = None
    episode: Any = None


class ResourcesRecord(Record):
    session_id: str
    state: Any


class IndexHeader(Lenient):
    version: int = INDEX_VERSION
    expects_root_manifest: bool
    """Set under our controller, so that a checkpoint which it never finished is not taken for a stock one."""


class IndexLine(Lenient):
    episode_id: WireEpisodeId
    record_sha256: str
    side: Any
    side_digest: str


RECORDS: dict[Kind, type[Record]] = {
    Kind.ENVIRONMENT: EnvironmentRecord,
    Kind.MODEL: ModelRecord,
    Kind.AGENT: AgentRecord,
    Kind.RESOURCES: ResourcesRecord,
}
_KEY_FIELDS = {Kind.AGENT: "session_key", Kind.RESOURCES: "session_id"}


def folder_of(kind: str, instance: str) -> str:
    return f"gym/{kind}/{instance}"


def index_name(manifest: ParticipantManifest) -> str:
    return f"index-{manifest.records_sha256}.jsonl"


@frozen
class Exported:
    """One record, encoded at once so that the state can move on."""

    episode: EpisodeId
    line: bytes
    side: bytes
    is_run: bool
    staging_keys: frozenset[str]
    """The entries of the trainer's own token store that the record names."""

    @classmethod
    def of(cls, kind: Kind, key: str, episode: EpisodeId, fields: JsonObject) -> Self:
        named = {_KEY_FIELDS[kind]: key} if kind in _KEY_FIELDS else {}
        record = {"episode_id": WireEpisodeId.of(episode).model_dump(), **named, **fields}
        side = record.pop(SIDE, None)
        parsed(RECORDS[kind], record)
        line = json.dumps(record, allow_nan=False).encode() + b"\n"
        return cls(episode, line, strict_json.dumps(side), record.get("episode") is not None, _staging_keys(record))


def encode(
    kind: Kind, instance: str, checkpoint_id: str, records: Collection[Exported], expects_root_manifest: bool
) -> tuple[ParticipantManifest, dict[str, bytes]]:
    """The manifest, and the files that must be durable before it is written."""
    content = b"".join(record.line for record in records)
    index = [IndexHeader(expects_root_manifest=expects_root_manifest).model_dump_json().encode() + b"\n"]
    for record in records:
        side = strict_json.loads(record.side, any_depth=True)
        line = {"episode_id": WireEpisodeId.of(record.episode).model_dump(), "record_sha256": _sha256(record.line)}
        index.append(strict_json.dumps(line | {"side": side, "side_digest": digest(side)}) + b"\n")
    whole = _sha256(content)
    manifest = ParticipantManifest(
        schema_version=SCHEMA_VERSION,
        checkpoint_id=checkpoint_id,
        kind=kind,
        instance=instance,
        record_count=len(records),
        records_file=f"records-{whole}.jsonl",
        records_sha256=whole,
    )
    return manifest, {manifest.records_file: content, index_name(manifest): b"".join(index)}


def manifest_bytes(manifest: ParticipantManifest) -> bytes:
    return json.dumps(manifest.model_dump(mode="json"), sort_keys=True, indent=1).encode()


def read_manifest(content: bytes | None, kind: str, instance: str) -> ParticipantManifest:
    name = f"{folder_of(kind, instance)}/{MANIFEST}"
    manifest = read_versioned(ParticipantManifest, content, name, "schema_version", SCHEMA_VERSION)
    if (manifest.kind, manifest.instance) != (kind, instance):
        raise damaged(f"{name} belongs to the {manifest.kind} server {manifest.instance}")
    if not re.fullmatch(r"records(-[0-9a-f]{64})?\.jsonl", manifest.records_file):
        raise damaged(f"{name} names the file {manifest.records_file!r:.100}")
    if not re.fullmatch(r"[0-9a-f]{64}", manifest.records_sha256):
        raise damaged(f"{name} has no valid digest")
    return manifest


def read_versioned(model: type[_Model], content: bytes | None, name: str, version_key: str, known: int) -> _Model:
    if content is None:
        raise damaged(f"{name} is missing")
    try:
        stored = strict_json.loads(content)
        version = stored.get(version_key) if isinstance(stored, dict) else None
        if isinstance(version, int) and version > known:
            raise InvalidStateError(f"{name} has version {version}, and this gym-core reads {known}. Upgrade gym-core.")
        if version != known:
            raise ValueError(f"it has no {version_key} of {known}")
        return parsed(model, stored)
    except ValueError as error:
        raise damaged(f"{name} cannot be read: {str(error).rstrip('.')}") from None


@frozen
class Stored:
    key: str
    episode: EpisodeId
    fields: JsonObject


def decode(
    manifest: ParticipantManifest, content: bytes | None, index: bytes | None, scope: Collection[str] | None
) -> tuple[list[Stored], dict[str, str]]:
    """The sound records in `scope`, and why others are lost, by capture key. Damage that has no owner is raised."""
    name = f"{folder_of(manifest.kind, manifest.instance)}/{manifest.records_file}"
    if content is None:
        raise damaged(f"{name} is missing")
    lines = [line + b"\n" for line in content.split(b"\n")[:-1]]
    if len(lines) < manifest.record_count:
        raise damaged(f"{name} holds {len(lines)} of {manifest.record_count} records")
    is_whole = _sha256(content) == manifest.records_sha256 and len(lines) == manifest.record_count
    known = None if index is None else {each.record_sha256: each for each in _sound_lines(index)}
    stored, lost, unmatched = [], {}, dict(known or {})
    for number, line in enumerate(lines, 1):
        fingerprint, key = _sha256(line), None
        if not (is_whole or (known and fingerprint in known)):
            continue
        unmatched.pop(fingerprint, None)
        try:
            record = json.loads(line)  # NeMo Gym's writer allows NaN.
            key = parsed(WireEpisodeId, record["episode_id"]).capture_key
            if scope is None or key in scope:
                if known is not None and fingerprint not in known:
                    raise ValueError("its line in the index is damaged")
                stored.append(_stored(manifest.kind, record, known[fingerprint].side if known else None))
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            if key is None:
                raise damaged(f"line {number} of {name} is no record") from None
            lost[key] = f"line {number} of {name} is not valid: {str(error).rstrip('.')}"
    if not is_whole:
        if not unmatched:
            raise damaged(f"{name} does not match its digest")
        lost |= {each.episode_id.capture_key: f"its record in {name} fails its digest" for each in unmatched.values()}
    return [each for each in stored if each.episode.capture_key not in lost], lost


def damaged(cause: str) -> InvalidStateError:
    return InvalidStateError(f"The checkpoint is damaged or incomplete: {cause}. Use another checkpoint.")


def _staging_keys(record: JsonObject) -> frozenset[str]:
    keys = []
    for part in (*record.get("rows", ()), *record.get("generation_cuts", ())):
        match part:
            case {"staging_key": str(key)}:
                keys.append(key)
            case {"continuation": {"staging_keys": list(chunks)}}:
                keys += chunks
    return frozenset(keys)


def _stored(kind: Kind, record: JsonObject, side: Any) -> Stored:
    checked = parsed(RECORDS[kind], record)
    episode = checked.episode_id.episode
    key = record[_KEY_FIELDS[kind]] if kind in _KEY_FIELDS else episode.rollout_id
    return Stored(key, episode, {**vars(checked), SIDE: side})


def index_header(index: bytes) -> IndexHeader:
    return read_versioned(IndexHeader, index.partition(b"\n")[0], "an index", "version", INDEX_VERSION)


def _sound_lines(index: bytes) -> Iterable[IndexLine]:
    index_header(index)
    for text in index.split(b"\n"):
        with suppress(ValueError):
            line = parsed(IndexLine, strict_json.loads(text, any_depth=True))
            if digest(line.side) == line.side_digest:
                yield line


def _sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
