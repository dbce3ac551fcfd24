"""Calls a prepare script as NeMo Gym does: imported by its dotted name, from its tree's root.

Its one argument is a folder. It reads `order.json` there, and writes `report.json`.
"""

import importlib
import importlib.util
import json
import os
import signal
import sys
import threading
import traceback
from pathlib import Path
from types import ModuleType
from typing import Any


def end_with_parent(descriptor: int, outputs: list[str]) -> None:
    os.read(descriptor, 1)
    try:
        for output in outputs:
            Path(output).unlink(missing_ok=True)
    finally:
        os.killpg(0, signal.SIGKILL)


def module_at(path: Path, name: str) -> ModuleType:
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def imported(script: Path, root: Path) -> ModuleType:
    """NeMo Gym's own package has folders of the same names, and this tree's come first."""
    sys.path.append(str(script.parent))  # Some import their neighbours by plain names.
    parts = script.relative_to(root).with_suffix("").parts if script.is_relative_to(root) else (script.stem,)
    if any("." in part for part in parts):
        return module_at(script, script.stem)
    for depth in range(1, len(parts)):
        package = importlib.import_module(".".join(parts[:depth]))
        package.__path__ = [str(root.joinpath(*parts[:depth])), *package.__path__]
    return module_at(script, ".".join(parts))


def fault_in(error: BaseException, root: Path) -> dict[str, Any]:
    frames = [each for each in traceback.extract_tb(error.__traceback__) if each.filename.startswith(f"{root}/")]
    own = [each for each in frames if "site-packages" not in each.filename.removeprefix(str(root))]
    place = f" ({Path(own[-1].filename).name}, line {own[-1].lineno})" if own else ""
    return {
        "error": f"{type(error).__name__}: {error}"[:1000].strip() + place,
        "missing_module": error.name if isinstance(error, ModuleNotFoundError) else None,
    }


def main(folder: Path) -> None:
    order = json.loads((folder / "order.json").read_text())
    threading.Thread(target=end_with_parent, args=(os.dup(0), order["outputs"]), daemon=True).start()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)

    root, script = Path.cwd(), Path(order["script"])
    copies = module_at(Path(__file__).with_name("local_copies.py"), "_gym_local_copies").Copies(order["copies"])
    copies.install()
    arguments = order["arguments"] | {name: Path(order["arguments"][name]) for name in order["paths"]}
    report: dict[str, Any] = {}
    try:
        if order["is_for_nemo_gym"]:
            importlib.import_module("nemo_gym")  # It sets up the path and the caches that the scripts count on.
        report["returned"] = str(imported(script, root).prepare(**arguments))
    except (Exception, SystemExit) as error:
        report = fault_in(error, root)
    report |= {"downloads": copies.downloads, "unused": copies.unused()}
    (folder / "report.json").write_text(json.dumps(report))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
