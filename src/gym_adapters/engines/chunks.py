"""The pieces in which a token engine gives its reply."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, Literal

from attrs import frozen

from gym_core import Span
from gym_core.capture.call import Version


@frozen
class Chunk:
    """Newly sampled tokens. A stop token is one of them, and comes in the chunk that has `finish`."""

    ids: Sequence[int]
    logprobs: Sequence[float]
    version: Version = None
    finish: Literal["stop", "length", "abort"] | None = None
    """After "abort" the rest is asked for, however often that happens."""
    text: str = ""
    """The engine's own text for them. It is used only if the ids prove incomplete."""
    total: int | None = None
    """The engine's own count of the tokens that it has sampled for this request."""
    spans: Sequence[Span] = ()
    """The engine's own account of the versions of all those tokens."""
    routed_experts: Any = None
    """Of the shape (tokens, layers, experts per token), up to the token before this chunk's last.

    They begin at `Sampling.experts_from`, or where an earlier chunk's ended, or at the start of the prompt.
    """
    sampling_mask: Sequence[Sequence[int]] | None = None
    """For each of `ids`, the ids from which it was drawn."""


def joined(chunks: Sequence[Chunk]) -> Iterator[Chunk]:
    """As few chunks as say the same. One that is at fault stays apart, so that its fault is still found."""
    breaks = [place for place in range(1, len(chunks)) if not _can_join(chunks[place - 1], chunks[place])]
    for start, end in pairwise([0, *breaks, len(chunks)] if chunks else []):
        run = chunks[start:end]
        yield run[0] if len(run) == 1 else _as_one(run)


def _as_one(run: Sequence[Chunk]) -> Chunk:
    ids: list[int] = []
    logprobs: list[float] = []
    mask: list[Sequence[int]] = []
    for chunk in run:
        ids += chunk.ids
        logprobs += chunk.logprobs
        mask += chunk.sampling_mask or ()
    last, text = run[-1], "".join([chunk.text for chunk in run])
    return Chunk(
        ids, logprobs, last.version, last.finish, text, last.total, last.spans, last.routed_experts, mask or None
    )


def _can_join(first: Chunk, second: Chunk) -> bool:
    if first.finish or first.version != second.version or (first.spans and not second.spans):
        return False
    if len(first.ids) != len(first.logprobs) or len(second.ids) != len(second.logprobs):
        return False
    if first.routed_experts is not None or (first.sampling_mask is None) != (second.sampling_mask is None):
        return False
    if any(each.sampling_mask is not None and len(each.sampling_mask) != len(each.ids) for each in (first, second)):
        return False
    if type(first.total) is int:
        return second.total == first.total + len(second.ids)
    return first.total is None and second.total is None
