"""A participant's part of a checkpoint directory: NeMo Gym's manifest and records, and our index beside them."""

import base64
import json
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from typing import Any, Self, TypeVar

from attrs import frozen
from pydantic import Field, create_model

from gym_core import strict_json
from gym_core.checkpoint.declarations import Kind
from gym_core.checkpoint.errors import InvalidStateError
from gym_core.checkpoint.messages import Strict, WireEpisodeId, parsed
from gym_core.checkpoint.replies import Lenient, ParticipantManifest
from gym_core.identity import EpisodeId, digest, sha256
from gym_core.migrations import PARTICIPANT_INDEX, PARTICIPANT_MANIFEST, DocumentFormat
from gym_core.parts import Parts, shared_name
from gym_core.strict_json import JsonObject

_Model = TypeVar("_Model", bound=Lenient)

MANIFEST = "manifest.json"
SIDE = "side"
"""A key of exported fields that goes into the index, because the record's own fields are fixed."""
SHARED_PARTS = "shared_parts"
"""Another, for contents by their digests. The index has each once, on a line of its own, whoever holds it."""
_CONTENT_LINE = re.compile(rb'^\{"content":"([^"\n]*)"\}$', re.MULTILINE)


class Record(Strict):
    episode_id: WireEpisodeId


class IndexHeader(Lenient):
    version: int = PARTICIPANT_INDEX.version
    expects_root_manifest: bool
    """Set under our controller, so that a checkpoint which it never finished is not taken for a stock one."""


class IndexLine(Lenient):
    episode_id: WireEpisodeId
    record_sha256: str
    side: Any
    side_digest: str
    shared_parts: list[str] = Field(default_factory=list)


