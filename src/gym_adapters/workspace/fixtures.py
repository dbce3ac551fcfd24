"""A resources server's fixture: reading its cases, judging the verifier by them, and updating their rewards.

`gym env test` runs the verifier in a child, which is observer.py in the server's own Python. It is asked one JSON line
at a time and only reports what it sees. The cases are judged here, so a verifier that crashes or hangs fails with a
message.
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

from pydantic import ValidationError

from gym_adapters.rows import BadLine, read_rows
from gym_adapters.storage.files import replacing
from gym_adapters.workspace.dependencies import python_for, server_folder
from gym_adapters.workspace.roots import BUNDLED, Workspace, file_error, real
from gym_core.errors import InputError
from gym_core.manifest import source
from gym_core.manifest.documents import located
from gym_core.manifest.faults import Fault, Place, raise_errors
from gym_core.manifest.fixture import Case, Contract
from gym_core.manifest.reading import explained
from gym_core.rollout.recording import Recording
from gym_core.rollout.sentinel import Act, Claims, Seen, Sentinel
from gym_core.strict_json import JsonObject

_OBSERVER = Path(__file__).with_name("observer.py")


Observe = Callable[[Case], float | str]
"""Runs a fresh verifier on a case. It returns the reward, or the text of the error."""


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
        mode, verify_replays = about["claims"]
        claims = Claims(mode, verify_replays, options.has_no_state, options.is_stochastic)
        sentinel = _sentinel(entrypoint, settings, path, claims, options)
    else:
        sentinel = {"verdict": "skipped", "detail": "a NeMo Gym fixture has no steps to interrupt"}
    return {"fixture_path": str(path), "cases": cases, "sentinel": sentinel}


def run_cases(path: Path, contract: Contract | None, observe: Observe, *, update: bool = False) -> list[dict[str, Any]]:
    """What each case gave. A `ManifestError` lists every case that failed."""
    if update and (path.is_symlink() or real(path).is_relative_to(BUNDLED)):
        raise InputError(f"{path} is a symbolic link or a part of gym-core, so it is not rewritten. Update a copy.")
    cases, rows = _read_cases(path)
    contract = contract or Contract.implied_by(list(cases.values()))
    faults = list(contract.missing_cases(list(cases.values()), str(path)))
    results, changed = [], {}
    for line, case in cases.items():
        observed = [observe(case) for _ in range(contract.runs_of(case))]
        rewards = [each for each in observed if not isinstance(each, str)]
        result: dict[str, Any] = {"name": case.name, "kind": case.kind, "observed_rewards": rewards}
        if message := contract.fault_in(case, observed, updating=update):
            faults.append(Fault(Place(str(path), line), message, repr(case.name)))
        elif rewards and case.expected_reward is not None and abs(rewards[0] - case.expected_reward) > case.tolerance:
            changed[line] = rows[line] | {"expected_reward": rewards[0]}
            result["updated_from"] = case.expected_reward
        results.append(result)
    raise_errors(faults)
    if changed:
        with replacing(path) as file:
            os.fchmod(file.fileno(), path.stat().st_mode)
            file.writelines(json.dumps(row, sort_keys=True).encode() + b"\n" for row in (rows | changed).values())
    return results


def _read_cases(path: Path) -> tuple[dict[int, Case], dict[int, Any]]:
    rows = dict(read_rows(path, keep_going=True))
    cases, faults = {}, []
    for line, row in rows.items():
        place = Place(str(path), line)
        if not isinstance(row, dict):
            faults.append(Fault(place, row.cause if isinstance(row, BadLine) else "A case must be a JSON object."))
            continue
        try:
            cases[line] = Case.model_validate(row)
        except ValidationError as error:
            faults += explained(error, Case, located(row, place))
    raise_errors(faults)
    return cases, rows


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

    cases = [(line, case) for line, case in _read_cases(path)[0].items() if case.kind != "malformed"]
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
