"""The journal's lock and its copies."""

import asyncio
import hashlib
import json
import os
import shutil
import sqlite3
import subprocess
import sys
import threading
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest

from gym_adapters import Resources, Rollouts
from gym_adapters.engines import ScriptedEngine
from gym_adapters.storage import checkpoints
from gym_adapters.storage.copies import damage_in, read_from_copy
from gym_adapters.storage.database import Database
from gym_adapters.storage.runs import Run
from gym_adapters.storage.shared import SharedDatabase
from gym_adapters.storage.store import Store
from gym_adapters.threads import in_thread
from gym_core import InvalidStateError, StorageError
from gym_core.records import Batch, Delete, Put
from support.harness import row

pytestmark = pytest.mark.anyio

READ_WITH_SQLITE = "import sqlite3, sys; sqlite3.connect(sys.argv[1], timeout=0).execute('SELECT * FROM records')"
FORK_AND_WAIT = """
import os, pathlib, sys
from gym_adapters.storage.database import Database

database = Database(pathlib.Path(sys.argv[1]))
if os.fork() == 0:
    print("forked", flush=True)
sys.stdin.read()
os._exit(0)
"""
COMMIT_ON_A_SMALL_DISK = """
import os, pathlib, resource, sys
from gym_adapters.storage.database import Database
from gym_core.records import Batch, Put

resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
database = Database(pathlib.Path(sys.argv[1]))
for slot in "01":
    (batch := Batch()).add([Put("owner", slot, b"saved")])
    database.commit(batch)
os._exit(0)
"""


class Plain(Resources):
    def verify(self, response):
        return 1.0


def is_locked_for_others(path):
    return (
        "locked" in subprocess.run([sys.executable, "-c", READ_WITH_SQLITE, path], capture_output=True).stderr.decode()
    )


def test_lock_outlasts_a_copy_a_refused_owner_and_a_look_at_the_status(tmp_path):
    journal = tmp_path / "out_journal.sqlite"
    (tmp_path / "out.jsonl").touch()
    with closing(Database(journal)):
        shutil.copy(journal, tmp_path / "backup")
        with pytest.raises(StorageError, match="in use"):
            Database(journal)
        assert Run(tmp_path / "out.jsonl").is_live
        assert is_locked_for_others(journal)
    assert not Run(tmp_path / "out.jsonl").is_live


