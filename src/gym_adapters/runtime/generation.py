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

    def __init__(self, engine: Engine, step_timeout: float) -> None:
        self._step_timeout = step_timeout
        self._engine = engine
        self._savers: set[Callable[[], None]] = set()

    async def generate(
        self, request: ModelRequest, save_cut: Callable[[], None], deadline: anyio.CancelScope
    ) -> tuple[Response, Call | None]:
        """A generation that is still growing is not stuck, so its `deadline` moves with it."""
        length = len(request.draft.generated)

        def look_in() -> None:
            nonlocal length
            with suppress(StaleAttemptError, StorageError):  # The call meets the same error when it ends.
                save_cut()
            if length != (length := len(request.draft.generated)):
                deadline.deadline = anyio.current_time() + self._step_timeout

        self._savers.add(look_in)
        try:
            reply = await call(self._engine.generate, request)
        except BaseException:
            look_in()
            raise
        finally:
            self._savers.discard(look_in)
        response = Response.of(reply, digest(request.seed))
        return response, request.draft.seal(response["id"], request.conversation, request.params, response.output)

    def cut(self) -> None:
        """Save every running call's prefix now."""
        for look_in in self._savers:
            look_in()

    async def cut_regularly(self) -> None:
        while True:
            await anyio.sleep(_CUT_SECONDS)
            self.cut()
