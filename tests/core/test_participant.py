"""A participant's operations and gate. The expected values are written from the protocol's specification."""

import hashlib
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gym_core import (
    Activations,
    Caller,
    DeclarationError,
    EpisodeId,
    GymError,
    InputError,
    ModelCheckpointConfig,
    Request,
    RetiredAttempts,
    StaleAttemptError,
    legacy_run,
    resources_verify_step_type,
)
from gym_core.checkpoint.wire import episode_of_row
from support.participants import EPISODE, START, Server, caller

FOLDER = "c/gym/resources/tools"
PHASES = ("idle", "preparing", "prepared", "committed", "restored")
BAD = "invalid_phase"
TABLE = {
    "prepare": ("prepared", "prepared", "prepared", "committed", BAD),
    "renew": (BAD, "preparing", "prepared", "committed", "restored"),
    "commit": (BAD, BAD, "committed", "committed", BAD),
    "restore": ("restored", BAD, BAD, BAD, "restored"),
    "resume": ("idle",) * 5,
    "retire": ("idle", BAD, BAD, BAD, "restored"),
    "forget": ("idle", BAD, BAD, BAD, "restored"),
    "release": ("idle", BAD, BAD, BAD, "restored"),
}


def saved(*keys, scope=None):
    """A disk with a checkpoint in it."""
    server = Server()
    for key in keys:
        server.hold(key, {"of": key})
    server("prepare", "c0")
    assert server("commit", "c0", episode_ids=scope)["phase"] == "committed"
    return server.disk


def code(function, *arguments):
    try:
        return function(*arguments)
    except GymError as error:
        return error.code.removeprefix("checkpoint_")


@pytest.mark.parametrize("operation", TABLE)
@pytest.mark.parametrize("phase", PHASES)
def test_every_phase_and_operation(phase, operation):
    server = Server(disk=saved() if "restore" in (operation, phase[:7]) else None)
    if phase == "preparing":
        step = server.gate.begin_step(server.hold("busy"), "a tool")
        waiting = server.gate.control("prepare", server.body("prepare"))
        server.gate.end_step(step)
        assert waiting.calls
    for earlier in {"prepared": ["prepare"], "committed": ["prepare", "commit"], "restored": ["restore"]}.get(
        phase, []
    ):
        server(earlier, **({"checkpoint_dir": "d"} if (earlier, operation) == ("commit", "restore") else {}))
    before = server.gate.status()
    assert (before["phase"], server.gate.is_open) == (phase, phase == "idle")

    reply = server(operation)
    assert (reply if reply == BAD else server.gate.status()["phase"]) == TABLE[operation][PHASES.index(phase)]
    assert reply != BAD or server.gate.status() == before


def test_files_match_the_specification_s_vector():
    server = Server()
    server.hold("7-0", {"n": 2}, "s1")
    server("prepare")
    reply, vector = server("commit"), "c6266d92893ba9e8958560670adad1ecb594c269da68b3d98f2932cabe7b74fc"
    assert reply["episode_ids"] == ["7-0"]
    assert reply["manifest"] == {
        "checkpoint_id": "c1",
        "instance": "tools",
        "kind": "resources",
        "record_count": 1,
        "records_file": f"records-{vector}.jsonl",
        "records_sha256": vector,
        "schema_version": 1,
    }
    assert server.disk[f"{FOLDER}/manifest.json"] == json.dumps(reply["manifest"], sort_keys=True, indent=1).encode()
    assert list(server.disk)[-1].endswith("manifest.json")


def stock_files(*lines, **manifest):
    content = "".join(f"{line}\n" for line in lines).encode()
    described = {"checkpoint_id": "c0", "instance": "tools", "kind": "resources", "record_count": len(lines)}
    described |= {"records_file": "records.jsonl", "records_sha256": hashlib.sha256(content).hexdigest()}
    written = json.dumps(described | {"schema_version": 1, "extra": 1} | manifest).encode()
    return {f"{FOLDER}/records.jsonl": content, f"{FOLDER}/manifest.json": written}


RECORD = '{"episode_id": {"rollout_id": "7-0", "attempt": 0}, "session_id": "%s", "state": %s}'
OUT_OF_SCOPE = '{"episode_id": {"rollout_id": "other"}, "anything": 1}'


def test_reads_all_that_a_stock_writer_may_write():
    server = Server(
        disk=stock_files(RECORD % ("a", "[Infinity, 99999999999999999999999]"), RECORD % ("b", "NaN"), OUT_OF_SCOPE)
    )
    assert server("restore") == {"phase": "restored", "source_checkpoint_id": "c0", "restored": ["7-0-a1"] * 2}
    assert server.gate.entries["a"].value == [float("inf"), 10**23 - 1]
    assert (server.gate.unclaimed(), code(server.gate.check, caller("7-0"))) == (["7-0-a1"], "stale_attempt")


