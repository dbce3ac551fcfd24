"""The interface between rollouts and a model."""

from abc import abstractmethod
from collections.abc import Collection, Mapping
from typing import Any, Protocol, cast

from gym_core import DeclarationError, EngineError, ModelReply, ModelRequest, chat

GIVES_NO_IDS = (
    "Tokens cannot be captured: this engine gives text, not token ids. "
    "Use transformers, vLLM, SGLang, llama.cpp or a TokenEngine of your own."
)


class Engine(Protocol):
    """Subclass it and write `generate`. It is called for many rollouts at once."""

    gives_token_ids: bool = False
    """Whether its calls yield training rows. A `TokenEngine`'s do."""

    provides: Collection[str] = ()
    """Capabilities besides token ids and text, such as `"modality:image"`."""

    @abstractmethod
    async def generate(self, request: ModelRequest) -> ModelReply:
        """Answer one call. `EngineError` fails the attempt; `SetupError` stops the whole run."""

    async def open(self) -> Mapping[str, Any]:
        """Get ready, and return the settings that must not change during a run, such as the model's name."""
        return {}

    async def aclose(self) -> None:
        """Release what `open` took."""
        return


class NoEngine(Engine):
    """Stands where another server calls the model."""

    async def generate(self, request: ModelRequest) -> ModelReply:
        raise EngineError("This process has no model.", retryable=False)


def checked_engine(engine: Any) -> Engine:
    if isinstance(engine, type) or not all(hasattr(engine, name) for name in ("generate", "open", "aclose")):
        raise DeclarationError(f"{engine!r:.100} is not an engine. Pass an instance of a subclass of Engine.")
    return cast(Engine, engine)


def check_takes_tools(engine: Engine, *, needs_ids: bool) -> None:
    """Raise `SetupError` if the open engine knows already that it must refuse every call with tools."""
    if check := getattr(engine, "check_takes_tools", None):
        check(needs_ids=needs_ids)


def messages_of(request: ModelRequest, *, as_received: bool = False) -> list[dict[str, Any]]:
    """They must not be changed: later calls share them, which saves converting them again."""
    try:
        instructions = chat.system_messages(request.params.get("instructions"))
        return [*instructions, *request.conversation.shared_messages(as_received=as_received)]
    except ValueError as error:
        raise EngineError(f"The conversation cannot be sent: {error}.", retryable=False) from None
