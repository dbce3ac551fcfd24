"""The layout of checkpoints in object storage, and their addresses."""

import json
import random
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gym_core import InputError, InvalidStateError
from gym_core.checkpoint import packs
from gym_core.checkpoint.addresses import address_in
from gym_core.checkpoint.packs import Layout, Pack, Packer, PackManifest, pieces_of
from gym_core.identity import sha256


class Chain:
    """Checkpoints one after another, of which only the last is kept."""

    def __init__(self):
        self.layout, self.stored = None, {}

    def save(self, files):
        """Returns the bytes that were uploaded."""
        copied = self.layout.worth_copying(files) if self.layout else []
        packer = Packer(self.layout, copied)
        new = {pack.name: stored for pack, stored in packer.new_packs(files)}
        self.layout, self.stored = packer.layout(), {pack.name: self.stored[pack.name] for pack in copied} | new
        return sum(map(len, new.values())) + len(self.layout.manifest.to_bytes())

    def read(self):
        manifest = PackManifest.from_bytes(self.layout.manifest.to_bytes())
        opened = [pack.opened(self.stored[pack.name]) for pack in manifest.packs]
        return {
            name: b"".join(opened[pack][start : start + size] for pack, start, size in file.extents)
            for name, file in manifest.files.items()
        }


def noise(seed, size=2000):
    return random.Random(seed).randbytes(size)


PIECES = st.lists(st.integers(1, 12).map(lambda seed: noise(seed, 10 * seed)), max_size=12)


@given(st.lists(st.tuples(st.dictionaries(st.sampled_from(["a", "b/c"]), PIECES), st.booleans()), max_size=6))
def test_each_checkpoint_reads_back_and_is_at_most_twice_what_it_needs(series):
    chain = Chain()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(packs, "_PACK_BYTES", 200)
        for files, is_downloaded in series:
            chain.save(files)
            assert chain.read() == {name: b"".join(pieces) for name, pieces in files.items()}
            needed = {piece for pieces in files.values() for piece in pieces}
            assert sum(pack.size for pack in chain.layout.manifest.packs) <= 2 * sum(map(len, needed))
            if is_downloaded:
                chain.layout = Layout.of(chain.layout.manifest, files)


def test_a_line_that_is_added_moves_no_other_cut():
    lines = [noise(seed, 100) for seed in range(5000)]
    before, after = set(pieces_of(lines)), set(pieces_of([*lines[:10], b"new", *lines[10:]]))
    assert len(before) > 50 and len(after - before) <= 2


def test_many_small_changes_cost_few_packs_and_few_bytes():
    pieces, chain = [noise(seed) for seed in range(500)], Chain()
    first, later = chain.save({"a": pieces}), []
    for step in range(100):
        pieces.append(noise(f"step {step}"))
        later.append(chain.save({"a": pieces}))
        assert len(chain.stored) <= 33
    assert sum(later) / len(later) < 0.02 * first and chain.read() == {"a": b"".join(pieces)}


def test_a_file_that_was_cut_elsewhere_is_still_saved_whole():
    chain, (a, b, c) = Chain(), map(noise, "abc")
    chain.save({"file": [a, c]})
    chain.save({"file": [a, b, c]})
    recut = {"file": [a + b[:5], b[5:], c]}
    chain.layout = Layout.of(chain.layout.manifest, recut)
    chain.save(recut)
    assert chain.read() == {"file": a + b + c}


@pytest.mark.parametrize(
    ("name", "extent"),
    [("../a", [0, 0, 1]), ("/a", [0, 0, 1]), ("a\0", [0, 0, 1]), ("a", [1, 0, 1]), ("a", [0, 5, 6]), ("a", [0, -1, 1])],
)
def test_a_manifest_cannot_reach_outside(name, extent):
    pack, file = {"name": "0" * 64, "stored_size": 1, "size": 10}, {"sha256": "0" * 64, "extents": [extent]}
    with pytest.raises(InvalidStateError, match="cannot be read"):
        PackManifest.from_bytes(json.dumps({"format_version": 1, "packs": [pack], "files": {name: file}}).encode())


@pytest.mark.parametrize(("stored", "said"), [(None, "is missing"), (b"b", "fails its digest"), (b"abc", "is no pack")])
def test_a_damaged_pack_is_named(stored, said):
    with pytest.raises(InvalidStateError, match=f"{sha256(b'abc')} {said}"):
        Pack(name=sha256(b"abc"), stored_size=3, size=3).opened(stored)


@pytest.mark.parametrize("text", ["s3://bucket/run/1", "S3://bucket//run/1/", str(Path("s3://bucket/run/1"))])
def test_an_address_has_one_spelling(text):
    assert str(address_in(text)) == "s3://bucket/run/1"


@pytest.mark.parametrize("text", ["checkpoints", "/s3://bucket", "./s3:/bucket", "step:1", "c:/runs"])
def test_a_path_is_no_address(text):
    assert address_in(text) is None


@pytest.mark.parametrize(
    "text", ["s3://key:secret@bucket/a", "az://box/a?sig=secret", "hdfs://secret/a", "gs://", "s3://bucket/../secret"]
)
def test_a_wrong_address_is_refused_and_not_quoted(text):
    with pytest.raises(InputError) as raised:
        address_in(text)
    assert "secret" not in str(raised.value)
