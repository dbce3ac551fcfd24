"""Records are found alike through the index that a journal builds, and through one that its file holds."""

import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gym_adapters.storage.database import DamagedJournalError, Database
from gym_core.records import Batch, Delete, Put, records_left_by

OWNERS, SLOTS = ("a", "b", "c"), ("head", "state")
CHANGES = st.builds(Put, st.sampled_from(OWNERS), st.sampled_from(SLOTS), st.binary(max_size=2)) | st.builds(
    Delete, st.sampled_from(OWNERS), st.sampled_from((*SLOTS, None))
)


def commit(database, changes):
    (batch := Batch()).add(changes)
    database.commit(batch)


def in_the_file(path, statement):
    with closing(sqlite3.connect(path)) as sqlite, sqlite:
        return sqlite.execute(statement).fetchall()


@pytest.mark.parametrize("has_an_index", [False, True])
@settings(max_examples=25, deadline=None)
@given(lives=st.lists(st.lists(st.lists(CHANGES, max_size=4), max_size=4), max_size=3))
def test_the_file_holds_just_the_latest_records(has_an_index, lives):
    with tempfile.TemporaryDirectory() as folder:
        Database(path := Path(folder, "journal")).close()
        if has_an_index:
            in_the_file(path, "CREATE UNIQUE INDEX names ON records (owner, slot)")
        made = []
        for batches in lives:
            with closing(Database(path)) as database:
                for changes in batches:
                    commit(database, changes)
                    made += changes
                found = {Put(owner, *each) for owner in OWNERS for each in database.read(owner).items()}
            assert found == set(records_left_by(made))
            stored = in_the_file(path, "SELECT owner, slot, body FROM records")
            assert sorted(stored) == sorted((each.owner, each.slot, each.body) for each in found)


def test_a_batch_of_many_statements_replaces_and_deletes(tmp_path):
    with closing(Database(tmp_path / "journal")) as database:
        commit(database, [Put(f"owner{number}", slot, b"old") for number in range(900) for slot in SLOTS])
        commit(database, [Put(f"owner{number}", "state", b"new") for number in range(900)])
        commit(database, [Delete(f"owner{number}", None if number % 2 else "head") for number in range(900)])
        assert database.scan("head", 0, 1000) == []
        assert [body for *_, body in database.scan("state", 0, 1000)] == [b"new"] * 450


def test_two_records_of_one_name_are_damage(tmp_path):
    with closing(Database(path := tmp_path / "journal")) as database:
        commit(database, [Put("a", "head", b"")])
    in_the_file(path, "INSERT INTO records SELECT * FROM records")
    with pytest.raises(DamagedJournalError):
        Database(path)
