"""What seldom happens in a run, or happens only beside NeMo Gym."""

from contextlib import suppress

import pytest

from gym_core import (
    Checkpoint,
    Controller,
    Conversation,
    EpisodeId,
    Failure,
    GymError,
    InputError,
    ModelReply,
    Outcome,
    Response,
    RetiredError,
)
from gym_core.capture.call import Span
from gym_core.capture.rows import TrainingRow, without_stale_tokens
from gym_core.checkpoint.cleanup import PendingCleanup
from gym_core.checkpoint.conformance import conformance
from gym_core.checkpoint.root import examine
from gym_core.dialects.chat_completions import ChatCompletions
from gym_core.dialects.messages import Messages
from gym_core.rollout.groups import Groups
from gym_core.rollout.results import indices_in
from gym_core.staging import digests
from gym_core.staging.ledger import StagedLedger
from support.participants import Server

FIRST, SECOND = EpisodeId("r"), EpisodeId("r", 1)


def test_a_call_of_a_replaced_attempt_leaves_no_row():
    ledger = StagedLedger("r", {})
    ledger.admit(FIRST)
    call = ledger.begin(FIRST, "c", 0, list(Conversation("Hi")), {})
    ledger.admit(SECOND)
    assert ledger.abandon(call) == []
    with pytest.raises(RetiredError):
        ledger.deliver(call, {}, "id", [])


def test_a_failed_staged_call_is_still_a_failure_after_a_restore():
    ledger = StagedLedger("r", {})
    ledger.admit(FIRST)
    ledger.abandon(ledger.begin(FIRST, "c", 0, list(Conversation("Hi")), {}))
    restored = StagedLedger("r", StagedLedger.carried_over(ledger.exported(FIRST, {}), SECOND))
    assert [each["model_call_id"] for each in restored.manifest(SECOND)["failures"]] == ["c"]


def test_extras_of_different_types_have_different_digests():
    values = (True, 1, 1.0, "1", [1], None)
    assert len({digests.extras_digest({"a": value}) for value in values}) == len(values)


def test_a_new_group_s_id_passes_those_that_were_chosen_and_a_discarded_one_is_gone():
    groups = Groups()
    assert [groups.submit({}, 1, name)[0] for name in ("0", None)] == ["0", "1"]
    assert [bool(groups.note_begun("0-0", version)) for version in (1, 2)] == [True, False]
    assert [bool(groups.discard("0")) for _ in range(2)] == [True, False]
    groups.offer_again(["0"])
    assert groups.take(1) == []


def test_a_written_row_counts_its_stale_tokens():
    tokens = {"token_ids": [1, 2], "token_mask": [1, 1], "logprobs": [-1.0, -1.0]}
    row = TrainingRow(rollout_id="r", branch=0, reward=1, weight_version_spans=[Span(0, 1, 1), Span(1, 2, 2)], **tokens)
    assert [each.to_json().get("stale_tokens") for each in (row, without_stale_tokens(row, 2))] == [None, 1]


def test_what_one_api_has_and_another_lacks():
    asked = {"messages": [{"role": "user", "content": "Hi"}], "reasoning_effort": "low"}
    assert ChatCompletions().parse(asked)[1] == {"reasoning": {"effort": "low"}}
    response = Response.of(ModelReply(output=[search := {"type": "web_search_call"}]), "r")
    assert (response.output, Messages().reply(response, {})["content"]) == ([search], [])


def test_rules_that_need_a_directory_are_skipped_without_one():
    def send(call):
        return server.gate.handle(call.route, call.body)

    server = Server()
    findings = conformance("s", "n", lambda: server.now, None, {}.get)
    assert [each.verdict for each in findings.run(send)].count("skipped") == 6


def committed(kind, value):
    (server := Server(kind)).hold("7-0", value)
    server("prepare")
    return server, server("commit")


def test_a_commit_names_what_the_engines_must_keep():
    values = ({"staging_key": "call"}, {"continuation": {"staging_keys": ["chunk"]}})
    server, replies = Server("model"), []
    for number, value in enumerate(values):
        server.export = lambda *_, value=value: {"rows": [value]}
        replies.append([server(route, f"c{number}", **more) for route, more in routes(f"d{number}")][1])
    assert [reply["staging_keys"] for reply in replies] == [["call"], ["chunk"]]


