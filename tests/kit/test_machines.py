"""The public machines, strategies and contracts, on our own parts and on faulty ones."""

from contextlib import suppress

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from hypothesis.stateful import run_state_machine_as_test

from gym_adapters.engines import ScriptedEngine
from gym_adapters.storage.database import Database
from gym_adapters.storage.shared import SharedDatabase
from gym_core import CaptureLedger, CheckpointError, Controller, Conversation, EpisodeId, Manifest, Participant
from gym_core.checkpoint import controller, files
from gym_core.checkpoint.marks import RetiredAttempts
from gym_core.checkpoint.phases import Phases
from gym_core.manifest.documents import read_mapping
from gym_core.records import Batch
from gym_core.testing import (
    ControllerMachine,
    EngineContract,
    MemoryHooks,
    ParticipantMachine,
    StoreContract,
    strategies,
)
from support.tokens import ToyEngine


@pytest.mark.parametrize("examples", [20, pytest.param(100, marks=pytest.mark.thorough)])
@pytest.mark.parametrize("machine", [ParticipantMachine, ControllerMachine])
def test_our_own_parts_pass(machine, examples):
    run_state_machine_as_test(machine, settings=settings(machine.TestCase.settings, max_examples=examples))


def nothing(*args, **options):
    yield from ()


@pytest.mark.parametrize(
    ("machine", "patch", "said"),
    [
        (ParticipantMachine, (RetiredAttempts, "check", lambda *args: None), "should be 'checkpoint_stale_attempt'"),
        (ParticipantMachine, (Phases, "expire", lambda *args: False), "The phase is"),
        (ParticipantMachine, (Participant, "_set_marks", nothing), "number of marks"),
        (ParticipantMachine, (EpisodeId, "next", property(lambda self: self)), "holds|refusal|restore"),
        (ControllerMachine, (controller, "_PREPARE_STAGES", controller._PREPARE_STAGES[::-1]), "The order is"),
        (ControllerMachine, (Controller, "_resume", nothing), "Resume on every path|commit"),
    ],
)
def test_a_planted_fault_is_found(monkeypatch, machine, patch, said):
    monkeypatch.setattr(*patch)
    # Even when seeded, Hypothesis draws on the constants of whatever modules are loaded. It stops at its first find.
    searching = settings(max_examples=1000, phases=[Phase.generate], report_multiple_bugs=False)
    with pytest.raises(AssertionError, match=said):
        run_state_machine_as_test(machine, settings=searching)


@given(st.lists(strategies.control_requests(now=100.0), max_size=12))
def test_any_request_gets_a_reply_or_one_of_the_protocols_refusals(requests):
    participant = Participant("agent", "agent", MemoryHooks({}), clock=lambda: 100.0)
    for route, body in requests:
        with suppress(CheckpointError):
            assert isinstance(participant.handle(route, body), dict)


@given(st.data(), st.sampled_from(["environment", "model", "agent", "resources"]), strategies.episode_ids())
def test_records_come_back_as_they_were_written(data, kind, episode):
    fields = data.draw(strategies.records(kind))
    manifest, contents = files.encode(kind, "one", "c1", [files.Exported.of(kind, "key", episode, fields)], False)
    [stored], lost = files.decode(manifest, *contents.values(), None)
    assert (stored.episode, lost) == (EpisodeId.from_capture_key(episode.capture_key), {})
    assert {name: stored.fields[name] for name in fields} == fields


@given(strategies.manifests())
def test_a_manifest_comes_back_from_its_yaml(manifest):
    assert Manifest.model_validate(read_mapping(manifest.to_yaml(), "manifest.yaml")) == manifest


@given(strategies.conversations())
def test_a_conversation_comes_back_from_its_chat_form(conversation):
    assert Conversation(conversation.to_chat()) == conversation


@given(strategies.call_trees())
def test_each_sampled_token_of_a_tree_is_trained_on_once(calls):
    ledger = CaptureLedger()
    reopened = CaptureLedger([change for call in calls for change in ledger.record("r", call)])
    assert sum(sum(row.token_mask) for row in reopened.rows("r")) == sum(len(call.generated) for call in calls)


class OurStore:
    def __init__(self, database):
        self.read, self.close, self._commit = database.read, database.close, database.commit

    def write(self, changes):
        (batch := Batch()).add(changes)
        self._commit(batch)


class TestJournal(StoreContract):
    def open(self, path):
        return OurStore(Database(path))


class TestSharedStore(StoreContract):
    def open(self, path):
        return OurStore(SharedDatabase(path))


class TestScriptedEngine(EngineContract):
    def make(self):
        return ScriptedEngine()


class TestTokenEngine(EngineContract):
    def make(self):
        return ToyEngine("one", "two", "three", "four", "five")
