"""`gym list` and `gym search`."""

import shlex
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer
from typer import Argument, Option

from gym_cli import options, output

if TYPE_CHECKING:
    from gym_adapters.workspace.roots import Workspace
    from gym_core.manifest.catalog import CatalogEntry

_COMPONENTS = {
    "resources-servers": "resources_servers",
    "agents": "responses_api_agents",
    "models": "responses_api_models",
}
_TYPES = ("environments", "benchmarks", *_COMPONENTS)
_COMPONENT_COLUMNS = ("name", "domain", "description")
_WORKLOAD_COLUMNS = ("name", "kind", "status", "lacks", "domain", "description")

Domain = Annotated[str | None, Option(metavar="D", help="Such as math or games.")]
Modality = Annotated[str | None, Option(metavar="M", help="Such as text.")]
Licensing = Annotated[str | None, Option(metavar="L", help="Such as Apache-2.0.")]
Status = Annotated[
    Literal["validated", "experimental", "no-manifest", "broken"] | None, Option(help="Of its manifest.")
]
Lifecycle = Annotated[Literal["active", "deprecated"] | None, Option(help="As its manifest says.")]
Index = Annotated[str | None, Option(metavar="URL|DIR", help="Read what `gym env index` wrote, not the search roots.")]
Profile = Annotated[options.ProfileName | None, Option(metavar="P", help="Its integration profile.")]
Ready = Annotated[bool, Option("--ready", help="Only those that lack nothing on this machine.")]


def list_(
    what: Annotated[
        Literal["environments", "benchmarks", "resources-servers", "agents", "models"],
        Argument(metavar="[TYPE]", help="environments (both kinds), benchmarks, resources-servers, agents or models."),
    ] = "environments",
    name: Annotated[str | None, Argument(help="Show this one in detail.")] = None,
    kind: options.Kind = None,
    domain: Domain = None,
    modality: Modality = None,
    licensing: Licensing = None,
    status: Status = None,
    lifecycle: Lifecycle = None,
    profile: Profile = None,
    ready: Ready = False,
    index: Index = None,
    search_dir: options.SearchDirs = None,
    json: options.Json = False,
) -> None:
    """List the environments and benchmarks under the search roots."""
    workspace = options.workspace_of(search_dir)
    only = "benchmark" if what == "benchmarks" else kind
    if name is not None and what not in _COMPONENTS and index is None:
        return _inspect(workspace, name, only)
    entries = [entry for entry in _entries(workspace, what, index) if name in (None, entry.name)]
    entries = _filtered(entries, only, domain, modality, licensing, status, lifecycle, profile)
    return _show(_with_lacks(workspace, entries, what, index, ready), what)


def search(
    words: Annotated[list[str], Argument(metavar="[TYPE] QUERY", help="A TYPE of `gym list` limits the search.")],
    kind: options.Kind = None,
    domain: Domain = None,
    modality: Modality = None,
    licensing: Licensing = None,
    status: Status = None,
    lifecycle: Lifecycle = None,
    profile: Profile = None,
    ready: Ready = False,
    index: Index = None,
    search_dir: options.SearchDirs = None,
    json: options.Json = False,
) -> None:
    """Search names, domains and descriptions. The best match comes first."""
    from gym_core.manifest.catalog import ranked

    what = words.pop(0) if words[1:] and words[0] in _TYPES else ""
    if not (query := " ".join(words).strip()):
        raise typer.BadParameter("give a word to search for")
    only = what.removesuffix("s") if what in ("environments", "benchmarks") else kind
    workspace = options.workspace_of(search_dir)
    entries = _filtered(_entries(workspace, what, index), only, domain, modality, licensing, status, lifecycle, profile)
    _show(_with_lacks(workspace, ranked(entries, query[:200]), what, index, ready), what)


def _entries(workspace: "Workspace", what: str, index: str | None) -> "list[CatalogEntry]":
    from gym_adapters.workspace.catalog import components_in, entries_in
    from gym_adapters.workspace.content import with_certificates

    if index is not None:
        from gym_adapters.workspace.indexes import read_index

        if what in _COMPONENTS:
            raise typer.BadParameter("an index holds only environments and benchmarks")
        return read_index(index).catalog()
    if what in _COMPONENTS:
        return list(components_in(workspace, _COMPONENTS[what]))
    return with_certificates(workspace, entries_in(workspace))


