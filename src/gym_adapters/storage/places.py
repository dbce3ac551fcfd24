"""Where a checkpoint is kept: in a directory, or at an address in a bucket.

Checkpoints are only ever written and read as directories. For a bucket that directory is a temporary one, so both
kinds share every rule about what a checkpoint holds and when it is sound.
"""

import os
from collections.abc import AsyncIterator, Callable, Collection
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from attrs import define, evolve, frozen

from gym_adapters.storage import checkpoints, transfers
from gym_adapters.storage.bucket import Bucket
from gym_adapters.storage.files import replacing, reporting, write_durably
from gym_adapters.storage.staging import staging_in
from gym_adapters.threads import in_thread
from gym_core import Checkpoint, InputError, InvalidStateError, StorageError
from gym_core.checkpoint.addresses import Address, address_in
from gym_core.checkpoint.packs import PACK_FOLDER, PACK_MANIFEST, is_pack_name
from gym_core.checkpoint.root import ROOT_MANIFEST, Findings

_PID = "collector.pid"
_WRITE_CHECK = "gym-write-check"


@define
class Transit:
    """What one controller's checkpoints need on their way to and from buckets."""

    find_parent: Callable[[], Path | None] = lambda: None
    """Where their temporary directories go."""
    last: transfers.Stored | None = None


@frozen
class InDirectory:
    path: Path

    def __str__(self) -> str:
        return str(self.path)

    def __truediv__(self, name: str) -> "InDirectory":
        return InDirectory(self.path / name)

    @asynccontextmanager
    async def writing(self, transit: Transit) -> AsyncIterator[Path]:
        await in_thread(checkpoints.check_unused, self.path)
        yield self.path

    @asynccontextmanager
    async def reading(self, transit: Transit, only: Collection[str] | None = None) -> AsyncIterator[Path]:
        yield self.path

    async def is_published(self) -> bool:
        return (self.path / ROOT_MANIFEST).exists()

    async def has_parts(self) -> bool:
        return bool(await in_thread(checkpoints.files_of, self.path))

    async def remove(self) -> None:
        await in_thread(checkpoints.remove, self.path)

    async def folders(self) -> list[str]:
        return [each.name for each in self.path.glob("*/")]

    async def resolved(self) -> "InDirectory":
        return InDirectory(checkpoints.resolved(self.path))

    async def set_latest(self, name: str) -> None:
        await in_thread(write_durably, self.path / checkpoints.LATEST, [name.encode()])

    async def begin_series(self) -> None:
        with reporting(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
        with replacing(self.path / _PID, sync=False) as file:
            file.write(str(os.getpid()).encode())

    def end_series(self) -> None:
        """Nobody is left to signal."""
        with suppress(OSError):
            (self.path / _PID).unlink()


@frozen
class InBucket:
    address: Address
    _bucket: Bucket

    def __str__(self) -> str:
        return str(self.address)

    def __truediv__(self, name: str) -> "InBucket":
        return evolve(self, address=self.address / name)

    @asynccontextmanager
    async def writing(self, transit: Transit) -> AsyncIterator[Path]:
        """The directory is uploaded when the block ends well."""
        if await self.is_published():
            raise checkpoints.already_used(self)
        with staging_in(transit.find_parent()) as staging:
            directory = staging / "checkpoint"
            yield directory
            try:
                await in_thread(checkpoints.load_whole, directory, f"{self} was not written")
            except InvalidStateError as error:
                raise InvalidStateError(f"{error} Check that each server sees {staging.parent} as we do.") from None
            transit.last = await transfers.upload(self._bucket, directory, self.address, transit.last)

    @asynccontextmanager
    async def reading(self, transit: Transit, only: Collection[str] | None = None) -> AsyncIterator[Path]:
        """With `only`, the directory has no other files than those."""
        with staging_in(transit.find_parent()) as staging:
            directory = staging / "checkpoint"
            try:
                with staging_in(staging) as scratch:
                    transit.last = await transfers.download(self._bucket, self.address, directory, scratch, only)
            except InvalidStateError as error:
                raise InvalidStateError(f"{self}: {error}") from None
            yield directory

    async def is_published(self) -> bool:
        return PACK_MANIFEST in await self._bucket.objects_in(self.address)

    async def has_parts(self) -> bool:
        packs = await self._bucket.objects_in(self.address / PACK_FOLDER)
        return any(map(is_pack_name, packs)) or await self.is_published()

    async def remove(self) -> None:
        await transfers.remove(self._bucket, self.address)

    async def folders(self) -> list[str]:
        return await self._bucket.folders_in(self.address)

    async def resolved(self) -> "InBucket":
        latest = None if await self.is_published() else await self._bucket.read(self.address / checkpoints.LATEST)
        name = (latest or b"").decode(errors="replace").strip()
        return self / name if name and name in await self.folders() else self

    async def set_latest(self, name: str) -> None:
        await self._bucket.write(self.address / checkpoints.LATEST, name.encode())

    async def begin_series(self) -> None:
        """So that a missing permission shows at the start, and not at a preemption."""
        await self._bucket.write(self.address / _WRITE_CHECK, b"")
        await self._bucket.delete(self.address / _WRITE_CHECK)

    def end_series(self) -> None:
        """A process id would mean nothing on another machine, so none was written."""


Place = InDirectory | InBucket


def place_of(given: str | os.PathLike[str], timeout: float) -> Place:
    """`timeout` is for each request to a bucket."""
    if not isinstance(given, str | os.PathLike):
        raise InputError(f"{given!r:.60} is no place for a checkpoint. Give a directory, or an address in a bucket.")
    if address := address_in(os.fspath(given)):
        return InBucket(address, Bucket(address, timeout))
    return InDirectory(Path(given).absolute())


async def load(place: Place) -> tuple[Place, Checkpoint]:
    """The checkpoint there, or the latest of a run, with no check of its files."""
    place = await place.resolved()
    async with place.reading(Transit(), only=[ROOT_MANIFEST]) as directory:
        return place, checkpoints.load(directory)


async def examine(place: Place) -> tuple[Place, Checkpoint, Findings]:
    place = await place.resolved()
    async with place.reading(Transit()) as directory:
        checkpoint = checkpoints.load(directory)
        return place, checkpoint, await in_thread(checkpoints.findings_in, directory, checkpoint)


async def delete(place: Place) -> None:
    """Also one that was never finished."""
    if not await place.has_parts():
        raise InvalidStateError(f"{place} holds no checkpoint. Name the checkpoint itself, and not what is above it.")
    await place.remove()
    if await place.has_parts():
        raise StorageError(f"{place} could not be deleted. Check its permissions, and that it is not a link.")
