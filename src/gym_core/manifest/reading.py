"""From a manifest's text to the model, with every fault in words that its author can act on."""

import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, get_args

from pydantic import BaseModel, ValidationError

from gym_core.errors import did_you_mean
from gym_core.manifest.documents import Map, Timestamp, child_of, dotted, place_of, read_mapping
from gym_core.manifest.faults import Fault, warning
from gym_core.manifest.model import MIRRORS, Dataset, Fields, Manifest, broken_rules

_SEMANTIC_VERSION = re.compile(r"(0|[1-9]\d*)(\.(0|[1-9]\d*)){2}(-[\w.-]+)?(\+[\w.-]+)?")
_OTHER_WORDS = {"license": "licensing", "licence": "licensing", "profile": "integration_profile"}
_READ_AS = {bool: "true or false", int: "a number", float: "a number", Timestamp: "a date"}
_EXPECTED = {"list": "a list, as in [a, b]", "tuple": "a list, as in [0, 1]", "model": "a mapping", "dict": "a mapping"}


class Reading(NamedTuple):
    document: Map
    manifest: Manifest | None
    faults: list[Fault]

    def is_sound(self, field: str) -> bool:
        return not any(fault.field.partition(".")[0] == field and not fault.is_warning for fault in self.faults)

    def value(self, field: str) -> Any:
        """A simple field's value, even if others are wrong. None if this one is."""
        if self.manifest:
            return getattr(self.manifest, field)
        value = self.document.get(field, Fields.model_fields[field].default) if self.is_sound(field) else None
        return value.strip() if isinstance(value, str) else value

    def mirror(self, field: str) -> Any:
        """A sound mirror's value, as plain data."""
        if field == "datasets":
            return [Dataset.model_validate(each).model_dump() for each in self.document[field]]
        return self.value(field)


def read_manifest(text: str, file: str, mebibytes: int = 1) -> Reading:
    """Raises only where the text is not a YAML mapping."""
    document = read_mapping(text, file, mebibytes=mebibytes)
    faults = list[Fault]()
    fields = None
    try:
        fields = Fields.model_validate(document)
    except ValidationError as error:
        faults += explained(error, Fields, document)
    failed = {fault.field for fault in faults}
    for path, message in broken_rules(document):
        if (name := dotted(path)) not in failed:
            faults.append(Fault(place_of(document, path), message, name))
    for index, fault in enumerate(faults):
        if fault.field in MIRRORS and fault.field not in document:
            faults[index] = fault._replace(
                message=f"{fault.message} `gym env validate --sync` copies it from the config."
            )
    manifest = Manifest.model_construct(**vars(fields)) if fields and not faults else None
    return Reading(document, manifest, faults + list(_advice(document)))


def explained(error: ValidationError, model: type[BaseModel], document: Any, prefix: str = "") -> Iterator[Fault]:
    for found in error.errors():
        path = found["loc"]
        yield Fault(place_of(document, path), _message(found, model, document), prefix + dotted(path))


def _message(found: Any, model: type[BaseModel], document: Any) -> str:
    kind, given, path = found["type"], found["input"], found["loc"]
    parent = child_of(document, *path[:-1])
    if kind == "missing":
        return "It is missing. Give exactly two ends." if isinstance(path[-1], int) else "It is missing. Add it."
    if kind == "extra_forbidden":
        known = _model_at(model, path[:-1]).model_fields
        hint = did_you_mean(_OTHER_WORDS.get(path[-1].lower(), path[-1]), known.keys() - parent.keys())
        return f"There is no such key.{hint or ' Remove it.'}"
    if given is None:
        return "It has no value. Give it one, or remove the key."
    if kind == "literal_error":
        choices = re.findall(r"'([^']*)'", found["ctx"]["expected"])
        return f"{given!r:.60} is not one of {', '.join(choices)}.{did_you_mean(str(given), choices)}"
    if kind == "string_type" and type(given) in _READ_AS:
        spelled = getattr(parent, "spellings", {}).get(path[-1], given)
        return f"YAML reads {spelled} as {_READ_AS[type(given)]}, but it must be text. Put it in quotes: '{spelled}'."
    if kind in ("string_too_short", "too_short"):
        return "It is empty. Give it a value."
    if kind.endswith("_type") and (expected := _EXPECTED.get(kind.partition("_")[0])):
        return f"It must be {expected}, not {given!r:.60}."
    if kind == "value_error":
        return str(found["ctx"]["error"])
    return f"{found['msg'].replace('Input', 'It').replace('Tuple', 'It').rstrip('.')}, but is {given!r:.60}."


def _model_at(model: type[BaseModel], path: Iterable[Any]) -> type[BaseModel]:
    for key in (key for key in path if isinstance(key, str)):
        hints: list[Any] = [model.model_fields[key].annotation]
        while not (isinstance(hint := hints.pop(0), type) and issubclass(hint, BaseModel)):
            hints += get_args(hint)
        model = hint
    return model


def _advice(document: Map) -> Iterator[Fault]:
    if isinstance(version := document.get("version"), str) and not _SEMANTIC_VERSION.fullmatch(version.strip()):
        message = f"{version!r:.60} is not a semantic version. Use one like 1.2.0, so that results can be compared."
        yield warning(place_of(document, ["version"]), message, "version")
    if "resources_server" not in document:
        message = "NeMo Gym needs this key even where there is no such server. Add `resources_server: null`."
        yield warning(document.place, message, "resources_server")
    datasets = document.get("datasets")
    counts = [("datasets", index, "num_repeats") for index in range(len(datasets) if isinstance(datasets, list) else 0)]
    for path in [("reward", "range", 0), ("reward", "range", 1), *counts]:
        spelled = getattr(child_of(document, *path[:-1]), "spellings", {}).get(path[-1], "")
        if re.fullmatch(r"[-+]?0[0-7_]+", spelled):
            message = f"YAML reads {spelled} as the octal number {child_of(document, *path)}. Remove the leading zero."
            yield warning(place_of(document, path), message, dotted(path))
