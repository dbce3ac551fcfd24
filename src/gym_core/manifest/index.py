"""A static catalog: `index.json` for programs, and `index.html` for people."""

from typing import Any, Self

from pydantic import ConfigDict, Field, ValidationError

from gym_core import strict_json
from gym_core.errors import InputError
from gym_core.manifest.catalog import CatalogEntry
from gym_core.manifest.documents import dotted
from gym_core.manifest.model import Open
from gym_core.manifest.provenance import Certificate
from gym_core.migrations import CATALOG_INDEX

JSON_FILE, PAGE_FILE = "index.json", "index.html"


class ListedCertificate(Certificate):
    model_config = ConfigDict(extra="ignore")


class Listing(Open):
    name: str
    kind: str
    status: str | None = None
    domain: str | None = None
    description: str | None = None
    version: str | None = None
    integration_profile: str | None = None
    modality: str | None = None
    licensing: str | None = None
    lifecycle: str | None = None
    certificate: ListedCertificate | None = None
    is_bundled: bool = False
    datasets_to_prepare: list[str] = Field(default_factory=list)

    @classmethod
    def of(cls, entry: CatalogEntry, *, is_bundled: bool, datasets_to_prepare: list[str]) -> Self:
        certificate = entry.certificate and entry.certificate.model_dump()
        more = {"certificate": certificate, "is_bundled": is_bundled, "datasets_to_prepare": datasets_to_prepare}
        return cls.model_validate(entry.listed() | more)

    def as_listed(self) -> dict[str, Any]:
        """What `gym list` shows of it."""
        absent = {name for name in ("status", "certificate") if not getattr(self, name)}
        return self.model_dump(exclude={"is_bundled", "datasets_to_prepare", *absent})


class Index(Open):
    """It holds no path of the machine that built it."""

    format_version: int = Field(json_schema_extra={"const": CATALOG_INDEX.version})
    entries: list[Listing]
    shadowed: list[Listing] = Field(default_factory=list)
    """Those whose kind and name an earlier search root has taken."""

    @classmethod
    def of(cls, entries: list[Listing], shadowed: list[Listing]) -> Self:
        return cls(format_version=CATALOG_INDEX.version, entries=entries, shadowed=shadowed)

    @classmethod
    def read(cls, content: bytes, place: str) -> Self:
        try:
            return cls.model_validate(CATALOG_INDEX.read(strict_json.loads(content), place, InputError))
        except InputError:
            raise
        except ValidationError as error:
            fault = error.errors()[0]
            cause = f"{dotted(fault['loc'])}: {fault['msg']}"
        except ValueError as error:
            cause = str(error)
        raise InputError(
            f"{place} is no index that this gym-core can read ({cause}). Name one that `gym env index` wrote."
        )

    def catalog(self) -> list[CatalogEntry]:
        return [
            CatalogEntry(each.kind, each.name, None, domain=each.domain, description=each.description)._replace(
                indexed=each.as_listed()
            )
            for each in self.entries
        ]

    def to_bytes(self) -> bytes:
        return self.model_dump_json(indent=1).encode() + b"\n"
