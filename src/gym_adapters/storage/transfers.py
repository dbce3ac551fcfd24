"""Moves a checkpoint's directory to a bucket and back. `gym_core.checkpoint.packs` has the layout."""

import logging
from collections.abc import Awaitable, Callable, Collection, Iterable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import anyio
from attrs import frozen

from gym_adapters.storage import packing
from gym_adapters.storage.bucket import Bucket, Listed, RefusedError
from gym_adapters.storage.checkpoints import already_used
from gym_adapters.storage.files import reporting
from gym_adapters.tasks import background_tasks
from gym_adapters.threads import in_thread
from gym_core import GymError, StorageError
from gym_core.checkpoint.addresses import Address
from gym_core.checkpoint.packs import PACK_FOLDER, PACK_MANIFEST, Layout, Pack, Packer, PackManifest, is_pack_name
from gym_core.checkpoint.root import ROOT_MANIFEST

_T = TypeVar("_T")
_log = logging.getLogger(__name__)

_REQUESTS_AT_ONCE = 8


@frozen
class Stored:
    """A checkpoint that this process has written or read, for the next to build on."""

    address: Address
    layout: Layout
    listing: dict[str, Listed]
    """Its packs, when they were known to be sound."""


async def upload(bucket: Bucket, directory: Path, address: Address, earlier: Stored | None) -> Stored:
    """A failure deletes nothing: a manifest whose request got no reply may yet arrive, and must find its packs."""
    folder = address / PACK_FOLDER

    async def write(new: tuple[Pack, bytes]) -> None:
        await bucket.write(folder / new[0].name, new[1])

    if earlier and earlier.address.bucket_url == address.bucket_url:
        packer = await in_thread(Packer, earlier.layout, await _copy_packs(bucket, earlier, directory, folder))
    else:
        packer = Packer()
    await _for_each(packer.new_packs(packing.files_in(directory)), write)

    layout, listing = packer.layout(), await bucket.objects_in(folder)
    for pack in layout.manifest.packs:
        if pack.name not in listing or listing[pack.name].size != pack.stored_size:
            raise StorageError(f"{folder / pack.name} was deleted or changed during the upload. Take a new checkpoint.")
    if not await bucket.create(address / PACK_MANIFEST, layout.manifest.to_bytes()):
        raise already_used(address)
    with suppress(StorageError):  # What an earlier try has left. The checkpoint stands either way.
        await _delete_packs(bucket, folder, listing.keys() - {pack.name for pack in layout.manifest.packs})
    return Stored(address, layout, listing)


async def download(
    bucket: Bucket, address: Address, directory: Path, scratch: Path, only: Collection[str] | None = None
) -> Stored:
    folder = address / PACK_FOLDER

    def keep(pack: Pack, stored: bytes | None) -> None:
        with reporting(scratch):
            (scratch / pack.name).write_bytes(pack.opened(stored))

    async def fetch(pack: Pack) -> None:
        await in_thread(keep, pack, await bucket.read(folder / pack.name))

    listing = await bucket.objects_in(folder)
    manifest = PackManifest.from_bytes(await bucket.read(address / PACK_MANIFEST))
    names = [name for name in manifest.files if only is None or name in only]
    needed = {extent.pack for name in names for extent in manifest.files[name].extents}
    await _for_each([manifest.packs[number] for number in needed], fetch)
    await in_thread(packing.unpack, manifest, names, scratch, directory)
    files = dict(packing.files_in(directory))
    files.pop(ROOT_MANIFEST, None)  # It has changed with the journal's digest, so its pieces are not the stored ones.
    return Stored(address, await in_thread(Layout.of, manifest, files), listing)


async def remove(bucket: Bucket, address: Address) -> None:
    """The manifest goes first, so that what is left never looks whole."""
    await bucket.delete(address / PACK_MANIFEST)
    await _delete_packs(bucket, address / PACK_FOLDER, await bucket.objects_in(address / PACK_FOLDER))


async def _copy_packs(bucket: Bucket, earlier: Stored, directory: Path, folder: Address) -> list[Pack]:
    """Returns those that arrived. The earlier checkpoint may be deleted at any moment, which only costs bytes."""
    source = earlier.address / PACK_FOLDER
    copied: list[Pack] = []

    async def copy(pack: Pack) -> None:
        await bucket.copy(source / pack.name, folder / pack.name)
        copied.append(pack)

    wanted = await in_thread(earlier.layout.worth_copying, packing.files_in(directory))
    try:
        unchanged = dict((await bucket.objects_in(source)).items() & earlier.listing.items())
        await _for_each([pack for pack in wanted if pack.name in unchanged], copy)
    except RefusedError as error:
        _log.warning("What could not be copied from %s is uploaded again. %s", earlier.address, error)
    return copied


async def _delete_packs(bucket: Bucket, folder: Address, names: Iterable[str]) -> None:
    await _for_each([folder / name for name in names if is_pack_name(name)], bucket.delete)


async def _for_each(items: Iterable[_T], handle: Callable[[_T], Awaitable[None]]) -> None:
    """A few at once, up to the first failure. Items are drawn on a thread, since making one may take long."""
    remaining, drawing = iter(items), anyio.Lock()
    failures: list[GymError] = []

    async def draw() -> _T | None:
        async with drawing:
            return None if failures else await in_thread(lambda: next(remaining, None))

    async def work() -> None:
        try:
            while (item := await draw()) is not None:
                await handle(item)
        except GymError as error:
            failures.append(error)
            tasks.cancel_scope.cancel()

    async with background_tasks(wait=True) as tasks:
        for _ in range(_REQUESTS_AT_ONCE):
            tasks.start_soon(work)
    if failures:
        raise failures[0]