def test_forked_child_neither_takes_nor_keeps_the_lock(tmp_path):
    command = [sys.executable, "-c", FORK_AND_WAIT, tmp_path / "j"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as owner:
        assert owner.stdout.readline() == b"forked\n"
        assert is_locked_for_others(tmp_path / "j")
        owner.kill()
        owner.wait()
        Database(tmp_path / "j").close()


def test_journal_left_by_a_kill_has_each_commit_however_its_log_has_grown(tmp_path):
    def commit(database, slot, body):
        (batch := Batch()).add([Put("owner", slot, body)])
        database.commit(batch)
        return {slot: body}

    saved = {}
    with closing(Database(tmp_path / "j")) as database:
        for number, size in enumerate([10, 300_000, 300_000, 10, 5_000_000, 10, 10, 10]):
            if number == 6:
                database.freeze()
                database.thaw()
            saved |= commit(database, str(number), os.urandom(size))
            for suffix in ("", "-wal"):
                shutil.copy(tmp_path / f"j{suffix}", tmp_path / f"copy{suffix}")
            with closing(Database(tmp_path / "copy")) as copy:
                more = commit(copy, "more", b"after the kill")
                assert copy.read("owner") == saved | more


def test_commit_that_fits_on_the_disk_does_not_need_room_for_later_ones(tmp_path):
    subprocess.run([sys.executable, "-c", COMMIT_ON_A_SMALL_DISK, tmp_path / "j"], check=True)
    with closing(Database(tmp_path / "j")) as database:
        assert database.read("owner") == {"0": b"saved", "1": b"saved"}


def test_token_store_stays_locked_through_a_transaction(tmp_path):
    with closing(SharedDatabase(tmp_path / "t")) as first, closing(SharedDatabase(tmp_path / "t")) as second:
        with first.transaction(["a"], writes=True, without=None) as (_, batch):
            shutil.copy(tmp_path / "t", tmp_path / "backup")
            assert is_locked_for_others(tmp_path / "t")
            batch.add([Put("a", "slot", b"1")])
        with second.transaction(["a"], writes=False, without=None) as (records, _):
            assert records == [Put("a", "slot", b"1")]


@pytest.mark.parametrize("journal", ["a?b #%.sqlite", None])
async def test_checkpoint_holds_nothing_of_acknowledged_groups(tmp_path, journal):
    async with Rollouts(Plain, ScriptedEngine(), journal=journal and tmp_path / journal) as rollouts:
        await rollouts.submit(row() | {"notes": "acknowledged" * 100_000})
        [group] = await rollouts.take()
        await rollouts.submit(row() | {"notes": "still held"})
        await rollouts.acknowledge(group)
        await rollouts.checkpoint(tmp_path / "c")
    copy = (tmp_path / "c" / checkpoints.JOURNAL).read_bytes()
    assert len(copy) < 100_000
    assert b"still held" in copy
    assert b"acknowledged" not in copy


@pytest.mark.parametrize("second", ["first", "second"])
async def test_commits_go_on_during_a_copy_and_a_cancelled_copy_spares_the_next(tmp_path, monkeypatch, second):
    is_copying, may_go_on, fsync = threading.Event(), threading.Event(), os.fsync

    def held_fsync(descriptor):
        is_copying.set()
        may_go_on.wait(60)
        fsync(descriptor)

    async with Store.open(tmp_path / "j") as store:
        await store.write([Put(f"owner{number}", "slot", b"old" * 100) for number in range(20_000)])
        monkeypatch.setattr(os, "fsync", held_fsync)
        cancelled = asyncio.ensure_future(store.copy_to(tmp_path / "first"))
        assert await in_thread(is_copying.wait, 60)
        await store.write([Put("owner0", "slot", b"new")])
        cancelled.cancel()
        await asyncio.wait([cancelled])
        following = asyncio.ensure_future(store.copy_to(tmp_path / second, lambda: store.write([late])))
        late = Put("owner0", "slot", b"too late")
        may_go_on.set()
        digest = await following
    assert digest == hashlib.sha256((tmp_path / second).read_bytes()).hexdigest()
    assert damage_in(tmp_path / second) is None
    assert read_from_copy(tmp_path / second, "owner0", "slot") == b"new"
    assert not list(tmp_path.glob(".*"))


def change_a_record(path):
    with closing(sqlite3.connect(path)) as copy, copy:
        copy.execute("UPDATE records SET body = x'7b7d' WHERE slot = 'row'")


def drop_a_middle_page(path):
    content = path.read_bytes()
    path.write_bytes(content[:8192] + content[12288:] + bytes(4096))


@pytest.mark.parametrize("damage", [change_a_record, drop_a_middle_page, lambda path: path.write_bytes(b"")])
async def test_damaged_copy_is_refused_though_its_digest_matches(tmp_path, gym, damage):
    copy, root = tmp_path / "c" / checkpoints.JOURNAL, tmp_path / "c" / "checkpoint.json"
    async with Rollouts(Plain, ScriptedEngine(), journal=tmp_path / "j") as rollouts:
        await rollouts.submit(row() | {"notes": "x" * 50_000})
        await rollouts.checkpoint(tmp_path / "c")
    damage(copy)
    digests = {checkpoints.JOURNAL: hashlib.sha256(copy.read_bytes()).hexdigest()}
    root.write_text(json.dumps(json.loads(root.read_text()) | {"own_files": digests}))
    assert "not a sound journal" in gym("checkpoint", "verify", "c", status=1).stdout
    async with Rollouts(Plain, ScriptedEngine(), journal=tmp_path / "j") as rollouts:
        with pytest.raises(InvalidStateError, match="not a sound journal"):
            await rollouts.restore(tmp_path / "c")


async def test_a_busy_loop_lets_writes_join_a_commit_but_cannot_hold_it_up(monkeypatch):
    async def work():
        while True:
            now[0] += 0.001
            commits.append(store.write([Put("owner", str(len(commits)), b"")]))
            await asyncio.sleep(0)

    now, commits = [0.0], []
    monkeypatch.setattr("gym_adapters.stages.time", SimpleNamespace(monotonic=lambda: now[0]))
    async with Store.open(None) as store:
        working = asyncio.create_task(work())
        await store.write([Put("owner", "first", b"")])
        working.cancel()
    assert 20 <= commits.count(commits[0]) <= 22


def test_the_log_does_not_grow_with_each_kill(tmp_path):
    sizes, path = [], tmp_path / "0"
    for life in range(1, 40):
        with closing(Database(path)) as database:
            (batch := Batch()).add([Put("owner", "slot", b"%d" % life)])
            database.commit(batch)
            left = tmp_path / str(life)  # The files as a kill would leave them.
            shutil.copy(path, left)
            sizes.append(shutil.copy(Path(f"{path}-wal"), Path(f"{left}-wal")).stat().st_size)
        path = left
    assert sizes[-1] == sizes[-5] < 17_500_000


@pytest.mark.parametrize("name", [b"rollout/0-1outcome{", b"group/0group{"])
async def test_a_record_whose_slot_is_damaged_is_not_passed_by(tmp_path, name):
    async with Rollouts(Plain, ScriptedEngine(), journal=(path := tmp_path / "j")) as rollouts:
        await rollouts.submit(row(), size=2)
        await rollouts.take()
    assert name in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(name, name[:-2] + b"x{"))
    with pytest.raises(StorageError, match="is damaged"):
        async with Rollouts(Plain, ScriptedEngine(), journal=path) as rollouts:
            _ = [outcome async for outcome in rollouts.outcomes()]


async def test_records_may_come_and_go_during_a_scan():
    async with Store.open(None) as store:
        store.write([Put("a", "slot", b""), Put("b", "slot", b"")])
        found = []
        async for owner, _ in store.scan("slot"):
            found.append(owner)
            store.write([Delete(owner)])
    assert found == ["a", "b"]


@pytest.mark.parametrize("count", [5, 450])
def test_a_scan_gives_a_slot_s_records_in_the_order_of_writing_whatever_their_sizes(count):
    sizes = [number * 7919 % 5000 for number in range(count)]
    batch = Batch()
    batch.add(Put(f"owner-{n}", slot, bytes(size)) for n, size in enumerate(sizes) for slot in ("wanted", f"own/{n}"))
    with closing(Database(None)) as database:
        database.commit(batch)
        assert [len(body) for *_, body in database.scan("wanted", 0, count)] == sizes


@pytest.mark.anyio
async def test_a_write_that_waits_for_the_next_keeps_its_place_and_lands_at_the_close(tmp_path):
    async with Store.open(tmp_path / "journal") as store:
        store.write_with_the_next([Put("a", "slot", b"earlier"), Put("a", "other", b"earlier")])
        await store.write([Put("a", "slot", b"later")])
        store.write_with_the_next([Put("b", "slot", b"last")])
    with closing(Database(tmp_path / "journal")) as database:
        assert database.read("a") == {"slot": b"later", "other": b"earlier"}
        assert database.read("b") == {"slot": b"last"}
