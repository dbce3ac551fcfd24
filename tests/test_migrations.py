"""Each stored format under a made-up version 2."""

import json
import shutil
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
from attrs import evolve

from gym_adapters.storage import checkpoints
from gym_adapters.storage.copies import damage_in, read_from_copy
from gym_adapters.storage.database import Database
from gym_adapters.storage.layout import DamagedJournalError
from gym_adapters.storage.shared import SharedDatabase
from gym_adapters.storage.status import read_status, write_status
from gym_core import Checkpoint, InputError, InvalidStateError, ManifestError, StorageError, migrations
from gym_core.checkpoint import files
from gym_core.manifest.index import Index
from gym_core.manifest.provenance import Provenance
from gym_core.migrations import BOUNDARY, JOURNAL, TOKEN_STORE, DocumentFormat
from gym_core.records import Batch, Put
from gym_core.rollout.boundary import boundary_of, records_in
from support.formats import rollouts_on

FORMAT_1 = Path(__file__).parent / "data/format_1"
OLD = [Put("b", "note", b"one"), Put("a", "note", b"two"), Put("a", "old", b"three"), Put("b", "note2", b"four")]
NEW = [Put("b", "note", b"one!"), Put("a", "note", b"two!"), Put("b", "note2", b"four!"), Put("a", "new", b"three!")]
NEWER = "has format version 2, and this gym-core reads up to 1. Upgrade gym-core"
# The first owner's record outgrows SQLite's cache, so it is on the disk when the kill comes.
KILLED_IN_MID_MIGRATION = """
import os, pathlib, signal, sys
from attrs import evolve
from gym_adapters.storage import database, shared
from gym_core import migrations

def migration(records):
    if records[0].owner == "a":
        os.kill(os.getpid(), signal.SIGKILL)
    return [evolve(each, body=bytes(2**22)) for each in records]

getattr(migrations, sys.argv[1]).migrations = [migration]
kind = database.Database if sys.argv[1] == "JOURNAL" else shared.SharedDatabase
kind(pathlib.Path(sys.argv[2]))
"""

each_database = pytest.mark.parametrize(("kind", "name"), [(Database, "JOURNAL"), (SharedDatabase, "TOKEN_STORE")])


@pytest.fixture
def migrate(monkeypatch):
    """Each format begins at version 1, whatever its real history."""
    for stored_as in (JOURNAL, BOUNDARY):
        monkeypatch.setattr(stored_as, "migrations", [])
    return lambda stored_as, *steps: monkeypatch.setattr(stored_as, "migrations", list(steps))


def exclaim(records):
    return [Put(each.owner, each.slot.replace("old", "new"), each.body + b"!") for each in records]


def written(kind, path, records=OLD):
    with closing(kind(path)) as database:
        for record in records:
            batch = Batch()
            batch.add([record])
            database.commit(batch)
    return path


def on_disk(path):
    with closing(sqlite3.connect(path)) as sqlite:
        rows = sqlite.execute("SELECT owner, slot, body FROM records ORDER BY rowid")
        return sqlite.execute("PRAGMA user_version").fetchone()[0], [Put(*row) for row in rows]


def test_only_the_later_migrations_run_and_in_order():
    stored_as = DocumentFormat(
        [lambda old: {"steps": old["steps"] + "2"}, lambda old: {"steps": old["steps"] + "3"}], key="v"
    )
    found = [stored_as.read({"v": version, "steps": ""}, "it", InputError) for version in (1, 2, 3)]
    assert found == [{"v": 3, "steps": "23"}, {"v": 3, "steps": "3"}, {"v": 3, "steps": ""}]


@pytest.mark.parametrize("document", [[], {}, {"v": 0}, {"v": "1"}, {"v": True}])
def test_what_has_no_version_is_not_called_newer(document):
    with pytest.raises(ValueError, match="no valid v"):
        DocumentFormat(key="v").read(document, "it", StorageError)


