"""Events that arrive together give what they give one by one."""

import pytest

from gym_adapters.engines.chunks import Chunk, joined
from gym_core import Span


def token(number, **fields):
    return Chunk(**{"ids": [number], "logprobs": [-number], "text": str(number), "total": number, **fields})


def test_sound_chunks_become_one():
    last = {"finish": "stop", "spans": [Span(0, 3, 7)]}
    assert list(joined([token(1), token(2), token(3, **last)])) == [
        Chunk([1, 2, 3], [-1, -2, -3], text="123", total=3, **last)
    ]


@pytest.mark.parametrize(
    "chunks",
    [
        [],
        [token(1, finish="stop"), token(2)],
        [token(1, version=1), token(2, version=2)],
        [token(1, spans=[Span(0, 1, 7)]), token(2)],
        [token(1, logprobs=[]), token(2, logprobs=[-1, -2])],
        [token(1, total=2), token(2, total=2)],
        [token(1), Chunk([], [], finish="abort")],
    ],
    ids=["none", "finished", "versions", "labels", "logprobs that cancel out", "counts that cancel out", "abort"],
)
def test_nothing_is_joined_that_would_hide_something(chunks):
    assert list(joined(chunks)) == chunks
