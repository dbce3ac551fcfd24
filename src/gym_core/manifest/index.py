"""A static catalog: `index.json` for programs, and `index.html` for people."""

from collections.abc import Iterable
from html import escape
from typing import Self

from pydantic import ConfigDict, Field, ValidationError

from gym_core import strict_json
from gym_core.errors import InputError
from gym_core.manifest.catalog import CatalogEntry
from gym_core.manifest.documents import dotted
from gym_core.manifest.model import Open
from gym_core.manifest.provenance import Certificate
from gym_core.migrations import CATALOG_INDEX
from gym_core.pages import page

JSON_FILE, PAGE_FILE = "index.json", "index.html"

_STYLE = """
input { width: min(26rem, 55%) }
td:first-child { font-weight: 600 } td:first-child, td:last-child { overflow-wrap: anywhere; min-width: 11rem }
[data-status=validated] td:nth-child(4) { color: #18953f; font-weight: 600 }
"""
_SCRIPT = """
const [query, chosen, count] = ["query", "status", "count"].map(id => document.getElementById(id));
const rows = [...document.querySelectorAll("tbody tr")];
const texts = rows.map(row => [...row.cells].map(cell => cell.textContent).join(" ").toLowerCase());
function show() {
  const words = query.value.toLowerCase().split(/\\s+/);
  rows.forEach((row, at) => {
    row.hidden = !(words.every(word => texts[at].includes(word)) && ["", row.dataset.status].includes(chosen.value));
  });
  count.textContent = `${rows.filter(row => !row.hidden).length} of ${rows.length}`;
}
query.value = new URLSearchParams(location.search).get("q") ?? "";
query.oninput = chosen.onchange = show;
show();
"""
_COLUMNS = ("name", "kind", "version", "status", "domain", "licensing")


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


class Index(Open):
    """It holds no path of the machine that built it."""

    format_version: int = Field(json_schema_extra={"const": CATALOG_INDEX.version})
    entries: list[Listing]

    @classmethod
    def of(cls, entries: Iterable[CatalogEntry]) -> Self:
        listed = [
            each.listed() | {"certificate": each.certificate and each.certificate.model_dump()} for each in entries
        ]
        return cls.model_validate({"format_version": CATALOG_INDEX.version, "entries": listed})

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
                indexed=each.model_dump(exclude={name for name in ("status", "certificate") if not getattr(each, name)})
            )
            for each in self.entries
        ]

    def files(self, title: str) -> dict[str, bytes]:
        html = b"".join(page(title, _STYLE, [self._body()], _SCRIPT))
        return {JSON_FILE: self.model_dump_json(indent=1).encode() + b"\n", PAGE_FILE: html}

    def _body(self) -> str:
        statuses = sorted({each.status for each in self.entries if each.status})
        choices = "".join(f"<option>{escape(each)}</option>" for each in statuses)
        heads = "".join(f"<th>{name.capitalize()}</th>" for name in (*_COLUMNS, "description"))
        return f"""
<p><input id="query" type="search" placeholder="Search" aria-label="Search" autofocus>
<select id="status" aria-label="Status"><option value="">Any status</option>{choices}</select>
<output id="count"></output></p>
<p><small>"validated" means that its author's own checks passed on exactly these files. It does not show that the
rewards are right or that the code is safe.</small></p>
<table><thead><tr>{heads}</tr></thead><tbody>
{"".join(map(_row, self.entries))}</tbody></table>
"""


def _row(entry: Listing) -> str:
    cells = "".join(f"<td>{escape(getattr(entry, name) or '')}</td>" for name in _COLUMNS)
    proof = (
        entry.certificate
        and f"<small> {escape(entry.certificate.summary())}; content {entry.certificate.digest[:12]}</small>"
    )
    described = f"<td>{escape(entry.description or '')}{proof or ''}</td>"
    return f'<tr data-status="{escape(entry.status or "")}">{cells}{described}</tr>\n'
