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
_WORKLOAD_COLUMNS = ("name", "kind", "status", "domain", "description")

Domain = Annotated[str | None, Option(metavar="D", help="Such as math or games.")]
Modality = Annotated[str | None, Option(metavar="M", help="Such as text.")]
Licensing = Annotated[str | None, Option(metavar="L", help="Such as Apache-2.0.")]
Status = Annotated[
    Literal["validated", "experimental", "no-manifest", "broken"] | None, Option(help="Of its manifest.")
]
Lifecycle = Annotated[Literal["active", "deprecated"] | None, Option(help="As its manifest says.")]
Index = Annotated[str | None, Option(metavar="URL|DIR", help="Read what `gym env index` wrote, not the search roots.")]
Profile = Annotated[options.ProfileName | None, Option(metavar="P", help="Its integration profile.")]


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
    return _show(_filtered(entries, only, domain, modality, licensing, status, lifecycle, profile), what)


def search(
    words: Annotated[list[str], Argument(metavar="[TYPE] QUERY", help="A TYPE of `gym list` limits the search.")],
    kind: options.Kind = None,
    domain: Domain = None,
    modality: Modality = None,
    licensing: Licensing = None,
    status: Status = None,
    lifecycle: Lifecycle = None,
    profile: Profile = None,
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
    entries = _entries(options.workspace_of(search_dir), what, index)
    _show(ranked(_filtered(entries, only, domain, modality, licensing, status, lifecycle, profile), query[:200]), what)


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


def _show(entries: "Sequence[CatalogEntry]", what: str) -> None:
    columns = _COMPONENT_COLUMNS if what in _COMPONENTS else _WORKLOAD_COLUMNS
    listed = [entry.listed() for entry in entries]
    rows = [[" ".join(str(each.get(name) or "").split()) for name in columns] for each in listed]
    for row, each in zip(rows, listed, strict=True):
        if "errors" in each:
            row[-1] = each["errors"][0]
    rows.insert(0, [name.upper() for name in columns])
    widths = [min(max(len(row[at]) for row in rows), 44) for at in range(len(columns) - 1)]
    lines = ["  ".join([*map(str.ljust, row, widths), row[-1]]).rstrip() for row in rows]
    if sys.stdout.isatty():
        width = max(shutil.get_terminal_size().columns, sum(widths) + 30)
        lines = [line if len(line) <= width else line[: width - 1] + "…" for line in lines]
    document = [{name: each[name] for name in columns} for each in listed] if what in _COMPONENTS else listed
    output.result("\n".join(lines) if entries else "Nothing matches.", document)


def _inspect(workspace: "Workspace", name: str, kind: str | None) -> None:
    from gym_adapters.workspace.catalog import entry_named
    from gym_adapters.workspace.content import with_certificates
    from gym_core.manifest.faults import ManifestError

    [entry] = with_certificates(workspace, [entry_named(workspace, name, kind)])
    try:
        config = workspace.config(Path(entry.config_path)) if entry.config_path else None
    except ManifestError:
        config = None
    usage = f"gym eval run --{entry.kind} {shlex.quote(name)} --model-url URL --output results.jsonl"
    document: dict[str, Any] = entry.inspected(config) | {"usage_example": usage}
    rows = {key: document[key] for key in ("name", "type", "domain", "description")}
    rows |= document["details"] | {"run": usage}
    output.result(output.table(((key.capitalize(), text) for key, text in rows.items()), 19), document)
