"""Real models and real peers. `make test-all` installs them, except for programs of the system."""

import json
import os
import subprocess
from pathlib import Path

import httpx
import pytest

from support.command import free_port, wait_for

PEERS = Path(__file__).parents[2] / ".peers"


@pytest.fixture(autouse=True, scope="session")
def only_loopback():
    routes = Path("/proc/net/route").read_text().splitlines()[1:]
    assert not routes, "peers contact outside addresses: run these tests through scripts/offline"


class Peer:
    """A server process that a test can kill and start again."""

    def __init__(self, folder):
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self._folder = folder

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()

    def launch(self, command, env=()):
        log = self._folder / "peer.log"
        with log.open("a") as file:
            self._process = subprocess.Popen(
                list(map(str, command)), cwd=self._folder, env=os.environ | dict(env), stdout=file, stderr=file
            )

        def is_up():
            assert self._process.poll() is None, log.read_text()
            with httpx.Client() as client:
                try:
                    return client.get(f"{self.url}/health").is_success
                except httpx.TransportError:
                    return False

        wait_for(is_up, 120)

    def kill(self):
        self._process.kill()
        self._process.wait()


class NemoCounter(Peer):
    NAME = "example_session_state_mgmt"

    @property
    def example_rows(self):
        return next(PEERS.glob(f"nemo-gym/lib/*/site-packages/resources_servers/{self.NAME}/data/example.jsonl"))

    def start(self):
        server = {"entrypoint": "app.py", "domain": "agent", "host": "127.0.0.1", "port": self.port}
        config = {
            "dry_run": False,
            "head_server": {"host": "127.0.0.1", "port": free_port()},
            "rs": {"resources_servers": {self.NAME: server}},
        }
        self.launch(
            [PEERS / "nemo-gym/bin/python", "-m", f"resources_servers.{self.NAME}.app"],
            {"NEMO_GYM_CONFIG_PATH": "rs", "NEMO_GYM_CONFIG_DICT": json.dumps(config), "HOME": str(self._folder)},
        )


@pytest.fixture
def nemo_counter(tmp_path_factory):
    with NemoCounter(tmp_path_factory.mktemp("nemo")) as peer:
        yield peer


class LlamaServer(Peer):
    def start(self):
        options = f"--host 127.0.0.1 --port {self.port} --offline --no-webui -t 2 -np 2 -c 2048".split()
        self.launch([PEERS / "llama/bin/llama-server", "-m", PEERS / "default.gguf", *options])


@pytest.fixture(scope="module")
def llama_server(tmp_path_factory):
    with LlamaServer(tmp_path_factory.mktemp("llama")) as peer:
        yield peer
