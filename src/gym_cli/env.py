"""`gym env`: validate, test, publish and schema. `init` and `start` have modules of their own."""

import json as json_module
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from gym_cli import init, options, output, start

if TYPE_CHECKING:
    from gym_adapters.workspace.roots import Workspace
    from gym_adapters.workspace.validation import Validation

app = typer.Typer(
    help="From nothing to a catalogued environment: init, validate, test, publish.",
    epilog=options.PROFILES,
    rich_markup_mode=None,
)
app.command(epilog=options.PROFILES)(init.init)

Name = Annotated[str | None, Argument(help="A name that `gym list` shows.")]
Timeout = Annotated[float, Option(min=0.001, metavar="SECONDS", help="For each case.")]


@app.command(epilog=options.PROFILES)
def validate(
    name: Name = None,
    manifest: Annotated[Path | None, Option(metavar="FILE", help="A manifest, or its folder.")] = None,
    every: Annotated[bool, Option("--all", help="Every manifest in the catalog under the search roots.")] = False,
    config: Annotated[Path | None, Option(metavar="FILE", help="A plain config, with no manifest.")] = None,
    kind: options.Kind = None,
    sync: Annotated[bool, Option("--sync", help="Copy the config's values into the manifest's mirrors.")] = False,
    strict: Annotated[bool, Option("--strict", help="Fail on warnings too.")] = False,
    search_dir: options.SearchDirs = None,
    json: options.Json = False,
) -> int:
    """Check a workload's manifest, config, code and data. Nothing is imported or started."""
    from gym_adapters.workspace.catalog import entries_in
    from gym_adapters.workspace.roots import Workspace
    from gym_adapters.workspace.validation import validate_config, validate_manifest
    from gym_core.errors import InputError

    if not (chosen := [each for each in (name is not None, manifest, every, config) if each]):
        raise typer.BadParameter("say what to check: NAME, --manifest FILE, --config FILE or --all")
    if chosen[1:] or (kind and (manifest or config)) or (sync and config):
        raise InputError(
            "Give one of NAME, --manifest, --config and --all. --kind goes with NAME or --all, --sync with a manifest."
        )
    workspace = Workspace(search_dir or ())
    if every:
        paths = [each.manifest_path for each in entries_in(workspace) if kind in (None, each.kind)]
        return _report_all([validate_manifest(workspace, Path(path), sync=sync) for path in paths if path], strict)
    if config:
        return _report(validate_config(workspace, config), strict)
    path = manifest / "manifest.yaml" if manifest and manifest.is_dir() else manifest
    return _report(validate_manifest(workspace, path or _manifest_of(workspace, name or "", kind), sync=sync), strict)


@app.command()
def test(
    name: Name = None,
    resources_server: Annotated[str | None, Option(metavar="NAME", help="A server alone, with no manifest.")] = None,
    kind: options.Kind = None,
    update_expected: Annotated[
        bool, Option("--update-expected", help="Write the observed rewards into the cases.")
    ] = False,
    timeout: Timeout = 120,
    search_dir: options.SearchDirs = None,
    json: options.Json = False,
) -> None:
    """Validate, and run the verifier on its cases, with the server's own dependencies."""
    if (name is None) == (resources_server is None):
        raise typer.BadParameter("give either NAME or --resources-server")

    from gym_adapters.workspace import onboarding
    from gym_adapters.workspace.roots import Workspace
    from gym_adapters.workspace.validation import validate_manifest

    workspace = Workspace(search_dir or ())
    if name is None:
        report = onboarding.test_server(workspace, resources_server or "", update=update_expected, timeout=timeout)
    else:
        validation = validate_manifest(workspace, _manifest_of(workspace, name, kind))
        _warn(validation)
        report = onboarding.test_workload(validation, update=update_expected, timeout=timeout)
    lines = [
        *map(_case_line, report["cases"]),
        f"The verifier of {report['name']} passes its {len(report['cases'])} cases.",
    ]
    output.result("\n".join(lines), report)


