"""`gym env test`: a resources server's fixture, run in a child process.

The child is observer.py, in the server's own Python. It is asked one JSON line at a time and only reports what it sees.
The cases are judged here, so a verifier that crashes or hangs fails with a message.
"""

import ast
import json
import os
import signal
import subprocess
import threading
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from gym_adapters.workspace.cases import read_cases, run_cases
from gym_adapters.workspace.dependencies import python_for, server_folder
from gym_adapters.workspace.roots import Workspace, file_error
from gym_core.manifest import source
from gym_core.manifest.faults import Fault, Place, raise_errors
from gym_core.manifest.fixture import Case, Contract
from gym_core.rollout.recording import Recording
from gym_core.rollout.sentinel import Act, Claims, Seen, Sentinel
from gym_core.strict_json import JsonObject

_OBSERVER = Path(__file__).with_name("observer.py")


class FixtureOptions(NamedTuple):
    timeout: float
    update: bool = False
    has_no_state: bool = False
    is_stochastic: bool = False
    rows: Sequence[JsonObject] = ()
    """Some of its workload's tasks."""


def test_verifier(
    workspace: Workspace, entrypoint: Path, settings: JsonObject, contract: Contract | None, options: FixtureOptions
) -> dict[str, Any]:
    """The `fixture_path`, the `cases` and the `sentinel` of a report."""
    module = workspace.source(entrypoint)
    if isinstance(module, ast.Module) and source.FIXTURE not in ast.dump(module):
        message = f"It exports no {source.FIXTURE}, so there is nothing to test. Add one, as `gym env init` writes it."
        raise file_error(entrypoint, message)
    with _observing(entrypoint, settings) as ask:
        about = ask(None, "its import", options.timeout)

        def observe(case: Case) -> Any:
            return ask(case.model_dump(), f"the case {case.name!r}", options.timeout)["observed"]

        path = Path(about["cases"])
        cases = run_cases(path, contract, observe, update=options.update)
    if about["claims"]:
        claims = Claims(*about["claims"])._replace(
            has_no_state=options.has_no_state, is_stochastic=options.is_stochastic
        )
        sentinel = _sentinel(entrypoint, settings, path, claims, options)
    else:
        sentinel = {"verdict": "skipped", "detail": "a NeMo Gym fixture has no steps to interrupt"}
    return {"fixture_path": str(path), "cases": cases, "sentinel": sentinel}


def _sentinel(
    entrypoint: Path, settings: JsonObject, path: Path, claims: Claims, options: FixtureOptions
) -> JsonObject:
    nonce = uuid.uuid4().hex  # A service that honours idempotency keys must not know these from an earlier test.

    def run(recordings: Sequence[Recording], acts: Sequence[Act], watch: bool) -> list[Seen]:
        with _observing(entrypoint, settings) as ask:
            ask(None, "its import", options.timeout)
            named = [act._replace(session=f"{nonce}/{act.session}") for act in acts]
            steps = {"recordings": recordings, "acts": named, "watch": watch}
            seconds = options.timeout * len({act.session for act in acts})
            return [Seen(*each) for each in ask(steps, "the sentinel's plays", seconds)["seen"]]

    cases = [(line, case) for line, case in read_cases(path)[0].items() if case.kind != "malformed"]
    sentinel = Sentinel([case.recording() for _, case in cases], options.rows, claims, run)
    raise_errors(
        Fault(Place(str(path), cases[each.case][0]), str(each), repr(cases[each.case][1].name))
        for each in sentinel.findings()
    )
    return sentinel.evidence()


@contextmanager
def _observing(entrypoint: Path, settings: JsonObject) -> Iterator[Callable[[JsonObject | None, str, float], Any]]:
    """Yields a function of a question, what that is about, and its seconds. The first question is None."""
    folder = server_folder(entrypoint)
    command: list[str | Path] = [python_for(folder), "-B", _OBSERVER, folder.parents[1], entrypoint]
    child = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, start_new_session=True)

    def kill() -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(child.pid, signal.SIGKILL)  # A grader's own children would keep the pipe open.

    def ask(question: JsonObject | None, during: str, timeout: float) -> JsonObject:
        assert child.stdin and child.stdout
        watchdog = threading.Timer(timeout, kill)
        watchdog.daemon = True
        watchdog.start()
        with suppress(BrokenPipeError):
            child.stdin.write(json.dumps(question or settings, default=str) + "\n")
            child.stdin.flush()
        line = child.stdout.readline()
        watchdog.cancel()
        ended = f"It crashed, or took over {timeout:g} s (--timeout), during {during}. Mend the verifier."
        answer: dict[str, Any] = json.loads(line) if line else {"fatal": ended}
        if "fatal" in answer:
            raise file_error(entrypoint, answer["fatal"], answer.get("line"))
        return answer

    try:
        yield ask
    finally:
        kill()
        with suppress(OSError), child:
            pass
