"""`gym env validate` and `gym env backfill`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

from gym_cli import options, output
from gym_core.errors import InputError

if TYPE_CHECKING:
    from gym_adapters.workspace.validation import Validation
    from gym_core.manifest.catalog import CatalogEntry


def validate(
    name: options.OptionalWorkload = None,
    manifest: Annotated[Path | None, Option(metavar="FILE", help="A manifest, or its folder.")] = None,
    every: Annotated[bool, Option("--all", help="Every manifest in the catalog under the search roots.")] = False,
    config: Annotated[Path | None, Option(metavar="FILE", help="A plain config, with no manifest.")] = None,
    kind: options.Kind = None,
    sync: Annotated[bool, Option("--sync", help="Copy the config's values into the manifest's mirrors.")] = False,
    strict: Annotated[bool, Option("--strict", help="Fail on warnings too.")] = False,
    baseline: Annotated[
        Path | None, Option(metavar="FILE", help="With --all: only the workloads listed here may lack a manifest.")
    ] = None,
    update_baseline: Annotated[bool, Option("--update-baseline", help="List those that lack one now.")] = False,
    search_dir: options.SearchDirs = None,
    json: options.Json = False,
) -> int:
    """Check a workload's manifest, config, code and data. Nothing is imported or started."""
    from gym_adapters.workspace.catalog import entries_in, manifest_named
    from gym_adapters.workspace.validation import validate_config, validate_manifest

    chosen = [each for each in (name is not None, manifest, every, config) if each]
    if not chosen:
        raise typer.BadParameter("say what to check: NAME, --manifest FILE, --config FILE or --all")
    if len(chosen) > 1 or (kind and (manifest or config)) or (sync and config):
        raise InputError(
            "Give one of NAME, --manifest, --config and --all. --kind goes with NAME or --all, --sync with a manifest."
        )
    if (baseline and not every) or (update_baseline and not baseline):
        raise typer.BadParameter("--baseline FILE goes with --all, and --update-baseline with both")
    workspace = options.workspace_of(search_dir)
    if every:
        entries = entries_in(workspace)
        new = _not_in_baseline(entries, kind, baseline, update_baseline) if baseline else []
        paths = [each.manifest_path for each in entries if kind in (None, each.kind)]
        validations = [validate_manifest(workspace, Path(path), sync=sync) for path in paths if path]
        return _report_all(validations + new, strict)
    if config:
        return _report(validate_config(workspace, config), strict)
    path = manifest / "manifest.yaml" if manifest and manifest.is_dir() else manifest
    return _report(validate_manifest(workspace, path or manifest_named(workspace, name or "", kind), sync=sync), strict)


def backfill(
    name: options.OptionalWorkload = None,
    every: Annotated[bool, Option("--all", help="Every workload that has no manifest.")] = False,
    kind: options.Kind = None,
    dry_run: Annotated[bool, Option("--dry-run", help="List the files, and write none.")] = False,
    search_dir: options.SearchDirs = None,
    json: options.Json = False,
) -> int:
    """Write a manifest for a workload that has only a config. No file is changed."""
    if (name is None) != every:
        raise typer.BadParameter("give either NAME or --all")

    from gym_adapters.workspace.catalog import entries_in, entry_named
    from gym_adapters.workspace.scaffolds import backfill

    workspace = options.workspace_of(search_dir)
    catalog = entries_in(workspace)
    legacy = [each for each in catalog if each.manifest_path is None and kind in (None, each.kind)]
    chosen = legacy if name is None else [entry_named(workspace, name, kind)]
    reports = list(backfill(workspace, chosen, catalog, dry_run=dry_run))
    done = [each for each in reports if not each["reason"]]
    for each in reports:
        if each["reason"]:
            output.note(f"error: {each['name']} got no manifest. {each['reason']}")
    lines = [f"{each['files'][-1]}: fill in {', '.join(each['placeholders'])}" for each in done]
    ending = f"{'Would write' if dry_run else 'Wrote'} {len(done)} of {len(reports)} manifests."
    output.result("\n".join([*lines, ending]), reports)
    return 0 if done == reports else 1


def validated(name: str, kind: str | None, search_dirs: list[Path] | None) -> "Validation":
    """With its warnings shown. Its errors are the caller's to raise."""
    from gym_adapters.workspace.catalog import manifest_named
    from gym_adapters.workspace.validation import validate_manifest

    workspace = options.workspace_of(search_dirs)
    validation = validate_manifest(workspace, manifest_named(workspace, name, kind))
    warn(validation)
    return validation


def _not_in_baseline(
    entries: "list[CatalogEntry]", kind: str | None, baseline: Path, update: bool
) -> "list[Validation]":
    from gym_adapters.storage.files import write_durably
    from gym_adapters.workspace.roots import Workspace, read_text
    from gym_adapters.workspace.validation import without_manifest
    from gym_core.manifest.backfill import against_baseline, baseline_of, is_baseline

    if update:
        if baseline.exists() and not is_baseline(read_text(baseline)):
            raise InputError(f"{baseline} holds something else than a baseline. Name another file.")
        write_durably(baseline, [baseline_of(entries).encode(errors="replace")])
        output.note(f"Wrote {baseline}.")
    elif not baseline.exists():
        raise InputError(f"There is no file {baseline}. Write it once with --update-baseline.")
    new, spare = against_baseline(entries, read_text(baseline))
    for line in spare:
        output.note(f"warning: {baseline}: {line!r:.200} has a manifest now, or is gone. Remove the line.")
    return [without_manifest(Workspace(), each) for each in new if kind in (None, each.kind)]


def warn(validation: "Validation") -> None:
    for fault in validation.warnings:
        output.note(f"warning: {fault}")


def _print_faults(validation: "Validation", strict: bool) -> dict[str, Any]:
    warn(validation)
    for fault in validation.errors:
        output.note(f"error: {fault}")
    return validation.report(strict=strict)


def _report(validation: "Validation", strict: bool) -> int:
    report = _print_faults(validation, strict)
    name = report["name"] or validation.path
    if not report["ok"]:
        counts = ", ".join(output.counted(len(report[f"{kind}s"]), kind) for kind in ("error", "warning"))
        failed = {"code": "invalid_manifest", "detail": "\n".join(report["errors"] or report["warnings"])}
        output.result(f"{name} is not valid: {counts}.", report | {"error": failed})
        return 1
    rows = []
    if inferred := report["inferred_profile"]:
        rows.append(("Profile", f"{report['declared_profile']} (inferred {inferred}: {report['profile_evidence']})"))
    for each in report["components"]:
        rows.append((each["role"].partition("_")[0].title(), f"{each['name']} ({each['implementation']})"))
    for each in report["datasets"]:
        count = "no" if each["rows"] is None else each["rows"]
        rows.append(("Dataset", f"{each['name']} ({each['type']}): {count} rows checked"))
    rows.append(("Synchronized", ", ".join(report["synchronized_fields"])))
    output.result(f"{output.table(rows)}\n{name} is valid.".lstrip(), report)
    return 0


def _report_all(validations: "list[Validation]", strict: bool) -> int:
    reports = [_print_faults(validation, strict) for validation in validations]
    failed = [str(each["name"] or each["manifest_path"] or each["config_path"]) for each in reports if not each["ok"]]
    text = f"{len(reports) - len(failed)} of {len(reports)} manifests are valid."
    if failed:
        text += f" Not: {', '.join(failed)}."
    output.result(text, reports)
    return 1 if failed else 0
