"""Runs a verifier on cases, in the server's own Python. That may lack gym-core, so this imports only the stdlib.

Arguments: the search root and the entrypoint. It answers the server's settings with the path of the cases, and then
each case with a reward or with the text of an error, or the sentinel's steps with what they gave: one JSON line each.
"""

import asyncio
import importlib
import importlib.util
import inspect
import json
import os
import sys
import traceback
from collections.abc import Mapping
from pathlib import Path
from typing import Any


async def _awaited(value: Any) -> Any:
    return await value if inspect.isawaitable(value) else value


async def _by_nemo_gym_s_fixture(fixture: Any, case: dict[str, Any]) -> Any:
    server, request = fixture.server_factory(), fixture.request_model.model_validate(case["request"])
    if case["kind"] == "determinism":
        await _awaited(fixture.reseed(server, request))
    result = await _awaited(fixture.invoke(server, request) if fixture.invoke else server.verify(request))
    return result["reward"] if isinstance(result, Mapping) else getattr(result, "reward", result)


def _answer(fixture: Any, case: dict[str, Any]) -> dict[str, Any]:
    if "acts" in case:
        return {"seen": fixture.run_acts(**case)}
    if hasattr(fixture, "observe_case"):
        return {"observed": fixture.observe_case(case)}
    if case["tool_calls"] or case["moves"]:
        return {"fatal": "A NeMo Gym fixture cannot play tool_calls or moves. Play them in its invoke function."}
    if case["kind"] == "determinism" and fixture.reseed is None:
        return {"fatal": "A determinism case needs the fixture's reseed function. Add one."}
    try:
        reward = asyncio.run(_by_nemo_gym_s_fixture(fixture, case))
    except Exception as error:
        return {"observed": f"{type(error).__name__}: {error}"}
    if isinstance(reward, bool) or not isinstance(reward, int | float):
        return {"fatal": f"The verifier gave {reward!r:.100} as its reward. Return a number."}
    return {"observed": reward}


def _loaded(root: Path, entrypoint: Path, settings: dict[str, Any]) -> Any:
    sys.path[0:1] = [str(root)]
    sys.path.append(str(entrypoint.parent))
    name = ".".join(entrypoint.relative_to(root).with_suffix("").parts)
    spec = importlib.util.spec_from_file_location(name, entrypoint)
    assert spec
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    exec(compile(entrypoint.read_bytes(), entrypoint, "exec", dont_inherit=True), vars(module))
    if hasattr(fixture := module.VERIFIER_FIXTURE, "test_as_run"):
        fixture.test_as_run(module, settings)
    return fixture


def _main(root: Path, entrypoint: Path) -> None:
    cases, answers = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # What the verifier prints is no answer.
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    try:
        fixture = _loaded(root, entrypoint, json.loads(cases.readline()))
        ours = fixture.resources if hasattr(fixture, "run_acts") else None
        claims = ours and [ours.checkpoint_mode, ours.checkpoint_verify == "replay"]
        about = {"cases": str(entrypoint.parent / fixture.cases_path), "claims": claims}
        print(json.dumps(about), file=answers, flush=True)
    except (Exception, SystemExit) as error:
        lines = [
            frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(entrypoint)
        ]
        remedy = (
            "Check its name, or list it in requirements.txt."
            if isinstance(error, ModuleNotFoundError)
            else "Mend that."
        )
        said = f"Loading its VERIFIER_FIXTURE raised {type(error).__name__}: {str(error).rstrip('.')}. {remedy}"
        print(json.dumps({"fatal": said, "line": lines[-1] if lines else None}), file=answers, flush=True)
        return
    for line in cases:
        print(json.dumps(_answer(fixture, json.loads(line))), file=answers, flush=True)


if __name__ == "__main__":
    _main(Path(sys.argv[1]), Path(sys.argv[2]))
