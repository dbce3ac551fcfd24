"""`manifest.yaml`: what a workload is, and how its config composes it."""

import re
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal, Self

from packaging.licenses import InvalidLicenseExpression, canonicalize_license_expression
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, StringConstraints, model_validator
from pydantic_core import SchemaValidator, core_schema

from gym_core.errors import closest
from gym_core.manifest.documents import Timestamp, child_of, dotted, written
from gym_core.manifest.terms import (
    AGENT_LOOP,
    CONFIG_FILE,
    DRIVER,
    VERIFIER,
    DatasetType,
    Domain,
    Profile,
    WorkloadKind,
)

MIRRORS = ("resources_server", "agent_server", "datasets", "model_server", "rollout_driver", "grading_mode")
DRIVER_PATTERN = r"^[A-Za-z_][A-Za-z0-9_]*(\.[A-Za-z_][A-Za-z0-9_]*)*:[A-Za-z_][A-Za-z0-9_]*$"

_PRIVATE_LICENCES = ("internal", "proprietary", "unknown")
_COMMON_LICENCES = (
    *("Apache-2.0", "MIT", "BSD-3-Clause", "BSD-2-Clause", "GPL-3.0-only", "MPL-2.0", "CC0-1.0", "CC-BY-4.0"),
    *("CC-BY-SA-4.0", "CC-BY-NC-4.0", "CC-BY-NC-3.0"),
)
_NEEDED_BY_PROFILE = {
    VERIFIER: ("resources_server", "model_server"),
    AGENT_LOOP: ("model_server",),
    DRIVER: ("rollout_driver",),
}


def _licence(text: str) -> str:
    try:
        return text if text in _PRIVATE_LICENCES else canonicalize_license_expression(text)
    except (InvalidLicenseExpression, RecursionError, MemoryError):
        meant = closest(text, _PRIVATE_LICENCES + _COMMON_LICENCES)
        raise ValueError(
            f"{text!r:.80} is not an SPDX expression, a LicenseRef-NAME, or one of internal, proprietary and unknown."
            + (f" Did you mean {meant!r}?" if meant else "")
        ) from None


def _no_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("It must be a number, not true or false.")
    return value


def _date(value: Any) -> str:
    text = value.text if isinstance(value, Timestamp) else str(value)
    try:
        return str(SchemaValidator(core_schema.date_schema()).validate_python(text if "-" in text else ""))
    except ValueError:
        raise ValueError(f"{text!r:.60} is not a day of the calendar. Write one like 2026-08-01.") from None


def _must(pattern: str, message: str) -> AfterValidator:
    def checked(text: str) -> str:
        if not re.search(pattern, text):
            raise ValueError(f"{text!r:.80} {message}")
        return text

    return AfterValidator(checked)


def _distinct(names: list[str]) -> list[str]:
    if len(set(names)) < len(names):
        raise ValueError(f"{next(name for name in names if names.count(name) > 1)!r} is listed twice. Keep one.")
    return names


Text = Annotated[str, StringConstraints(strict=True, strip_whitespace=True, min_length=1)]
Number = Annotated[float, Field(allow_inf_nan=False), BeforeValidator(_no_boolean)]
Count = Annotated[int, Field(ge=1), BeforeValidator(_no_boolean)]
_SOURCE = r"^((https?|ssh|git|file)://\S+|[^\s@]+@[^\s:]+:\S+)$"


def _shown(pattern: str) -> Any:
    return Field(json_schema_extra={"pattern": pattern})


class Open(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)


class Closed(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)


class Reward(Closed):
    range: tuple[Number, Number]
    """Inclusive, lowest first."""
    higher_is_better: bool

    @model_validator(mode="after")
    def _lowest_first(self) -> Self:
        if self.range[0] > self.range[1]:
            raise ValueError("range runs from high to low. Swap its ends; higher_is_better gives the direction.")
        return self


class Dataset(Closed):
    name: Text
    type: DatasetType
    jsonl_fpath: Text
    prepare_script: Text | None = None
    prompt_config: Text | None = None
    num_repeats: Count = 1


class AdoptedFrom(Closed):
    source: Annotated[Text, _shown(_SOURCE), _must(_SOURCE, "is no repository. Give a URL, or user@host:path.")]
    ref: Annotated[Text, _shown(r"^\S+$"), _must(r"^\S+$", "holds a space. Give one tag, branch or commit.")]
    reconciled: Annotated[str, BeforeValidator(_date), Field(json_schema_extra={"format": "date"})]


class Fields(Closed):
    """A manifest before the rules between its fields are checked."""

    name: Annotated[Text, _must(r"^(?!/|(.*/)?\.\.(/|$))", "leads out of the catalog. Use the folder's path in it.")]
    version: Text
    experimental: bool = True
    kind: WorkloadKind
    integration_profile: Profile
    domain: Domain
    description: Text
    modality: Text
    licensing: Annotated[Text, AfterValidator(_licence)] = "unknown"
    authors: Annotated[
        list[Text], Field(min_length=1, json_schema_extra={"uniqueItems": True}), AfterValidator(_distinct)
    ]
    reward: Reward
    determinism: Literal["seeded", "stochastic", "unknown"] = "unknown"
    config_path: Annotated[Text, _must(r"^(?!/)", "is absolute. Give it from the manifest's folder.")] = CONFIG_FILE
    dataset_owner: Text | None = None
    resources_server: Text | None = None
    agent_server: Text
    datasets: Annotated[list[Dataset], Field(min_length=1)]
    model_server: Text | None = None
    rollout_driver: (
        Annotated[Text, _shown(DRIVER_PATTERN), _must(DRIVER_PATTERN, "is not like pkg.module:function.")] | None
    ) = None
    grading_mode: Text | None = None
    session_model: Literal["episode", "step"] | None = None
    state: Literal["none", "per_session"] | None = None
    sandbox: Text | None = None
    canonical_split: Text | None = None
    prompt_source: Literal["template", "prepared", "agent"] = "template"
    standard_prompt_config: Text | None = None
    adopted_from: AdoptedFrom | None = None
    lifecycle: Literal["active", "deprecated"] = "active"


