"""A file of verifier cases: reading it, judging a verifier by it, and updating its expected rewards."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from gym_adapters.rows import BadLine, read_rows
from gym_adapters.storage.files import replacing
from gym_adapters.workspace.roots import BUNDLED, real
from gym_core.errors import InputError
from gym_core.manifest.documents import located
from gym_core.manifest.faults import Fault, Place, raise_errors
from gym_core.manifest.fixture import Case, Contract
from gym_core.manifest.reading import explained

Observe = Callable[[Case], float | str]
"""Runs a fresh verifier on a case. It returns the reward, or the text of the error."""


def run_cases(path: Path, contract: Contract | None, observe: Observe, *, update: bool = False) -> list[dict[str, Any]]:
    """What each case gave. A `ManifestError` lists every case that failed."""
    if update and (path.is_symlink() or real(path).is_relative_to(BUNDLED)):
        raise InputError(f"{path} is a symbolic link or a part of gym-core, so it is not rewritten. Update a copy.")
    cases, rows = read_cases(path)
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


def read_cases(path: Path) -> tuple[dict[int, Case], dict[int, Any]]:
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
