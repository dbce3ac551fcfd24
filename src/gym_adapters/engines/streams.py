"""From a server's stream of events to chunks, at a cost for each batch and hardly any for each token."""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Iterator
from typing import Any, ClassVar

import orjson
from attrs import define

from gym_adapters.connections import Reply
from gym_adapters.engines.chunks import Chunk, joined
from gym_adapters.engines.refusals import SHAPE_ERRORS, error_in_reply
from gym_adapters.engines.shapes import Places, Run, Shape
from gym_adapters.http import Lines, Server, Unreachable, events_in
from gym_adapters.limits import too_many_values
from gym_core import EngineError

_ECHO = b'"prompt_token_ids":['


class Reader(ABC):
    """Reads the events of one reply, in one server's spelling."""

    places: ClassVar[Places]

    @abstractmethod
    def read(self, event: Any) -> Chunk | None: ...

    @abstractmethod
    def event_for(self, run: Run) -> Any:
        """What the server would have sent for these tokens together, so that one `read` checks them all."""

    def needed(self, events: list[bytes]) -> list[bytes]:
        """Without those that a later one repeats."""
        return events


@define
class Habits:
    """What earlier replies have shown of how an engine's servers spell their events."""

    shape: Shape | None = None


class Stream:
    def __init__(self, server: Server, response: Reply, reader: Reader, habits: Habits | None) -> None:
        """Without `habits`, every event is parsed."""
        self._server, self._reader, self._habits = server, reader, habits
        self._lines = Lines(server, response)
        self._has_begun = False
        self._may_learn = True

    async def chunks(self, gather_seconds: float) -> AsyncGenerator[Chunk, None]:
        """The events of up to `gather_seconds` go on as one chunk, since a chunk costs far more than a token does."""
        while lines := await self._lines.next(gather_seconds):
            chunks: list[Chunk] = []
            fault = None
            try:
                chunks.extend(self._chunks_in(lines))
            except (EngineError, Unreachable) as error:
                fault = error  # The tokens before it still count.
            del lines  # The first holds the whole prompt, and the wait for the next may be long.
            for chunk in joined(chunks):
                yield chunk
            if fault:
                raise fault

    def _chunks_in(self, lines: bytes) -> Iterator[Chunk]:
        if not self._has_begun:  # The first event is always parsed: its numbers say how the prompt was taken.
            end = lines.find(b"\n", max(lines.find(b"data:"), 0)) + 1
            yield from self._parsed(_without_echo(lines, end))
            lines = lines[end:]
        shape = self._habits and self._habits.shape
        for part in shape.split(lines) if shape else [lines]:
            if isinstance(part, bytes):
                yield from self._parsed(part)
            elif chunk := self._read(self._reader.event_for(part)):
                yield chunk

    def _parsed(self, lines: bytes) -> Iterator[Chunk]:
        for text in self._reader.needed(events_in(lines)):
            if chunk := self._read(self._loaded(text)):
                if self._has_begun and self._may_learn and self._habits and _is_one_token(chunk):
                    self._may_learn = False  # It costs as much as many events do.
                    self._habits.shape = Shape.of(text, self._reader.places) or self._habits.shape
                self._has_begun = True
                yield chunk

    def _loaded(self, text: bytes) -> Any:
        server = self._server
        if cause := too_many_values(text, server.limit):
            raise Unreachable(f"{server.address} sent an event {cause}")
        try:
            # Events are mostly numbers, which orjson reads four times as fast as the standard library.
            return orjson.loads(text)
        except ValueError:
            excerpt = server.excerpt(text.decode(errors="replace"))
            raise Unreachable(f"{server.address} sent an event that is not JSON: {excerpt}") from None

    def _read(self, event: Any) -> Chunk | None:
        server = self._server
        if error := _error_in(event):
            raise error_in_reply(server, error)
        try:
            return self._reader.read(event)
        except SHAPE_ERRORS:
            excerpt = server.excerpt(str(event))
            raise EngineError(f"{server.address} sent a chunk of no known shape: {excerpt}") from None


def _is_one_token(chunk: Chunk) -> bool:
    return len(chunk.ids) == len(chunk.logprobs) == 1 and not (chunk.finish or chunk.spans)


def _without_echo(lines: bytes, end: int) -> bytes:
    """The lines up to `end`. vLLM sends the whole prompt back.

    Within a string, the quote before the colon would have a backslash.
    """
    start = lines.find(_ECHO, 0, end)
    close = lines.find(b"]", start, end) if start >= 0 else -1
    return lines[: start + len(_ECHO)] + lines[close:end] if close >= 0 else lines[:end]


def _error_in(event: Any) -> Any:
    match event:
        case {"error": error} if error:
            return error
        case {"meta_info": {"finish_reason": {"status_code": int(status), "message": message}}} if status >= 400:
            return {"code": status, "message": message}  # SGLang's scheduler refuses a request by aborting it.
    return None
