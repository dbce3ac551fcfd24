"""Digests, the token-free ledger and receipts. The expected digests are those of NeMo Gym's protocol."""

import copy
import math
import pickle

import pytest

from gym_core import EpisodeId, InputError, RecordStore, RetiredError, staging
from gym_core.checkpoint.data_plane import json_digest
from gym_core.records import records_left_by
from gym_core.staging import ReceiptError, build_receipt, verify_and_linearize
from gym_core.staging.ledger import StagedCall, StagedLedger, inventory_of
from gym_core.staging.lineage import request_items
from support.worker import coordinates_of, staged

ROUTES = {"routed_experts": [[[1, 2]], [[3, 4]]]}
CALL = {"id": "c1", "function": {"name": "f", "arguments": '{"b": 1, "a": 2}'}}
CHAT = [
    {"role": "user", "content": "hi"},
    {"role": "assistant", "content": "ok", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "c1", "content": "3"},
]
STAGED = {
    **{"rollout_id": "rollout-1", "model_call_id": "call-1", "parent_call_id": "parent-1", "mode": "token_in"},
    **{"prev_len": 3, "delta_len": 2, "cum_len": 5, "weight_version": 7, "token_ids_delta": [10, 11]},
    **{"token_mask_delta": [0, 1], "generation_log_probs_delta": [0, -0.25]},
    **{"extras_digest": staging.extras_digest(ROUTES), "chain_hash": "1" * 64, "cumulative_hash": "2" * 64},
}
ROOT = "14c5e45c969e9b8b821f302201ad9d9b6b4f7427ac18dab2cb150af8e3acdd65"


@pytest.mark.parametrize(
    ("function", "arguments", "expected"),
    [
        ("entry_digest", [[10, 11, 12]], "a13e4894025d265cda2fdc8c9b12fa0e1e1449bf6797f13e1dd90e3345fe5da4"),
        ("cumulative_hash", [[10, 11, 12]], "21c8e66807865ae05ca6f5bca40bd4a1399a66c23fb9848216a23c2ab9d9858f"),
        ("chain_hash", [None, [10, 11, 12]], ROOT),
        ("chain_hash", [ROOT, [20, 21]], "2d5351859ece5a943589e66aeb89296664dae4b8484f106e6ff9060d7635e62a"),
        ("extras_digest", [None], "a1edc33c107616cf344faf0103daa025cfb125f8e1c784ae5f6a49faf2b768b6"),
        ("extras_digest", [ROUTES], "032024e899456be6e9a78c6d0399c5112d2ca7fa18d4ea9cf0d8cb7d0094f3a3"),
        ("staged_digest", [STAGED], "1122c7fe7e914c809eb9b1c09b26d94a50c1eb2790e7430fbcd8363b846ccf27"),
        ("fingerprint", [CHAT], "36ce1fa63130c03e2b696a06bd4f6e1564f6b24772030e3a32bc7c561e4668ad"),
        ("context_digest", [CHAT], "abc52071e13284a8f77fe05b14fffdc382bd24d0aad39ac7e2eba5b05e636415"),
        ("fingerprint", [CHAT[:1]], ""),
    ],
)
def test_digest_vectors(function, arguments, expected):
    assert getattr(staging, function)(*arguments) == expected


def test_inventory_vector():
    inventory = inventory_of("c1", "policy_model", [StagedCall(EpisodeId("7-0"), "m2", 1.5, [], "", True)])
    assert inventory.pop("inventory_digest") == json_digest(inventory)
    inventory["active_prefixes"][0]["ticket_id"] = "t1"
    assert json_digest(inventory) == "2ec8e03efa71dd84bca16a1566b5d2f03619c4eb4a4106919738730c520c324f"


