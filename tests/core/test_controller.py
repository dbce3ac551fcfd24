import json
import runpy
from pathlib import Path

import pytest
from jsonschema import Draft202012Validator

from gym_core import CheckpointError, Controller, EpisodeId, InputError, InvalidStateError, SetupError
from support.participants import Deployment, Server

ROOT = Path(__file__).parents[2]
A, B = EpisodeId("a"), EpisodeId("b")


def holding(*names, **options):
    deployment = Deployment(**options)
    for server in deployment.servers.values():
        for name in names:
            server.hold(name, name)
    return deployment


def test_stages_go_in_the_protocol_s_order():
    deployment = holding("a")
    deployment("save", "c1", "c", [A])
    deployment("retire", [A]), deployment("forget", ["a"])
    assert deployment.order_of("prepare") == ["environment", "model", "agent", "resources"]
    assert deployment.order_of("resume") == ["resources", "agent", "model", "environment"]
    assert (
        deployment.order_of("retire") == deployment.order_of("forget") == ["environment", "agent", "resources", "model"]
    )
    deployment.sent.clear()
    deployment("retire", []), deployment("forget", [])
    assert deployment.sent == []


def test_restarts_are_passed_on_and_stay_out_of_the_scope():
    deployment = holding("a", "b")
    deployment.servers["agent"].gate.entries["b"].restart = True
    prepared = deployment("prepare", "c1", [A, B, EpisodeId("replying")])
    assert (prepared.continued, prepared.restarts) == ([A, EpisodeId("replying")], [B])
    assert [call.body.get("restarts") for call in deployment.sent] == [None, None, None, ["b"]]
    saved = deployment("commit", prepared, "c")
    assert (saved.continued, saved.restarts, saved.replying) == (["a"], ["b"], ["replying"])
    assert deployment.phases() == {"committed"}


@pytest.mark.parametrize(("stock", "continued"), [((), [A, B]), (("resources",), [A])])
def test_a_straggler_is_waited_for_once_and_kept_only_among_our_servers(stock, continued):
    deployment = holding("a", "b", stock=stock)
    for kind in ("agent", "resources"):
        gate = deployment.servers[kind].gate
        gate.begin_step(gate.entries["b"], "a tool")
    assert deployment("prepare", "c1", [A, B]).continued == continued
    assert deployment.servers["agent"].now > deployment.servers["resources"].now


@pytest.mark.parametrize("operation", ["prepare", "commit", "resume", "write"])
def test_every_path_resumes(operation):
    deployment = holding("a")
    deployment.down.add(("model", operation))
    with pytest.raises(CheckpointError, match=f"Cannot {operation} model: ConnectionError"):
        deployment("save", "c1", "c", [A])
    assert deployment.phases() == ({"idle", "committed"} if operation == "resume" else {"idle"})
    assert operation != "prepare" or deployment.order_of("prepare") == ["environment", "model"]


@pytest.mark.parametrize("stock", [(), ("resources", "agent", "model", "environment")])
def test_restore_and_its_abort(stock):
    source = holding("a", "b", stock=stock)
    saved = source("save", "c1", "c", [A, B])
    fresh = Deployment(source.disk, stock)
    assert fresh("restore", "r", "c", saved, only=["a"]).continued == [A.next]
    assert {tuple(server.gate.unclaimed()) for server in fresh.servers.values()} == {("a-a1",)}

    failing = Deployment(source.disk, stock)
    failing.down.add(("agent", "restore"))
    with pytest.raises(CheckpointError, match="Cannot restore agent"):
        failing("restore", "r", "c", saved)
    assert failing.phases() == {"idle"}
    assert all(not each.gate.entries and B.next in each.gate.marks for each in failing.servers.values())

    with pytest.raises(InvalidStateError, match="mixed"):
        Deployment(source.disk, stock)("restore", "r", "c", saved.model_copy(update={"checkpoint_id": "c2"}))


@pytest.mark.parametrize(
    ("status", "body", "said"),
    [
        (404, {"detail": "Not Found"}, "checkpoint.policy"),
        (401, {"error": {"code": "checkpoint_unauthorized", "detail": "Wrong token."}}, "Wrong token"),
        (500, "oops", "answered 500"),
        (200, Server().gate.status() | {"kind": "judge"}, "kind"),
        (200, Server().gate.status() | {"mode": None}, "mode"),
    ],
)
def test_discovery_fails_on_anything_but_a_participant(status, body, said):
    with pytest.raises(SetupError, match=said):
        Controller(["url"]).discover().run(lambda call: call.reply_from(status, body))


def test_discovery_may_skip_optional_servers_but_needs_distinct_names_and_a_policy():
    def send(call):
        return call.reply_from(404, {}) if call.server == "judge" else Server().gate.status()

    assert list(Controller(["judge", "one"]).discover(optional=["judge"]).run(send)) == ["one"]
    with pytest.raises(SetupError, match="both named tools"):
        Controller(["one", "two"]).discover().run(send)
    with pytest.raises(SetupError, match=r"checkpoint\.policy"):
        Controller(["one"], needs_model=True).discover().run(send)


def test_schemas_and_the_diagram_are_current():
    generated = runpy.run_path(str(ROOT / "scripts/generate.py"))["generated"]()
    stale = [str(path) for path, content in generated.items() if not path.exists() or path.read_text() != content]
    assert not stale, "run scripts/generate.py"
    assert set(ROOT.glob("schemas/**/*.json")) <= set(generated)
    for path in ROOT.glob("schemas/**/*.json"):
        Draft202012Validator.check_schema(json.loads(path.read_text()))


@pytest.mark.parametrize("stock", [(), ("resources", "agent", "model", "environment")])
def test_real_traffic_and_files_follow_the_schemas(stock):
    def validator(name):
        return Draft202012Validator(json.loads((ROOT / f"schemas/checkpoint/{name}.json").read_text()))

    class Checked(Deployment):
        def send(self, call):
            if call.body:
                validator(f"requests/{call.route}").validate(call.body)
            reply = super().send(call)
            validator(f"replies/{call.route.removeprefix('gym-core/')}").validate(reply)
            return reply

    source = Checked(stock=stock)
    source("reset")
    for server in source.servers.values():
        server.hold("a", {})
    saved = source("save", "c1", "c", [A])
    fresh = Checked(source.disk, stock)
    fresh("restore", "r", "c", saved), fresh("retire", [A.next]), fresh("forget", ["a"])
    validator("files/checkpoint").validate(json.loads(saved.to_bytes()))
    for name, content in source.disk.items():
        kind, file = name.split("/")[2], name.rpartition("/")[2]
        schemas = {"m": ["files/manifest"], "r": [f"records/{kind}"], "i": ["files/index-header", "files/index-line"]}
        for schema, text in zip(schemas[file[0]], [content] if file[0] == "m" else content.splitlines(), strict=True):
            validator(schema).validate(json.loads(text))
    assert not validator("requests/prepare").is_valid({"checkpoint_id": "../x", "deadline_ts": 1})


def test_wrong_arguments_close_nothing():
    deployment = holding("a")
    for arguments in (("c1", "c", ["a"]), ("c1", ROOT, [A]), ("../c1", "c", [A])):
        with pytest.raises(InputError):
            deployment("save", *arguments)
    assert deployment.sent == []
