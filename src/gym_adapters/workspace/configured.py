"""One of our servers as NeMo Gym's launcher starts it: from two environment variables."""

import logging
import os
import socket
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import anyio
from attrs import frozen

from gym_adapters.http import Server, Unreachable
from gym_adapters.workspace.roots import Workspace, config_in, filled_in
from gym_core.checkpoint.wire import CAPTURE_TOKEN
from gym_core.errors import InputError, SetupError
from gym_core.keys import JUDGE_KEY, MODEL_KEY, RUN_SERVERS
from gym_core.manifest import launching
from gym_core.manifest.config import Instance
from gym_core.manifest.documents import Map, located
from gym_core.manifest.terms import INSTANCE_VARIABLE, TREE_VARIABLE

_log = logging.getLogger(__name__)

_PEER_SECONDS = 1800.0  # The launcher starts all servers at once, and some first build their dependencies.


@frozen
class Configured:
    tree: Map
    instance: Instance

    @classmethod
    def read(cls) -> "Configured":
        if not (os.environ.get(TREE_VARIABLE) and os.environ.get(INSTANCE_VARIABLE)):
            raise InputError(
                f"Set both ${TREE_VARIABLE}, the whole config, and ${INSTANCE_VARIABLE}, this server's name."
            )
        written = config_in(os.environ[TREE_VARIABLE], f"${TREE_VARIABLE}")
        tree = located(filled_in(written), written.place)
        return cls(tree, launching.instance_in(tree, os.environ[INSTANCE_VARIABLE]))

    @property
    def kind(self) -> str:
        return launching.KINDS[self.instance.type]

    def options(self) -> dict[str, Any]:
        options = launching.options_of(self.tree, self.instance)
        code_option = {"resources": "environment", "agent": "agent"}.get(self.kind)
        if code_option and self._entrypoint().is_file():
            return {code_option: str(self._entrypoint())} | options
        return options

    def set_secrets(self) -> None:
        """The launcher gives all servers the same variables, so each keeps only those that are meant for it."""
        if token := launching.control_token_in(self.tree):
            os.environ["GYM_CONTROL_TOKEN"] = token
        chosen, own = launching.options_of(self.tree, self.instance), launching.own_options_of(self.instance)
        # The variable is the policy's key, and would stand above one in the config.
        if "model_api_key" in chosen | own or launching.is_only_a_judge(self.tree, self.instance):
            os.environ.pop(MODEL_KEY, None)
        if "judge" in chosen and "judge" not in own:  # These are model servers, which have their own keys.
            os.environ.pop(JUDGE_KEY, None)
        os.environ[RUN_SERVERS] = " ".join(launching.urls_in(self.tree))
        if self.kind == "model":
            self._set_capture_token(is_needed=bool((chosen | own).get("external_staging")))

    def check_checkpoints(self, *, takes_part: bool, has_root: bool) -> None:
        launching.check_checkpoints(self.tree, self.instance, takes_part=takes_part, has_root=has_root)

    def wait_for_peers(self) -> None:
        peers = launching.peers_of(self.tree, self.instance)
        _wait_for({f"{name} at {host}:{port}": partial(_listens, (host, port)) for name, (host, port) in peers.items()})

    def wait_for_workers(self, urls: Iterable[str]) -> None:
        """NeMo RL starts its servers while its workers load the model. Their ports listen long before they answer."""
        _wait_for({Server(url).address: partial(_answers, url) for url in urls})

    def _set_capture_token(self, *, is_needed: bool) -> None:
        name = launching.capture_token_variable(self.tree)
        if is_needed and not os.environ.get(name):
            raise SetupError(f"With external staging the trainer needs a token for the manifests. Set ${name}.")
        os.environ[CAPTURE_TOKEN] = os.environ.get(name, "")

    def _entrypoint(self) -> Path:
        """The launcher runs it in its own folder."""
        if "entrypoint" not in self.instance.settings:
            return Path()
        here = Path(str(self.instance.settings["entrypoint"])).absolute()
        return here if here.is_file() else Workspace().entrypoint_of(self.instance)


def _wait_for(servers: Mapping[str, Callable[[], bool]]) -> None:
    deadline = time.monotonic() + _PEER_SECONDS
    for name, is_up in servers.items():
        if is_up():
            continue
        _log.warning("Waiting for %s.", name)
        while not is_up():
            if time.monotonic() > deadline:
                raise SetupError(f"{name} has not come up in {_PEER_SECONDS:g} s. Start it, and then this server.")
            time.sleep(0.2)


def _answers(url: str) -> bool:
    with suppress(Unreachable):
        anyio.run(Server(url).probe, "/models")
        return True
    return False


def _listens(address: tuple[str, int]) -> bool:
    with suppress(OSError), socket.create_connection(address, timeout=5):
        return True
    return False
