"""The ledger, the record store and their fences, against naive models."""

import json
import math
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule

from gym_core import (
    Call,
    CaptureLedger,
    Conversation,
    EpisodeId,
    FrozenError,
    InputError,
    Put,
    RecordStore,
    RetiredError,
    Span,
)
from gym_core.capture.draft import cut_regenerate_reason
from gym_core.rollout.journal import Journal
from gym_core.rollout.step import StepKind

ids = st.lists(st.integers(0, 2), min_size=1, max_size=2)  # So few, that twins and shared prefixes are common.


class Disk(dict):
    def apply(self, changes):
        for change in changes:
            if isinstance(change, Put):
                self[change.owner, change.slot] = change.body
            else:
                for key in [key for key in self if key[0] == change.owner and change.slot in (None, key[1])]:
                    del self[key]

    def records(self):
        return [Put(*key, body) for key, body in reversed(self.items())]


def with_new_objects(prompt):
    return json.loads(json.dumps(prompt))


@given(st.data())
def test_prompt_is_resolved_alike_whatever_holds_it_and_whatever_came_before(data):
    ledger, wholes = CaptureLedger(), {None: []}
    so_far = list(range(1000, 1000 + data.draw(st.sampled_from([0, 400]))))
    large_ids = ids.map(lambda drawn: [each + 70_000 for each in drawn])
    for number in range(data.draw(st.integers(1, 10))):
        change = data.draw(st.sampled_from(["none", "none", "edit", "cut"]))
        if so_far and change == "edit":  # In place, in the very list that the ledger has seen.
            so_far[data.draw(st.integers(0, len(so_far) - 1))] += 1
        if so_far and change == "cut":
            del so_far[data.draw(st.integers(0, len(so_far) - 1)) :]
        so_far += data.draw(large_ids)
        holder = data.draw(st.sampled_from([lambda same: same, list, with_new_objects, tuple, iter]))

        parent, rest = ledger.resolve("r", holder(so_far))

        assert wholes[parent] + rest == so_far
        assert len(wholes[parent]) == max(len(each) for each in wholes.values() if so_far[: len(each)] == each)
        reply = data.draw(large_ids)
        ledger.record("r", Call(str(number), parent, rest, reply, [-1.0] * len(reply)))
        so_far += reply
        wholes[str(number)] = list(so_far)


def grown(turns, next_prompt):
    """A ledger with a chain of calls, and all their tokens. Each turn adds 200."""
    ledger, so_far = CaptureLedger(), []
    for turn in range(turns):
        so_far += range(70_000, 70_199)
        ledger.record("r", Call(str(turn), *ledger.resolve("r", next_prompt(so_far)), [5], [-1.0]))
        so_far.append(5)
    return ledger, so_far