@pytest.mark.parametrize(
    ("function", "arguments"),
    [
        ("entry_digest", [[-1]]),
        ("cumulative_hash", [[1.5]]),
        ("chain_hash", ["abc", [1]]),
        ("extras_digest", [{"a": math.nan}]),
        ("extras_digest", [{1: 2}]),
        ("staged_digest", [{}]),
        ("staged_digest", [STAGED | {"generation_log_probs_delta": [0, -1e300]}]),
        ("fingerprint", ["text"]),
        ("context_digest", [[{"content": 3}]]),
        ("context_digest", [[{"tool_calls": "f"}]]),
    ],
)
def test_what_has_no_digest_is_refused(function, arguments):
    with pytest.raises(InputError):
        getattr(staging, function)(*arguments)


def user(text):
    return {"role": "user", "content": text}


def said(text):
    return {"role": "assistant", "content": text}


class Rollout:
    """A ledger and a worker. A call's reply is its id, unless a test chooses another."""

    def __init__(self, episode=None, stored=()):
        self.episode, self.snapshots = episode or EpisodeId("r"), {}
        self.ledger = StagedLedger("r", dict(stored))
        self.changes, self.clock = self.ledger.admit(self.episode), 0.0

    def call(self, name, *request, text=None, ids=(7, 8), spoil=lambda coordinates: coordinates):
        self.clock += 1
        call, coordinates = self.ledger.begin(self.episode, name, self.clock, list(request), {}), None
        if admission := call.admission:
            prefix = [each for key in admission["staging_chain"] for each in self.snapshots[key]["token_ids_delta"]]
            coordinates = coordinates_of(snapshot := staged(admission, prefix, [len(request)], ids))
            self.snapshots[coordinates["staging_key"]] = snapshot
        self.changes += self.ledger.deliver(call, spoil(coordinates), f"resp_{name}", [said(text or name)])
        return [*request, said(text or name)]

    def receipt(self, **result):
        return build_receipt(self.ledger.manifest(self.episode), {"reward": 1} | result)

    def staged_for(self, receipt):
        return [copy.deepcopy(self.snapshots[record["staging_key"]]) for record in receipt["manifest"]]

    def row(self, **result):
        return verify_and_linearize(receipt := self.receipt(**result), self.staged_for(receipt))


@pytest.fixture
def forked():
    """a, then b or c, and d after c."""
    rollout = Rollout()
    first = rollout.call("a", user("q"))
    rollout.call("b", *first, user("left"), ids=[1])
    rollout.call("d", *rollout.call("c", *first, user("right"), ids=[2]), user("on"), ids=[3])
    return rollout


@pytest.mark.parametrize(
    ("result", "selection", "terminal"),
    [
        ({"terminal_response_id": "resp_b"}, "declared", "b"),
        ({"response": {"id": "resp_b", "output": [said("a"), user("left"), said("b")]}}, "response_id", "b"),
        ({"response": {"id": "theirs", "output": [said("a"), user("right"), said("c")]}}, "content", "c"),
        ({"response": {"output": [said("edited"), user("left"), said("b")]}}, "content", "b"),
        ({"response": {"output": "text"}}, "heuristic", "d"),
    ],
)
def test_witnesses_name_the_scored_call(forked, result, selection, terminal):
    receipt = forked.receipt(**result)
    assert (receipt["terminal_selection"], forked.row(**result)["model_call_ids"][-1]) == (selection, terminal)


def test_row(forked):
    row = forked.row()
    assert (row["token_ids"], row["token_mask"]) == ([1, 7, 8, 3, 2, 5, 3], [0, 1, 1, 0, 1, 0, 1])
    assert (row["prompt_len"], row["link_spans"]) == (1, [["a", 1, 2], ["c", 1, 1], ["d", 1, 1]])


