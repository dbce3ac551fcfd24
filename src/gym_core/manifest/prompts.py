"""Prompt files, which turn a benchmark's rows into requests."""

import re
import string
from collections.abc import Iterator
from itertools import groupby
from typing import Any, NamedTuple, Self

from gym_core.errors import InputError, closest, did_you_mean
from gym_core.manifest.documents import Map, place_of
from gym_core.manifest.faults import Fault, raise_errors, warning
from gym_core.rollout.task import PARAMS

_ROLES = ("system", "user")


def has_input(row: Any) -> bool:
    return isinstance(row, dict) and isinstance(row.get(PARAMS), dict) and bool(row[PARAMS].get("input"))


class Prompt(NamedTuple):
    file: str
    templates: dict[str, str]
    warnings: tuple[Fault, ...] = ()

    @classmethod
    def read(cls, document: Map, text: str = "") -> Self:
        faults = []
        for key in document.keys() - _ROLES:
            if meant := closest(key, _ROLES, cutoff=0.8):
                faults.append(Fault(place_of(document, [key]), f"It would be ignored. Did you mean {meant!r}?", key))
        templates = {role: document.get(role) for role in _ROLES if role == "user" or document.get(role) is not None}
        for role, template in templates.items():
            if message := _fault_in(template):
                faults.append(Fault(place_of(document, [role]), message, role))
        raise_errors(faults)
        texts = {role: str(template) for role, template in templates.items()}
        return cls(document.place.file, texts, tuple(_doubts(document, texts, text)))

    def applied_to(self, row: Any) -> Any:
        if not isinstance(row, dict) or not isinstance(params := row.get(PARAMS) or {}, dict):
            return row
        if has_input(row):
            raise InputError(
                f"It has an input, which {self.file} would replace. Remove it, or use `prompt_source: prepared`."
            )
        try:
            messages = [{"role": role, "content": text.format_map(row)} for role, text in self.templates.items()]
        except KeyError as error:
            hint = did_you_mean(str(error.args[0]), row) or " Add it, or write {{ and }} for literal braces."
            raise InputError(f"{self.file} needs the field {error}, which the row lacks.{hint}") from None
        except (IndexError, TypeError, ValueError, AttributeError) as error:
            raise InputError(f"{self.file} does not fit the row: {error}. Mend one of them.") from None
        return row | {PARAMS: params | {"input": messages}}


def _doubts(document: Map, templates: dict[str, str], text: str) -> Iterator[Fault]:
    """Signs that YAML has read something other than what was meant."""
    for role, template in templates.items():
        if re.search(r"[\x00-\x08\x0b\x0c\x0e-\x1f]", template):
            message = "It holds a control character: double quotes turn \\b or \\f into one. Use single quotes."
            yield warning(place_of(document, [role]), message, role)
        if re.search(rf"(?m)^{role}: +[^\s\"'|>].*? #(\S|.*\{{)", text):
            yield warning(place_of(document, [role]), "A ' #' ends it, as a comment. Put it in single quotes.", role)
    if not any(name for each in templates.values() for _, name, _, _ in string.Formatter().parse(each)):
        message = "It uses no field, so every row gets the same prompt. Write one as {field}."
        yield warning(place_of(document, ["user"]), message, "user")


def _fault_in(template: object) -> str | None:
    if not isinstance(template, str):
        return "It must be text. Write it in quotes, or as a block after `|`."
    try:
        fields = [(name, spec or "") for _, name, spec, _ in string.Formatter().parse(template) if name is not None]
    except ValueError:
        return "It has a brace without its partner. Write {{ and }} for literal braces."
    for name, spec in fields:
        if not name or name[0].isdigit():
            return (
                f"{{{name}}} names no field of the row. For literal braces, as in \\boxed{{}}, write \\boxed{{{{}}}}."
            )
        is_very_wide = any(len(list(run)) > 4 for is_digit, run in groupby(spec, str.isdigit) if is_digit)
        if "._" in name or "{" in spec or is_very_wide:
            return (
                f"{{{name}}} does more than show a field. Use a plain {{field}}, or {{{{ and }}}} for literal braces."
            )
    return None
