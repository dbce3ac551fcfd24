"""The spelling that digests are made of, and the memory that parsed JSON may take."""

import json
import re
from unittest import mock

import orjson
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gym_core import items, strict_json
from gym_core.identity import canonical, digest

FLOATS = [6.02e23, -1e16, 1e15, 1e-7, 1.5e-6, 1e-5, -1.25e-5, 0.0001, -0.0, 5e-324]
SPELLED = b"[6.02e+23,-1e+16,1000000000000000.0,1e-7,1.5e-6,0.00001,-0.0000125,0.0001,-0.0,5e-324]"
BUDGET = 4 << 20

REAL_DUMPS = orjson.dumps
SPELLINGS = {
    "installed": REAL_DUMPS,
    "no plus": lambda value, option=0: re.sub(rb"(?<=\de)\+(?=\d+[,\]}])", b"", REAL_DUMPS(value, option=option)),
    "standard library": lambda value, option=0: json.dumps(value, sort_keys=True, separators=(",", ":")).encode(),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_floats_have_one_spelling_and_strings_keep_theirs(monkeypatch, spelling):
    monkeypatch.setattr(orjson, "dumps", SPELLINGS[spelling])
    assert canonical(FLOATS) == SPELLED
    assert canonical({"b": '\\"[1e5, 1e-07]\\', "a": 1e22}) == rb'{"a":1e+22,"b":"\\\"[1e5, 1e-07]\\"}'


@pytest.mark.parametrize(
    ("parts", "expected"),
    [
        (("a", 1, None, {"b": True, "a": "é\n"}), "b96e626bbda7460cda35362a05928f15"),
        ((FLOATS,), "899bd64447fe512b8e3853434555f26e"),
        ((10**30, 1e-7, "é"), "55c28efe2731ade5b00947bce336e8bc"),
        (("\ud83d", 1e-5), "57cda43856093d2f2e3b9e1e4292ab49"),
    ],
)
def test_digests_are_those_of_format_1(parts, expected):
    assert digest(*parts) == expected


@given(st.floats(allow_nan=False, allow_infinity=False))
def test_any_float_is_spelled_alike_by_every_library(number):
    spelled = set()
    for dumps in SPELLINGS.values():
        with mock.patch.object(orjson, "dumps", dumps):
            spelled.add(canonical([number]))
    assert [json.loads(text) for text in spelled] == [[number]]


@pytest.mark.parametrize("member", ["[]", "{}", "0", '""', '{"a":1}', '"\\\\",[]', '"\\"",[]'])
def test_many_small_values_do_not_fit(member):
    text = '["\u2200",' + f"{member}," * 100_000 + "0]"
    assert len(text.encode()) < BUDGET
    assert not strict_json.fits_in_memory(text.encode(), BUDGET)


@pytest.mark.parametrize(
    "value",
    [list(range(50_000)), "A" * 2**21, ['[{"a\\": []},' * 150_000, "[{," * 100_000]],
    ids=["ids", "image", "text"],
)
def test_token_ids_images_and_text_full_of_marks_fit(value):
    assert strict_json.fits_in_memory(json.dumps({"value": value}), BUDGET)


def test_arguments_with_too_many_values_stay_text():
    arguments = '{"a":[' + "[]," * 2**20 + "0]}"
    assert items.parsed_arguments(arguments) is arguments


@pytest.mark.parametrize("nest", [lambda inner: [0, inner], lambda inner: {"a": "b", "c": inner}])
def test_input_may_be_200_levels_deep_and_our_own_records_deeper(nest):
    value = 1
    for _ in range(200):
        value = nest(value)
    assert strict_json.loads(json.dumps(value)) == value
    assert strict_json.loads(json.dumps(nest(value)), any_depth=True) == nest(value)
    with pytest.raises(ValueError, match="more than 200 levels"):
        strict_json.loads(json.dumps(nest(value)))


@pytest.mark.parametrize("number", ["NaN", "-Infinity", "1e999"])
def test_a_number_that_would_be_written_as_null_is_refused(number):
    with pytest.raises(ValueError, match=number):
        strict_json.loads(f"[{number}]")


EDGES = [
    *(str(sign * (2**bits + step)) for sign in (1, -1) for bits in (53, 63, 64, 100) for step in (-1, 0, 1)),
    *("-0", "-0.0", "0e0", "1E2", "5e-324", "1e-999", "0.1234567890123456789012", '{"a":1,"b":2,"a":3}'),
    *(r'"\ud83d"', r'"\ud83d\ude00"', r'"\u0000"', '"\ud83d"', '"\u00e9\u2028"', " [ ] "),
]


@pytest.mark.parametrize("text", EDGES)
def test_what_parsers_differ_on_is_read_as_the_standard_library_reads_it(text):
    for spelled in (text, f'{{"a":[{text}]}}'):
        assert repr(strict_json.loads(spelled)) == repr(json.loads(spelled))
        assert repr(strict_json.loads("\ufeff" + spelled)) == repr(json.loads(spelled))


@given(st.floats(allow_nan=False, allow_infinity=False) | st.integers() | st.text())
def test_any_value_is_read_exactly(value):
    assert repr(strict_json.loads(json.dumps(value).encode())) == repr(value)


def test_what_is_no_text_is_a_type_error():
    with pytest.raises(TypeError):
        strict_json.loads([{"type": "text"}])
