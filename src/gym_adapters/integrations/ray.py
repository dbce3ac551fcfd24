"""Workers on Ray actors. Ray places them and notices their death; they speak the same protocol as all workers."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from importlib.util import find_spec
from typing import Any

import anyio
from anyio.abc import ByteStream

from gym_adapters.limits import check_positive
from gym_adapters.threads import in_thread
from gym_adapters.workers.launching import Launched
from gym_adapters.workers.packing import portable
from gym_adapters.workers.pool import Backend, Pool
from gym_adapters.workers.process import serve
from gym_core import SetupError

__all__ = ["RayExecutor"]

_START_TRIES = 3


class RayExecutor:
    """`options` are those of a Ray actor, such as `num_cpus`. It joins the cluster that `ray.init()` finds."""

    def __init__(self, workers: int, *, start_timeout: float = 120.0, **options: Any) -> None:
        check_positive(workers=workers, start_timeout=start_timeout)
        self._workers, self._start_timeout = workers, start_timeout
        self._options = {"num_cpus": 1, "scheduling_strategy": "SPREAD", **options, "max_restarts": 0}
        self._connecting = anyio.Lock()

    def backend(self, build: Callable[[], Backend]) -> Backend:
        if find_spec("ray") is None:
            raise SetupError(
                'Ray is not installed. Install gym-core with its `ray` extra (in a clone: pip install ".[ray]").'
            )
        return Pool(portable(build), self._workers, self._launch)

    @asynccontextmanager
    async def _launch(self) -> AsyncIterator[Launched]:
        import ray

        async with self._connecting:
            if not ray.is_initialized():
                await in_thread(ray.init)
        for tries_left in reversed(range(_START_TRIES)):
            actor = ray.remote(_Actor).options(**self._options).remote()
            try:
                try:
                    with anyio.fail_after(self._start_timeout):
                        await actor.start.remote()
                except TimeoutError:
                    raise SetupError(
                        f"Ray found no room for a worker within {self._start_timeout:g} s. Use fewer, or add nodes."
                    ) from None
                except ray.exceptions.RayError as error:
                    if tries_left:  # Its node may have died just then.
                        continue
                    raise SetupError(
                        f"A Ray worker did not start in {_START_TRIES} tries. Is gym-core on every node? {error}"
                    ) from None
                yield Launched(_Stream(actor.put.remote, actor.get.remote, ray.exceptions.RayError))
                return
            finally:
                if ray.is_initialized():
                    ray.kill(actor)


class _Stream(ByteStream):
    def __init__(self, put: Callable[[bytes], Any], get: Callable[[], Any], *losses: type[Exception]) -> None:
        self._put, self._get, self._losses = put, get, losses

    async def send(self, item: bytes) -> None:
        await self._watched(self._put(item))

    async def receive(self, max_bytes: int = 65536) -> bytes:
        return bytes(await self._watched(self._get()))

    async def send_eof(self) -> None:
        """A link ends with its actor."""

    async def aclose(self) -> None:
        """A link ends with its actor."""

    async def _watched(self, call: Any) -> Any:
        try:
            return await call
        except self._losses:
            raise anyio.BrokenResourceError from None


class _Actor:
    async def start(self) -> None:
        self._incoming, self._outgoing = asyncio.Queue[bytes](), asyncio.Queue[bytes]()
        self._serving = asyncio.ensure_future(serve(_Stream(self._outgoing.put, self._incoming.get)))

    async def put(self, frames: bytes) -> None:
        self._incoming.put_nowait(frames)

    async def get(self) -> bytes:
        frames = [await self._outgoing.get()]
        frames += (self._outgoing.get_nowait() for _ in range(self._outgoing.qsize()))
        return b"".join(frames)