@app.command()
def publish(
    name: Annotated[str, Argument(help="A name that `gym list` shows.")],
    kind: options.Kind = None,
    timeout: Timeout = 120,
    search_dir: options.SearchDirs = None,
    json: options.Json = False,
) -> None:
    """Validate, test, refuse placeholders, and confirm that the catalog finds it. Nothing is written or sent."""
    from gym_adapters.workspace import onboarding
    from gym_adapters.workspace.roots import Workspace
    from gym_adapters.workspace.validation import validate_manifest

    workspace = Workspace(search_dir or ())
    validation = validate_manifest(workspace, _manifest_of(workspace, name, kind))
    try:
        report = onboarding.publish(workspace, validation, timeout=timeout)
    finally:
        _warn(validation)
    status = f" as {report['status']}" if report["status"] else ""
    output.result(f"{name} {report['version']} is in the catalog{status}. Commit its files to share it.", report)


app.command()(start.install)
app.command()(start.start)


@app.command()
def schema(json: options.Json = False) -> None:
    """Print the JSON Schema of manifest.yaml, for editors."""
    from gym_core.manifest.model import json_schema

    output.result(json_module.dumps(document := json_schema(), indent=1), document)


def _manifest_of(workspace: "Workspace", name: str, kind: str | None) -> Path:
    from gym_adapters.workspace.catalog import entry_named
    from gym_core.errors import InputError

    if name.endswith((".yaml", ".yml")) and Path(name).exists():
        raise InputError(f"{name} is a file, not a name. Check it with `gym env validate --manifest` or `--config`.")
    entry = entry_named(workspace, name.rstrip("/"), kind)
    if entry.manifest_path is None:
        raise InputError(
            f"{name} has no manifest.yaml. Add one, or check its parts with `gym env validate --config "
            f"{entry.config_path}` and `gym env test --resources-server`."
        )
    return Path(entry.manifest_path)


def _warn(validation: "Validation") -> None:
    for fault in validation.warnings:
        output.note(f"warning: {fault}")


def _noted(validation: "Validation", strict: bool) -> dict[str, Any]:
    _warn(validation)
    for fault in validation.errors:
        output.note(f"error: {fault}")
    return validation.report(strict=strict)


def _report(validation: "Validation", strict: bool) -> int:
    report = _noted(validation, strict)
    name, counts = (
        report["name"] or validation.path,
        ", ".join(
            f"{len(report[kind + 's'])} {kind}{'s' * (len(report[kind + 's']) != 1)}" for kind in ("error", "warning")
        ),
    )
    if not report["ok"]:
        failed = {"code": "invalid_manifest", "detail": "\n".join(report["errors"] or report["warnings"])}
        output.result(f"{name} is not valid: {counts}.", report | {"error": failed})
        return 1
    rows = [
        (
            "Profile",
            report["inferred_profile"]
            and f"{report['declared_profile']} (inferred {report['inferred_profile']}: {report['profile_evidence']})",
        ),
        *(
            (each["role"].partition("_")[0].title(), f"{each['name']} ({each['implementation']})")
            for each in report["components"]
        ),
        *(
            (
                "Dataset",
                f"{each['name']} ({each['type']}): {'no' if each['rows'] is None else each['rows']} rows checked",
            )
            for each in report["datasets"]
        ),
        ("Synchronized", ", ".join(report["synchronized_fields"])),
    ]
    output.result(f"{output.table(rows)}\n{name} is valid.".lstrip(), report)
    return 0


def _report_all(validations: "list[Validation]", strict: bool) -> int:
    reports = [_noted(validation, strict) for validation in validations]
    failed = [str(report["name"] or report["manifest_path"]) for report in reports if not report["ok"]]
    said = f"{len(reports) - len(failed)} of {len(reports)} manifests are valid." + (
        f" Not: {', '.join(failed)}." if failed else ""
    )
    output.result(said, reports)
    return 1 if failed else 0


def _case_line(case: dict[str, Any]) -> str:
    found = ", ".join(map(str, case["observed_rewards"])) or ("refused" if case["kind"] == "malformed" else "skipped")
    updated = f" (updated from {case['updated_from']})" if "updated_from" in case else ""
    return f"{case['kind']:<16}{case['name']}: {found}{updated}"