def _filtered(entries: "list[CatalogEntry]", *values: str | None) -> "list[CatalogEntry]":
    from gym_core.manifest.catalog import filtered

    names = ("kind", "domain", "modality", "licensing", "status", "lifecycle", "integration_profile")
    kept, lacking = filtered(entries, {name: value for name, value in zip(names, values, strict=True) if value})
    if lacking:
        output.note(f"{lacking} entries are left out because they do not state a field that is filtered on.")
    return kept


def _with_lacks(
    workspace: "Workspace", entries: "list[CatalogEntry]", what: str, index: str | None, only_ready: bool
) -> "list[CatalogEntry]":
    if what in _COMPONENTS or index is not None:
        if only_ready:
            raise typer.BadParameter("--ready is for the environments and benchmarks under the search roots")
        return entries
    from gym_adapters.workspace.readiness import Readiness

    readiness = Readiness(workspace)
    entries = [entry._replace(lacks=readiness.lacks_of(entry)) for entry in entries]
    return [entry for entry in entries if not (only_ready and entry.lacks)]


def _readiness_text(entries: "Sequence[CatalogEntry]") -> str:
    from gym_core.manifest.lacks import needs_only_data

    lacking = [entry.lacks for entry in entries if entry.lacks]
    close = sum(map(needs_only_data, lacking))
    return (
        f"{len(entries) - len(lacking)} of {len(entries)} can run here. {close} more lack only data, or packages "
        "that a run installs. `gym list environments NAME` says what to do."
    )


def _show(entries: "Sequence[CatalogEntry]", what: str) -> None:
    from gym_core.manifest.lacks import kinds_in

    columns = list(_COMPONENT_COLUMNS if what in _COMPONENTS else _WORKLOAD_COLUMNS)
    if all(entry.lacks is None for entry in entries):
        columns = [name for name in columns if name != "lacks"]
    listed = [entry.listed() for entry in entries]
    rows = []
    for entry, each in zip(entries, listed, strict=True):
        shown = each | {"lacks": ",".join(kinds_in(entry.lacks or ())) or "nothing"}
        rows.append([" ".join(str(shown.get(name) or "").split()) for name in columns])
        if "errors" in each:
            rows[-1][-1] = each["errors"][0]
    rows.insert(0, [name.upper() for name in columns])
    widths = [min(max(len(row[at]) for row in rows), 44) for at in range(len(columns) - 1)]
    lines = ["  ".join([*map(str.ljust, row, widths), row[-1]]).rstrip() for row in rows]
    if sys.stdout.isatty():
        width = max(shutil.get_terminal_size().columns, sum(widths) + 30)
        lines = [line if len(line) <= width else line[: width - 1] + "…" for line in lines]
    document = [{name: each[name] for name in columns} for each in listed] if what in _COMPONENTS else listed
    output.result("\n".join(lines) if entries else "Nothing matches.", document)
    if sys.stdout.isatty() and any(entry.lacks for entry in entries):
        output.note(_readiness_text(entries))


def _inspect(workspace: "Workspace", name: str, kind: str | None) -> None:
    from gym_adapters.workspace.catalog import entry_named
    from gym_adapters.workspace.content import with_certificates
    from gym_adapters.workspace.readiness import Readiness
    from gym_core.manifest.faults import ManifestError

    [entry] = with_certificates(workspace, [entry_named(workspace, name, kind)])
    try:
        config = workspace.config(Path(entry.config_path)) if entry.config_path else None
    except ManifestError:
        config = None
    usage = f"gym eval run --{entry.kind} {shlex.quote(name)} --model-url URL --output results.jsonl"
    document: dict[str, Any] = entry.inspected(config) | {"usage_example": usage}
    lacks = Readiness(workspace).lacks_of(entry)
    document["lacks"] = [lack._asdict() for lack in lacks]
    fields = {key: document[key] for key in ("name", "type", "domain", "description")} | document["details"]
    rows = [(key.capitalize(), text) for key, text in fields.items()]
    rows += [(f"Lacks {lack.kind}", lack.detail) for lack in lacks] or [("Lacks", "nothing")]
    output.result(output.table([*rows, ("Run", usage)], 19), document)
