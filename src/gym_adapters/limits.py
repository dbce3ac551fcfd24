"""The limits that users can set."""

import os
from typing import Any

from gym_core import strict_json
from gym_core.errors import InputError

_PARSED_FACTOR = 4


def max_bytes() -> int:
    """Of one row, request or reply."""
    return _mebibytes("GYM_MAX_MIB", 64) << 20


def max_yaml_mebibytes() -> int:
    return _mebibytes("GYM_MAX_YAML_MIB", 1)


def too_large(limit: int) -> str:
    return f"over the limit of {limit >> 20} MiB ($GYM_MAX_MIB sets it)"


def too_many_values(text: bytes | str, limit: int) -> str | None:
    """Why JSON within the size limit must still not be parsed, if so."""
    budget = _PARSED_FACTOR * limit
    if strict_json.fits_in_memory(text, budget):
        return None
    return (
        f"made of so many values that it would take over {budget >> 20} MiB of memory "
        f"({_PARSED_FACTOR} times the limit that $GYM_MAX_MIB sets)"
    )


def check_positive(**numbers: Any) -> None:
    for name, number in numbers.items():
        is_seconds = name.endswith("timeout")
        is_number = isinstance(number, int) or (is_seconds and isinstance(number, float))
        if isinstance(number, bool) or not (is_number and number > 0):
            wanted = "number of seconds" if is_seconds else "whole number"
            raise InputError(f"{name} must be a {wanted} above 0, not {number!r}.")


def _mebibytes(variable: str, default: int) -> int:
    if (given := os.environ.get(variable)) is None:
        return default
    text = given.strip()
    if not (text.isascii() and text.isdigit() and int(text)):
        raise InputError(f"${variable} is {text!r}. Set it to a whole number of MiB, or unset it.")
    return int(text)
