"""docs/api.md, from the public names and their docstrings."""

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
    "gym_adapters.integrations.trl": "[Training](training.md)",
    "gym_adapters.integrations.ray": "[Training](training.md#ray)",
    "gym_adapters.integrations.nemo_gym": "[Coming from NeMo Gym](nemo-gym.md)",
    "gym_core": "[Protocol](protocol.md), [Exact tokens](tokens.md)",
    "gym_core.staging": "[NeMo RL](nemo-rl.md)",
    "gym_core.testing": "[Testing](testing.md)",
}
# You are given these, or you only hand them over.
NOT_MADE = ("Collector", "Episode", "Outcome", "Group")
OPAQUE = ("EpisodeServer", "ResourcesServer", "ProcessExecutor", "RayExecutor")
# The runtime's own use of public classes.
INTERNAL = (
    *("Participant.running_steps", "Outcome.from_bytes", "Checkpoint.from_folders", "Conversation.prefixes"),
    *("Response.of", "Response.echoing", "Response.mark_truncated", "CaptureLedger.owners_of", "RecordStore.owners_of"),
    *("Controller.parts_of", "Controller.unnamed", "Participant.end_abandoned", "Participant.run_key"),
    *("Participant.holds_still", "Activations.index_from", "RetiredAttempts.retired_sessions", "Engine.__init__"),
    *("TrainerSettings.discovers", "TrainerSettings.names_attempts", "TransformersEngine.wait_until_quiet"),
    *("EngineContract.pytestmark", "Saving.run", "Saving.fixed"),
)


def first_sentence(text):
    return " ".join((text or "").split("\n\n")[0].split()).replace("|", "\\|")


def call_of(name, function):
    """`name=` marks an optional parameter."""
    given = [each for each in inspect.signature(function).parameters.values() if each.name not in ("self", "cls")]
    stars = {inspect.Parameter.VAR_POSITIONAL: "*", inspect.Parameter.VAR_KEYWORD: "**"}
    words = (stars.get(each.kind, "") + each.name + "=" * (each.default is not each.empty) for each in given)
    return f"{'await ' * inspect.iscoroutinefunction(function)}{name}({', '.join(words)})"


def members_of(cls):
    if issubclass(cls, Enum):
        return [each.value for each in cls]
    ours = [each for each in reversed(cls.__mro__) if each.__module__.startswith("gym_")]
    found = {name: value for each in ours for name, value in (inspect.get_annotations(each) | dict(vars(each))).items()}
    shown = {
        name: getattr(value, "__func__", value)
        for name, value in found.items()
        if not name.startswith(("_", "model_c", "test_"))
    }
    is_rule = lambda value: any("hypothesis" in mark for mark in getattr(value, "__dict__", ()))  # noqa: E731
    return [
        call_of(name, value) if inspect.isfunction(value) else name
        for name, value in shown.items()
        if not is_rule(value) and f"{cls.__name__}.{name}" not in INTERNAL
    ]


def row_of(name, value):
    if inspect.isclass(value):
        has_own = (
            "__init__" in vars(value) and inspect.isfunction(value.__init__) and not getattr(value, "_is_protocol", 0)
        )
        title = call_of(name, value.__init__) if has_own and name not in NOT_MADE else name
        members = ", ".join(f"`{each}`" for each in members_of(value) if name not in OPAQUE)
        return f"| `{title}` | {first_sentence(vars(value).get('__doc__'))}{members and '<br>'}{members} |"
    return f"| `{call_of(name, value) if callable(value) else name}` | {first_sentence(value.__doc__)} |"


def rows_from_source(module):
    """For a module that cannot be imported without its peer."""
    tree = ast.parse(Path(find_spec(module).origin).read_text())
    [listed] = [ast.literal_eval(each.value) for each in tree.body if ast.unparse(each).startswith("__all__")]
    return [
        f"| `{each.name}` | {first_sentence(ast.get_docstring(each))} |"
        for each in tree.body
        if getattr(each, "name", "") in listed
    ]


def reference():
    lines, errors = (
        [
            "# API reference",
            "",
            "What is not here or in a guide may change. `name=` marks an optional parameter.",
        ],
        [],
    )
    for name, guides in GUIDES.items():
        lines += ["", f"## `{name}`", "", f"See {guides}.", "", "| Name | Meaning and members |", "|---|---|"]
        if name.endswith("trl"):
            lines += rows_from_source(name)
            continue
        for each in sorted((module := import_module(name)).__all__):
            if inspect.isclass(value := getattr(module, each)) and issubclass(value, GymError):
                errors.append(f"| `{each}` | `{value.code}` | {first_sentence(vars(value).get('__doc__'))} |")
            else:
                lines.append(row_of(each, value))
    heads = ["", "## Errors", "", "All are in `gym_core`.", "", "| Class | `code` | Meaning |", "|---|---|---|"]
    return "\n".join([*lines, *heads, *errors, ""])