@pytest.mark.parametrize(
    "disk",
    [
        {},
        stock_files(schema_version=2),
        stock_files(kind="agent"),
        stock_files(instance="other"),
        stock_files(checkpoint_id=1),
        stock_files(records_file="../records.jsonl"),
        stock_files(records_sha256="0" * 64),
        stock_files(OUT_OF_SCOPE, record_count=2),
        stock_files(OUT_OF_SCOPE, record_count=0),
        stock_files(""),
        stock_files("[]"),
        stock_files('{"episode_id": {"rollout_id": "x-a1"}}'),
        stock_files(RECORD % ("a", 1), RECORD % ("b", '1, "unknown": 2')),
    ],
)
def test_bad_files_install_nothing_and_leave_only_the_marks(disk):
    server = Server(disk=disk)
    assert server("restore") == "invalid_state"
    assert (server.gate.is_open, server.gate.entries, len(server.gate.marks)) == (True, {}, 1)


@given(st.data())
def test_any_damaged_byte_is_noticed_or_harmless(data):
    disk = saved("a", "b")
    name = data.draw(st.sampled_from(sorted(disk)))
    at = data.draw(st.integers(0, len(disk[name]) - 1))
    disk[name] = disk[name][:at] + data.draw(st.binary(max_size=2)) + disk[name][at + 1 :]
    server, scope = Server(disk=disk), [{"rollout_id": "a"}, {"rollout_id": "b"}]
    reply = server("gym-core/restore", checkpoint_dir="c", episode_ids=scope, extension={"epoch": 1})
    assert all(entry.value == {"of": entry.key} for entry in server.gate.entries.values())
    assert reply == "invalid_state" or {*server.gate.entries, *reply.get("failed", ())} == {"a", "b"}


def test_a_stock_restore_needs_a_fresh_server_and_installs_all_or_none():
    scope = [{"rollout_id": "a"}, {"rollout_id": "b"}]
    used, fresh = Server(disk=saved("a", "b")), Server(disk=saved("a", "b"))
    used.hold("a")
    assert (used("restore", episode_ids=scope), len(used.gate.marks)) == ("error", 0)
    fresh.faults["install"] = ["b"]
    assert fresh("restore", episode_ids=scope) == "invalid_state"
    assert (fresh.freed, fresh.gate.entries, fresh.gate.is_open) == (["a-a1", "b-a1"], {}, True)


def test_unclaimed_state_is_saved_again_in_scope_and_dropped_without_a_mark_outside_it():
    server = Server(disk=saved("a", "b"))
    server("restore", "r", episode_ids=[{"rollout_id": "a"}, {"rollout_id": "b"}])
    server("resume", "r")
    server("prepare")
    assert server("commit", checkpoint_dir="d", episode_ids=[{"rollout_id": "a", "attempt": 1}])["episode_ids"] == [
        "a-a1"
    ]
    server("resume")
    assert (server.gate.unclaimed(), server.freed) == (["a-a1"], ["b-a1"])
    assert not server.hold("b-a1").unclaimed


def test_a_failed_export_ends_the_id_but_a_failed_write_is_retried_with_the_same_records():
    server = Server()
    entry = server.hold("7-0", [1])
    server.faults["export"] = ["7-0"]
    server("prepare")
    assert server("commit") == "export_failed"
    server.faults = {"write": ["manifest.json"]}
    assert server("commit") == "export_failed"
    server("resume")

    server("prepare", "c2")
    assert server("commit", "c2") == "invalid_state"
    server.faults, entry.value = {}, [2]
    assert server("commit", "c2", checkpoint_dir="d") == "conflict"
    assert server("commit", "c2")["manifest"]["record_count"] == 1
    assert [b'"state": [1]' in content for name, content in server.disk.items() if "/records-" in name] == [True]


@pytest.mark.parametrize("state", [float("nan"), {1j}, object()])
def test_a_state_that_is_not_strict_json_fails_its_export(state):
    server = Server()
    server.hold("7-0", state)
    server("prepare")
    assert server("commit") == "export_failed"


def test_a_directory_that_holds_another_commit_is_left_alone():
    server = Server(disk=saved("a"))
    before = dict(server.disk)
    server("prepare")
    assert (server("commit"), server.disk) == ("invalid_state", before)


def test_resume_stops_an_unfinished_write_and_overtakes_a_waiting_prepare():
    server = Server()
    server("prepare")
    commit = server.gate.control("commit", server.body("commit"))
    while not any("/records-" in name for name in server.disk):
        replies = [call() for call in commit.calls]
        if any("/records-" in name for name in server.disk):
            assert server("resume") == {"phase": "idle", "idempotent": False}
        outcome = code(commit.answer, replies)
    assert outcome == "stale" and f"{FOLDER}/manifest.json" not in server.disk

    server.gate.begin_step(server.hold("a"), "a tool")
    prepare = server.gate.control("prepare", server.body("prepare", "c2"))
    server("resume", "c2")
    assert prepare.run(lambda work: work())["phase"] == "idle"


