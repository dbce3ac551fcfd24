"""Running a dataset's prepare script: here if it is ours, and otherwise in a Python that has what it needs."""

import ast
import inspect
import json
import os
import signal
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import yaml

from gym_adapters.rows import read_rows
from gym_adapters.tracebacks import USER_ERRORS, describe
from gym_adapters.user_code import load_module
from gym_adapters.workspace import scripts
from gym_adapters.workspace.dependencies import foreign_environment, python_for_a_script, server_folder
from gym_adapters.workspace.download import download
from gym_adapters.workspace.roots import BUNDLED, filled_in
from gym_adapters.workspace.unfinished import guarded
from gym_adapters.workspace.workloads import Workload
from gym_core import GymError, InputError
from gym_core.manifest import preparing, source
from gym_core.manifest.documents import plain
from gym_core.manifest.preparing import Source
from gym_core.manifest.terms import TREE_VARIABLE

_HOURS = 24
_RUNNER = Path(scripts.__file__).with_name("run_prepare.py")


class Preparation:
    def __init__(self, workload: Workload, dataset_name: str | None) -> None:
        self._workload, self._workspace = workload, workload.workspace
        scripted = [each for each in workload.composition.owner.datasets if each.prepare_script]
        dataset = workload.dataset(dataset_name)
        self._dataset = dataset = dataset if dataset_name or dataset in scripted or not scripted else scripted[0]
        if dataset.prepare_script is None:
            raise InputError(
                f"The dataset {dataset.name} has no prepare_script. Put its rows at {dataset.jsonl_fpath}."
            )
        self._script = self._workspace.find(dataset.prepare_script)
        if not self._script.is_file():
            raise InputError(self._workspace.absence_of(dataset.prepare_script, str(workload.path)))
        self._module = self._parsed_script()
        root = self._workspace.root_of(self._script)
        self._root = Path.cwd() if root is None or root == BUNDLED else root
        # One script may write several of the datasets.
        written = [each.jsonl_fpath for each in scripted if each.prepare_script == dataset.prepare_script]
        self._outputs = list(dict.fromkeys(self._root / each for each in written))

    def run(self, sources: Sequence[str], arguments: Sequence[str], packages: Sequence[str]) -> tuple[Path, int]:
        """Returns the file and its number of rows."""
        copies = [self._checked(preparing.source_in(each, os.path.exists)) for each in sources]
        given = self._arguments_of_the_config() | preparing.arguments_in(arguments)
        function = source.function_in(self._module, "prepare")
        takes_source = function is not None and "source" in source.parameters_of(function)
        python = self._python(packages)
        with ExitStack() as stack:
            if takes_source and len(copies) == 1 and not copies[0].name:
                place = copies.pop().place
                given["source"] = place if "://" in place else Path(place).absolute()
            for each in self._outputs:
                stack.enter_context(guarded(each))
            returned = self._call_in(python, given, copies) if python else self._call_here(given, copies)
            path = self._root / self._dataset.jsonl_fpath
            if not path.exists():  # A script of ours may write under the working directory instead.
                path = self._workspace.find(self._dataset.jsonl_fpath)
            count = self._rows_in(path, returned)
        if not _are_one(path, found := self._workspace.find(self._dataset.jsonl_fpath)):
            raise InputError(f"{path} is written, but a run would read {found}, under an earlier root. Remove that.")
        return path, count

    def _arguments_of_the_config(self) -> dict[str, Any]:
        tree = self._workload.composition.config.tree
        if (written := tree.get(preparing.ARGUMENTS)) is None:
            return {}
        if not isinstance(written, dict):
            raise InputError(f"{preparing.ARGUMENTS} is {written!r:.60}. Give a mapping, such as {{split: test}}.")
        return dict(plain(filled_in(tree, (preparing.ARGUMENTS,), strict=True)))

    def _parsed_script(self) -> ast.Module:
        module = self._workspace.source(self._script)
        if isinstance(module, SyntaxError):  # NeMo Gym's Python may be newer. The import reports a real fault.
            return ast.Module([], [])
        return module

    def _checked(self, copy: Source) -> Source:
        if "://" in copy.place:
            return copy
        if not os.path.exists(copy.place):
            raise InputError(f"There is no file or folder {copy.place}. Check --source.")
        if any(each.exists() and each.samefile(copy.place) for each in self._outputs):
            raise InputError(f"The script would write over its source {copy.place}. Move that elsewhere.")
        return copy

    @property
    def _is_for_nemo_gym(self) -> bool:
        """Most of NeMo Gym's scripts import none of it, and count on its dependencies."""
        if source.imports(self._module, "gym_adapters") or source.imports(self._module, "gym_core"):
            return False
        parts = self._workload.composition
        entrypoints = [self._workspace.entrypoint_of(each) for each in (parts.resources, parts.agent) if each]
        return any(self._workload.is_foreign(file) for file in (self._script, *entrypoints) if file.is_file())

    def _python(self, packages: Sequence[str]) -> Path | None:
        """None if the script can run in this process."""
        lines = preparing.requirement_lines([*self._dataset.prepare_dependencies, *packages])
        parts = self._workload.composition
        server = server_folder(self._workspace.entrypoint_of(parts.resources or parts.agent))
        imported = source.packages_imported_by(self._module)
        python = python_for_a_script(self._root, lines, server, imported, is_nemo=self._is_for_nemo_gym)
        return python if self._is_for_nemo_gym or python != Path(sys.executable) else None

    def _call_here(self, arguments: Mapping[str, Any], copies: Sequence[Source]) -> object:
        if copies:
            raise InputError(
                f"prepare in {self._script} can be given one --source, with no name, and only if it takes a `source`."
            )
        function = getattr(load_module(self._script, self._workspace.root_of(self._script)), "prepare", None)
        if not callable(function):
            raise InputError(f"{self._script} has no `def prepare`. Add one.")
        try:
            inspect.signature(function).bind(**arguments)
        except TypeError as error:
            raise InputError(f"prepare in {self._script} cannot be called: {error}. Check --arg.") from None
        try:
            return function(**arguments)
        except GymError:
            raise
        except USER_ERRORS as error:
            missing = error.name if isinstance(error, ModuleNotFoundError) else None
            raise self._failure({"error": describe(error), "missing_module": missing}) from None

    def _call_in(self, python: Path, arguments: Mapping[str, Any], copies: Sequence[Source]) -> Path:
        tree = plain(self._workload.composition.config.as_written)
        environment = foreign_environment(self._root, python)
        environment["PATH"] += os.pathsep + sysconfig.get_path("scripts")  # Some scripts run uv.
        environment[TREE_VARIABLE] = yaml.safe_dump(tree, sort_keys=False)
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            order = {
                "script": self._script,
                "arguments": arguments,
                "paths": [name for name, value in arguments.items() if isinstance(value, Path)],
                "outputs": self._outputs,
                "is_for_nemo_gym": self._is_for_nemo_gym,
                "copies": [(each.name, _on_disk(each.place, folder / str(at))) for at, each in enumerate(copies)],
            }
            (folder / "order.json").write_text(json.dumps(order, default=str))
            status = self._wait_for([python, "-P", _RUNNER, folder], environment)
            if not (folder / "report.json").exists():
                raise InputError(f"{self._script} ended with status {status} before it was done. See its output above.")
            report = json.loads((folder / "report.json").read_text())
        if "error" in report:
            raise self._failure(report | {"has_copies": bool(copies)})
        if report["unused"]:
            raise InputError(preparing.unused_text(report["unused"], report["downloads"]))
        return self._root / str(report["returned"])

    def _wait_for(self, command: Sequence[str | Path], environment: Mapping[str, str]) -> int:
        """Its stdin closes when this process ends, even by SIGKILL. It then removes what it has written."""
        with subprocess.Popen(
            command, cwd=self._root, env=environment, stdin=subprocess.PIPE, stdout=2, start_new_session=True
        ) as process:
            try:
                return process.wait(_HOURS * 3600)
            except subprocess.TimeoutExpired:
                raise InputError(f"{self._script} did not end in {_HOURS} hours. Check what it waits for.") from None
            finally:
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.pid, signal.SIGKILL)

    def _failure(self, report: Mapping[str, Any]) -> InputError:
        return InputError(f"prepare in {self._script} raised {report['error']}{preparing.remedy_for(report)}")

    def _rows_in(self, path: Path, returned: object) -> int:
        is_elsewhere = isinstance(returned, Path) and returned.is_file() and not _are_one(returned, path)
        if is_elsewhere or not path.exists():
            named = self._dataset.jsonl_fpath
            raise InputError(f"{self._script} wrote {returned}, but the config names {named}. Make them agree.")
        if not (count := sum(1 for _ in read_rows(path))):
            raise InputError(f"{self._script} wrote no rows. Check its source data and its arguments.")
        return count


def _are_one(file: Path, other: Path) -> bool:
    return other.exists() and file.samefile(other)


def _on_disk(place: str, folder: Path) -> Path:
    if "://" not in place:
        return Path(place).absolute()
    folder.mkdir()
    file = folder / (Path(urlsplit(place).path).name or "download")
    file.write_bytes(download(place))
    return file
