"""How to start a server that was written for NeMo Gym, as its own launcher would."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import anyio
import yaml

from gym_adapters.http import Server, Unreachable
from gym_adapters.workspace.dependencies import server_folder
from gym_adapters.workspace.roots import EXTRA_ROOTS, Workspace
from gym_core import SetupError
from gym_core.manifest.config import Instance
from gym_core.manifest.terms import INSTANCE_VARIABLE, TREE_VARIABLE

_CHILD = Path(__file__).parents[1] / "integrations" / "nemo_gym_child.py"


def launch_of(
    workspace: Workspace, instance: Instance, python: Path, tree: Mapping[str, Any], inherited: Mapping[str, str]
) -> tuple[list[object], dict[str, str], Path]:
    """The command, its environment and its folder."""
    entrypoint = workspace.entrypoint_of(instance)
    folder = server_folder(entrypoint)

    def before(name: str, *paths: Path) -> str:
        return os.pathsep.join(filter(None, [*map(str, dict.fromkeys(paths)), inherited.get(name)]))

    environment = {
        **inherited,
        TREE_VARIABLE: yaml.safe_dump(tree, sort_keys=False),
        INSTANCE_VARIABLE: instance.name,
        EXTRA_ROOTS: str(folder.parents[1]),
        "PYTHONPATH": before("PYTHONPATH", entrypoint.parent, folder, folder.parents[1]),
        "PATH": before("PATH", python.parent),
        "VIRTUAL_ENV": str(python.parents[1]),
        "RAY_ENABLE_AUTO_CONNECT": "0",  # Or the first remote call would start a cluster.
    }
    # -P, since the script's own folder has a nemo_gym.py and a ray.py.
    return [python, "-P", _CHILD, entrypoint], environment, folder


def check_reachable(name: str, url: str) -> None:
    """NeMo Gym's model servers try a dead address without end, and say nothing."""
    try:
        anyio.run(Server(url).probe, "/models")
    except Unreachable as error:
        raise SetupError(f"{error} It is the model behind {name}. Start it, or give --judge {name}=URL.") from None
