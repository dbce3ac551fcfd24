"""`gym env validate`. It reads files and nothing more: no workload code is imported, and nothing is started.

`read` takes in the manifest and composes its config. `check` then holds both against the code and the datasets. Faults
are collected and not raised, and each check runs if what it needs could be read, so one run finds all of them.
"""

import ast
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from gym_adapters.storage.files import replacing
from gym_adapters.workspace.catalog import located_manifest
from gym_adapters.workspace.roots import BUNDLED, Workspace, encoded_like, file_error, read_text, real
from gym_core.capabilities import Component
from gym_core.errors import DeclarationError, InputError, did_you_mean
from gym_core.manifest import source
from gym_core.manifest.catalog import CatalogEntry
from gym_core.manifest.composition import DRIVER_KEY, Composition, compose
from gym_core.manifest.config import ConfigDataset, Instance
from gym_core.manifest.documents import place_of
from gym_core.manifest.faults import Fault, ManifestError, Place, warning
from gym_core.manifest.model import MIRRORS
from gym_core.manifest.prompts import Prompt, has_input
from gym_core.manifest.reading import Reading
from gym_core.manifest.sync import with_values
from gym_core.manifest.terms import AGENTS, PROVENANCE_FILE, RESOURCES, STOCK_AGENT

_MOST_BAD_ROWS = 10
_STANDARD = "standard_prompt_config"