def test_a_receipt_that_cannot_be_sure_is_poisoned(forked):
    def reason(rollout, **result):
        with pytest.raises(ReceiptError) as refused:
            rollout.row(**result)
        assert pickle.loads(pickle.dumps(refused.value)).reason == "rollout_failed"
        return rollout.receipt(**result)["failure_reason"]

    assert reason(forked, terminal_response_id="other") == "missing_terminal_row"
    assert reason(forked, response={"id": "resp_b", "output": [said("d")]}) == "ambiguous_terminal"
    forked.call("e", user("q"), said("a"), user("right"), said("c"), user("other"), ids=[4])
    assert reason(forked) == "ambiguous_terminal"
    assert reason(Rollout()) == "no_records"
    forked.call("f", user("another question"), said("a"), user("on"))
    assert reason(forked, terminal_response_id="resp_d") == "unresolved_parent"


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda given: None, "worker_response_missing_commit_coordinates"),
        (lambda given: {"disposition": "capture_failed"}, "worker_capture_failed"),
        (lambda given: "staged", "invalid_worker_commit_coordinates"),
        (lambda given: given | {"rollout_id": "other"}, "invalid_worker_commit_coordinates"),
        (lambda given: given | {"cum_len": 99}, "invalid_worker_commit_coordinates"),
        (lambda given: {"capture_key": given.pop("rollout_id"), "newer": 1, **given}, None),
    ],
)
def test_coordinates_are_checked(spoil, reason):
    (rollout := Rollout()).call("a", user("q"), spoil=spoil)
    assert rollout.receipt()["failure_reason"] == reason


def test_examples_in_a_prompt_and_a_call_that_died_poison_nothing():
    rollout, request = Rollout(), [user("q"), said("example"), user("q2")]
    rollout.ledger.abandon(rollout.ledger.begin(rollout.episode, "died", 0.0, request, {}))
    rollout.call("b", *rollout.call("a", *request), user("on"))
    assert rollout.row()["model_call_ids"] == ["a", "b"]


@pytest.mark.parametrize(("ids", "failure"), [((7, 8), None), ((9,), "unresolved_parent")])
def test_two_replies_with_one_text_are_one_parent_only_if_their_tokens_agree(ids, failure):
    rollout = Rollout()
    rollout.call("a1", user("q"), text="same")
    rollout.call("b", *rollout.call("a2", user("q"), text="same", ids=ids), user("on"))
    assert rollout.receipt()["failure_reason"] == failure


def test_echoed_thinking_keeps_its_parent_and_a_string_is_a_message():
    (rollout := Rollout()).call("a", *request_items({"input": "q"}))
    thought = said([{"type": "thinking", "thinking": "hm"}, {"type": "text", "text": "a"}])
    rollout.call("b", *request_items({"messages": [user("q"), thought, user("on")]}))
    assert rollout.row()["model_call_ids"] == ["a", "b"]
    rollout.call("c", *request_items({"input": [user("another question"), said("a"), user("on")]}))
    assert rollout.receipt()["failure_reason"] == "unresolved_parent"


def restage(receipt, snapshots, at, **fields):
    """A change that the digest and the manifest both agree with."""
    snapshots[at] |= fields
    snapshots[at]["digest"] = staging.staged_digest(snapshots[at])
    receipt["manifest"][at] |= {name: value for name, value in snapshots[at].items() if name in receipt["manifest"][at]}


