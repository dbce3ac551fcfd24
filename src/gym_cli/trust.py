"""`gym env lock`, `release`, `certify` and `index`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from gym_cli import options, output
from gym_cli.replay import ReplayOptions
from gym_cli.validate import validated
from gym_core.errors import InputError, MismatchError

if TYPE_CHECKING:
    from gym_adapters.workspace.content import WorkloadFiles

Check = Annotated[bool, Option("--check", help="Write nothing, and fail unless the record matches the files.")]


def lock(
    name: options.Workload,
    check: Check = False,
    kind: options.Kind = None,
    search_dir: options.SearchDirs = None,
    json: options.Json = False,
) -> None:
    """Pin a workload's components, code, config, prompts and data. A run then refuses any difference."""

    files = _files_of(name, kind, search_dir, validate=not check)
    found = files.differences_from_lock(files.composition)
    if check and (found or files.recorded.lock is None):
        cause = f"differs from its lock: {'; '.join(found)}" if found else "has no lock"
        raise MismatchError(f"{name} {cause}. If the files are as you want them, run `gym env lock {name}`.")
    if not check:
        files.lock()
    assert files.recorded.lock
    counts = ", ".join(f"{len(each)} {part}" for part, each in files.content.items())
    text = f"{name} {'matches its lock' if check else 'is locked'}: content {files.digest[:12]} ({counts} files)."
    lines = [*(f"Pinned anew: {each}." for each in found), text]
    output.result("\n".join(lines), {"name": name, "changes": found, **files.recorded.lock.model_dump()})


def release(
    name: options.Workload,
    owner: Annotated[
        list[str] | None, Option(metavar="@USER", help="For CODEOWNERS, if not the authors. Repeat it for several.")
    ] = None,
    commit: Annotated[bool, Option("--commit", help="Commit its files on a new local branch.")] = False,
    check: Check = False,
    kind: options.Kind = None,
    search_dir: options.SearchDirs = None,
    json: options.Json = False,
) -> None:
    """Record that this version means exactly these files. Nothing is pushed."""
    from gym_adapters.workspace import releases
    from gym_core.manifest.provenance import ReleasedVersion

    if check and (commit or owner):
        raise InputError("--check writes nothing. Leave out --commit and --owner.")
    files = _files_of(name, kind, search_dir, validate=not check)
    released = ReleasedVersion(name=files.manifest.name, version=files.manifest.version, digest=files.digest)
    title = f"{released.name} {released.version}"
    if check:
        if not files.recorded.has_released(released):
            raise MismatchError(f"{title} has not been released. Run `gym env release {name}`.")
        return output.result(f"{title} has the content that was released.", released.model_dump())
    report = releases.release(files, released, owner or [], commit=commit)
    if not report["owners"]:
        output.note("warning: CODEOWNERS is unchanged, since no author is a handle or an address. Give --owner @USER.")
    rows = [
        ("Released", title if report["is_new"] else f"{title} (as before)"),
        ("Content", released.digest),
        ("Owners", report["owners"] and f"{' '.join(report['owners'])}, in {report['codeowners_path']}"),
        ("Branch", report["branch"] and f"{report['branch']}, committed and not pushed"),
    ]
    return output.result(output.table(rows), report)


def certify(
    name: options.Workload,
    kind: options.Kind = None,
    judge: options.Judges = None,
    seed: options.RecordedSeed = 0,
    timeout: options.Timeout = 120,
    search_dir: options.SearchDirs = None,
    json: options.Json = False,
) -> None:
    """Run validation, the fixture, the sentinel and replay, and bind the evidence to the files."""
    from gym_adapters.workspace import onboarding

    replay = ReplayOptions(name, kind, search_dir, judge, seed, timeout)
    files = onboarding.certify(validated(name, kind, search_dir), replay.compared_with, timeout=timeout)
    certificate = files.recorded.certificate
    assert certificate
    _warn_of_unpinned(files)
    lines = output.table(((each.verdict, f"{check}: {each.detail}") for check, each in certificate.checks.items()), 9)
    ending = (
        f"{name} is validated while its content is {certificate.digest[:12]}. That shows that its own checks pass, "
        "and not that its rewards are right or that its code is safe."
    )
    output.result(f"{lines}\n{ending}", {"name": name, "status": "validated", **certificate.model_dump()})


def index(
    folder: Annotated[Path, Option("--output", "-o", metavar="DIR", help="Gets index.json and index.html.")],
    title: Annotated[str, Option(metavar="TEXT", help="Of the page.")] = "Environments",
    search_dir: options.SearchDirs = None,
    json: options.Json = False,
) -> None:
    """Write the catalog as JSON and as a searchable page, for any web host."""
    from gym_adapters.workspace.indexes import index_of, write_index

    built = index_of(options.workspace_of(search_dir))
    write_index(built, folder, title)
    count = len(built.entries)
    text = f"Wrote {output.counted(count, 'workload')} to {folder / 'index.html'}."
    output.result(text, {"path": str(folder), "entries": count})


def _files_of(name: str, kind: str | None, search_dirs: list[Path] | None, *, validate: bool) -> "WorkloadFiles":
    from gym_adapters.workspace.catalog import manifest_named
    from gym_adapters.workspace.content import WorkloadFiles
    from gym_core.manifest.faults import raise_errors

    if validate:
        raise_errors(validated(name, kind, search_dirs).faults)
    workspace = options.workspace_of(search_dirs)
    files = WorkloadFiles(workspace, manifest_named(workspace, name, kind))
    _warn_of_unpinned(files)
    return files


def _warn_of_unpinned(files: "WorkloadFiles") -> None:
    for name in files.unpinned:
        output.note(f"warning: {name} is not there, so it will count as a change when it comes. Prepare it first.")
