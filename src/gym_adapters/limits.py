"""The size limit on one row, request or reply."""

import os

from gym_core.errors import InputError


def max_bytes() -> int:
    mebibytes = os.environ.get("GYM_MAX_MIB", "64").strip()
    if not (mebibytes.isascii() and mebibytes.isdigit() and int(mebibytes)):
        raise InputError(f"$GYM_MAX_MIB is {mebibytes!r}. Set it to a whole number of MiB, or unset it.")
    return int(mebibytes) * 2**20


def too_large(limit: int) -> str:
    return f"over the limit of {limit >> 20} MiB ($GYM_MAX_MIB sets it)"
