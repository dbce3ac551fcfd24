"""`Rollouts` with checkpoints in a real S3 server."""

import json
import sqlite3
import traceback
from contextlib import closing, suppress
from functools import partial

import anyio
import pytest

from gym_adapters import Rollouts
from gym_adapters.engines import ScriptedEngine
from gym_adapters.storage import places
from gym_core import InvalidStateError, StorageError
from gym_core.checkpoint import packs
from support.buckets import KEY_ID, SECRET
from support.moving import Crowd, Endless

pytestmark = pytest.mark.anyio


@pytest.fixture
async def small(tmp_path, monkeypatch):
    """A few rollouts, in several packs."""
    monkeypatch.setattr(packs, "_PACK_BYTES", 20_000)
    crowd = Crowd(8)
    async with crowd.rollouts(tmp_path / "journal.sqlite") as rollouts:
        await crowd.start(rollouts)
        yield rollouts


async def records_at(given):
    async with places.place_of(given, 60).reading(places.Transit()) as directory:
        with closing(sqlite3.connect(directory / "journal.sqlite")) as journal:
            return journal.execute("SELECT rowid, * FROM records ORDER BY rowid").fetchall()


async def is_sound(given):
    *_, findings = await places.examine(places.place_of(given, 60))
    return findings == ([], {})


def packs_in(bucket, name):
    return sorted(bucket.sizes(f"{name}/gym-packs"))


async def test_a_sibling_uploads_what_moved_and_outlives_the_one_before(bucket, tmp_path):
    crowd = Crowd(200)
    async with crowd.rollouts(tmp_path / "journal.sqlite") as rollouts:
        await crowd.start(rollouts)
        await rollouts.checkpoint(f"{bucket.url}/run/step-100")
        first = bucket.bytes_sent()
        await crowd.move([17, 140])
        saving = await rollouts.start_checkpoint(f"{bucket.url}/run/step-200")
        await saving.wait()
        assert bucket.requests[-1].writes_the_manifest
        assert bucket.bytes_sent() <= 0.05 * first
        await rollouts.checkpoint(tmp_path / "local")

    await places.delete(places.place_of(f"{bucket.url}/run/step-100", 60))
    assert all(key.startswith("run/step-200/") for key in bucket.sizes())
    assert await records_at(f"{bucket.url}/run/step-200") == await records_at(tmp_path / "local")

    crowd = Crowd(200)
    async with crowd.rollouts(tmp_path / "other.sqlite") as rollouts:
        await rollouts.restore(f"{bucket.url}/run/step-200")
        await rollouts.checkpoint(f"{bucket.url}/elsewhere/step-300/rollouts")
        assert bucket.bytes_sent() <= 0.05 * first
        await crowd.start(rollouts)
        assert rollouts.progress.new_turns == 0
    assert not list(tmp_path.glob(".gym-staging-*"))


async def test_what_was_acknowledged_leaves_the_bucket(bucket, small):
    await small.checkpoint(f"{bucket.url}/1")
    await small.cancel(*map(str, range(7)))
    await small.checkpoint(f"{bucket.url}/2")
    assert sum(bucket.sizes("2").values()) < sum(bucket.sizes("1").values()) / 3
    assert await is_sound(f"{bucket.url}/2")


async def test_a_failure_at_any_request_leaves_a_whole_checkpoint_or_none(bucket, small):
    def refuse_after(allowed, request):
        return len(bucket.requests) > allowed and (403, b"")

    await small.checkpoint(f"{bucket.url}/0")
    for allowed in range(100):
        bucket.requests.clear()
        address = f"{bucket.url}/after-{allowed}"
        with bucket.intercepting(partial(refuse_after, allowed)), suppress(StorageError):
            await small.checkpoint(address)
            break
        with pytest.raises(InvalidStateError, match=r"gym-checkpoint\.json is missing"):
            await is_sound(address)
    assert allowed > 5 and await is_sound(address)


async def test_a_second_try_clears_what_the_first_left_and_nothing_else(bucket, small):
    theirs = {"1/weights.bin", "1/gym-packs/notes.txt"}
    for key in theirs:
        bucket.store.put(key, b"mine")
    with bucket.intercepting(lambda request: request.writes_the_manifest and (403, b"")), pytest.raises(StorageError):
        await small.checkpoint(f"{bucket.url}/1")
    await small.cancel("0")
    await small.checkpoint(f"{bucket.url}/1")
    manifest = json.loads(bytes(bucket.store.get("1/gym-checkpoint.json").bytes()))
    assert set(packs_in(bucket, "1")) - theirs == {f"1/gym-packs/{pack['name']}" for pack in manifest["packs"]}

    with pytest.raises(InvalidStateError, match="already holds a checkpoint"):
        await small.checkpoint(f"{bucket.url}/1")
    await places.delete(places.place_of(f"{bucket.url}/1", 60))
    assert set(bucket.sizes()) == theirs


async def test_a_manifest_whose_reply_was_lost_counts(bucket, small):
    lost = []

    def lose_one_reply(request):
        if request.writes_the_manifest and not lost:
            lost.append(bucket.forward(request))
            return 503, b""
        return None

    with bucket.intercepting(lose_one_reply):
        await small.checkpoint(f"{bucket.url}/1")
    assert lost and await is_sound(f"{bucket.url}/1")


