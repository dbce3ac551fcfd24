"""`gym env validate`. It reads files and nothing more: no workload code is imported, and nothing is started."""

import ast
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from gym_adapters.storage.files import replacing
from gym_adapters.workspace.datasets import checked_dataset
from gym_adapters.workspace.manifests import located_manifest
from gym_adapters.workspace.roots import BUNDLED, Workspace, encoded_like, read_text, real
from gym_core.capabilities import Component
from gym_core.errors import DeclarationError, did_you_mean
from gym_core.manifest import source
from gym_core.manifest.catalog import CatalogEntry
from gym_core.manifest.composition import DRIVER_KEY, Composition, compose
from gym_core.manifest.config import Instance
from gym_core.manifest.documents import place_of
from gym_core.manifest.faults import Fault, ManifestError, Place, warning
from gym_core.manifest.model import MIRRORS
from gym_core.manifest.reading import Reading
from gym_core.manifest.sync import with_values
from gym_core.manifest.terms import AGENTS, PROVENANCE_FILE, RESOURCES, STOCK_AGENT


class Validation:
    """Each check runs if what it needs could be read, so that one run finds all faults."""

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
        mirrors, inference = parts.mirrors() if parts else {}, self.inference if parts else None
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
    def noting(self) -> Iterator[None]:
        try:
            yield
        except ManifestError as error:
            self.faults += error.faults

    def module_at(self, path: Path) -> ast.Module | None:
        parsed = self.workspace.source(path)
        if isinstance(parsed, SyntaxError):
            said = f"This Python cannot parse it: {parsed.msg}. Mend it, unless it is written for a newer Python."
            self.faults.append(Fault(Place(str(path), parsed.lineno), said))
            return None
        return parsed

    def check_function(self, path: Path, name: str, *, may_be_async: bool) -> None:
        with self.noting():
            if module := self.module_at(path):
                function = source.function_in(module, name)
                if function is None:
                    self.faults.append(Fault(Place(str(path)), f"It has no top-level `def {name}`. Add one."))
                elif isinstance(function, ast.AsyncFunctionDef) and not may_be_async:
                    self.faults.append(
                        Fault(Place(str(path), function.lineno), f"{name} is async. Make it a plain def.")
                    )
                elif may_be_async and isinstance(function, ast.FunctionDef) and not source.imports(module, "nemo_gym"):
                    said = f"`gym eval run` cannot run {name}, since a driver awaits its collector. Make it async."
                    self.faults.append(warning(Place(str(path), function.lineno), said, ""))

    def check_entrypoint(self, instance: Instance) -> ast.Module | None:
        path = self.workspace.entrypoint_of(instance)
        if (instance.type, instance.implementation) == (AGENTS, STOCK_AGENT):
            return None
        if os.path.isfile(path):
            with self.noting():
                return self.module_at(path)
            return None
        known = [*self.workspace.implementations(instance.type), *[STOCK_AGENT] * (instance.type == AGENTS)]
        if instance.implementation in known:
            self.faults.append(instance.fault(f"There is no file {path}. Put it back, or name another.", "entrypoint"))
        else:
            hint = did_you_mean(instance.implementation, known) or " Create it, or add its root with --search-dir."
            self.faults.append(instance.fault(f"No search root has {instance.type}/{instance.implementation}/.{hint}"))
        return None


def validate_config(workspace: Workspace, path: Path) -> Validation:
    validation = Validation(workspace, path := path.absolute())
    validation.config_path = path
    with validation.noting():
        config = validation.workspace.resolve(path)
        validation.faults += config.faults
        servers = config.of_type(RESOURCES) + config.of_type(AGENTS)
        for instance in servers:
            validation.check_entrypoint(instance)
        if len(config.instances) == 1 and not (
            servers or validation.errors or "policy_model" in validation.workspace.config(real(path))
        ):
            said = "It defines no server, so it is no Gym config. For a manifest, use --manifest."
            validation.faults.append(Fault(Place(str(path)), said))
    return validation


def without_manifest(workspace: Workspace, entry: CatalogEntry) -> Validation:
    validation = Validation(workspace, path := Path(entry.config_path or ""))
    said = f"{entry.name} is not in the baseline, so it needs a manifest. Run `gym env backfill {entry.name}`."
    validation.config_path, validation.faults = path, [Fault(Place(str(path)), said)]
    return validation