@each_database
def test_a_database_is_upgraded_once_and_then_refused_by_an_older_release(tmp_path, migrate, kind, name):
    path = written(kind, tmp_path / "file")
    migrate(getattr(migrations, name), exclaim)
    for _ in range(2):
        with closing(kind(path)) as database:
            assert database.read("a") == {"note": b"two!", "new": b"three!"}
        assert on_disk(path) == (2, NEW)
    assert on_disk(written(kind, tmp_path / "fresh")) == (2, OLD)

    migrate(getattr(migrations, name))
    with pytest.raises(StorageError, match=NEWER):
        kind(path)
    assert on_disk(path) == (2, NEW)


def test_a_token_store_keeps_its_version_when_the_journals_changes(tmp_path, migrate):
    path = written(SharedDatabase, tmp_path / "file")
    migrate(JOURNAL, exclaim)
    SharedDatabase(path).close()
    assert on_disk(path) == (1, OLD)


@each_database
def test_a_kill_in_mid_migration_leaves_the_old_version_whole(tmp_path, migrate, kind, name):
    path = written(kind, tmp_path / "file")
    assert subprocess.run([sys.executable, "-c", KILLED_IN_MID_MIGRATION, name, path]).returncode == -signal.SIGKILL
    assert sum(each.stat().st_size for each in tmp_path.iterdir()) > 2**22
    kind(path).close()
    assert on_disk(path) == (1, OLD)
    migrate(getattr(migrations, name), exclaim)
    kind(path).close()
    assert on_disk(path) == (2, NEW)


def test_a_damaged_record_gets_no_new_checksum(tmp_path, migrate):
    path = written(Database, tmp_path / "file")
    with closing(sqlite3.connect(path)) as sqlite, sqlite:
        sqlite.execute("UPDATE records SET body = x'00' WHERE slot = 'old'")
    before = on_disk(path)
    migrate(JOURNAL, exclaim)
    with pytest.raises(DamagedJournalError, match="a/old fails its checksum"):
        Database(path)
    assert on_disk(path) == before


def test_an_open_token_store_notices_that_a_newer_process_has_upgraded_it(tmp_path, migrate):
    with closing(SharedDatabase(tmp_path / "file")) as older:
        migrate(TOKEN_STORE, exclaim)
        SharedDatabase(tmp_path / "file").close()
        migrate(TOKEN_STORE)
        with pytest.raises(StorageError, match=NEWER), older.transaction(["a"], writes=True, without=None):
            pass


def test_a_checkpoints_journal_is_upgraded_as_it_is_read_and_stays_as_it_is(tmp_path, migrate):
    copy = written(Database, tmp_path / "copy")
    content = copy.read_bytes()
    migrate(JOURNAL, exclaim)
    assert (read_from_copy(copy, "a", "new"), read_from_copy(copy, "a", "old")) == (b"three!", None)
    with closing(Database(tmp_path / "journal")) as database:
        database.replace_with(copy)
    assert on_disk(tmp_path / "journal") == (2, NEW)
    assert copy.read_bytes() == content


def test_a_restore_that_fails_in_mid_migration_changes_nothing(tmp_path, migrate):
    def failing(records):
        if records[0].owner == "a":
            raise MemoryError
        return exclaim(records)

    copy = written(Database, tmp_path / "copy")
    migrate(JOURNAL, failing)
    journal = written(Database, tmp_path / "journal", [Put("c", "note", b"mine")])
    with closing(Database(journal)) as database, pytest.raises(MemoryError):
        database.replace_with(copy)
    assert on_disk(journal) == (2, [Put("c", "note", b"mine")])


def test_a_newer_copy_is_refused_by_each_reader(tmp_path, migrate):
    migrate(JOURNAL, exclaim)
    copy = written(Database, tmp_path / "copy")
    migrate(JOURNAL)
    with closing(Database(None)) as database:
        for read in (database.replace_with, damage_in, lambda path: read_from_copy(path, "a", "note")):
            with pytest.raises(StorageError, match=NEWER):
                read(copy)


