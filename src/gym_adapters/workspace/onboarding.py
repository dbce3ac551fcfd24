"""`gym env test`, `publish` and `certify`: the checks that need no model."""

import platform
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from importlib import metadata
from itertools import islice
from pathlib import Path
from typing import Any

from gym_adapters.rows import read_rows
from gym_adapters.workspace.catalog import entries_in
from gym_adapters.workspace.content import WorkloadFiles, with_certificates
from gym_adapters.workspace.fixtures import FixtureOptions, test_verifier
from gym_adapters.workspace.roots import Workspace, file_error, filled_in, read_text, real
from gym_adapters.workspace.validation import Validation
from gym_core.errors import InputError
from gym_core.manifest.config import blocks_in
from gym_core.manifest.faults import Fault, ManifestError, Place, raise_errors
from gym_core.manifest.fixture import Contract
from gym_core.manifest.provenance import Certificate, Evidence
from gym_core.manifest.scaffold import is_example_row, placeholders_in
from gym_core.manifest.templates import PLACEHOLDER_MARK
from gym_core.manifest.terms import RESOURCES
from gym_core.rollout.task import PARAMS
from gym_core.strict_json import JsonObject

_RECORDED = "data/example_rollouts.jsonl"


def test_workload(validation: Validation, *, update: bool = False, timeout: float) -> dict[str, Any]:
    raise_errors(validation.faults)
    assert validation.reading and validation.reading.manifest and validation.composition
    manifest = validation.reading.manifest
    if (server := validation.composition.resources) is None:
        message = "It has no resources server, so there is no verifier to test. Give its agent one."
        raise file_error(validation.path, message)
    entrypoint = validation.workspace.entrypoint_of(server)
    settings = filled_in(validation.composition.config.tree, server.path)
    contract = Contract.of(manifest.reward.range, manifest.reward.higher_is_better, manifest.determinism == "seeded")
    has_no_state, is_stochastic = manifest.state == "none", manifest.determinism == "stochastic"
    options = FixtureOptions(timeout, update, has_no_state, is_stochastic, _first_tasks(validation))
    tested = test_verifier(validation.workspace, entrypoint, settings, contract, options)
    named = {"name": manifest.name, "kind": manifest.kind, "resources_server": server.implementation}
    return named | {"manifest_path": str(validation.path), **tested}


def test_server(workspace: Workspace, name: str, *, update: bool, timeout: float) -> dict[str, Any]:
    folder = workspace.resources_server(name)
    config = folder / "configs" / f"{name}.yaml"
    settings: dict[str, Any] = {}
    if config.exists():
        tree = workspace.config(config)
        settings = next((filled_in(tree, each.path) for each in blocks_in(tree) if each.type == RESOURCES), {})
    entrypoint = folder / str(settings.get("entrypoint") or "app.py")
    tested = test_verifier(workspace, entrypoint, settings, None, FixtureOptions(timeout, update))
    return {"name": name, "kind": None, "resources_server": name, "manifest_path": None, **tested}


def publish(workspace: Workspace, validation: Validation, *, timeout: float) -> dict[str, Any]:
    """It only checks: a workload is in the catalog by lying under a search root."""
    tested: dict[str, Any] = {}
    with validation.collecting_faults():
        tested = test_workload(validation, timeout=timeout)
    if validation.reading and validation.reading.manifest:
        validation.faults += placeholders_in(validation.reading.manifest, validation.reading.document)
    if tested:
        validation.faults += _left_from_init(validation)
    raise_errors(validation.faults)
    assert validation.reading and validation.reading.manifest
    manifest = validation.reading.manifest
    found = [entry for entry in entries_in(workspace, manifest.name) if entry.kind == manifest.kind]
    if [real(Path(entry.manifest_path or "")) for entry in found] != [real(validation.path)]:
        first = found and (found[0].manifest_path or found[0].config_path)
        cause = f"{first} has its name first" if found else "no search root has it"
        message = f"The catalog does not lead here: {cause}. Give it a name of its own in {manifest.kind}s/."
        raise file_error(validation.path, message)
    status = with_certificates(workspace, found)[0].status
    named = {"name": manifest.name, "version": manifest.version, "kind": manifest.kind, "status": status}
    return named | {"manifest_path": str(validation.path), "verifier_cases": len(tested["cases"])}