def test_restarts_neither_block_nor_are_exported():
    server = Server()
    own, carried = server.hold("own"), server.hold("carried")
    own.restart = True
    for entry in (own, carried):
        server.gate.begin_step(entry, "a tool")
    report = server("prepare", restarts=["carried"])["report"]
    assert (report["ready"], report["restarts"], server.now) == (True, ["own"], START)
    assert server("commit", episode_ids=[{"rollout_id": "own"}]) == "restart_in_scope"
    assert server("commit", episode_ids=None)["episode_ids"] == []
    server("resume")
    assert server.gate.report()["blockers"] == ["carried"]


def test_blockers_are_capped_and_fall_back_before_the_deadline():
    server = Server()
    for index in range(150):
        server.gate.begin_step(server.hold(f"r{index}"), "a tool")
    server.gate.begin_step(server.hold("replayed"), "verify", "replay")
    assert (len(server.gate.report()["blockers"]), server.gate.report()["blocker_count"]) == (100, 150)
    reply = server("prepare")
    assert (reply["phase"], len(reply["report"]["restarts"]), server.now) == ("prepared", 150, START + 45)
    assert {each["age_seconds"] for each in reply["report"]["stragglers"]} == {45}


def test_retire_marks_first_and_forget_waits_for_it():
    server = Server()
    server.hold("7-0", entry_key="s1")
    server.faults["free"] = ["s1"]
    assert server("retire", deadline_ts=START - 1) == "deadline_exceeded"
    assert code(server.gate.admits, Request.TOOL, caller("7-0")) == "stale_attempt"
    assert (server("retire"), server("forget")) == ("error", "retire_incomplete")
    server.faults = {}
    assert server("retire", episode_ids=[EPISODE, EPISODE, {"rollout_id": "unknown"}]) == {"retired_count": 2}
    assert (code(server.gate.claim, "s1", Caller()), server.gate.status()["retired_sessions"]) == ("stale_attempt", 1)
    assert server("forget") == {"forgotten_count": 1}
    assert (code(server.gate.claim, "s1", Caller()), server.gate.status()["retired_rollouts"]) == ("session_lost", 1)


@pytest.mark.parametrize(
    ("kind", "declared", "request_", "while_open"),
    [
        ("environment", {}, Request.RUN, "admission_closed"),
        ("environment", {"mode": "restart_only"}, Request.RUN, "admission_closed"),
        ("agent", {}, Request.RUN, "admission_closed"),
        ("agent", {"mode": "restart_only"}, Request.RUN, True),
        ("agent", {}, Request.SEED, False),
        ("agent", {"mode": "restart_only"}, Request.SEED, False),
        ("agent", {}, Request.CLOSE, False),
        ("agent", {"mode": "restart_only"}, Request.CLOSE, True),
        ("agent", {}, Request.ACTIVATE, True),
        ("resources", {}, Request.TOOL, False),
        ("resources", {}, Request.VERIFY, False),
        ("resources", {"verify": "replay"}, Request.VERIFY, True),
        ("resources", {"mode": "stateless"}, Request.TOOL, False),
        ("resources", {"mode": "restart_only"}, Request.TOOL, True),
        ("resources", {"mode": "restart_only"}, Request.SEED, False),
        ("model", {}, Request.GENERATE, False),
    ],
)
def test_what_each_gate_does_with_a_request(kind, declared, request_, while_open):
    server = Server(kind, **declared)
    needs_no_id = request_ in (Request.TOOL, Request.GENERATE)
    assert code(server.gate.admits, request_, Caller()) == (True if needs_no_id else "rollout_id_required")
    server("retire")
    assert code(server.gate.admits, request_, caller("7-0")) == (True if request_ is Request.CLOSE else "stale_attempt")
    server("prepare")
    assert code(server.gate.admits, request_, caller("7-0-a1")) == while_open


def test_restored_episode_is_admitted_in_a_later_checkpoint_with_its_own_task_only():
    source = Server("environment")
    source.hold("7-0")
    source("prepare", "c0"), source("commit", "c0")
    server = Server("environment", disk=source.disk)
    server("restore", "r")
    assert code(server.gate.admits, Request.RUN, caller("7-0-a1")) == "admission_closed"
    server("resume", "r"), server("prepare")
    assert server.gate.admits(Request.RUN, caller("7-0-a1"))
    assert code(server.gate.start, "7-0", caller("7-0-a1"), "another task") == "error"
    assert code(server.gate.claim, "7-0", Caller()) == "rollout_id_required"
    assert not server.gate.may_go_on(server.gate.start("7-0", caller("7-0-a1")))
    assert (code(server.gate.start, "7-0", caller("7-0-a1")), server.gate.unclaimed()) == ("error", [])


