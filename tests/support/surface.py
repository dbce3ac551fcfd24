"""Compares scripts/public_api.txt with the code, which must have all of it, and the guides, which may show no more."""

import inspect
import re
import runpy
from functools import cache
from importlib import import_module
from pathlib import Path

from gym_adapters import asgi
from gym_adapters.control.saving import Saving
from gym_adapters.engines import ScriptedEngine
from gym_adapters.scheduling.blocking import BlockingRollouts
from gym_adapters.scheduling.monitor import Progress
from gym_cli.app import commands
from gym_core.checkpoint.messages import CONTROL_PATH, ROUTES
from gym_core.sandbox.commands import Completed
from gym_core.seeing.pace import Pace
from support.served import Counter

ROOT = Path(__file__).parents[2]
REFERENCE = runpy.run_path(ROOT / "scripts/reference.py")
RETURNED = {
    "Completed": Completed,
    "Pace": Pace,
    "Progress": Progress,
    "Saving": Saving,
    "BlockingRollouts": BlockingRollouts,
}
NOT_GUIDES = ("api.md", "architecture.md", "development.md")

name_in = REFERENCE["name_in"]
MODULES = REFERENCE["listed"]()
LISTED_FLAGS, LISTED_ROUTES = MODULES.pop("commands"), MODULES.pop("routes")


def broken_promises():
    broken = []
    for module, entry, members, value in _entries():
        if value is None or not is_kept(entry, value):
            broken.append(f"{module}.{entry}")
            continue
        for member in members:
            if not (_has(value, name_in(member)) and is_kept(member, getattr(value, name_in(member), None))):
                broken.append(f"{module}.{name_in(entry)}.{member}")
    for listed, present in ((LISTED_FLAGS, _flags()), (LISTED_ROUTES, _routes())):
        broken += [owner for owner in listed if owner not in present]
        broken += [
            f"{owner} {each}" for owner in listed for each in listed[owner] if each not in present.get(owner, ())
        ]
    return broken


def is_kept(entry, function):
    """Whether every call that `entry` allows still works."""
    if "(" not in entry:
        return True
    actual = dict(inspect.signature(function.__init__ if inspect.isclass(function) else function).parameters)
    actual.pop("self", None)
    positional = [name for name, each in actual.items() if each.kind <= each.POSITIONAL_OR_KEYWORD]
    is_positional = True
    for position, word in enumerate(re.findall(r"[*\w]+=?", entry.partition("(")[2])):
        is_positional = is_positional and not word.startswith("*")
        if word == "*":
            continue
        parameter = actual.pop(word.strip("*="), None)
        if parameter is None or (word.endswith("=") and parameter.default is parameter.empty):
            return False
        if is_positional and positional[position : position + 1] != [parameter.name]:
            return False
    starred = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    return all(each.default is not each.empty or each.kind in starred for each in actual.values())


def guides():
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    return "\n".join(page.read_text() for page in pages if page.name not in NOT_GUIDES)


def unlisted_in(text):
    """The names, members, flags and routes of ours that the code in `text` shows and the list lacks."""
    code = "\n".join(re.findall(r"```.*?```|`[^`]+`", text, re.DOTALL))
    unlisted = _unlisted_names(code) | _unlisted_members(code)
    words = set(re.findall(r"--[\w-]+|(?<![\w/])/[\w/.-]+", code))
    for listed, present in ((LISTED_FLAGS, _flags()), (LISTED_ROUTES, _routes())):
        unlisted |= words & set().union(*present.values()).difference(*listed.values())
    return unlisted


def _unlisted_names(code):
    shown = set(re.findall(r"\bgym_(?:core|adapters|cli)(?:\.\w+)+", code))
    for module, names in re.findall(r"from (gym_[\w.]+) import (\([^)]*\)|[\w, ]+)", code):
        shown.discard(module)
        shown |= {f"{module}.{name}" for name in re.findall(r"(?<!as )\b(?!as\b)\w+", names)}
    listed = set(MODULES)
    for module, entry, members, _ in _entries():
        path = f"{module}.{name_in(entry)}"
        listed |= {path, *(f"{path}.{name_in(member)}" for member in members)}
    return shown - listed


def _unlisted_members(code):
    """The guides name an instance after its class, as in `rollouts.take`."""
    unlisted = set()
    for _, entry, members, value in _entries():
        name = name_in(entry)
        if inspect.isclass(value):
            shown = set(re.findall(rf"(?<![\w/])(?:{name}|{name.lower()})\.([a-z]\w*)", code))
            unlisted |= {f"{name}.{each}" for each in shown - set(map(name_in, members)) if _has(value, each)}
    return unlisted


def _entries():
    """Each listed name with its value, which is None if it has gone."""
    for module, entries in MODULES.items():
        for entry, members in entries.items():
            if module == "returned":
                value = RETURNED[entry]
            elif module in REFERENCE["NEEDS_ITS_PEER"]:
                value = REFERENCE["docstrings_in"](module).get(entry)
            else:
                value = getattr(import_module(module), name_in(entry), None)
            yield module, entry, members, value


def _has(cls, member):
    ours = [each for each in cls.__mro__ if each.__module__.startswith("gym_")]
    return any(member in vars(each) or member in inspect.get_annotations(each) for each in ours)


@cache
def _flags():
    found, pending = {}, [("gym", commands(None))]
    for path, command in pending:
        found[path] = {flag for each in command.params for flag in (*each.opts, *each.secondary_opts)}
        pending += [(f"{path} {name}", inner) for name, inner in getattr(command, "commands", {}).items()]
    return found


@cache
def _routes():
    url, token = "http://127.0.0.1:9", {"control_token": "token"}
    apps = {
        "resources": asgi.resources_app(Counter, **token),
        "agent": asgi.agent_app(url, url, **token),
        "environment": asgi.environment_app(url, url, **token),
        "model": asgi.model_app(ScriptedEngine(), **token),
    }
    found = {kind: {route.path for route in each.routes} for kind, each in apps.items()}
    return found | {"participant": {f"{CONTROL_PATH}/{route}" for route in ("status", *ROUTES)}}
