"""However a stream is cut into batches, the quick ways to read it give what parsing each event gives."""

from itertools import pairwise

import anyio
import orjson
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gym_adapters.connections import Reply
from gym_adapters.engines import sglang, vllm
from gym_adapters.engines.chunks import joined
from gym_adapters.engines.streams import Habits, Reader, Stream
from gym_adapters.http import Server, Unreachable
from gym_core import EngineError
from support.tokens import FakeSGLang, FakeVLLM, IncrementalSGLang

SERVERS = [FakeVLLM, FakeSGLang, IncrementalSGLang]
TEXTS = [" a", "", '"', "\\", "é\u2028", "\n", '"finish_reason":null', "data: {", '"prompt_token_ids":[']
FAULTS = ["swallow", "repeat", "skip", "update", "abort", "error", "error beside", "cut", "comment", "two ids", "null"]


def lines_of(kind, texts, faults=None):
    """`faults` are by the number of the token."""
    server, sampled, lines = kind(), [], []
    for number, text in enumerate(texts):
        fault = (faults or {}).get(number)
        if fault == "update":
            server.version += "1"
        if fault == "two ids":
            sampled.append((7, -1.0, ""))
        sampled.append((None if fault == "swallow" else 1000 + number, None if fault == "null" else -number / 7, text))
        finish = "abort" if fault == "abort" else "stop" if number + 1 == len(texts) else None
        event = server.event(sampled, 1 + (fault == "two ids"), finish, [])
        error = {"error": {"message": "Out of memory.", "code": 500}}
        line = b"data: %b\n\n" % orjson.dumps({"error": error, "error beside": event | error}.get(fault, event))
        spoilt = {"repeat": line * 2, "skip": b"", "cut": line[:-9] + b"\n\n", "comment": b": " + line}
        lines.append(spoilt.get(fault, line))
    return b"".join(lines) + b"data: [DONE]\n\n"


class Counting(Reader):
    """With `is_quick` off, it leaves no event out."""

    def __init__(self, kind, is_quick):
        self._own = vllm._Reader(lambda: 1, {}) if kind is FakeVLLM else sglang._Reader(lambda: 1, 10, None)
        self.places, self.reads, self._is_quick = self._own.places, 0, is_quick

    def read(self, event):
        self.reads += 1
        return self._own.read(event)

    def event_for(self, run):
        return self._own.event_for(run)

    def needed(self, events):
        return self._own.needed(events) if self._is_quick else events


def read(kind, data, habits, cuts=()):
    """What the stream says, and how many events were read for that."""
    batches = [data[start:end] for start, end in pairwise([0, *sorted(cuts), len(data)]) if data[start:end]]
    reader, chunks = Counting(kind, bool(habits)), []

    async def next_chunk():
        return batches.pop(0) if batches else b""

    async def read_all():
        stream = Stream(Server("http://model"), Reply(200, (), next_chunk, None), reader, habits)
        try:
            async for chunk in stream.chunks(1):
                chunks.append(chunk)
        except (EngineError, Unreachable) as error:
            return str(error)
        return None

    error = anyio.run(read_all)
    return (verdict_on(chunks), error), reader.reads


def verdict_on(chunks):
    """As an engine takes them: tokens count until one is missing, and from there on only the text does."""
    tokens, text, is_sound = [], "", True
    for chunk in joined(chunks):
        text += chunk.text
        is_sound &= len(chunk.ids) == len(chunk.logprobs) and chunk.total in (None, len(tokens) + len(chunk.ids))
        if is_sound:
            tokens += [(*pair, chunk.version) for pair in zip(chunk.ids, chunk.logprobs, strict=True)]
        if chunk.finish:
            return tokens if is_sound else None, text, chunk.finish
    return tokens if is_sound else None, text, None


def learnt(kind):
    read(kind, lines_of(kind, "abcd"), habits := Habits())
    return habits


@pytest.mark.parametrize("kind", SERVERS)
def test_plain_events_are_read_together(kind):
    ((tokens, text, finish), error), reads = read(kind, lines_of(kind, TEXTS * 10), learnt(kind))
    assert [token[:2] for token in tokens] == [(1000 + number, -number / 7) for number in range(len(TEXTS) * 10)]
    assert (text, finish, error, reads) == ("".join(TEXTS * 10), "stop", None, 3)


@pytest.mark.parametrize("kind", SERVERS)
@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("place", [0, 1, 2, 5, 7, 8])
def test_each_fault_is_found(kind, fault, place):
    data = lines_of(kind, TEXTS, {place: fault})
    assert read(kind, data, learnt(kind))[0] == read(kind, data, None)[0]


@pytest.mark.parametrize("first", [1, 4])
def test_an_error_that_takes_the_place_of_a_repeated_field_is_found(first):
    events = lines_of(FakeVLLM, TEXTS).split(b"data: {")
    events[first + 1 :] = [each.replace(b'"object":"text_c', b'"error":"Failed ', 1) for each in events[first + 1 :]]
    data = b"data: {".join(events)
    verdict, error = read(FakeVLLM, data, learnt(FakeVLLM))[0]
    assert (verdict, error) == read(FakeVLLM, data, None)[0] and "Failed" in error


@pytest.mark.parametrize("place", [2, 5])
def test_a_version_that_is_a_number_is_not_overlooked(place):
    data = lines_of(IncrementalSGLang, TEXTS, {place: "update"})
    old = orjson.dumps(IncrementalSGLang().version)
    data = data.replace(b'version":' + old, b'version":3').replace(b'version":' + old[:-1] + b'1"', b'version":4')
    read(IncrementalSGLang, data.replace(b'version":4', b'version":3'), habits := Habits())
    ((tokens, _, _), _), _ = read(IncrementalSGLang, data, habits)
    assert [token[2] for token in tokens] == [3] * place + [4] * (len(TEXTS) - place)


@settings(max_examples=300)
@given(
    kind=st.sampled_from(SERVERS),
    texts=st.lists(st.sampled_from(TEXTS), min_size=1, max_size=12),
    faults=st.dictionaries(st.integers(0, 11), st.sampled_from(FAULTS), max_size=3),
    cuts=st.lists(st.integers(0, 3000), max_size=4),
    has_learnt=st.booleans(),
)
def test_any_batches_of_any_faults_give_the_same(kind, texts, faults, cuts, has_learnt):
    data = lines_of(kind, texts, faults)
    assert read(kind, data, learnt(kind) if has_learnt else Habits(), cuts)[0] == read(kind, data, None)[0]
