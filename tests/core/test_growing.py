"""A request that repeats the one before it is parsed only in part, and must have the value that a whole parse gives."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gym_core import strict_json
from gym_core.dialects.growing import read_after

TEXTS = st.text('a[]{},:"\\é', max_size=4)
VALUES = st.recursive(
    TEXTS | st.integers(0, 10**20) | st.none(),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(TEXTS, inner, max_size=2),
    max_leaves=4,
)
NAMES = ("tools", "input", "messages")


def values_of(*texts):
    body, values = None, []
    for text in texts:
        body = read_after(body, text)
        values.append(body.value)
    return values


@given(
    st.permutations(NAMES),
    st.lists(st.tuples(st.sampled_from(("input", "input", *NAMES)), st.integers(0, 9), VALUES), max_size=10),
    st.sampled_from([(",", ":"), (", ", ": ")]),
)
def test_lists_that_grow_shrink_or_change_are_read_as_they_were_sent(names, edits, separators):
    body, texts = {name: ["first"] for name in names}, []
    for name, dropped, entry in edits:
        body[name] = [*body[name][: -1 if dropped == 9 else None], entry]
        texts.append(json.dumps(body, separators=separators).encode())
    assert values_of(*texts) == list(map(json.loads, texts))


def test_earlier_entries_are_not_parsed_again():
    *_, earlier, later = values_of(*(json.dumps({"input": [{}] * count, "n": 1}).encode() for count in (1, 2, 3, 4)))
    assert later["input"][2] is earlier["input"][2]


@pytest.mark.parametrize(
    "texts",
    [
        [b'{"input":["a]"]}', b'{"input":["a,","]"]}', b'{"input":["a,",",","]"]}'],
        [b'{"input":[1],"input":[2]}', b'{"input":[1,3],"input":[2]}', b'{"input":[1,3,4],"input":[2]}'],
        [b'{"input":[1]}', b'{"input":[1,2]}', b'{"input":[1,2,3],"tools":[4]}'],
        [b'{"input":[[1]]}', b'{"input":[[1,2]]}', b'{"input":[[1,2,3]]}'],
    ],
)
def test_a_bracket_that_does_not_end_the_conversation(texts):
    assert values_of(*texts) == list(map(json.loads, texts))


@pytest.mark.parametrize("added", [b"", b"3,", b"3],[4", b"3]],[[4", b"NaN", b"[" * 200 + b"]" * 200])
def test_what_a_whole_parse_refuses_is_refused(added):
    text = b'{"input":[1,2,%s]}' % added
    with pytest.raises(ValueError) as whole:
        strict_json.loads(text)
    with pytest.raises(ValueError) as in_part:
        values_of(b'{"input":[1]}', b'{"input":[1,2]}', text)
    assert str(in_part.value) == str(whole.value)
