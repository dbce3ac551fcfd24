"""One model call, with its prefix saved while it grows."""

from collections.abc import Callable
from contextlib import suppress

import anyio

from gym_adapters.engines.base import Engine
from gym_adapters.threads import call
from gym_core import Call, ModelRequest, Response, StaleAttemptError, StorageError
from gym_core.identity import digest

_CUT_SECONDS = 0.4  # With the engine's own delay and the commit, a saved prefix is under a second behind.


class Generations:
    """The calls that are running on one engine."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._savers: set[Callable[[], None]] = set()

    async def generate(self, request: ModelRequest, save_cut: Callable[[], None]) -> tuple[Response, Call | None]:
        self._savers.add(save_cut)
        try:
            reply = await call(self._engine.generate, request)
        except BaseException:
            _try(save_cut)
            raise
        finally:
            self._savers.discard(save_cut)
        response = Response.of(reply, digest(request.seed))
        return response, request.draft.seal(response["id"], request.conversation, request.params, response.output)

    def cut(self) -> None:
        """Save every running call's prefix now."""
        for save_cut in self._savers:
            _try(save_cut)

    async def cut_regularly(self) -> None:
        while True:
            await anyio.sleep(_CUT_SECONDS)
            self.cut()


def _try(save_cut: Callable[[], None]) -> None:
    with suppress(StaleAttemptError, StorageError):  # The call meets the same error when it ends.
        save_cut()
