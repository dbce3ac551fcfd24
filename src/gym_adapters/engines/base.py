"""The interface between rollouts and a model."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, Protocol

from gym_core import ModelReply, ModelRequest


class Engine(Protocol):
    """Subclass it and write `generate`. It is called for many rollouts at once."""

    @abstractmethod
    async def generate(self, request: ModelRequest) -> ModelReply:
        """Answer one call. `EngineError` fails the attempt; `SetupError` stops the whole run."""

    async def open(self) -> Mapping[str, Any]:
        """Get ready, and return the settings that must not change during a run, such as the model's name."""
        return {}

    async def aclose(self) -> None:
        """Release what `open` took."""
        return
