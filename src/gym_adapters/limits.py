"""The size limits that users can set."""

import os

from gym_core.errors import InputError


def max_bytes() -> int:
    """Of one row, request or reply."""
    return _mebibytes("GYM_MAX_MIB", 64) << 20


def max_yaml_mebibytes() -> int:
    return _mebibytes("GYM_MAX_YAML_MIB", 1)


def too_large(limit: int) -> str:
    return f"over the limit of {limit >> 20} MiB ($GYM_MAX_MIB sets it)"


def _mebibytes(variable: str, default: int) -> int:
    text = os.environ.get(variable, str(default)).strip()
    if not (text.isascii() and text.isdigit() and int(text)):
        raise InputError(f"${variable} is {text!r}. Set it to a whole number of MiB, or unset it.")
    return int(text)
