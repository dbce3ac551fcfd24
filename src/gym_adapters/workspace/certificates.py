"""`gym env certify`: every check that needs no model, and its evidence bound to the content digest."""

import platform
from collections.abc import Callable
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path

from gym_adapters.workspace.content import WorkloadFiles
from gym_adapters.workspace.onboarding import test_workload
from gym_adapters.workspace.validation import Validation
from gym_core.errors import InputError
from gym_core.manifest.faults import Fault, ManifestError, Place, raise_errors
from gym_core.manifest.provenance import Certificate, Evidence
from gym_core.strict_json import JsonObject

_RECORDED = "data/example_rollouts.jsonl"


def certify(validation: Validation, replay: Callable[[Path], JsonObject], *, timeout: float) -> WorkloadFiles:
    """A check that fails withdraws the certificate, even if no file has changed."""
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