class Manifest(Fields):
    """Its attributes have the names of the YAML keys."""

    @model_validator(mode="after")
    def _follows_the_rules(self) -> Self:
        if broken := [f"{dotted(path)}: {message}" for path, message in broken_rules(self.model_dump())]:
            raise ValueError(" ".join(broken))
        return self

    def to_yaml(self) -> str:
        fields = self.model_dump(mode="json", exclude_none=True)
        for name in ("config_path", "prompt_source"):
            if fields[name] == Fields.model_fields[name].default:
                del fields[name]
        return written(fields | {"resources_server": self.resources_server})  # NeMo Gym needs that key even if null.


def broken_rules(fields: Mapping[str, Any]) -> Iterator[tuple[tuple[Any, ...], str]]:
    """The rules between fields. It takes them unchecked, so that one run can report both kinds of fault."""
    profile = str(fields.get("integration_profile"))
    source = fields.get("prompt_source", "template")
    is_benchmark = fields.get("kind") == "benchmark"
    listed = fields.get("datasets")
    datasets = [each if isinstance(each, dict) else {} for each in listed] if isinstance(listed, list) else []
    needed = dict.fromkeys(_NEEDED_BY_PROFILE.get(profile, ()), f"The profile {profile} needs it. Set it.")
    if is_benchmark:
        needed["canonical_split"] = "A benchmark needs it. Name the split that scores are reported on, such as test."
    if is_benchmark and source == "template":
        needed["standard_prompt_config"] = "A benchmark with template prompts needs it. Give the prompt file's path."
    yield from (((name,), message) for name, message in needed.items() if fields.get(name) is None)
    if source == "prepared" and fields.get("standard_prompt_config") is not None:
        yield ("standard_prompt_config",), "Prepared rows hold their own prompts. Remove it, or change prompt_source."
    if fields.get("rollout_driver") is not None and profile != DRIVER:
        yield ("rollout_driver",), f"Only the profile {DRIVER} has one. Change the profile, or remove it."
    names = [str(child_of(each, "name")).strip() for each in datasets]
    for index, dataset in enumerate(datasets):
        if dataset.get("prompt_config") is not None and source in ("prepared", "agent"):
            yield ("datasets", index, "prompt_config"), "It needs `prompt_source: template`. Set that, or remove it."
        if dataset.get("type") == "benchmark" and dataset.get("prepare_script") is None:
            yield ("datasets", index, "prepare_script"), "A benchmark dataset needs it. Name the script that writes it."
        if "name" in dataset and names.index(names[index]) < index:
            yield ("datasets", index, "name"), f"{names[index]!r} is used twice. Give each dataset its own name."
    if is_benchmark and datasets and not any(each.get("type") == "benchmark" for each in datasets):
        yield ("datasets",), "A benchmark needs a dataset of type benchmark. Add one, or make it an environment."


def json_schema() -> dict[str, Any]:
    """It cannot say that dataset names differ, that a licence is SPDX, or that a range is in order."""

    def when(condition: dict[str, Any], then: dict[str, Any], required: list[str] | None = None) -> dict[str, Any]:
        return {
            "if": {"properties": condition, "required": list(condition) if required is None else required},
            "then": then,
        }

    def given(*names: str) -> dict[str, Any]:
        return {"required": list(names), "properties": {name: {"type": "string"} for name in names}}

    def absent(name: str) -> dict[str, Any]:
        return {"properties": {name: {"type": "null"}}}

    benchmark = {"kind": {"const": "benchmark"}}
    of_that_type = {"type": {"const": "benchmark"}}
    rules = [
        *(when({"integration_profile": {"const": each}}, given(*names)) for each, names in _NEEDED_BY_PROFILE.items()),
        when(benchmark, given("canonical_split")),
        when(benchmark, {"properties": {"datasets": {"contains": {"properties": of_that_type}}}}),
        when(benchmark | {"prompt_source": {"const": "template"}}, given("standard_prompt_config"), ["kind"]),
        when({"prompt_source": {"const": "prepared"}}, absent("standard_prompt_config")),
        when(
            {"prompt_source": {"not": {"const": "template"}}},
            {"properties": {"datasets": {"items": absent("prompt_config")}}},
        ),
        when({"integration_profile": {"not": {"const": DRIVER}}}, absent("rollout_driver")),
        {"properties": {"datasets": {"items": when(of_that_type, given("prepare_script"))}}},
    ]
    about = {"$schema": "https://json-schema.org/draft/2020-12/schema", "$id": "environment-manifest.schema.json"}
    return about | Manifest.model_json_schema() | {"description": "A workload's manifest.yaml.", "allOf": rules}
