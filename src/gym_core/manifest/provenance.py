"""A workload's side file: its lock, its releases and its certificate, which share one content digest."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Annotated, Literal, Self

from pydantic import Field, ValidationError

from gym_core import strict_json
from gym_core.errors import MismatchError
from gym_core.manifest.documents import dotted
from gym_core.manifest.faults import Fault, ManifestError, Place
from gym_core.manifest.model import Closed
from gym_core.manifest.terms import PROVENANCE_FILE
from gym_core.migrations import PROVENANCE

Part = Literal["code", "config", "prompts", "data"]
Sha256 = Annotated[str, Field(pattern="^[0-9a-f]{64}$")]
Content = dict[Part, dict[str, Sha256]]
"""Each file's digest, by its path from its search root."""

_MAX_NAMED = 20
_RESTORE = "Restore the file from version control."


class Pin(Closed):
    """One component, as it was resolved."""

    implementation: str
    version: str
    """A digest of its files, or gym-core's version for the stock agent. The files themselves are what is compared."""
    settings: dict[str, str]
    """A digest of each, as it is written."""
    packages: dict[str, str]


class Lock(Closed):
    digest: Sha256
    components: dict[str, Pin]
    content: Content

    def differences(self, content: Content, components: Mapping[str, Pin]) -> list[str]:
        found = []
        for role in self.components | dict(components):
            was, now = self.components.get(role), components.get(role)
            names = [each.implementation if each else "absent" for each in (was, now)]
            if not (was and now and was.implementation == now.implementation):
                found.append(f"the {role} was {names[0]} and is {names[1]}")
                continue
            found += (f"the setting {name} of the {role} {how}" for name, how in _changes(was.settings, now.settings))
            for name, _ in _changes(was.packages, now.packages):
                old, new = (each.packages.get(name, "absent") for each in (was, now))
                found.append(f"the package {name} of the {role} was {old} and is {new}")
        parts = {path: part for each in (self.content, content) for part, files in each.items() for path in files}
        files = [f"{path} ({parts[path]}) {how}" for path, how in _changes(_flat(self.content), _flat(content))]
        found += files[:_MAX_NAMED]
        if len(files) > _MAX_NAMED:
            found.append(f"{len(files) - _MAX_NAMED} more files differ")
        return found


class ReleasedVersion(Closed):
    name: str
    version: str
    digest: Sha256


class Evidence(Closed):
    verdict: Literal["passed", "skipped"]
    detail: str


class Certificate(Closed):
    digest: Sha256
    issued: str
    gym_core: str
    python: str
    checks: dict[str, Evidence]

    def summary(self) -> str:
        return ", ".join(f"{name} {evidence.verdict}" for name, evidence in self.checks.items())


class Provenance(Closed):
    """`provenance.json`, which lies beside a workload's manifest."""

    format_version: int = Field(default=PROVENANCE.version, json_schema_extra={"const": PROVENANCE.version})
    prepared: dict[str, Sha256] = Field(default_factory=dict)
    """The digests of data that a script writes. They stand in where that data is not there."""
    lock: Lock | None = None
    releases: list[ReleasedVersion] = Field(default_factory=list)
    certificate: Certificate | None = None

    @classmethod
    def read(cls, text: str, file: str) -> Self:
        def refusal(message: str, field: str = "") -> ManifestError:
            return ManifestError([Fault(Place(file), message, field)])

        try:
            return cls.model_validate(PROVENANCE.read(strict_json.loads(text), "It", refusal))
        except ManifestError:
            raise
        except ValidationError as error:
            fault = error.errors()[0]
            raise refusal(f"{fault['msg']}. {_RESTORE}", dotted(fault["loc"])) from None
        except ValueError as error:
            raise refusal(f"It cannot be read: {error}. {_RESTORE}") from None

    def to_bytes(self) -> bytes:
        return self.model_dump_json(indent=1, exclude_none=True).encode() + b"\n"

    def certifies(self, digest: str) -> bool:
        return self.certificate is not None and self.certificate.digest == digest

    def has_released(self, release: ReleasedVersion) -> bool:
        """Other content under that name and version is refused."""
        known = [each for each in self.releases if (each.name, each.version) == (release.name, release.version)]
        if known and known[0] != release:
            raise MismatchError(
                f"{release.name} {release.version} was released with the content {known[0].digest[:12]}, and now has "
                f"{release.digest[:12]}. Put the files back, or raise the version in the manifest."
            )
        return bool(known)


def digest_of(content: Content) -> str:
    """Side files store this, so the form is fixed."""
    return hashlib.sha256(json.dumps(_flat(content), sort_keys=True).encode()).hexdigest()


def file_digest(chunks: Iterable[bytes]) -> str:
    """In text, which has no zero byte in its first 8,000, CRLF counts as LF. The first chunk must hold those bytes."""
    whole, held, is_text = hashlib.sha256(), b"", None
    for chunk in chunks:
        is_text = b"\0" not in chunk[:8000] if is_text is None else is_text
        if is_text:
            chunk = (held + chunk).replace(b"\r\n", b"\n")
            chunk, held = (chunk[:-1], b"\r") if chunk.endswith(b"\r") else (chunk, b"")
        whole.update(chunk)
    whole.update(held)
    return whole.hexdigest()


def is_content(path: Sequence[str]) -> bool:
    """Whether a file in a workload's or a server's folder counts. `path` starts in that folder."""
    *folders, name = path
    is_cache = any(each.endswith(".egg-info") or each == "node_modules" for each in folders)
    is_left_over = name.startswith(".") or name.endswith((".pyc", "~")) or name in ("Thumbs.db", "desktop.ini")
    is_left_over |= "_journal.sqlite" in name
    return not (is_cache or is_left_over or (not folders and name in (PROVENANCE_FILE, "README.md")))


def is_pinned(setting: str) -> bool:
    """Where a server listens, and the addresses and keys of what it calls, differ from machine to machine."""
    return setting not in ("host", "port", "num_workers") and not setting.endswith(("_url", "api_key"))


def part_of(path: str) -> Part:
    if path.endswith((".py", ".sh", "requirements.txt", "pyproject.toml")):
        return "code"
    if "prompt" in path.split("/", 2)[-1]:
        return "prompts"
    return "config" if path.endswith((".yaml", ".yml")) else "data"


def _flat(content: Content) -> dict[str, str]:
    return {path: digest for files in content.values() for path, digest in files.items()}


def _changes(was: Mapping[str, str], now: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    for name in sorted(was.keys() | now.keys()):
        if name not in was:
            yield name, "is new"
        elif name not in now:
            yield name, "is gone"
        elif was[name] != now[name]:
            yield name, "has changed"