@pytest.mark.anyio
@pytest.mark.parametrize("is_restored", [False, True])
async def test_a_run_goes_on_from_upgraded_records(tmp_path, monkeypatch, migrate, is_restored):
    def with_another_reward(records):
        return [evolve(each, body=each.body.replace(b'"reward":1.0', b'"reward":0.5')) for each in records]

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("EVENTS", "events.log")
    migrate(JOURNAL, with_another_reward)
    async with rollouts_on(None if is_restored else shutil.copy(FORMAT_1 / "journal.sqlite", tmp_path)) as rollouts:
        if is_restored:
            await rollouts.restore(FORMAT_1 / "of_rollouts")
        assert [group.outcomes[0].reward for group in await rollouts.take(2)] == [0.5, 1]


def test_boundary(migrate):
    old = boundary_of({"old": b"one"}, "seed")["journal"]
    migrate(BOUNDARY, exclaim)
    assert records_in(old) == {"new": b"one!"}
    new = boundary_of({"new": b"one!"}, "seed")["journal"]
    assert records_in(new) == {"new": b"one!"}
    migrate(BOUNDARY)
    with pytest.raises(InputError, match=NEWER):
        records_in(new | {"records": "packed in another way"})


def test_status(tmp_path, migrate):
    journal = tmp_path / "journal"
    write_status(journal, {"running": 1})
    migrate(migrations.STATUS, lambda old: {"in_flight": old["running"]})
    assert read_status(journal) == {"version": 2, "in_flight": 1}
    write_status(journal, {"in_flight": 3})
    assert read_status(journal) == {"version": 2, "in_flight": 3}
    migrate(migrations.STATUS)
    with pytest.raises(StorageError, match=NEWER):
        read_status(journal)


def stored(pattern):
    return lambda: next(FORMAT_1.glob(f"of_servers/{pattern}")).read_bytes()


def participant_manifest(content):
    return files.read_manifest(content, "model", json.loads(content)["instance"])


@pytest.mark.parametrize(
    ("name", "sample", "read", "field", "value", "error"),
    [
        ("ROOT_MANIFEST", stored("checkpoint.json"), Checkpoint.from_bytes, "checkpoint_id", "new", InvalidStateError),
        (
            "PARTICIPANT_MANIFEST",
            stored("gym/model/*/manifest.json"),
            participant_manifest,
            "record_count",
            77,
            InvalidStateError,
        ),
        (
            "PROVENANCE",
            lambda: b"{}",
            lambda text: Provenance.read(text, "file"),
            "prepared",
            {"a": "0" * 64},
            ManifestError,
        ),
        (
            "CATALOG_INDEX",
            lambda: b'{"format_version": 1}',
            lambda text: Index.read(text, "file"),
            "entries",
            [],
            InputError,
        ),
    ],
)
def test_document(migrate, name, sample, read, field, value, error):
    stored_as = getattr(migrations, name)
    migrate(stored_as, lambda old: old | {field: value})
    upgraded = read(sample())
    assert (getattr(upgraded, field), getattr(upgraded, stored_as.key)) == (value, 2)
    migrate(stored_as)
    with pytest.raises(error, match=NEWER):
        read(upgraded.model_dump_json().encode())


def test_participant_index(migrate):
    def with_new_sides(old):
        return old | {"lines": [line | {"side": "new"} for line in old["lines"]]}

    index = stored("gym/resources/*/index-*.jsonl")()
    with pytest.raises(InvalidStateError, match=NEWER):
        files.read_index(index.replace(b'"version":1', b'"version":2', 1))
    migrate(migrations.PARTICIPANT_INDEX, with_new_sides)
    header, lines = files.read_index(index)
    assert (header.version, [line.side for line in lines]) == (2, ["new"])
    assert checkpoints.load_whole(FORMAT_1 / "of_servers").continued == ["served"]