async def test_another_writer_s_manifest_is_not_replaced(bucket, small):
    def come_first(request):
        if request.writes_the_manifest:
            bucket.store.put("1/gym-checkpoint.json", b"theirs")

    with bucket.intercepting(come_first), pytest.raises(InvalidStateError, match="already holds a checkpoint"):
        await small.checkpoint(f"{bucket.url}/1")
    assert bucket.store.get("1/gym-checkpoint.json").bytes() == b"theirs"


async def test_a_pack_that_the_store_has_dropped_stops_the_manifest(bucket, small):
    with (
        bucket.intercepting(lambda request: request.uploads_a_pack and (200, b"", {"etag": '"0"'})),
        pytest.raises(StorageError, match="deleted or changed during the upload"),
    ):
        await small.checkpoint(f"{bucket.url}/1")
    assert not bucket.sizes()


@pytest.mark.parametrize("fate", ["deleted", "overwritten", "deleted at the copy"])
async def test_harm_to_the_last_checkpoint_is_not_passed_on(bucket, small, fate):
    await small.checkpoint(f"{bucket.url}/1")
    old = bucket.sizes("1/gym-packs")
    if fate == "deleted":
        bucket.store.delete(list(old))
    elif fate == "overwritten":
        for key, size in old.items():
            bucket.store.put(key, bytes(size))
    with bucket.intercepting(lambda request: request.is_copy and bucket.store.delete(list(old))):
        await small.checkpoint(f"{bucket.url}/2")
    assert await is_sound(f"{bucket.url}/2")


@pytest.mark.parametrize(
    ("damage", "said"),
    [
        (lambda store, pack: store.delete(pack), "is missing"),
        (lambda store, pack: store.put(pack, b"other"), "fails its digest"),
        (lambda store, pack: store.put("1/gym-checkpoint.json", b'{"format_version": 9}'), "Upgrade gym-core"),
    ],
)
async def test_a_damaged_checkpoint_is_refused_by_its_address(bucket, small, damage, said):
    await small.checkpoint(f"{bucket.url}/1")
    damage(bucket.store, packs_in(bucket, "1")[0])
    async with Rollouts(Endless, ScriptedEngine(), journal=None) as rollouts:
        with pytest.raises(InvalidStateError, match=f"{bucket.url}/1: .*{said}"):
            await rollouts.restore(f"{bucket.url}/1")


@pytest.mark.parametrize(("outage", "said"), [("busy", "answered 503"), ("silent", "could not be reached|no answer")])
async def test_an_outage_ends_at_the_deadline_and_loses_nothing(bucket, small, outage, said):
    await small.checkpoint(f"{bucket.url}/1")
    with (
        bucket.intercepting(bucket.hang if outage == "silent" else lambda _: (503, b"")),
        pytest.raises(StorageError, match=f"{bucket.url}/2: the store .*({said}).* 1 s"),
    ):
        await small.checkpoint(f"{bucket.url}/2", timeout=1)
    await small.checkpoint(f"{bucket.url}/2")
    assert await records_at(f"{bucket.url}/2") == await records_at(f"{bucket.url}/1")


async def test_a_cancelled_checkpoint_has_no_manifest_and_leaves_no_folder(bucket, small, tmp_path):
    with bucket.intercepting(lambda request: request.uploads_a_pack and bucket.hang()):
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(small.checkpoint, f"{bucket.url}/1")
            while not any(request.uploads_a_pack for request in bucket.requests):
                await anyio.sleep(0.005)
            tasks.cancel_scope.cancel()
    assert not bucket.sizes() and not list(tmp_path.glob(".gym-staging-*"))
    await small.checkpoint(f"{bucket.url}/1")
    assert await is_sound(f"{bucket.url}/1")


async def test_no_credential_is_in_an_error_even_if_the_store_quotes_the_request(bucket, small, monkeypatch):
    monkeypatch.setenv("AWS_SESSION_TOKEN", "token-of-the-test")

    def quote(request):
        return 403, f"<Error><Code>SignatureDoesNotMatch</Code>{request.headers}</Error>".encode()

    with bucket.intercepting(quote), pytest.raises(StorageError, match=r"403 \(SignatureDoesNotMatch\)") as raised:
        await small.checkpoint(f"{bucket.url}/1")
    shown = "".join(traceback.format_exception(raised.value))
    assert not any(each in shown for each in (KEY_ID, SECRET, "token-of-the-test"))


@pytest.mark.parametrize(
    ("variables", "name", "said"),
    [
        ({"AWS_SECRET_ACCESS_KEY": "wrong"}, None, "403 .*AWS_SECRET_ACCESS_KEY"),
        ({"AWS_ACCESS_KEY_ID": "two\nlines"}, None, "AWS_ACCESS_KEY_ID holds a line break"),
        ({}, "s3://no-such-bucket", "NoSuchBucket"),
    ],
)
async def test_a_wrong_setting_is_named(bucket, small, monkeypatch, variables, name, said):
    for variable, value in variables.items():
        monkeypatch.setenv(variable, value)
    with pytest.raises(StorageError, match=said):
        await small.checkpoint(f"{name or bucket.url}/1")