class Validation:
    def __init__(self, workspace: Workspace, path: Path) -> None:
        self.workspace = workspace.around(path)
        self.path = path
        self.faults: list[Fault] = []
        self.reading: Reading | None = None
        self.config_path: Path | None = None
        self.composition: Composition | None = None
        self.inference: source.Inference | None = None
        self.datasets: list[dict[str, Any]] = []
        self.synchronized: list[str] = []

    @property
    def errors(self) -> list[Fault]:
        return [fault for fault in dict.fromkeys(self.faults) if not fault.is_warning]

    @property
    def warnings(self) -> list[Fault]:
        return [fault for fault in dict.fromkeys(self.faults) if fault.is_warning]

    def report(self, *, strict: bool = False) -> dict[str, Any]:
        def declared(field: str) -> Any:
            return self.reading.value(field) if self.reading else None

        parts = self.composition if self.composition and self.composition.config.is_sound else None
        mirrors = parts.mirrors() if parts else {}
        inference = self.inference if parts else None
        return {
            "ok": not (self.errors or (strict and self.warnings)),
            **{field: declared(field) for field in ("name", "version", "kind")},
            "declared_profile": declared("integration_profile"),
            "inferred_profile": inference and inference.profile,
            "profile_evidence": inference and inference.evidence,
            "manifest_path": None if self.path == self.config_path else str(self.path),
            "config_path": self.config_path and str(self.config_path),
            "components": parts.components() if parts else [],
            "datasets": self.datasets,
            **{field: mirrors.get(field) for field in ("rollout_driver", "grading_mode")},
            "synchronized_fields": self.synchronized,
            "errors": list(map(str, self.errors)),
            "warnings": list(map(str, self.warnings)),
        }

    @contextmanager
    def collecting_faults(self) -> Iterator[None]:
        try:
            yield
        except ManifestError as error:
            self.faults += error.faults

    def read(self, text: str) -> None:
        self.reading, self.config_path = located_manifest(self.path, text)
        self.faults += self.reading.faults
        if self.config_path is None:
            return
        with self.collecting_faults():
            config = self.workspace.resolve(self.config_path)
            self.faults += config.faults
            place = place_of(self.reading.document, ["dataset_owner"])
            try:
                self.composition = compose(config, self.reading.value("dataset_owner"), place)
            except ManifestError:
                if config.is_sound:  # Otherwise it most likely follows from the config's own faults.
                    raise

    def check(self) -> None:
        reading, parts = self.reading, self.composition
        if not (reading and parts):
            return
        for field in filter(reading.is_sound, MIRRORS) if parts.config.is_sound else ():
            for path, message in parts.drift(field, reading.mirror(field)):
                self.faults.append(Fault(place_of(reading.document, path), message, ".".join(map(str, path))))
        for server in filter(None, (parts.resources, parts.agent)):
            try:
                Component("", server.name).declaring(server.settings)
            except DeclarationError as error:
                self.faults.append(Fault(server.place, str(error)))
        if os.path.lexists(self.path.with_name(PROVENANCE_FILE)):
            from gym_adapters.workspace.content import provenance_in  # Most of a catalog has none.

            with self.collecting_faults():
                provenance_in(self.path.parent)
        verifier = self.check_entrypoint(parts.resources) if parts.resources else None
        agent = self.check_entrypoint(parts.agent)
        self.inference = source.infer_profile(parts.driver, parts.agent.implementation, agent)
        self.faults += _advice(reading, parts, self.inference)
        if parts.driver is not None:
            self._check_driver(parts.driver, place_of(parts.config.tree, [DRIVER_KEY]))
        if parts.agent.implementation == STOCK_AGENT:
            with self.collecting_faults():
                parts.max_steps()
        for index in range(len(parts.owner.datasets)):
            with self.collecting_faults():
                self._check_dataset(reading, parts.owner, index, verifier)

    def check_entrypoint(self, instance: Instance) -> ast.Module | None:
        path = self.workspace.entrypoint_of(instance)
        if (instance.type, instance.implementation) == (AGENTS, STOCK_AGENT):
            return None
        if os.path.isfile(path):
            with self.collecting_faults():
                return self._module_at(path)
            return None
        known = list(self.workspace.implementations(instance.type))
        if instance.type == AGENTS:
            known.append(STOCK_AGENT)
        if instance.implementation in known:
            self.faults.append(instance.fault(f"There is no file {path}. Put it back, or name another.", "entrypoint"))
        else:
            hint = did_you_mean(instance.implementation, known) or " Create it, or add its root with --search-dir."
            self.faults.append(instance.fault(f"No search root has {instance.type}/{instance.implementation}/.{hint}"))
        return None

    def _check_dataset(self, reading: Reading, owner: Instance, index: int, verifier: ast.Module | None) -> None:
        def fault(key: str, message: str = "", *, is_warning: bool = False) -> Fault:
            """At one of the dataset's keys in the config. Without a message, the file that it names is missing."""
            at_key = owner.fault(message, "datasets", index, key)
            message = message or self.workspace.absence_of(getattr(dataset, key), at_key.place.file)
            return at_key._replace(message=message, is_warning=is_warning)

        dataset = owner.datasets[index]
        prompt = rows = None
        is_readable = dataset.type != "benchmark"
        if dataset.type == "benchmark":
            if dataset.prepare_script and os.path.exists(script := self.workspace.find(dataset.prepare_script)):
                self._check_function(script, "prepare", may_be_async=False)
            elif dataset.prepare_script:
                self.faults.append(fault("prepare_script"))
            with self.collecting_faults():
                prompt = self._prompt(
                    reading, dataset.prompt_config, owner.fault("", "datasets", index, "prompt_config")
                )
                self.faults += prompt.warnings if prompt else ()
                is_readable = True
        self.faults += (fault(key, message, is_warning=True) for key, message in self._left_by_a_copy(dataset))
        path = self.workspace.find(dataset.jsonl_fpath)
        if os.path.exists(path):
            if is_readable:
                must_have_input = dataset.type == "benchmark" and reading.value("prompt_source") == "prepared"
                rows, faults = _checked_rows(path, prompt, verifier, must_have_input)
                self.faults += faults
        elif dataset.type == "example" and not (dataset.prepare_script or dataset.source):
            self.faults.append(fault("jsonl_fpath"))
        else:
            self.faults.append(fault("jsonl_fpath", _not_prepared(reading, owner, dataset), is_warning=True))
        named = {"name": dataset.name, "type": dataset.type, "path": str(path)}
        self.datasets.append(named | {"rows": rows, "prompt_config": prompt and prompt.file})

    def _left_by_a_copy(self, dataset: ConfigDataset) -> Iterator[tuple[str, str]]:
        """The keys that lead to a sibling's file, although the workload has one of its own in the same place."""
        folder = self.path.parent
        for key in ("jsonl_fpath", "prompt_config", "prepare_script"):
            found = self.workspace.find(getattr(dataset, key) or ".")
            if found.is_relative_to(folder.parent) and not found.is_relative_to(folder):
                own = folder.joinpath(*found.relative_to(folder.parent).parts[1:])
                if os.path.isfile(own):
                    yield key, f"It leads to {found}, so {own} is not used. Name that one, or remove it."

    def _prompt(self, reading: Reading, own: str | None, at_its_key: Fault) -> Prompt | None:
        """The prompt that renders a benchmark dataset's rows, if one does."""
        standard = reading.value(_STANDARD)
        is_template = reading.value("prompt_source") == "template"
        if is_template and own:
            if standard not in (None, own) and reading.value("kind") == "benchmark":
                message = f"It is {own}, but the manifest's {_STANDARD} is {standard}. Make them the same."
                raise ManifestError([at_its_key._replace(message=message)])
            return prompt_at(self.workspace, own, at_its_key.place, at_its_key.field)
        if standard:
            prompt = prompt_at(self.workspace, standard, place_of(reading.document, [_STANDARD]), _STANDARD)
            return prompt if is_template else None
        if is_template:
            message = "Its rows have no prompt. Name one, or set prompt_source."
            raise ManifestError([at_its_key._replace(message=message)])
        return None

    def _check_driver(self, driver: str, place: Place) -> None:
        module, _, function = driver.partition(":")
        path = self.workspace.module_file(module)
        if not function:
            self.faults.append(Fault(place, "Write it as pkg.module:function.", DRIVER_KEY))
        elif os.path.isfile(path) and function.isidentifier():
            self._check_function(path, function, may_be_async=True)
        else:
            message = self.workspace.absence_of(f"{module.replace('.', '/')}.py", place.file)
            self.faults.append(Fault(place, message, DRIVER_KEY))

    def _check_function(self, path: Path, name: str, *, may_be_async: bool) -> None:
        with self.collecting_faults():
            module = self._module_at(path)
            function = source.function_in(module, name)
            if function is None:
                raise file_error(path, f"It has no top-level `def {name}`. Add one.")
            if isinstance(function, ast.AsyncFunctionDef) and not may_be_async:
                raise file_error(path, f"{name} is async. Make it a plain def.", function.lineno)
            if may_be_async and isinstance(function, ast.FunctionDef) and not source.imports(module, "nemo_gym"):
                message = f"`gym eval run` cannot run {name}, since a driver awaits its collector. Make it async."
                self.faults.append(warning(Place(str(path), function.lineno), message))

    def _module_at(self, path: Path) -> ast.Module:
        parsed = self.workspace.source(path)
        if isinstance(parsed, SyntaxError):
            message = f"This Python cannot parse it: {parsed.msg}. Mend it, unless it is written for a newer Python."
            raise file_error(path, message, parsed.lineno)
        return parsed


