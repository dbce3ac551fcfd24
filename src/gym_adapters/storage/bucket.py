"""Requests to object storage, through obstore. Each has a deadline, and no error carries a credential."""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import anyio

from gym_adapters.storage import bucket_settings
from gym_adapters.threads import in_thread
from gym_core import SetupError, StorageError
from gym_core.checkpoint.addresses import Address

if TYPE_CHECKING:
    from obstore.store import ObjectStore

_T = TypeVar("_T")

_LONGEST_PAUSE_SECONDS = 2.0
_PAST_DEADLINE_SECONDS = 1.0
_STATUS = re.compile(r"status code: (\d{3})")
_CODE = re.compile(r"<Code>([A-Za-z]{1,60})</Code>")


class RefusedError(StorageError):
    """The store is up, and has turned the request down."""


class Listed(NamedTuple):
    size: int
    tag: str | None
    """It changes when the object does."""


class Bucket:
    """`timeout` is for each request with its retries, so a large checkpoint takes as long as the store keeps up."""

    def __init__(self, address: Address, timeout: float) -> None:
        try:
            import obstore  # noqa: F401
        except ImportError:
            raise SetupError(
                f"{address} needs obstore. Install gym-core with its `buckets` extra "
                '(in a clone: pip install ".[buckets]").'
            ) from None
        if fault := next(bucket_settings.faults_in(os.environ, address.scheme), None):
            raise StorageError(f"Cannot use {address}: {fault}. Correct it, or unset it.")
        self._url, self._timeout = address.bucket_url, timeout
        self._store: ObjectStore | None = None

    async def read(self, address: Address) -> bytes | None:
        def get(store: "ObjectStore") -> bytes | None:
            try:
                return bytes(store.get(address.key).bytes())
            except FileNotFoundError:
                return None

        return await self._request("read", address, get)

    async def write(self, address: Address, content: bytes) -> None:
        # In one request: the parts of an upload that was killed would stay, unseen and paid for.
        await self._request("write", address, lambda store: store.put(address.key, content, use_multipart=False))

    async def create(self, address: Address, content: bytes) -> bool:
        """False if other content is there. The same content is ours, from a try whose reply was lost."""
        from obstore.exceptions import AlreadyExistsError

        def put(store: "ObjectStore") -> bool:
            try:
                store.put(address.key, content, mode="create", use_multipart=False)
            except AlreadyExistsError:
                return False
            return True

        return await self._request("write", address, put) or await self.read(address) == content

    async def copy(self, source: Address, target: Address) -> None:
        """Inside the store."""
        await self._request("write", target, lambda store: store.copy(source.key, target.key))

    async def delete(self, address: Address) -> None:
        def delete(store: "ObjectStore") -> None:
            with suppress(FileNotFoundError):
                store.delete(address.key)

        await self._request("delete", address, delete)

    async def objects_in(self, folder: Address) -> dict[str, Listed]:
        found = await self._request("list", folder, lambda store: store.list_with_delimiter(folder.key))
        return {_name(each["path"]): Listed(each["size"], each["e_tag"]) for each in found["objects"]}

    async def folders_in(self, folder: Address) -> list[str]:
        found = await self._request("list", folder, lambda store: store.list_with_delimiter(folder.key))
        return [_name(each) for each in found["common_prefixes"]]

    async def _request(self, verb: str, address: Address, send: Callable[["ObjectStore"], _T]) -> _T:
        def guarded() -> _T:
            try:
                return send(self._connected())
            except BaseException as error:  # A panic in obstore is no Exception.
                failure = self._translated(str(error), verb, address)
            raise failure  # Outside the handler, so that it does not even refer to obstore's error.

        with anyio.move_on_after(self._timeout + _PAST_DEADLINE_SECONDS):
            return await in_thread(guarded)
        raise self._outage(verb, address, "gave no answer")

    def _connected(self) -> "ObjectStore":
        from obstore.store import from_url

        if self._store is None:
            timeout = timedelta(seconds=self._timeout)
            longest_pause = min(timeout / 10, timedelta(seconds=_LONGEST_PAUSE_SECONDS))
            self._store = from_url(
                self._url,
                client_options={"timeout": timeout, "allow_http": True},  # Only if the user's endpoint says http://.
                retry_config={
                    "max_retries": 2**31,  # The time is the bound.
                    "retry_timeout": timeout - longest_pause,
                    "backoff": {"init_backoff": longest_pause / 20, "max_backoff": longest_pause, "base": 2},
                },
            )
        return self._store

    def _translated(self, said: str, verb: str, address: Address) -> StorageError:
        """Only a status and its code are passed on. A store's reply may quote the request, with its key and token."""
        status, code = _STATUS.search(said), _CODE.search(said)
        settings = bucket_settings.USUAL[address.scheme]
        if status:
            answer = f"answered {status[1]}" + (f" ({code[1]})" if code else "")
            if status[1] in ("408", "429", "500", "502", "503", "504"):
                return self._outage(verb, address, answer)
            return RefusedError(
                f"Cannot {verb} {address}: the store {answer}. Check the bucket, its permissions, and {settings}."
            )
        if "HTTP error" not in said:
            suspects = bucket_settings.suspects(os.environ, address.scheme, said)
            return StorageError(f"Cannot {verb} {address}: the store's settings are not usable. Check {suspects}.")
        return self._outage(verb, address, "could not be reached")

    def _outage(self, verb: str, address: Address, cause: str) -> StorageError:
        return StorageError(
            f"Cannot {verb} {address}: the store {cause}, with {self._timeout:g} s allowed. "
            f"What was saved is safe. Try again when it is back, or check {bucket_settings.USUAL[address.scheme]}."
        )


def _name(key: str) -> str:
    return key.rpartition("/")[2]