def routes(directory):
    return ("prepare", {}), ("commit", {"checkpoint_dir": directory}), ("resume", {})


@pytest.mark.parametrize(("spoil", "said"), [("index", "is missing"), ("manifest", "not the one that was committed")])
def test_a_participant_s_files_must_be_those_of_the_root_manifest(spoil, said):
    def read(name):
        return server.disk.get(f"c/{name}")

    server, _ = committed("resources", 1)
    checkpoint = Checkpoint.from_folders([("resources", "tools")], read)
    [name] = [each for each in server.disk if spoil in each]
    other = server.disk[name].replace(checkpoint.participants[0].manifest.records_sha256.encode(), b"0" * 64)
    server.disk[name] = None if spoil == "index" else other
    assert said in examine(checkpoint, read, {}.get).faults[0]


def test_a_commit_that_is_repeated_after_a_restart_finds_its_own_files():
    first, reply = committed("resources", 1)
    (second := Server(disk=first.disk)).hold("7-0", 1)
    second("prepare")
    assert second("commit") == reply


def test_of_two_controllers_that_start_together_with_slow_clocks_one_is_fenced():
    def send(call):
        return server.gate.handle(call.route, call.body)

    server, first, twins = Server(), Controller(["s"]), [Controller(["s"]), Controller(["s"])]
    first.discover().run(send)
    first.reset(now=server.now + 5, timeout=60).run(send)
    for twin in twins:
        twin.discover().run(send)
    for late, twin in enumerate(twins):
        with suppress(GymError):
            twin.reset(now=server.now + late / 100, timeout=60).run(send)
    assert first.epoch < min(twin.epoch for twin in twins) < server.gate.epoch


def test_groups_that_nobody_takes_are_shelved_and_lose_nothing():
    groups, names = Groups.load(None, (), shelf := {}), ["3", "03", "9999999999", "named"]
    for name in names:
        groups.submit({"n": name}, 1, name)
        groups.end(Outcome(groups.start_next(), failure=Failure("agent_error", "")))
    assert dict(groups.sizes()) == dict.fromkeys(names, 1) and all(groups.holds(name, {"n": name}) for name in names)
    assert list(shelf) == names and not groups.ready
    assert groups.members("2") == groups.members("4") == []
    groups.submit({"n": "3"}, 2, "3")
    groups.end(Outcome(groups.start_next(), {}))
    assert (groups.counts.finished, groups.counts.failed, groups.has_ended("3")) == (1, 4, True)
    groups.discard("3")
    assert (groups.counts.finished, groups.counts.failed, groups.members("3")) == (0, 3, [])


def test_an_earlier_input_spares_only_what_is_the_same():
    def parsed(texts, earlier=None):
        return ChatCompletions().parse({"messages": [{"role": "user", "content": each} for each in texts]}, earlier)[0]

    for texts in ("abc", "ab", "a", "xbc"):
        assert parsed(texts, parsed("ab")) == parsed(texts)


def test_earlier_settings_spare_only_those_that_are_the_same():
    def parsed(temperature, earlier=None):
        body = {"messages": [{"role": "user", "content": "Hi"}], "temperature": temperature}
        return ChatCompletions().parse(body, earlier)

    earlier, _ = parsed(1)
    assert [parsed(each, earlier)[1] for each in (1, 0.5)] == [{"temperature": 1}, {"temperature": 0.5}]
    with pytest.raises(InputError, match="temperature"):
        parsed(True, earlier)


def test_an_id_is_not_free_while_a_later_clearing_would_still_hit_it():
    leftovers = PendingCleanup()
    leftovers.ended("r", EpisodeId("r"), has_result=False, is_over=False)
    retiring = leftovers.take()
    leftovers.ended("r", None, has_result=False, is_over=True)
    leftovers.cleared(retiring)
    assert "r" in leftovers
    leftovers.cleared(leftovers.take())
    assert "r" not in leftovers


def test_an_index_beyond_64_bits_counts_as_none():
    assert indices_in({"_ng_task_index": 2**63, "_ng_rollout_index": 2**63 - 1}, 7) == ("7", 2**63 - 1)