def validate_config(workspace: Workspace, path: Path) -> Validation:
    path = path.absolute()
    validation = Validation(workspace, path)
    validation.config_path = path
    with validation.collecting_faults():
        config = validation.workspace.resolve(path)
        validation.faults += config.faults
        servers = config.of_type(RESOURCES) + config.of_type(AGENTS)
        for instance in servers:
            validation.check_entrypoint(instance)
        has_only_the_stand_in = len(config.instances) == 1 and "policy_model" not in workspace.config(real(path))
        if has_only_the_stand_in and not (servers or validation.errors):
            raise file_error(path, "It defines no server, so it is no Gym config. For a manifest, use --manifest.")
    return validation


def without_manifest(workspace: Workspace, entry: CatalogEntry) -> Validation:
    validation = Validation(workspace, Path(entry.config_path or ""))
    validation.config_path = validation.path
    message = f"{entry.name} is not in the baseline, so it needs a manifest. Run `gym env backfill {entry.name}`."
    validation.faults.append(Fault(Place(str(validation.path)), message))
    return validation


def validate_manifest(workspace: Workspace, path: Path, *, sync: bool = False) -> Validation:
    """With `sync`, stale mirrors are rewritten, if the manifest is valid after that."""
    path = path.absolute()
    validation = Validation(workspace, path)
    with validation.collecting_faults():
        text = read_text(path)
        validation.read(text)
        stale = {}
        if sync and validation.reading and validation.composition:
            stale = _stale_mirrors(validation.reading, validation.composition)
        if stale:
            if real(path).is_relative_to(BUNDLED):
                raise file_error(path, "It is part of gym-core. Copy its folder, and sync the copy.")
            text = with_values(text, str(path), stale)
            validation = Validation(workspace, path)
            validation.read(text)
        validation.check()
        if stale and not validation.errors:
            with replacing(path) as file:
                os.fchmod(file.fileno(), path.stat().st_mode)
                file.write(encoded_like(path, text))
            validation.synchronized = list(stale)
    return validation


def _stale_mirrors(reading: Reading, composition: Composition) -> dict[str, Any]:
    def is_stale(field: str) -> bool:
        if field not in reading.document:
            return field == "resources_server" or mirrors[field] is not None
        return not reading.is_sound(field) or bool(composition.drift(field, reading.mirror(field)))

    mirrors = composition.mirrors()
    return {field: mirrors[field] for field in MIRRORS if composition.config.is_sound and is_stale(field)}


def _advice(reading: Reading, composition: Composition, inference: source.Inference) -> Iterator[Fault]:
    def about(field: str, message: str) -> Fault:
        return warning(place_of(reading.document, [field]), message, field)

    if reading.value("integration_profile") not in (None, inference.profile):
        is_unknown = inference.profile == source.UNKNOWN
        found = "The code does not show the profile" if is_unknown else f"The code looks like {inference.profile}"
        yield about("integration_profile", f"{found}: {inference.evidence}. Check the label; it changes no behaviour.")
    domain = composition.resources.settings.get("domain") if composition.resources else None
    declared = reading.value("domain")
    if domain and declared not in (None, domain):
        yield about("domain", f"It is {declared}, but the resources server's is {domain}. Make them agree.")


def prompt_at(workspace: Workspace, path: str, named_at: Place, field: str) -> Prompt:
    if not os.path.exists(found := workspace.find(path)):
        raise ManifestError([Fault(named_at, workspace.absence_of(path, named_at.file), field)])
    return Prompt.read(workspace.config(found), read_text(found))


def _not_prepared(reading: Reading, owner: Instance, dataset: ConfigDataset) -> str:
    command = f"gym eval prepare --{reading.value('kind') or 'benchmark'} {reading.value('name') or 'NAME'}"
    if len(owner.datasets) > 1:
        command += f" --dataset {dataset.name}"
    remedy = "Run" if dataset.prepare_script else "Put it there, or give it a prepare_script for"
    return f"{dataset.jsonl_fpath} is not prepared yet, so its rows were not checked. {remedy} `{command}`."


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
