"""`gym env test` and `gym env publish`, for a workload or a resources server."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from gym_adapters.rows import read_rows
from gym_adapters.workspace.catalog import entries_in
from gym_adapters.workspace.content import with_certificates
from gym_adapters.workspace.fixtures import FixtureOptions, test_verifier
from gym_adapters.workspace.roots import Workspace, file_error, filled_in, read_text, real
from gym_adapters.workspace.validation import Validation
from gym_core.manifest.config import blocks_in
from gym_core.manifest.faults import Fault, Place, raise_errors
from gym_core.manifest.fixture import Contract
from gym_core.manifest.scaffold import is_example_row, placeholders_in
from gym_core.manifest.templates import PLACEHOLDER_MARK
from gym_core.manifest.terms import RESOURCES
from gym_core.rollout.task import PARAMS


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
