"""The catalog as a page: a list, and a detail view of each workload. The script only chooses what is shown."""

import re
import shlex
from collections.abc import Iterable, Iterator
from html import escape

from gym_core.manifest.catalog import BROKEN, EXPERIMENTAL, NO_MANIFEST, VALIDATED
from gym_core.manifest.index import Index, Listing
from gym_core.pages import PageSource, page

_SHADOWED = "shadowed"
_MEANINGS = {
    VALIDATED: "Its author's own checks passed on exactly these files. That does not show that the rewards are right, "
    "or that the code is safe.",
    EXPERIMENTAL: "It has a manifest, and no certificate for these files. Its author has not called it stable.",
    NO_MANIFEST: "It has only a config, so little is known about it. It runs all the same.",
    BROKEN: "Its manifest is faulty or misplaced. gym env validate names the faults.",
    _SHADOWED: "A workload of the same kind and name comes earlier in the search roots, so commands find that one.",
}
_FACTS = {
    "kind": "Kind",
    "domain": "Domain",
    "version": "Version",
    "modality": "Modality",
    "licensing": "Licence",
    "integration_profile": "Profile",
    "lifecycle": "Lifecycle",
}
_SHORT_YEAR = re.compile(r"(?<!\d)[12]\d(?!\d)")


def index_page(index: Index, source: PageSource, title: str) -> Iterator[bytes]:
    listed = [(_id_of(entry), entry) for entry in index.entries]
    for number, entry in enumerate(index.shadowed):
        listed.append((f"{_id_of(entry)}/{_SHADOWED}-{number}", entry.model_copy(update={"status": _SHADOWED})))
    listed.sort(key=lambda pair: (pair[1].name.casefold(), pair[0]))
    entries = [entry for _, entry in listed]
    slots = {
        "kinds": _options(entry.kind for entry in entries),
        "domains": _options(entry.domain for entry in entries),
        "statuses": _options(entry.status for entry in entries),
        "meanings": "".join(f"<dt>{_badge(status)}</dt><dd>{meaning}</dd>" for status, meaning in _MEANINGS.items()),
        "rows": "".join(_row(name, entry) for name, entry in listed),
        "details": "".join(_detail(name, entry, listed) for name, entry in listed),
    }
    return page(source, title, slots)


def _id_of(entry: Listing) -> str:
    return f"{entry.kind}/{entry.name}"


def _link(name: str, content: str) -> str:
    """The script adds the filters to its address."""
    return f'<a href="#" data-id="{escape(name)}">{content}</a>'


def _options(values: Iterable[str | None]) -> str:
    return "".join(
        f'<option value="{escape(each)}">{escape(each)}</option>' for each in sorted(set(filter(None, values)))
    )


def _badge(status: str | None) -> str:
    colour = {VALIDATED: "good", BROKEN: "bad"}.get(status or "", "")
    return f'<span class="badge {colour}">{escape(status or "")}</span>'


def _row(name: str, entry: Listing) -> str:
    # A name such as aime25 is also found by its whole year.
    years = (f"20{short}" for short in _SHORT_YEAR.findall(entry.name))
    about = (entry.kind, entry.domain, entry.description, entry.modality, entry.licensing)
    data = {
        "kind": entry.kind,
        "domain": entry.domain or "",
        "status": entry.status or "",
        "name": " ".join([entry.name, *years]).lower(),
        "about": " ".join(filter(None, about)).lower(),
    }
    attributes = "".join(f' data-{key}="{escape(value)}"' for key, value in data.items())
    summary = " · ".join(f"<bdi>{escape(each)}</bdi>" for each in about[:3] if each)
    headline = f'<span class="headline"><b dir="auto">{escape(entry.name)}</b>{_badge(entry.status)}</span>'
    return f"<li{attributes}>{_link(name, f'{headline}<small>{summary}</small>')}</li>\n"


def _detail(name: str, entry: Listing, listed: list[tuple[str, Listing]]) -> str:
    facts = {label: getattr(entry, field) for field, label in _FACTS.items()}
    facts["Comes with"] = "gym-core" if entry.is_bundled else None
    if entry.certificate:
        facts |= {"Checks": entry.certificate.summary(), "Content": entry.certificate.digest[:12]}
    parts = [f'<h2 tabindex="-1" dir="auto">{escape(entry.name)}</h2>']
    if entry.description:
        parts.append(f'<p dir="auto">{escape(entry.description)}</p>')
    if entry.status in _MEANINGS:
        parts.append(f'<p class="status">{_badge(entry.status)} {_MEANINGS[entry.status]}</p>')
    if entry.status == _SHADOWED:
        link = _link(_id_of(entry), "See the one that takes its place")
        parts.append(f"<p>{link}. To use this one, rename that.</p>")
    else:
        hidden = (other for other, each in listed if each.status == _SHADOWED and _id_of(each) == name)
        parts += (f"<p>It takes the place of {_link(other, 'another workload of this name')}.</p>" for other in hidden)
    rows = (f"<dt>{label}</dt><dd><bdi>{escape(value)}</bdi></dd>" for label, value in facts.items() if value)
    parts.append(f"<dl>{''.join(rows)}</dl>")
    if entry.status != _SHADOWED:
        parts += (f"<h3>{purpose}</h3><pre>{escape(command)}</pre>" for purpose, command in _commands(entry))
        if not entry.is_bundled:
            parts.append("<p><small>Run these in the project that has this workload, or add --search-dir.</small></p>")
    return f'<article data-id="{escape(name)}" hidden>{"".join(parts)}</article>\n'


def _commands(entry: Listing) -> Iterator[tuple[str, str]]:
    name = shlex.quote(entry.name)
    if entry.status == BROKEN:
        yield "See its faults", f"gym env validate {name} --kind {entry.kind}"
        return
    yield "See what it needs on your machine", f"gym list environments {name} --kind {entry.kind}"
    datasets = map(shlex.quote, entry.datasets_to_prepare)
    if preparing := [f"gym eval prepare --{entry.kind} {name} --dataset {dataset}" for dataset in datasets]:
        yield "Prepare its data", "\n".join(preparing)
    yield "Run it", f"gym eval run --{entry.kind} {name} --model-url URL --output results.jsonl"
