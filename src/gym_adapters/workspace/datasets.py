"""Validation of one dataset: its prepare script, its prompt and its rows."""

import ast
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gym_adapters.workspace.roots import Workspace, read_text
from gym_core.errors import InputError
from gym_core.manifest import source
from gym_core.manifest.config import ConfigDataset, Instance
from gym_core.manifest.documents import place_of
from gym_core.manifest.faults import Fault, ManifestError, Place
from gym_core.manifest.prompts import Prompt, has_input
from gym_core.manifest.reading import Reading

if TYPE_CHECKING:
    from gym_adapters.workspace.validation import Validation

_MOST_BAD_ROWS = 10
_STANDARD = "standard_prompt_config"


def prompt_at(workspace: Workspace, path: str, named_at: Place, field: str) -> Prompt:
    if not os.path.exists(found := workspace.find(path)):
        raise ManifestError([Fault(named_at, workspace.absence_of(path, named_at.file), field)])
    return Prompt.read(workspace.config(found), read_text(found))


def checked_dataset(
    validation: "Validation", reading: Reading, owner: Instance, index: int, verifier: ast.Module | None
) -> dict[str, Any]:
    """The dataset's part of the report."""
    dataset, workspace, prompt, is_readable = owner.datasets[index], validation.workspace, None, True
    if dataset.type == "benchmark":
        _check_prepare_script(validation, owner, index)
        try:
            prompt = _prompt_of(workspace, reading, owner, index)
            validation.faults += prompt.warnings if prompt else ()
        except ManifestError as error:
            validation.faults, is_readable = validation.faults + error.faults, False
    path, rows = workspace.find(dataset.jsonl_fpath), None
    validation.faults += _left_by_a_copy(validation, owner, index)
    if not os.path.exists(path):
        validation.faults.append(_absent(workspace, reading, owner, index))
    elif is_readable:
        must_have_input = dataset.type == "benchmark" and reading.value("prompt_source") == "prepared"
        rows, faults = _checked_rows(path, prompt, verifier, must_have_input)
        validation.faults += faults
    named = {"name": dataset.name, "type": dataset.type, "path": str(path)}
    return named | {"rows": rows, "prompt_config": prompt and prompt.file}


def _left_by_a_copy(validation: "Validation", owner: Instance, index: int) -> Iterator[Fault]:
    """Paths that lead to a sibling's file, although the workload has one of its own in the same place."""
    folder = validation.path.parent
    for key in ("jsonl_fpath", "prompt_config", "prepare_script"):
        found = validation.workspace.find(getattr(owner.datasets[index], key) or ".")
        if found.is_relative_to(folder.parent) and not found.is_relative_to(folder):
            own = folder.joinpath(*found.relative_to(folder.parent).parts[1:])
            if os.path.isfile(own):
                said = f"It leads to {found}, so {own} is not used. Name that one, or remove it."
                yield owner.fault(said, "datasets", index, key)._replace(is_warning=True)


def _check_prepare_script(validation: "Validation", owner: Instance, index: int) -> None:
    if script := owner.datasets[index].prepare_script:
        where = owner.fault("", "datasets", index, "prepare_script")
        if os.path.exists(path := validation.workspace.find(script)):
            validation.check_function(path, "prepare", may_be_async=False)
        else:
            validation.faults.append(where._replace(message=validation.workspace.absence_of(script, where.place.file)))


def _prompt_of(workspace: Workspace, reading: Reading, owner: Instance, index: int) -> Prompt | None:
    """The prompt that renders a benchmark dataset's rows, if one does."""
    own, standard = owner.datasets[index].prompt_config, reading.value(_STANDARD)
    where, is_template = (
        owner.fault("", "datasets", index, "prompt_config"),
        reading.value("prompt_source") == "template",
    )
    if is_template and own and standard not in (None, own) and reading.value("kind") == "benchmark":
        said = f"It is {own}, but the manifest's {_STANDARD} is {standard}. Make them the same."
        raise ManifestError([where._replace(message=said)])
    if is_template and own:
        return prompt_at(workspace, own, where.place, where.field)
    if standard:
        prompt = prompt_at(workspace, standard, place_of(reading.document, [_STANDARD]), _STANDARD)
        return prompt if is_template else None
    if is_template:
        raise ManifestError([where._replace(message="Its rows have no prompt. Name one, or set prompt_source.")])
    return None


def _absent(workspace: Workspace, reading: Reading, owner: Instance, index: int) -> Fault:
    dataset: ConfigDataset = owner.datasets[index]
    where = owner.fault("", "datasets", index, "jsonl_fpath")
    if dataset.type == "example" and not (dataset.prepare_script or dataset.source):
        return where._replace(message=workspace.absence_of(dataset.jsonl_fpath, where.place.file))
    command = f"gym eval prepare --{reading.value('kind') or 'benchmark'} {reading.value('name') or 'NAME'}"
    command += f" --dataset {dataset.name}" if len(owner.datasets) > 1 else ""
    remedy = (
        f"Run `{command}`." if dataset.prepare_script else f"Put it there, or give it a prepare_script for `{command}`."
    )
    said = f"{dataset.jsonl_fpath} is not prepared yet, so its rows were not checked. {remedy}"
    return where._replace(message=said, is_warning=True)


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

    count, errors, warnings = 0, list[Fault](), dict[str, Fault]()
    try:
        for line, row in read_rows(path, keep_going=True):
            count += 1
            for said, is_warning in faults_in(row):
                if said and is_warning:
                    warnings.setdefault(said, Fault(Place(str(path), line), said, is_warning=True))
                elif said:
                    errors.append(Fault(Place(str(path), line), said))
            if len(errors) >= _MOST_BAD_ROWS:
                errors.append(Fault(Place(str(path), line), "Later rows were not checked. Mend these first."))
                break
    except InputError as error:
        errors.append(Fault(Place(str(path), getattr(error, "line", None)), getattr(error, "cause", str(error))))
    if not (count or errors):
        errors.append(Fault(Place(str(path)), "It has no rows. Put one JSON object on each line."))
    return count, errors + list(warnings.values())[:_MOST_BAD_ROWS]
