"""Control operations that meet while one of them waits for a hook, and servers that have changed since a save."""

import pytest

from gym_core import DeadlineExceededError, StaleCheckpointError
from support.participants import Deployment, Server


def saved():
    server = Server()
    server.hold("7-0", "state")
    server("prepare", "c0"), server("commit", "c0")
    return server.disk


def run_until(server, route, is_next):
    exchange = server.gate.control(route, server.body(route))
    while not is_next(exchange.calls[0]):
        exchange.answer([work() for work in exchange.calls])
    return exchange


def test_a_restore_keeps_others_out_and_installs_nothing_once_it_is_resumed():
    server = Server(disk=saved())
    restore = run_until(server, "restore", lambda work: work.name == "install")
    assert server("prepare", "c2") == "restore_recovery_pending"
    assert server("retire") == server("forget") == "deadline_exceeded"
    server("resume")
    with pytest.raises(StaleCheckpointError, match="resumed during its restore"):
        restore.run(lambda work: work())
    assert (server.gate.entries, server.freed, server.gate.is_open) == ({}, ["7-0-a1"], True)


def test_a_resume_waits_for_a_manifest_that_is_being_written():
    server = Server()
    server("prepare")
    commit = run_until(server, "commit", lambda work: len(work.args) == 3 and work.args[1] == "manifest.json")
    with pytest.raises(DeadlineExceededError, match="still finishing its commit"):
        server.gate.handle("resume", server.body("resume"))
    assert commit.run(lambda work: work())["phase"] == "committed"
    assert server("resume") == {"phase": "idle", "idempotent": False}


def test_a_restart_only_server_saves_nothing_and_installs_nothing():
    server = Server(mode="restart_only")
    server.hold("7-0")
    server("prepare")
    assert server("commit", episode_ids=None)["episode_ids"] == []
    assert Server(disk=saved(), mode="restart_only")("restore") == "invalid_state"


def test_a_restore_needs_a_new_epoch():
    server = Server(disk=saved())
    server("gym-core/reset", extension={"epoch": 2})
    assert server("gym-core/restore", **server.body("restore", "r"), extension={"epoch": 2}) == "stale"


def test_release_is_refused_under_an_older_id_and_reports_its_hook():
    class Failing(Server):
        def release(self, kept):
            raise OSError("busy")

    server = Failing()
    for name in ("c1", "c2"):
        server("prepare", name), server("commit", name, checkpoint_dir=name), server("resume", name)
    assert (server("release", "c1"), server("release", "c2")) == ("stale", "error")


def test_renew_reaches_every_server():
    deployment = Deployment()
    deployment("prepare", "c1", [])
    deployment("renew", "c1")
    assert sorted(deployment.order_of("renew")) == sorted(deployment.servers)