@pytest.mark.parametrize(
    ("reason", "damage"),
    [
        ("capture_poisoned", lambda r, s: r.update(capture_poisoned=True)),
        ("empty_manifest", lambda r, s: r.update(manifest=[])),
        ("duplicate_manifest_row", lambda r, s: r["manifest"].append(r["manifest"][0])),
        ("duplicate_staging_key", lambda r, s: r["manifest"][1].update(staging_key="r/a")),
        ("row_count_mismatch", lambda r, s: s.pop()),
        ("invalid_snapshot", lambda r, s: s[0]["token_ids_delta"].pop()),
        ("invalid_snapshot", lambda r, s: restage(r, s, 0, generation_log_probs_delta=[-1.0, -1.0, -1.0])),
        ("snapshot_order_mismatch", lambda r, s: s.reverse()),
        ("wrong_rollout", lambda r, s: r.update(rollout_id="r-a1")),
        ("wrong_weight_version", lambda r, s: s[0].update(weight_version=3)),
        ("corrupt_digest", lambda r, s: s[1].update(token_ids_delta=[0, 0])),
        ("missing_parent", lambda r, s: (r["manifest"].pop(0), s.pop(0))),
        (
            "parent_length_mismatch",
            lambda r, s: restage(r, s, 0, parent_call_id="d", prev_len=1, cum_len=4, mode="token_in"),
        ),
        ("missing_terminal", lambda r, s: r.update(terminal_model_call_id=None)),
        ("chain_hash_mismatch", lambda r, s: restage(r, s, 0, token_ids_delta=[1, 7, 9])),
        (
            "invalid_mask_order",
            lambda r, s: restage(r, s, 0, token_mask_delta=[1, 0, 1], generation_log_probs_delta=[0] * 3),
        ),
        (
            "empty_generation",
            lambda r, s: restage(r, s, 0, token_mask_delta=[0] * 3, generation_log_probs_delta=[0] * 3),
        ),
        ("cumulative_hash_mismatch", lambda r, s: restage(r, s, 3, cumulative_hash="0" * 64)),
    ],
)
def test_verification_names_each_fault(forked, reason, damage):
    snapshots = forked.staged_for(receipt := forked.receipt())
    damage(receipt, snapshots)
    with pytest.raises(ReceiptError) as refused:
        verify_and_linearize(receipt, snapshots)
    assert refused.value.reason == reason


def test_rows_go_from_attempt_to_attempt_with_the_key_that_they_were_staged_under(forked):
    stored = {put.slot: put.body for put in records_left_by(forked.changes)}
    assert Rollout(stored=stored).receipt() == forked.receipt()

    rollout, conversation = forked, [user("q"), said("a"), user("left"), said("b")]
    for name in "xy":
        record, episode, snapshots = (
            rollout.ledger.exported(rollout.episode, {}),
            rollout.episode.next,
            rollout.snapshots,
        )
        rollout = Rollout(episode, StagedLedger.carried_over(record, episode))
        rollout.snapshots = snapshots
        conversation = rollout.call(name, *conversation, user("on"))

    assert rollout.row(terminal_response_id="resp_y")["model_call_ids"] == ["a", "b", "x", "y"]
    *_, x, y = rows = rollout.ledger.exported(rollout.episode, {})["rows"]
    assert [row.get("source_capture_key") for row in rows] == ["r", "r", "r", "r", "r-a1", None]
    assert y["staging_chain"] == ["r/a", "r/b", "r-a1/x", "r-a2/y"]
    assert (x["digest"], x["staging_digest"]) == (x["cumulative_hash"], snapshots["r-a1/x"]["digest"])
    with pytest.raises(RetiredError):
        rollout.ledger.manifest(EpisodeId("r", 1))
    with pytest.raises(InputError, match="before its parent"):
        StagedLedger.carried_over({"rows": rows[::-1], "generation_cuts": []}, episode.next)


def test_complete_records_store_each_token_once_and_give_back_whole_entries():
    store, entries, changes, request, ids = RecordStore(), [], [], [user("q")], []
    for turn in range(20):
        found, inherited = store.resolve("r", request)
        assert (found.status, inherited) == ("resolved" if turn else "root", ids)
        is_delta, new = turn % 3 == 2, list(range(turn * 500, turn * 500 + 500))
        entry = {"model_call_id": str(turn), "parent_call_id": found.call_id, "prompt_is_delta": is_delta}
        entry |= {"prompt_token_ids": new if is_delta else ids + new, "generation_token_ids": [turn]}
        entry |= {"generation_log_probs": [-0.1], "continuation_context_len": len(request)}
        entry["continuation_context_digest"] = staging.context_digest(request)
        entry["continuation_fingerprint"] = staging.fingerprint([*request, said(str(turn))])
        changes += store.put("r", entry)
        assert store.put("r", entry) == []
        entries, request, ids = [*entries, entry], [*request, said(str(turn)), user("on")], [*ids, *new, turn]

    assert list(RecordStore(changes).freeze("r", "s")[0].entries) == entries
    assert sum(len(put.body) for put in records_left_by(changes)) < 5 * len(ids)
