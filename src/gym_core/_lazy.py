"""Loads a package's public names on first use, so that a command pays only for the modules that it needs."""

import importlib
import importlib.util
import opcode
import sys
from collections.abc import Callable
from typing import Any

# Written out, since the core must not import the adapters. A test keeps them equal to each `__all__`.
NAMES_OF_ADAPTERS = {
    "gym_adapters": (
        *("Agent", "Collector", "Engine", "Episode", "EpisodeServer", "ProcessExecutor", "Resources"),
        *("ResourcesServer", "Rollouts", "ToolError", "VerifierFixture", "load_manifest", "tool"),
        *("Bubblewrap", "Sandbox", "Unconfined", "harbor_tasks", "load_environment"),
    ),
    "gym_adapters.engines": (
        *("Chunk", "LlamaCppEngine", "OpenAIEngine", "SGLangEngine", "Sampling", "ScriptedEngine", "TokenEngine"),
        *("TransformersEngine", "VLLMEngine"),
    ),
    "gym_adapters.asgi": ("CheckpointMiddleware", "agent_app", "environment_app", "model_app", "resources_app"),
}
_PACKAGES_OF_MODULES = {
    **dict.fromkeys(("asgi", "engines", "formats", "integrations"), "gym_adapters"),
    **dict.fromkeys(("staging", "testing"), "gym_core"),
}


def public_names_of(package: str, *later: str) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """The package's `__getattr__` and `__dir__`. Its `_public` module has the names, and so may `later` ones."""

    def load(wanted: str = "") -> dict[str, Any]:
        names = vars(sys.modules[package])
        public: dict[str, Any] = {}
        for module in ("_public", *later):
            public |= _public_of(package, module)
            names.update(public)
            if wanted in public:
                return names
        names["__all__"] = sorted(public)
        return names

    def get(name: str) -> Any:
        if name == "__all__":
            return load()[name]
        missing = f"module {package!r} has no attribute {name!r}"
        # `from package import module` asks here before it imports the module.
        if name.startswith("_") or not name.isidentifier() or importlib.util.find_spec(f"{package}.{name}"):
            raise AttributeError(missing)
        if name in (names := load(name)):
            return names[name]
        home = _home_of(name)
        if home is None:
            raise AttributeError(missing)
        remedy = f"It is in {home}: write `from {home} import {name}`."
        if _is_importing():
            raise ImportError(f"cannot import name {name!r} from {package!r}. {remedy}", name=package)
        raise AttributeError(f"{missing}. {remedy}")

    return get, lambda: sorted(load())


def _public_of(package: str, module: str = "_public") -> dict[str, Any]:
    names = vars(importlib.import_module(f"{package}.{module}"))
    return {name: value for name, value in names.items() if not name.startswith("_")}


def _home_of(name: str) -> str | None:
    for package, names in NAMES_OF_ADAPTERS.items():
        if name in names:
            return package
    if name in _public_of("gym_core"):
        return "gym_core"
    return _PACKAGES_OF_MODULES.get(name)


def _is_importing() -> bool:
    """`from package import name` drops an `AttributeError`'s message, while `hasattr` can take no other error."""
    import inspect  # Slow to import, and needed only after a mistake.

    frame = inspect.currentframe()
    caller = frame and frame.f_back and frame.f_back.f_back  # Of the package's `__getattr__`.
    return caller is not None and caller.f_code.co_code[caller.f_lasti] == opcode.opmap["IMPORT_FROM"]
