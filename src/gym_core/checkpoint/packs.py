"""How a checkpoint's files are laid out in object storage, so that the next one uploads only what has changed.

A file is cut into pieces by its content, so a change leaves the other pieces as they were. Pieces are joined into
compressed packs, and the manifest gives each file as ranges of packs. The next checkpoint has the store copy the packs
that it still needs, and uploads only the pieces that those lack. So no two checkpoints share an object, and deleting
one can neither harm another nor leave anything behind.
"""

import hashlib
import re
import struct
import zlib
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Annotated, NamedTuple, Self

from attrs import frozen
from pydantic import Field, NonNegativeInt, model_validator

from gym_core import migrations
from gym_core.checkpoint.files import damaged, read_versioned
from gym_core.checkpoint.replies import Lenient
from gym_core.identity import sha256

PACK_MANIFEST = "gym-checkpoint.json"
PACK_FOLDER = "gym-packs"

_PIECE_BYTES = 4 * 2**10
_PACK_BYTES = 8 * 2**20
_MOST_SMALL_PACKS = 32
_SHA256 = "[0-9a-f]{64}"
_PIECE = struct.Struct("<16sQ")  # Its digest and size. Packed, because all are remembered until the next checkpoint.

Sha256 = Annotated[str, Field(pattern=f"^{_SHA256}$")]
Files = Mapping[str, Iterable[bytes]]
"""The pieces of each file, by its path in the checkpoint."""


class Extent(NamedTuple):
    pack: NonNegativeInt
    """Its place in the manifest's list."""
    start: NonNegativeInt
    size: NonNegativeInt


class Pack(Lenient):
    name: Sha256
    """The digest of what is stored."""
    stored_size: NonNegativeInt
    size: NonNegativeInt

    def opened(self, stored: bytes | None) -> bytes:
        if stored is None or sha256(stored) != self.name:
            raise damaged(f"{PACK_FOLDER}/{self.name} {'is missing' if stored is None else 'fails its digest'}")
        try:
            return zlib.decompressobj().decompress(stored, self.size + 1)
        except (zlib.error, OverflowError):
            raise damaged(f"{PACK_FOLDER}/{self.name} is no pack") from None


class PackedFile(Lenient):
    sha256: Sha256
    extents: list[Extent]


class PackManifest(Lenient):
    """It is written last, so an address that has one was once complete."""

    format_version: int = migrations.PACK_MANIFEST.version
    packs: list[Pack]
    files: dict[str, PackedFile]

    def to_bytes(self) -> bytes:
        return self.model_dump_json().encode() + b"\n"

    @classmethod
    def from_bytes(cls, content: bytes | None) -> Self:
        return read_versioned(cls, content, PACK_MANIFEST, migrations.PACK_MANIFEST)

    @model_validator(mode="after")
    def _check_files(self) -> Self:
        for name, file in self.files.items():
            if not name.isprintable() or {"", ".", ".."}.intersection(name.split("/")):
                raise ValueError(f"{name!r:.100} is no path inside a checkpoint")
            for pack, start, size in file.extents:
                if pack >= len(self.packs) or start + size > self.packs[pack].size:
                    raise ValueError(f"{name:.100} lies outside the packs")
        return self


def is_pack_name(name: str) -> bool:
    return re.fullmatch(_SHA256, name) is not None


def pieces_of(records: Iterable[bytes]) -> Iterator[bytes]:
    """Each record decides by its own content whether a piece ends with it, so no cut depends on a position."""
    piece: list[bytes] = []
    for record in records:
        piece.append(record)
        if zlib.crc32(record) % _PIECE_BYTES < len(record):
            yield b"".join(piece)
            piece = []
    if piece:
        yield b"".join(piece)


