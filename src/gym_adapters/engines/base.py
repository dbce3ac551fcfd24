"""The interface between rollouts and a model."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, Protocol

from gym_core import EngineError, ModelReply, ModelRequest


class Engine(Protocol):
    """Subclass it and write `generate`. It is called for many rollouts at once."""

    gives_token_ids: bool = False
    """Whether its calls yield training rows. A `TokenEngine`'s do."""

    @abstractmethod
    async def generate(self, request: ModelRequest) -> ModelReply:
        """Answer one call. `EngineError` fails the attempt; `SetupError` stops the whole run."""

    async def open(self) -> Mapping[str, Any]:
        """Get ready, and return the settings that must not change during a run, such as the model's name."""
        return {}

    async def aclose(self) -> None:
        """Release what `open` took."""
        return


def messages_of(request: ModelRequest) -> list[dict[str, Any]]:
    try:
        return request.messages
    except ValueError as error:
        raise EngineError(f"The conversation cannot be sent: {error}.", retryable=False) from None