RECORDS: dict[Kind, type[Record]] = {
    Kind.ENVIRONMENT: create_model("EnvironmentRecord", __base__=Record, task_digest=str, boundary=Any),
    Kind.MODEL: create_model(
        "ModelRecord", __base__=Record, rows=list[Any], generation_cuts=(list[Any], Field(default_factory=list))
    ),
    Kind.AGENT: create_model(
        "AgentRecord", __base__=Record, session_key=str, session=Any, boundary=(Any, None), episode=(Any, None)
    ),
    Kind.RESOURCES: create_model("ResourcesRecord", __base__=Record, session_id=str, state=Any),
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
    shared_parts: Parts

    @classmethod
    def of(cls, kind: Kind, key: str, episode: EpisodeId, fields: JsonObject) -> Self:
        named = {_KEY_FIELDS[kind]: key} if kind in _KEY_FIELDS else {}
        record = {"episode_id": WireEpisodeId.of(episode).model_dump(), **named, **fields}
        side, shared = record.pop(SIDE, None), record.pop(SHARED_PARTS, {})
        parsed(RECORDS[kind], record)
        line = json.dumps(record, allow_nan=False).encode() + b"\n"
        is_run = record.get("episode") is not None
        return cls(episode, line, strict_json.dumps(side), is_run, _staging_keys(record), shared)


def encode(
    kind: Kind, instance: str, checkpoint_id: str, records: Collection[Exported], expects_root_manifest: bool
) -> tuple[ParticipantManifest, dict[str, bytes]]:
    """The manifest, and the files that must be durable before it is written."""
    content = b"".join(record.line for record in records)
    header = IndexHeader(version=PARTICIPANT_INDEX.version, expects_root_manifest=expects_root_manifest)
    index = [header.model_dump_json().encode() + b"\n"]
    for record in records:
        side = strict_json.loads(record.side, any_depth=True)
        line: JsonObject = {"episode_id": WireEpisodeId.of(record.episode).model_dump()}
        line["record_sha256"] = sha256(record.line)
        line |= {"side": side, "side_digest": digest(side)}
        if record.shared_parts:
            line[SHARED_PARTS] = sorted(record.shared_parts)
        index.append(strict_json.dumps(line) + b"\n")
    shared = {name: part for record in records for name, part in record.shared_parts.items()}
    index += [b'{"content":"%s"}\n' % base64.b64encode(part) for part in shared.values()]
    whole = sha256(content)
    manifest = ParticipantManifest(
        schema_version=PARTICIPANT_MANIFEST.version,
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
    manifest = read_versioned(ParticipantManifest, content, name, PARTICIPANT_MANIFEST)
    if (manifest.kind, manifest.instance) != (kind, instance):
        raise damaged(f"{name} belongs to the {manifest.kind} server {manifest.instance}")
    if not re.fullmatch(r"records(-[0-9a-f]{64})?\.jsonl", manifest.records_file):
        raise damaged(f"{name} names the file {manifest.records_file!r:.100}")
    if not re.fullmatch(r"[0-9a-f]{64}", manifest.records_sha256):
        raise damaged(f"{name} has no valid digest")
    return manifest


def read_versioned(model: type[_Model], content: bytes | None, name: str, stored_as: DocumentFormat) -> _Model:
    if content is None:
        raise damaged(f"{name} is missing")
    with _reading(name):
        return parsed(model, stored_as.read(strict_json.loads(content), name, InvalidStateError))


@contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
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
    is_whole = sha256(content) == manifest.records_sha256 and len(lines) == manifest.record_count
    known = None if index is None else {each.record_sha256: each for each in read_index(index)[1]}
    shared = _shared_parts_in(index or b"")
    stored, lost = [], {}
    unmatched = dict(known or {})
    for number, line in enumerate(lines, 1):
        fingerprint = sha256(line)
        if not (is_whole or (known and fingerprint in known)):
            continue
        unmatched.pop(fingerprint, None)
        key = None
        try:
            record = json.loads(line)  # NeMo Gym's writer allows NaN.
            key = parsed(WireEpisodeId, record["episode_id"]).capture_key
            if scope is None or key in scope:
                if known is not None and fingerprint not in known:
                    raise ValueError("its line in the index is damaged")
                stored.append(_stored(manifest.kind, record, known[fingerprint] if known else None, shared))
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


def _shared_parts_in(index: bytes) -> Parts:
    """A damaged one gets a name that nobody asks for."""
    found = {}
    for encoded in _CONTENT_LINE.findall(index):
        with suppress(ValueError):
            content = base64.b64decode(encoded)
            found[shared_name(content)] = content
    return found


def _stored(kind: Kind, record: JsonObject, line: IndexLine | None, shared: Parts) -> Stored:
    checked = parsed(RECORDS[kind], record)
    episode = checked.episode_id.episode
    key = record[_KEY_FIELDS[kind]] if kind in _KEY_FIELDS else episode.rollout_id
    fields = {**vars(checked), SIDE: line and line.side}
    if line and line.shared_parts:
        if not all(name in shared for name in line.shared_parts):
            raise ValueError("a file that it holds is damaged in the index")
        fields[SHARED_PARTS] = {name: shared[name] for name in line.shared_parts}
    return Stored(key, episode, fields)


def read_index(index: bytes) -> tuple[IndexHeader, list[IndexLine]]:
    """The header and the sound lines. A migration gets the header, with those lines under `lines`."""
    first, *others = index.split(b"\n")
    intact = []
    for text in others:
        with suppress(ValueError, KeyError, TypeError):
            line = strict_json.loads(text, any_depth=True)
            if digest(line["side"]) == line["side_digest"]:
                intact.append(line)
    with _reading("an index"):
        header = strict_json.loads(first)
        if not isinstance(header, dict):
            raise ValueError("it has no header")
        document = PARTICIPANT_INDEX.read(header | {"lines": intact}, "an index", InvalidStateError)
        lines = []
        for line in document.pop("lines"):
            with suppress(ValueError):
                lines.append(parsed(IndexLine, line))
        return parsed(IndexHeader, document), lines