@given(
    st.lists(st.tuples(st.sampled_from(list(TABLE)), st.sampled_from(["c1", "c2"]), st.sampled_from([-1, 60, 1e12])))
)
def test_a_refused_call_changes_nothing_but_marks(calls):
    server = Server(disk=saved("7-0"))
    for operation, checkpoint_id, seconds in calls:
        directory = {"checkpoint_dir": f"to-{checkpoint_id}"} if operation == "commit" else {}
        before = server.gate.status() | {"retired_rollouts": 0, "retired_sessions": 0}, dict(server.disk)
        if isinstance(server(operation, checkpoint_id, deadline_ts=START + seconds, **directory), str):
            after = server.gate.status() | {"retired_rollouts": 0, "retired_sessions": 0}, server.disk
            assert after == before or operation == "forget"


@pytest.mark.parametrize(
    ("kind", "declared"),
    [("agent", {"mode": "stateless"}), ("environment", {"mode": "stateless"}), ("model", {"mode": "restart_only"}),
     ("resources", {"mode": "export"}), ("resources", {"verify": "skip"}), ("judge", {})],
)  # fmt: skip
def test_wrong_declarations_fail_at_once(kind, declared):
    with pytest.raises(DeclarationError, match="must be one of"):
        Server(kind, **declared)


@pytest.mark.parametrize("given", [{"policy": "true"}, {"policy": 1}, {"polcy": True}, {"generation_cuts": True}])
def test_model_settings_are_strict(given):
    assert ModelCheckpointConfig().model_dump() == {"policy": False, "generation_cuts": False}
    with pytest.raises(ValueError, match=next(iter(given))):
        ModelCheckpointConfig(**given)


def test_marks_cover_earlier_attempts_and_never_fall():
    marks = RetiredAttempts()
    marks.mark_retired([EpisodeId("a", 2), EpisodeId("a", 1)])
    marks.mark_retired_sessions(EpisodeId("b"), ["s1"])
    assert [EpisodeId("a", attempt) in marks for attempt in range(4)] == [True, True, True, False]
    with pytest.raises(StaleAttemptError, match="session of b"):
        marks.check_session("s1")
    marks.forget(["b"])
    assert (len(marks), marks.retired_sessions) == (1, 0)


def test_activation_order():
    order = Activations()
    assert [code(order.index_from, text) for text in ("0", "-1", "x", "")] == ["activation_out_of_order"] * 4
    assert code(order.begin, 2) == "activation_out_of_order"
    assert [code(order.begin, index) for index in (1, 1, 0)] == [True, False, "error"]
    order.end(replied=True)
    assert [order.answered_from_saved_reply(index) for index in (0, 1, 2)] == [False, True, False]
    assert order.begin(order.index_from(None))
    order.end(replied=True)
    assert (order.answered_from_saved_reply(1), code(order.begin, 1)) == (False, "activation_out_of_order")


def test_identity_and_headers():
    rows = [{"_ng_task_index": 7, "_ng_rollout_index": 0, "_ng_attempt_index": 2}, {"_ng_rollout_id": "x-a3"}, {}]
    assert list(map(episode_of_row, rows)) == [EpisodeId("7-0", 2), EpisodeId("x", 3), None]
    with pytest.raises(InputError, match="already names an attempt"):
        episode_of_row({"_ng_rollout_id": "x-a3", "_ng_attempt_index": 1})
    headers = [{"x-ng-checkpoint-verify": "replay"}, {"x-ng-checkpoint-verify": "later"}, {}]
    assert list(map(resources_verify_step_type, headers)) == ["replay", "wait", "wait"]
    assert legacy_run("7-0") == "run:7-0"


def test_only_what_nobody_uses_is_abandoned():
    def abandoned_after(seconds):
        server.now += seconds
        return [entry.key for entry in server.gate.end_abandoned(100)]

    server = Server(disk=saved("7-0"))
    server("restore"), server("resume")
    server.hold("dead"), server.hold("alive")
    step = server.gate.begin_step(server.hold("busy"), "a tool", "replay")
    assert abandoned_after(99) == []
    server.gate.claim("alive", caller("alive"))
    assert abandoned_after(1) == ["dead"]
    assert code(server.gate.claim, "dead", caller("dead")) == "session_lost"
    server("prepare", "c2")
    assert abandoned_after(500) == []
    server("resume", "c2")
    assert abandoned_after(99) == []
    server.gate.end_step(step)
    assert (abandoned_after(1), abandoned_after(99)) == (["alive"], ["busy"])
    assert server.gate.unclaimed() == ["7-0-a1"]
