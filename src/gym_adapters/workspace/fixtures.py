"""`gym env test`: a resources server's fixture, run in a child process."""

import ast
import json
import os
import signal
import subprocess
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from gym_adapters.workspace.cases import Observe, run_cases
from gym_adapters.workspace.dependencies import python_for, server_folder
from gym_adapters.workspace.roots import Workspace
from gym_core.manifest import source
from gym_core.manifest.faults import Fault, ManifestError, Place
from gym_core.manifest.fixture import Case, Contract


def test_verifier(
    workspace: Workspace,
    entrypoint: Path,
    settings: dict[str, Any],
    contract: Contract | None,
    *,
    update: bool,
    timeout: float,
) -> dict[str, Any]:
    """The `fixture_path` and the `cases` of a report."""
    module = workspace.source(entrypoint)
    if isinstance(module, ast.Module) and source.FIXTURE not in ast.dump(module):
        said = f"It exports no {source.FIXTURE}, so there is nothing to test. Add one, as `gym env init` writes it."
        raise ManifestError([Fault(Place(str(entrypoint)), said)])
    with _observing(entrypoint, settings, timeout) as (cases, observe):
        return {"fixture_path": str(cases), "cases": run_cases(cases, contract, observe, update=update)}


@contextmanager
def _observing(entrypoint: Path, settings: dict[str, Any], timeout: float) -> Iterator[tuple[Path, Observe]]:
    folder = server_folder(entrypoint)
    command: list[str | Path] = [
        python_for(folder),
        "-B",
        Path(__file__).with_name("observer.py"),
        folder.parents[1],
        entrypoint,
    ]
    child = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, start_new_session=True)

    def kill() -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(child.pid, signal.SIGKILL)  # A grader's own children would keep the pipe open.

    def ask(case: Case | None) -> dict[str, Any]:
        assert child.stdin and child.stdout
        watchdog = threading.Timer(timeout, kill)
        watchdog.daemon = True
        watchdog.start()
        with suppress(BrokenPipeError):
            child.stdin.write(json.dumps(case.model_dump() if case else settings, default=str) + "\n")
            child.stdin.flush()
        line = child.stdout.readline()
        watchdog.cancel()
        during = f"the case {case.name!r}" if case else "its import"
        ended = f"It crashed, or took over {timeout:g} s (--timeout), during {during}. Mend the verifier."
        answer: dict[str, Any] = json.loads(line) if line else {"fatal": ended}
        if "fatal" in answer:
            raise ManifestError([Fault(Place(str(entrypoint), answer.get("line")), answer["fatal"])])
        return answer

    try:
        yield Path(ask(None)["cases"]), lambda case: ask(case)["observed"]
    finally:
        kill()
        with suppress(OSError), child:
            pass
