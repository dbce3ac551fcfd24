"""Loads a package's public names on first use, so that a command pays only for the modules that it needs."""

import importlib
import importlib.util
import sys
from collections.abc import Callable
from typing import Any


def public_names_of(package: str) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """The package's `__getattr__` and `__dir__`. Its `_public` module has the names."""

    def load() -> dict[str, Any]:
        public, names = importlib.import_module(f"{package}._public"), vars(sys.modules[package])
        names.update({name: getattr(public, name) for name in ("__all__", *public.__all__)})
        return names

    def get(name: str) -> Any:
        # `from package import module` asks here before it imports the module.
        is_public = name == "__all__" or not (name.startswith("_") or importlib.util.find_spec(f"{package}.{name}"))
        if is_public and name in (names := load()):
            return names[name]
        raise AttributeError(f"module {package!r} has no attribute {name!r}")

    return get, lambda: sorted(load())
