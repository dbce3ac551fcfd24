"""From the words of `--environment` to a `Resources` class."""

import importlib
import importlib.util
from typing import Any, cast
from urllib.parse import parse_qsl

from gym_adapters.environments.resources import Resources
from gym_adapters.user_code import load
from gym_core import InputError, SetupError, strict_json
from gym_core.errors import closest

_PACKAGES = {"gymnasium": "gymnasium", "textarena": "textarena", "openenv": "websockets"}
"""Each kind has a module here and an extra of its name, and needs this package."""


def is_foreign(spec: str) -> bool:
    kind, colon, _ = spec.partition(":")
    return bool(colon) and kind in _PACKAGES


def load_environment(spec: str, /, **options: Any) -> type[Resources]:
    """The class for `gymnasium:ID`, `textarena:ID`, `openenv:URL` or `FILE.py:Class`.

    The first three take options, here or after the name, as in `gymnasium:FrozenLake-v1?is_slippery=false`.
    """
    kind, _, rest = spec.partition(":")
    if not is_foreign(spec):
        if kind.isidentifier() and (meant := closest(kind.lower(), _PACKAGES, cutoff=0.5)):
            raise InputError(f"{kind!r} is no kind of environment. Write {meant}:{rest}, or FILE.py:Class.")
        if options:
            raise InputError(f"{spec} is a class of your own, so it takes no options such as {min(options)!r}.")
        return cast(type[Resources], load(spec))
    if importlib.util.find_spec(_PACKAGES[kind]) is None:
        raise SetupError(f"{kind}: environments need the {kind} extra. Install gym-core with [{kind}].")
    name, _, query = rest.partition("?")
    written = {key: _value_of(text) for key, text in parse_qsl(query, keep_blank_values=True)}
    module = importlib.import_module(f"gym_adapters.foreign.{kind}")
    return cast(type[Resources], module.environment(name, written | options))


def _value_of(text: str) -> Any:
    """Python's spellings count too: as a string, `False` would be true."""
    try:
        return strict_json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
    except ValueError:
        return text