def validate_manifest(workspace: Workspace, path: Path, *, sync: bool = False) -> Validation:
    validation = Validation(workspace, path := path.absolute())
    with validation.noting():
        text = read_text(path)
        _read(validation, text)
        if not (sync and validation.composition and validation.reading):
            _check(validation)
            return validation
        stale = _stale_mirrors(validation.reading, validation.composition)
        if stale and real(path).is_relative_to(BUNDLED):
            raise ManifestError(
                [Fault(Place(str(path)), "It is part of gym-core. Copy its folder, and sync the copy.")]
            )
        text, validation = with_values(text, str(path), stale) if stale else text, Validation(workspace, path)
        _read(validation, text)
        _check(validation)
        if stale and not validation.errors:
            with replacing(path) as file:
                os.fchmod(file.fileno(), path.stat().st_mode)
                file.write(encoded_like(path, text))
            validation.synchronized = list(stale)
    return validation


def _read(validation: Validation, text: str) -> None:
    reading, validation.config_path = located_manifest(validation.path, text)
    validation.reading = reading
    validation.faults += reading.faults
    if validation.config_path is None:
        return
    with validation.noting():
        config = validation.workspace.resolve(validation.config_path)
        validation.faults += config.faults
        try:
            composition = compose(config, reading.value("dataset_owner"), place_of(reading.document, ["dataset_owner"]))
        except ManifestError:
            if config.is_sound:  # Otherwise it most likely follows from the config's own faults.
                raise
        else:
            validation.composition = composition


def _stale_mirrors(reading: Reading, composition: Composition) -> dict[str, Any]:
    def is_stale(field: str) -> bool:
        if field not in reading.document:
            return field == "resources_server" or mirrors[field] is not None
        return not reading.is_sound(field) or bool(composition.drift(field, reading.mirror(field)))

    mirrors = composition.mirrors()
    return {field: mirrors[field] for field in MIRRORS if composition.config.is_sound and is_stale(field)}


def _check(validation: Validation) -> None:
    reading, composition = validation.reading, validation.composition
    if not (reading and composition):
        return
    for field in MIRRORS:
        if reading.is_sound(field) and composition.config.is_sound:
            for path, said in composition.drift(field, reading.mirror(field)):
                validation.faults.append(Fault(place_of(reading.document, path), said, ".".join(map(str, path))))
    for server in filter(None, (composition.resources, composition.agent)):
        try:
            Component("", server.name).declaring(server.settings)
        except DeclarationError as error:
            validation.faults.append(Fault(server.place, str(error)))
    if os.path.lexists(validation.path.with_name(PROVENANCE_FILE)):
        from gym_adapters.workspace.content import provenance_in  # Most of a catalog has none.

        with validation.noting():
            provenance_in(validation.path.parent)
    resources = composition.resources
    verifier = validation.check_entrypoint(resources) if resources else None
    agent = validation.check_entrypoint(composition.agent)
    validation.inference = source.infer_profile(composition.driver, composition.agent.implementation, agent)
    validation.faults += _advice(reading, composition, validation.inference)
    _check_driver(validation, composition)
    if composition.agent.implementation == STOCK_AGENT:
        with validation.noting():
            composition.max_steps()
    for index in range(len(composition.owner.datasets)):
        with validation.noting():
            validation.datasets.append(checked_dataset(validation, reading, composition.owner, index, verifier))


def _advice(reading: Reading, composition: Composition, inference: source.Inference) -> Iterator[Fault]:
    def about(field: str, said: str) -> Fault:
        return warning(place_of(reading.document, [field]), said, field)

    if reading.value("integration_profile") not in (None, inference.profile):
        is_unknown = inference.profile == source.UNKNOWN
        found = "The code does not show the profile" if is_unknown else f"The code looks like {inference.profile}"
        yield about("integration_profile", f"{found}: {inference.evidence}. Check the label; it changes no behaviour.")
    domain = composition.resources.settings.get("domain") if composition.resources else None
    if domain and reading.value("domain") not in (None, domain):
        yield about(
            "domain", f"It is {reading.value('domain')}, but the resources server's is {domain}. Make them agree."
        )


def _check_driver(validation: Validation, composition: Composition) -> None:
    if composition.driver is None:
        return
    module, _, function = composition.driver.partition(":")
    stem, place = module.replace(".", "/"), place_of(composition.config.tree, [DRIVER_KEY])
    if os.path.isfile(path := validation.workspace.module_file(module)) and function.isidentifier():
        validation.check_function(path, function, may_be_async=True)
    else:
        said = (
            validation.workspace.absence_of(f"{stem}.py", place.file)
            if function
            else "Write it as pkg.module:function."
        )
        validation.faults.append(Fault(place, said, DRIVER_KEY))