@frozen
class Layout:
    """A stored checkpoint, and the pieces that it is made of."""

    manifest: PackManifest
    pieces: Mapping[str, bytes]

    @classmethod
    def of(cls, manifest: PackManifest, files: Files) -> Self:
        """For one that was downloaded."""
        listed = {}
        for name, pieces in files.items():
            listed[name] = b"".join(_PIECE.pack(_digest(piece), len(piece)) for piece in pieces)
        return cls(manifest, listed)

    def places(self) -> Iterator[tuple[bytes, Extent]]:
        """Where each piece is, by its digest."""
        for name, listed in self.pieces.items():
            extents = iter(self.manifest.files[name].extents)
            pack = start = left = 0
            for digest, size in _PIECE.iter_unpack(listed):
                if not left:
                    pack, start, left = next(extents, (0, 0, 0))
                if size > left:  # Another version has cut this file elsewhere.
                    break
                yield digest, Extent(pack, start, size)
                start, left = start + size, left - size

    def worth_copying(self, files: Files) -> list[Pack]:
        """The packs of which a checkpoint of `files` needs half or more. What it needs of others is packed anew."""
        needed = {_digest(piece) for pieces in files.values() for piece in pieces}
        used: Counter[int] = Counter()
        for digest, extent in self.places():
            if digest in needed:
                needed.remove(digest)
                used[extent.pack] += extent.size
        packs = [pack for number, pack in enumerate(self.manifest.packs) if 2 * used[number] >= pack.size]
        packs.sort(key=lambda pack: pack.size)
        # Each checkpoint adds a small pack, and each pack costs every later checkpoint a request.
        small = sum(2 * pack.size < _PACK_BYTES for pack in packs)
        return packs[small // 2 :] if small > _MOST_SMALL_PACKS else packs


class Packer:
    """Lays out one checkpoint, given the packs that were copied from an earlier one."""

    def __init__(self, earlier: Layout | None = None, copied: Collection[Pack] = ()) -> None:
        self._packs = list(copied)
        self._places: dict[bytes, Extent] = {}
        self._files: dict[str, PackedFile] = {}
        self._pieces: dict[str, bytes] = {}
        self._open_pack = bytearray()
        if earlier:
            numbers = {pack.name: number for number, pack in enumerate(self._packs)}
            for digest, extent in earlier.places():
                if (number := numbers.get(earlier.manifest.packs[extent.pack].name)) is not None:
                    self._places[digest] = extent._replace(pack=number)

    def new_packs(self, files: Files) -> Iterator[tuple[Pack, bytes]]:
        """What is to be uploaded."""
        for name, pieces in files.items():
            whole, listed = hashlib.sha256(), bytearray()
            extents: list[Extent] = []
            for piece in pieces:
                digest = _digest(piece)
                whole.update(piece)
                listed += _PIECE.pack(digest, len(piece))
                if digest not in self._places:
                    self._places[digest] = Extent(len(self._packs), len(self._open_pack), len(piece))
                    self._open_pack += piece
                _extend(extents, self._places[digest])
                if len(self._open_pack) >= _PACK_BYTES:
                    yield self._close_pack()
            self._files[name] = PackedFile(sha256=whole.hexdigest(), extents=extents)
            self._pieces[name] = bytes(listed)
        if self._open_pack:
            yield self._close_pack()

    def layout(self) -> Layout:
        """Once `new_packs` has ended."""
        return Layout(PackManifest(packs=self._packs, files=self._files), self._pieces)

    def _close_pack(self) -> tuple[Pack, bytes]:
        stored = zlib.compress(self._open_pack, 1)
        pack = Pack(name=sha256(stored), stored_size=len(stored), size=len(self._open_pack))
        self._packs.append(pack)
        self._open_pack = bytearray()
        return pack, stored


def _extend(extents: list[Extent], added: Extent) -> None:
    """Neighbours become one range, so the manifest grows with the changes and not with the pieces."""
    if extents and (last := extents[-1]).pack == added.pack and last.start + last.size == added.start:
        extents[-1] = last._replace(size=last.size + added.size)
    else:
        extents.append(added)


def _digest(piece: bytes) -> bytes:
    return hashlib.sha256(piece).digest()[:16]
