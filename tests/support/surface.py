"""All that a program may rely on: names with their parameters, flags and routes. As a script it records them."""

import inspect
import re
import runpy
from ast import literal_eval
from enum import Enum
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import typer

from gym_adapters import asgi
from gym_adapters.engines import ScriptedEngine
from gym_adapters.runtime.blocking import BlockingRollouts
from gym_adapters.runtime.rollouts import Progress
from gym_adapters.runtime.saving import Saving
from gym_cli.app import app
from gym_core.checkpoint.hooks import Work
from gym_core.checkpoint.messages import CONTROL_PATH, ROUTES
from support.served import Counter

LISTING = Path(__file__).parents[1] / "data/public_surface.txt"
MODULES = (
    *("gym_core", "gym_core.staging", "gym_core.testing", "gym_core.testing.strategies"),
    *("gym_adapters", "gym_adapters.engines", "gym_adapters.asgi", "gym_adapters.formats"),
    *("gym_adapters.integrations.nemo_gym", "gym_adapters.integrations.ray"),
)
RETURNED = (Progress, Saving, BlockingRollouts, Work)  # Programs use their members, and never import or make them.
REFERENCE = runpy.run_path(Path(__file__).parents[2] / "scripts/reference.py")


def surface():
    names = (
        line
        for module in map(import_module, MODULES)
        for name in module.__all__
        for line in _python(f"{module.__name__}.{name}", getattr(module, name))
    )
    # Importing it needs TRL.
    source = Path(find_spec("gym_adapters.integrations.trl").origin).read_text()
    trl = (f"gym_adapters.integrations.trl.{name}" for name in literal_eval(re.search("__all__ = (.*)", source)[1]))
    members = (line for each in RETURNED for line in _python(each.__name__, each) if ".__init__" not in line)
    return sorted({*names, *members, *trl, "gym_cli.main", *_flags("gym", typer.main.get_command(app)), *_routes()})


def _python(path, value, is_member=False):
    yield path
    if inspect.isclass(value) and not is_member:
        ours = [each for each in value.__mro__ if each.__module__.startswith("gym_")]
        members = {name for each in ours for name in (*vars(each), *inspect.get_annotations(each))}
        members = members & {"__init__"} if value.__name__ in REFERENCE["OPAQUE"] else members
        members -= {"__init__"} if value.__name__ in REFERENCE["NOT_MADE"] else set()
        members = {name for name in members if f"{value.__name__}.{name}" not in REFERENCE["INTERNAL"]}
        for name in sorted(name for name in members if not name.startswith(("_", "model_")) or name == "__init__"):
            member = inspect.getattr_static(value, name, None)
            is_rule = any(mark.startswith("hypothesis_stateful") for mark in getattr(member, "__dict__", ()))
            if not (is_rule or name.startswith("test_") or (name == "__init__" and issubclass(value, Enum))):
                yield from _python(f"{path}.{name}", member, True)
    elif inspect.isfunction(value := getattr(value, "__func__", value)):
        given = [each for name, each in inspect.signature(value).parameters.items() if name not in ("self", "cls")]
        for position, each in enumerate(given):
            yield f"{path}({each.name})" + (f" at {position}" if each.kind <= each.POSITIONAL_OR_KEYWORD else "")
            yield from [f"{path}({each.name}) is optional"] * (each.default is not each.empty)


def _flags(path, command):
    yield path
    yield from (
        f"{path} {flag}" for each in command.params for flag in (*each.opts, *each.secondary_opts) if flag[0] == "-"
    )
    for name, inner in getattr(command, "commands", {}).items():
        yield from _flags(f"{path} {name}", inner)


def _routes():
    url, token = "http://127.0.0.1:9", {"control_token": "token"}
    apps = {
        "resources": asgi.resources_app(Counter, **token),
        "agent": asgi.agent_app(url, url, **token),
        "environment": asgi.environment_app(url, url, **token),
        "model": asgi.model_app(ScriptedEngine(), **token),
    }
    yield from (f"{kind} {route.path}" for kind, each in apps.items() for route in each.routes)
    yield from (f"participant {CONTROL_PATH}/{route}" for route in ("status", *ROUTES))


if __name__ == "__main__":
    LISTING.write_text("\n".join(surface()) + "\n")