@pytest.mark.parametrize(("edited", "parent"), [(0, None), (300, "0"), (450, "1"), (700, "2"), (799, "2")])
def test_edit_anywhere_in_a_list_that_the_ledger_has_seen_is_noticed(edited, parent):
    ledger, so_far = grown(4, lambda same: same)
    so_far[edited] += 1
    assert ledger.resolve("r", so_far) == (parent, so_far[edited // 200 * 200 :])


@pytest.mark.parametrize("made", ["by extending", "anew after a shared beginning"])
def test_ledger_lets_go_of_a_caller_s_ids(made):
    def next_prompt(so_far):
        prompts.append(so_far if made == "by extending" else so_far[:300] + with_new_objects(so_far[300:]))
        return prompts[-1]

    prompts = []
    ledger = grown(6, next_prompt)[0]
    an_id, unshared = prompts[3][500], int("70000")
    prompts.clear()
    if made == "by extending":
        ledger.rows("r")
    assert sys.getrefcount(an_id) == sys.getrefcount(unshared)


@pytest.mark.parametrize("bad", [-1, 2**32, 1.5, "7", None])
def test_bad_id_at_the_end_of_a_growing_prompt_is_refused_and_changes_nothing(bad):
    ledger, so_far = CaptureLedger(), []
    for name in "abc":
        so_far.append(70_000)
        ledger.record("r", Call(name, *ledger.resolve("r", so_far), [5], [-1.0]))
        so_far.append(5)
    with pytest.raises(InputError, match="Token ids are whole numbers"):
        ledger.resolve("r", [*so_far, bad])
    assert ledger.resolve("r", [*so_far, 9]) == ("c", [9])


@given(st.data())
def test_each_sampled_token_is_trained_once_in_its_true_context(data):
    ledger, disk, calls = CaptureLedger(), Disk(), {}  # The naive model keeps each call's whole prompt.
    for number in range(data.draw(st.integers(1, 8))):
        beginning = data.draw(st.sampled_from([[], *(prompt + reply for prompt, reply in calls.values())]))
        prompt, reply = beginning + data.draw(ids), data.draw(ids)
        parent, rest = ledger.resolve("r", prompt)
        assert len(rest) <= len(prompt) - len(beginning)
        call = Call(str(number), parent, rest, reply, [-number - 1.0] * len(reply), [(0, len(reply), number)])
        disk.apply(ledger.record("r", call))
        assert ledger.record("r", call) == []
        calls[call.id] = prompt, reply
    used = data.draw(st.none() | st.lists(st.sampled_from(list(calls)), min_size=1, unique=True))

    rows = CaptureLedger(disk.records()).rows("r", 1.0, used=used)

    assert rows == ledger.rows("r", 1.0, used=used)
    trained = []
    for row in rows:
        assert row.prompt_len == row.token_mask.index(1)
        versions = {at: version for start, end, version in row.weight_version_spans for at in range(start, end)}
        for at, (token, mask, logprob) in enumerate(zip(row.token_ids, row.token_mask, row.logprobs, strict=True)):
            trained += [(row.token_ids[:at], token, logprob, versions[at])] if mask else []
            assert mask or (logprob == 0 and at not in versions)
    assert sorted(trained) == sorted(
        (calls[name][0] + calls[name][1][:at], token, -int(name) - 1.0, int(name))
        for name in used or calls
        for at, token in enumerate(calls[name][1])
    )


logprobs = st.floats(-1e300, 0) | st.floats(-1e3, 0, width=32)


@given(st.lists(st.integers(0, 2**32 - 1)), st.lists(st.tuples(st.integers(0, 70_000), logprobs)), st.text(min_size=1))
def test_packing_loses_nothing(prompt, sampled, name):
    call = Call(
        name, None, prompt, [token for token, _ in sampled], [logprob for _, logprob in sampled], scale="tempered"
    )
    assert list(Call.unpack(call.pack() * 2)) == [call, call]


@pytest.mark.parametrize(
    "fields",
    [
        {"logprobs": [-math.inf]},
        {"logprobs": [math.nan]},
        {"logprobs": [3.0]},
        {"logprobs": []},
        {"generated": [-1]},
        {"generated": [1.0]},
        {"versions": [(0, 2, 1)]},
        {"versions": 12},
        {"scale": "logits"},
        {"parent": "absent"},
        {"prompt": []},
        {"id": "first", "generated": [9]},
    ],
)
def test_bad_value_is_refused_when_written_and_changes_nothing(fields):
    good = {"id": "second", "prompt": [1], "generated": [2], "logprobs": [-0.5]}
    ledger = CaptureLedger()
    ledger.record("r", Call(**good | {"id": "first"}))
    before = ledger.rows("r")
    with pytest.raises(InputError):
        ledger.record("r", Call(**good | fields))
    assert ledger.rows("r") == before


@pytest.mark.parametrize(
    ("params", "reason"),
    [
        ({"tool_choice": "auto", "text": {"format": {"type": "text"}}, "extra": {"stop": ["x"]}}, None),
        ({"tool_choice": "required", "extra": {"guided_json": {}}}, "tool_choice:required"),
        ({"tool_choice": {"type": "function", "name": "f"}}, "tool_choice:constrained"),
        ({"text": {"format": {"type": "json_schema", "schema": {}}}}, "response_format:json_schema"),
        ({"text": {"format": {"schema": {}}}}, "response_format:unknown"),
        ({"extra": {"structured_outputs": {}, "guided_regex": "x"}}, "guided_regex"),
    ],
)
def test_regenerate_reasons(params, reason):
    assert cut_regenerate_reason({"tools": [{"type": "function", "name": "f"}], **params}) == reason


def test_versions_corrected_after_a_cut_reach_the_saved_prefix():
    journal, disk = Journal("r", {}), Disk()
    attempt, _ = journal.begin(use_state=False)
    step = attempt.ask(StepKind.MODEL, "a")
    draft = journal.draft(attempt, step, Conversation("hi"), {})
    draft.begin([1], parent=None, scale="raw")
    for spans in ([], [], [Span(0, 1, 3), Span(1, 3, 4)]):
        draft.extend([2], [-1.0])
        draft.relabel(0, spans)
        disk.apply(journal.save_cut(attempt, step, draft))

    journal = Journal("r", {slot: body for (_, slot), body in disk.items()})
    recovered = journal.draft(journal.begin(use_state=False)[0], step, Conversation("hi"), {})
    assert recovered.seal("c", Conversation("hi"), {}, []).versions == ((0, 1, 3), (1, 3, 4))


def test_ledger_opens_on_its_own_log_and_refuses_what_it_cannot_answer():
    ledger, call = CaptureLedger(), Call("c", None, [1], [2], [-1.0])
    reopened = CaptureLedger([*ledger.record("r", call), *ledger.record("s", call), *ledger.retire(["r-a1"]).changes])
    assert reopened.rows("s") == ledger.rows("s")
    with pytest.raises(RetiredError, match="delete r-a1"):
        reopened.rows("r")
    for key, reward in (("typo", 1.0), ("s", math.nan)):
        with pytest.raises(InputError):
            reopened.rows(key, reward)


def test_stores_that_share_fences_lose_their_data_together():
    ledger = CaptureLedger()
    records = RecordStore(fences=ledger.fences)
    ledger.record("r", Call("c", None, [1], [2], [-1.0]))
    assert records.retire(["r"]).removed == ["r"]
    assert len(ledger) == 0


episodes = st.builds(EpisodeId, st.sampled_from("ab"), st.integers(0, 2))
call_ids = st.sampled_from(["x", "y/z"])


class FencedStore(RuleBasedStateMachine):
    """The model: a set of retired attempts, and a dict of what each live attempt holds."""

    def __init__(self):
        super().__init__()
        self.disk, self.store, self.retired, self.live = Disk(), self.Store(), set(), {}

    def attempt(self, episode, action):
        """Runs a write, which must be refused exactly if the attempt is retired."""
        if episode in self.retired:
            with pytest.raises(RetiredError):
                action(episode.capture_key)
            return False
        self.disk.apply(action(episode.capture_key))
        return True

    def removed(self, episode, changes, *, fenced):
        covered = {EpisodeId(episode.rollout_id, attempt) for attempt in range(episode.attempt + 1)}
        for count in range(1, len(changes) + 1):  # A crash after any of them leaves no data gone without its fence.
            crashed = Disk(self.disk)
            crashed.apply(changes[:count])
            if fenced:
                with pytest.raises(RetiredError):
                    self.Store(crashed.records()).fences.check(episode.capture_key)
        self.disk.apply(changes)
        self.live = {key: held for key, held in self.live.items() if key not in covered}
        if fenced:
            self.retired |= covered
        elif EpisodeId(episode.rollout_id, episode.attempt + 1) not in self.retired:
            self.retired -= covered

    @rule(episode=episodes, fenced=st.booleans())
    def retire_or_delete(self, episode, fenced):
        had_data = any(key.rollout_id == episode.rollout_id and key.attempt <= episode.attempt for key in self.live)
        removal = (self.store.retire if fenced else self.store.delete)([episode.capture_key] * 2)
        assert (len(removal.removed), len(removal.absent)) == (had_data, not had_data)
        self.removed(episode, removal.changes, fenced=fenced)

    @rule()
    def restart(self):
        self.store = self.Store(self.disk.records())

    @invariant()
    def nothing_lingers(self):
        assert len(self.store) == len({episode.rollout_id for episode in self.live})
        assert len(self.store.fences) == len({episode.rollout_id for episode in self.retired})
        assert bool(self.disk) == bool(self.live or self.retired)


class LedgerMachine(FencedStore):
    Store = CaptureLedger

    @rule(episode=episodes, name=call_ids)
    def record(self, episode, name):
        if self.attempt(episode, lambda key: self.store.record(key, Call(name, None, [1], [2], [-1.0]))):
            self.live.setdefault(episode, {})[name] = None
            assert [row.calls[0]["id"] for row in self.store.rows(episode.capture_key)] == list(self.live[episode])


class RecordMachine(FencedStore):
    Store = RecordStore

    def held(self, episode):
        return self.live.setdefault(episode, {"entries": {}, "begun": set(), "marked": False, "snapshot": None})

    @rule(episode=episodes, name=call_ids, only_begin=st.booleans())
    def write(self, episode, name, only_begin):
        entry = {
            "model_call_id": name,
            "prompt_token_ids": [1],
            "generation_token_ids": [2],
            "generation_log_probs": [-0.1],
            "more": [None],
        }

        def action(key):
            return self.store.begin_call(key, name) if only_begin else self.store.put(key, entry)

        if episode in self.live and self.held(episode)["snapshot"]:
            with pytest.raises(FrozenError):
                action(episode.capture_key)
        elif self.attempt(episode, action):
            self.held(episode)["begun"].add(name)
            self.held(episode)["entries"] |= {} if only_begin else {name: entry}

    @rule(episode=episodes)
    def mark(self, episode):
        if self.attempt(episode, self.store.mark_incomplete):
            self.held(episode).update(marked=True, changed=True)

    @rule(episode=episodes, name=st.sampled_from("st"))
    def freeze(self, episode, name):
        if self.attempt(episode, lambda key: self.store.freeze(key, name)[1]):
            held, (snapshot, changes) = self.held(episode), self.store.freeze(episode.capture_key, "later")
            assert changes == []
            assert snapshot.snapshot_id == (held["snapshot"].snapshot_id if held["snapshot"] else name)
            assert list(snapshot.entries) == list(held["entries"].values())
            assert snapshot.incomplete == (held["marked"] or held["begun"] != held["entries"].keys())
            held.update(snapshot=snapshot, changed=False)

    @rule(episode=episodes, right_id=st.booleans())
    def drop(self, episode, right_id):
        snapshot = self.live.get(episode, {}).get("snapshot")
        name, version = (snapshot.snapshot_id, snapshot.version) if snapshot else (None, 0)
        changes = self.store.drop(episode.capture_key, snapshot_id=name if right_id else "other", version=version)
        assert bool(changes) == bool(snapshot and right_id and not self.live[episode]["changed"])
        if changes:
            self.removed(episode, changes, fenced=True)


TestLedger, TestRecordStore = LedgerMachine.TestCase, RecordMachine.TestCase
