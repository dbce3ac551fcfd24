"""`gym checkpoint conform`, on our four servers and on someone else's."""

import signal
import time
from pathlib import Path

import pytest

from gym_adapters.storage import checkpoints, files
from gym_core import CheckpointError, Participant
from gym_core.testing import MemoryHooks
from support.command import TOKEN, TOKENS, wait_for
from support.http_server import JsonServer


def test_our_servers_keep_every_rule_and_are_left_as_they_were(gym, cluster):
    cluster.lay_out(flow="typed").start()
    for url in cluster.urls.values():
        assert {rule["verdict"] for rule in gym.json("checkpoint", "conform", url, env=TOKENS)["rules"]} == {"kept"}
    assert cluster.holds_nothing() and not list(cluster.folder.glob("conform*"))
    for root, said in (("/", "outside the checkpoint root"), ("missing", "is no directory")):
        assert said in gym("checkpoint", "conform", url, "--checkpoint-root", root, env=TOKENS, status=1).stderr
    cluster.run_until_held("a")
    assert "is in use" in gym("checkpoint", "conform", cluster.urls["agent"], env=TOKENS, status=1).stderr


class Foreign(JsonServer, MemoryHooks):
    """Without our extension, and with `spoil` between it and the wire."""

    def __init__(self, spoil):
        super().__init__()
        self._spoil, self.gate = spoil, Participant("resources", "theirs", self, clock=time.time)

    def write(self, folder, name, content):
        files.write_durably(Path(folder, name), [content])

    def read(self, folder, name):
        return checkpoints.read(Path(folder), name)

    def handle(self, path, body, headers):
        route = path.rpartition("/")[2]
        if not path.startswith("/ng-control/"):
            return 404, {}
        if headers.get("authorization") != f"Bearer {TOKEN}" and not self._spoil(self, "token", route):
            return 401, {}
        try:
            reply = self.gate.handle(route, body) | {"features": []}
        except CheckpointError as error:
            return error.status, {"error": {"code": error.code, "detail": ""}}
        except ValueError:
            return self._spoil(self, "malformed", None) or 422, {"detail": []}
        return 200, self._spoil(self, route, reply) or reply


def forgetting_ids(server, route, reply):
    server.gate._phases.resumed.clear()


def ending_its_lease_early(server, route, reply):
    return route == "renew" and {"lease_expires_at": time.time()}


@pytest.mark.parametrize(
    ("spoil", "broken"),
    [
        (lambda *_: None, []),
        (lambda server, route, reply: (route, reply) == ("token", "commit"), ["every route needs the token"]),
        (lambda server, route, reply: route == "malformed" and 500, ["requests are strict"]),
        (ending_its_lease_early, ["a lease outlasts the deadline and never shrinks"]),
        (lambda server, route, reply: route == "retire" and {"retired": 2}, ["retire marks until forget"]),
        (
            lambda server, route, reply: (
                route == "commit" and reply | {"manifest": reply["manifest"] | {"record_count": 1}}
            ),
            ["commit writes what it says"],
        ),
        (
            forgetting_ids,
            [
                "a resumed id is stale",
                "a resume that overtakes its prepare still counts",
                "a late resume leaves the next checkpoint open",
            ],
        ),
    ],
)
def test_each_broken_rule_is_named(gym, spoil, broken):
    with Foreign(spoil) as server:
        report = gym.json(
            "checkpoint", "conform", server.root, env=TOKENS | {"TMPDIR": str(gym.folder)}, status=int(bool(broken))
        )
    assert [rule["rule"] for rule in report["rules"] if rule["verdict"] != "kept"] == broken
    assert server.gate.is_open and not len(server.gate.marks)


@pytest.mark.parametrize(("command", "during"), [("conform", "status"), ("save saved", "commit")])
def test_an_interrupted_command_leaves_the_server_open(gym, command, during):
    def interrupting(server, route, reply):
        if route == during and not server.gate.is_open and not interrupted:
            interrupted.append(check.send_signal(signal.SIGINT))
            wait_for(lambda: server.gate.is_open or check.poll() is not None)

    interrupted = []
    with Foreign(interrupting) as server:
        check = gym.start("checkpoint", *command.split(), server.root, env=TOKENS | {"TMPDIR": str(gym.folder)})
        gym.finish(check, 130)
    assert server.gate.is_open
