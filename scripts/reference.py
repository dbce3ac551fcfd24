"""docs/api.md, from the names in public_api.txt and their docstrings."""

import ast
import inspect
from enum import Enum
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

from gym_core import GymError

GUIDES = {
    "gym_adapters": "[Environments](environments.md), [Agents](agents.md), [Rollouts](rollouts.md)",
    "gym_adapters.engines": "[Engines](engines.md)",
    "gym_adapters.asgi": "[Servers](serving.md)",
    "gym_adapters.formats": "[Training](training.md#groups-and-formats)",
    "gym_adapters.integrations.trl": "[TRL](trl.md)",
    "gym_adapters.integrations.ray": "[Workers](workers.md#on-a-ray-cluster)",
    "gym_adapters.integrations.nemo_gym": "[Coming from NeMo Gym](nemo-gym.md)",
    "gym_core": "[Protocol](protocol.md), [Exact tokens](tokens.md)",
    "gym_core.staging": "[NeMo RL](nemo-rl.md)",
    "gym_core.testing": "[Testing](testing.md)",
}
NEEDS_ITS_PEER = [f"gym_adapters.integrations.{name}" for name in ("trl", "verl", "skyrl", "mini_swe_agent")]
LISTING = Path(__file__).with_name("public_api.txt")


def listed() -> dict[str, dict[str, list[str]]]:
    """Each section's entries, with the indented lines under each."""
    sections: dict[str, dict[str, list[str]]] = {}
    for line in LISTING.read_text().splitlines():
        if line.startswith("["):
            entries = sections.setdefault(line.strip("[]"), {})
        elif line[:1].isalpha():
            members = entries.setdefault(line, [])
        elif line.startswith(" "):
            members.append(line.strip())
    return sections


def name_in(entry: str) -> str:
    return entry.partition("(")[0]


def first_sentence(text: str | None) -> str:
    return " ".join((text or "").split("\n\n")[0].split()).replace("|", "\\|")


def shown(entry: str, value: object) -> str:
    if isinstance(value, Enum):
        return f"`{value.value}`"
    call = entry.replace("*, ", "")
    return f"`await {call}`" if inspect.iscoroutinefunction(value) else f"`{call}`"


def row_of(entry: str, members: list[str], value: object) -> str:
    meaning = first_sentence(value.__doc__)
    if members:
        meaning += "<br>" + ", ".join(shown(each, getattr(value, name_in(each), None)) for each in members)
    return f"| {shown(entry, value)} | {meaning} |"


def docstrings_in(module: str) -> dict[str, str | None]:
    """For a module that cannot be imported without its peer."""
    tree = ast.parse(Path(find_spec(module).origin).read_text())
    found = {}
    for each in ast.walk(tree):
        if isinstance(each, ast.ImportFrom) and (each.module or "").startswith(f"{module}_"):
            found |= docstrings_in(each.module)  # A part of it that has a file of its own.
    return found | {each.name: ast.get_docstring(each) for each in tree.body if hasattr(each, "name")}


def reference() -> str:
    lines = ["# API reference", "", "What is not here or in a guide may change. `name=` marks an optional parameter."]
    errors = ["", "## Errors", "", "All are in `gym_core`.", "", "| Class | `code` | Meaning |", "|---|---|---|"]
    sections = listed()
    for module, guides in GUIDES.items():
        lines += ["", f"## `{module}`", "", f"See {guides}.", "", "| Name | Meaning and members |", "|---|---|"]
        for entry, members in sections[module].items():
            name = name_in(entry)
            if module in NEEDS_ITS_PEER:
                lines.append(f"| `{entry}` | {first_sentence(docstrings_in(module)[name])} |")
                continue
            value = getattr(import_module(module), name)
            if inspect.isclass(value) and issubclass(value, GymError):
                errors.append(f"| `{name}` | `{value.code}` | {first_sentence(value.__doc__)} |")
            else:
                lines.append(row_of(entry, members, value))
    return "\n".join([*lines, *errors, ""])