def certify(validation: Validation, replay: Callable[[Path], JsonObject], *, timeout: float) -> WorkloadFiles:
    """Binds the evidence to the content. A check that fails withdraws the certificate, even if no file has changed."""
    files = WorkloadFiles(validation.workspace, validation.path)
    files.check_writable()
    digest = files.digest
    try:
        tested = test_workload(validation, timeout=timeout)
        rows = [each["rows"] for each in validation.datasets]
        unread = f"; {rows.count(None)} datasets were not there" if None in rows else ""
        checks = {
            "validation": Evidence(verdict="passed", detail=f"{sum(filter(None, rows))} rows{unread}"),
            "fixture": Evidence(verdict="passed", detail=f"{len(tested['cases'])} cases"),
            "sentinel": Evidence(**tested["sentinel"]),
            "replay": _replayed(files, replay),
        }
    except ManifestError:
        if files.recorded.certificate:
            files.record(certificate=None)
        raise
    if WorkloadFiles(validation.workspace, validation.path).digest != digest:
        raise InputError(f"The files of {files.manifest.name} changed during its checks. Have it write elsewhere.")
    versions = {"gym_core": metadata.version("gym-core"), "python": platform.python_version()}
    files.record(certificate=Certificate(digest=digest, issued=f"{datetime.now(UTC):%F}", checks=checks, **versions))
    return files


def _replayed(files: WorkloadFiles, replay: Callable[[Path], JsonObject]) -> Evidence:
    """A server's own recordings are of this workload only if it has the server's tasks."""
    tasks = [files.workspace.find(each.jsonl_fpath) for each in files.composition.owner.datasets]
    own = [each for each in files.folders if each == files.folder or any(path.is_relative_to(each) for path in tasks)]
    if not (path := next(filter(Path.is_file, (each / _RECORDED for each in own)), None)):
        return Evidence(verdict="skipped", detail=f"it has no {_RECORDED}")
    report = replay(path)
    has_failed = not all(each["changes"] for each in report["different"])
    if report["different"] and files.manifest.determinism == "stochastic" and not has_failed:
        counts = f"{len(report['different'])} of {report['rollouts']}"
        return Evidence(verdict="skipped", detail=f"it is stochastic, and {counts} rollouts differ")
    raise_errors(
        Fault(Place(str(path), each["line"]), f"{each['summary']}. Mend the environment, or record the rollouts again.")
        for each in report["different"]
    )
    return Evidence(verdict="passed", detail=f"{report['rollouts']} rollouts gave their observations and rewards again")


def _first_tasks(validation: Validation) -> list[dict[str, Any]]:
    """A benchmark's rows have no prompt yet, and a seed needs none."""
    paths = [Path(each["path"]) for each in validation.datasets if each["rows"]]
    return [{PARAMS: {"input": ""}} | row for path in paths[:1] for _, row in islice(read_rows(path), 2)]


def _left_from_init(validation: Validation) -> Iterator[Fault]:
    assert validation.composition and validation.composition.resources
    entrypoint = validation.workspace.entrypoint_of(validation.composition.resources)
    is_example_scorer = PLACEHOLDER_MARK in read_text(entrypoint)
    for dataset in validation.datasets:
        if dataset["rows"] and all(is_example_row(row) for _, row in read_rows(Path(dataset["path"]))):
            scorer = f", and {entrypoint} its example verifier" if is_example_scorer else ""
            message = f"It holds only the placeholder task of `gym env init`{scorer}. Put your own tasks in."
            yield Fault(Place(dataset["path"], 1), message, is_warning=not is_example_scorer)
