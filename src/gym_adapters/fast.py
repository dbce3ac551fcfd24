"""The `fast` extra: quicker libraries for the same jobs, each used where it is installed."""

import os
from functools import cache
from importlib.util import find_spec


@cache
def has(package: str) -> bool:
    return os.environ.get("GYM_FAST") != "0" and find_spec(package) is not None


def loop_options() -> dict[str, bool]:
    return {"use_uvloop": has("uvloop")}
