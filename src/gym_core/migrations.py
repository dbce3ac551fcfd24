"""The version of each stored format, and the one way from an older version to the newest.

A format is a list of migrations. The first takes version 1 to version 2, the next takes that to 3, and so on, so adding
one raises the version. Readers upgrade what they find before they look at it, and other code sees only the newest
version. docs/storage.md says how to add a migration.
"""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

from attrs import define, field

from gym_core.records import Put
from gym_core.strict_json import JsonObject

_Content = TypeVar("_Content")

Refusal = Callable[[str], Exception]
"""Makes the reader's own kind of error from a message."""


@define
class Format(Generic[_Content]):
    migrations: list[Callable[[_Content], _Content]] = field(factory=list)

    @property
    def version(self) -> int:
        """The newest, which is the only one that is written."""
        return len(self.migrations) + 1

    def check(self, version: int, name: str, refusal: Refusal) -> None:
        if version > self.version:
            raise refusal(
                f"{name} has format version {version}, and this gym-core reads up to {self.version}. Upgrade gym-core."
            )

    def upgraded(self, content: _Content, version: int, name: str, refusal: Refusal) -> _Content:
        assert version >= 1
        self.check(version, name, refusal)
        for migration in self.migrations[version - 1 :]:
            content = migration(content)
        return content


class RecordFormat(Format[list[Put]]):
    """Its migrations take all the records of one owner, and return the records which that owner is to have."""


@define
class DocumentFormat(Format[JsonObject]):
    """A JSON object that has its version under `key`."""

    key: str = field(kw_only=True)
    is_key_optional: bool = field(default=False, kw_only=True)
    """Whether a document without it is of version 1."""

    def read(self, document: Any, name: str, refusal: Refusal) -> JsonObject:
        """`document` in the newest version. A `ValueError` says that it is of no version at all."""
        if self.is_key_optional and isinstance(document, dict):
            document = {self.key: 1} | document
        return self.upgraded(document, version_in(document, self.key), name, refusal) | {self.key: self.version}


def version_in(document: object, key: str) -> int:
    version = document.get(key) if isinstance(document, dict) else None
    if type(version) is not int or version < 1:
        raise ValueError(f"it has no valid {key}")
    return version


def _unchanged(records: list[Put]) -> list[Put]:
    """Version 2 only adds records: forks, sandboxes' files, rewards of turns. A reader of 1 would misread those."""
    return records


JOURNAL = RecordFormat([_unchanged])
TOKEN_STORE = RecordFormat()
BOUNDARY = RecordFormat([_unchanged])
STATUS = DocumentFormat(key="version")
ROOT_MANIFEST = DocumentFormat(key="format_version")
PACK_MANIFEST = DocumentFormat(key="format_version")  # It stands for its packs too.
PARTICIPANT_MANIFEST = DocumentFormat(key="schema_version")  # NeMo Gym decides this one.
PARTICIPANT_INDEX = DocumentFormat(key="version")
PROVENANCE = DocumentFormat(key="format_version", is_key_optional=True)
CATALOG_INDEX = DocumentFormat(key="format_version")
