"""Validation of one dataset: its prompt and its rows."""

import ast
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from attrs import define, field

from gym_adapters.workspace.roots import Workspace, read_text
from gym_core.errors import InputError
from gym_core.manifest import source
from gym_core.manifest.config import ConfigDataset, Instance
from gym_core.manifest.documents import place_of
from gym_core.manifest.faults import Fault, ManifestError, Place
from gym_core.manifest.prompts import Prompt, has_input
from gym_core.manifest.reading import Reading

_MOST_BAD_ROWS = 10
_STANDARD = "standard_prompt_config"


def prompt_at(workspace: Workspace, path: str, named_at: Place, field: str) -> Prompt:
    if not os.path.exists(found := workspace.find(path)):
        raise ManifestError([Fault(named_at, workspace.absence_of(path, named_at.file), field)])
    return Prompt.read(workspace.config(found), read_text(found))


@define
class DatasetCheck:
    workspace: Workspace
    reading: Reading
    owner: Instance
    index: int
    faults: list[Fault] = field(factory=list)

    @property
    def dataset(self) -> ConfigDataset:
        return self.owner.datasets[self.index]

    def fault(self, key: str, message: str = "", *, is_warning: bool = False) -> Fault:
        """At one of the dataset's keys in the config."""
        return self.owner.fault(message, "datasets", self.index, key)._replace(is_warning=is_warning)

    def missing(self, key: str) -> Fault:
        return self.fault(key, self.workspace.absence_of(getattr(self.dataset, key), self.fault(key).place.file))

    def run(self, folder: Path, verifier: ast.Module | None) -> dict[str, Any]:
        """The dataset's part of the report. `folder` is the workload's."""
        dataset = self.dataset
        prompt = rows = None
        is_readable = True
        if dataset.type == "benchmark":
            try:
                prompt = self._prompt()
                self.faults += prompt.warnings if prompt else ()
            except ManifestError as error:
                self.faults += error.faults
                is_readable = False
        self.faults += self._left_by_a_copy(folder)
        path = self.workspace.find(dataset.jsonl_fpath)
        if not os.path.exists(path):
            self.faults.append(self._no_rows())
        elif is_readable:
            must_have_input = dataset.type == "benchmark" and self.reading.value("prompt_source") == "prepared"
            rows, faults = _checked_rows(path, prompt, verifier, must_have_input)
            self.faults += faults
        named = {"name": dataset.name, "type": dataset.type, "path": str(path)}
        return named | {"rows": rows, "prompt_config": prompt and prompt.file}

    def _left_by_a_copy(self, folder: Path) -> Iterator[Fault]:
        """Paths that lead to a sibling's file, although the workload has one of its own in the same place."""
        for key in ("jsonl_fpath", "prompt_config", "prepare_script"):
            found = self.workspace.find(getattr(self.dataset, key) or ".")
            if found.is_relative_to(folder.parent) and not found.is_relative_to(folder):
                own = folder.joinpath(*found.relative_to(folder.parent).parts[1:])
                if os.path.isfile(own):
                    message = f"It leads to {found}, so {own} is not used. Name that one, or remove it."
                    yield self.fault(key, message, is_warning=True)

    def _prompt(self) -> Prompt | None:
        """The prompt that renders a benchmark dataset's rows, if one does."""
        own, standard = self.dataset.prompt_config, self.reading.value(_STANDARD)
        is_template = self.reading.value("prompt_source") == "template"
        if is_template and own:
            if standard not in (None, own) and self.reading.value("kind") == "benchmark":
                message = f"It is {own}, but the manifest's {_STANDARD} is {standard}. Make them the same."
                raise ManifestError([self.fault("prompt_config", message)])
            where = self.fault("prompt_config")
            return prompt_at(self.workspace, own, where.place, where.field)
        if standard:
            prompt = prompt_at(self.workspace, standard, place_of(self.reading.document, [_STANDARD]), _STANDARD)
            return prompt if is_template else None
        if is_template:
            message = "Its rows have no prompt. Name one, or set prompt_source."
            raise ManifestError([self.fault("prompt_config", message)])
        return None

    def _no_rows(self) -> Fault:
        dataset, declared = self.dataset, self.reading.value
        if dataset.type == "example" and not (dataset.prepare_script or dataset.source):
            return self.missing("jsonl_fpath")
        command = f"gym eval prepare --{declared('kind') or 'benchmark'} {declared('name') or 'NAME'}"
        if len(self.owner.datasets) > 1:
            command += f" --dataset {dataset.name}"
        remedy = "Run" if dataset.prepare_script else "Put it there, or give it a prepare_script for"
        message = f"{dataset.jsonl_fpath} is not prepared yet, so its rows were not checked. {remedy} `{command}`."
        return self.fault("jsonl_fpath", message, is_warning=True)


def _checked_rows(
    path: Path, prompt: Prompt | None, verifier: ast.Module | None, must_have_input: bool
) -> tuple[int, list[Fault]]:
    from gym_adapters.rows import BadLine, read_rows  # Most of a catalog has no rows to read.
    from gym_core.manifest import rows

    required = source.required_row_fields(verifier) if verifier else []
    is_ours = verifier is not None and source.imports(verifier, "gym_adapters")  # Another's may fill fields in itself.

    def faults_in(row: Any) -> Iterator[tuple[str | None, bool]]:
        if isinstance(row, BadLine):
            yield row.cause, False
            return
        try:
            task = rows.checked_task(prompt.applied_to(row) if prompt else row)
        except InputError as error:
            yield str(error), False
            return
        if must_have_input and not has_input(task.row):
            yield "Its input is empty. With `prompt_source: prepared`, each row holds its own.", False
        yield rows.lacking(task, required), not is_ours
        yield rows.unportable(task), True

    count = 0
    errors: list[Fault] = []
    warnings: dict[str, Fault] = {}  # Each message once.
    try:
        for line, row in read_rows(path, keep_going=True):
            count += 1
            for message, is_warning in faults_in(row):
                if message and is_warning:
                    warnings.setdefault(message, Fault(Place(str(path), line), message, is_warning=True))
                elif message:
                    errors.append(Fault(Place(str(path), line), message))
            if len(errors) >= _MOST_BAD_ROWS:
                errors.append(Fault(Place(str(path), line), "Later rows were not checked. Mend these first."))
                break
    except InputError as error:
        errors.append(Fault(Place(str(path), getattr(error, "line", None)), getattr(error, "cause", str(error))))
    if not (count or errors):
        errors.append(Fault(Place(str(path)), "It has no rows. Put one JSON object on each line."))
    return count, errors + list(warnings.values())[:_MOST_BAD_ROWS]
