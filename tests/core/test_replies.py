"""The parser on what models write and templates never do. tests/peers/test_families.py has the real templates."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gym_core.templates.markers import SEAM, Markers
from gym_core.templates.profile import reasoning_syntax_of
from gym_core.templates.replies import parse
from gym_core.templates.syntaxes import CALL_SYNTAXES, REASONING_SYNTAXES

SYNTAXES = {syntax.name: syntax for syntax in CALL_SYNTAXES}
THINK = reasoning_syntax_of("<think>")
TAGGED = '<tool_call>\n{"name": "f", "arguments": {"a": 1}}\n</tool_call>'


def read(text, syntax="JSON in tags", *, prompt="", reasoning=THINK, schema=None):
    parameters = {"properties": {"a": schema}, "$defs": {"Digit": {"enum": ["1", "2"]}}}
    reply = parse(text, prompt, reasoning, SYNTAXES[syntax], {"f": parameters})
    return reply.reasoning, reply.text, [(call.name, json.loads(call.arguments)) for call in reply.calls]


def in_tags(value):
    return f"<tool_call>\n<function=f>\n<parameter=a>\n{value}\n</parameter>\n</function>\n</tool_call>"


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        ({"type": "string"}, "007", "007"),
        ({"type": "string"}, "null", "null"),
        ({"type": "string"}, '"quoted"', '"quoted"'),
        ({"type": "string"}, "\n  x\n\n", "\n  x\n\n"),
        ({"type": "string"}, "a </parameter> b </tool_call>", "a </parameter> b </tool_call>"),
        ({"type": "integer"}, "7", 7),
        ({"type": "integer"}, "seven", "seven"),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "boolean"}, "True", True),
        ({"type": "object"}, "{'k': [None, -1]}", {"k": [None, -1]}),
        ({"type": ["string", "null"]}, "12", "12"),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "None", None),
        ({"$ref": "#/$defs/Digit"}, "1", "1"),
        (None, "[1]", [1]),
        ({"type": "object"}, "{'k': true, 'l': null}", {"k": True, "l": None}),
        ({"type": "array"}, "[1, 2", "[1, 2"),
        ({"type": "array"}, "[1]\n[2]", "[1]\n[2]"),
    ],
)
def test_the_schema_says_what_a_value_without_quotes_is(schema, written, value):
    assert read(in_tags(written), "function and parameter tags", schema=schema)[2] == [("f", {"a": value})]


@pytest.mark.parametrize(
    ("syntax", "text"),
    [
        ("JSON in tags", TAGGED.removesuffix("</tool_call>")),
        ("JSON in tags", '<tool_call>{"arguments": "{\\"a\\": 1}", "name": "f"}</tool_call>'),
        ("bare JSON", '<|python_tag|>{"type": "function", "name": "f", "parameters": {"a": 1}}'),
        ("JSON list", '[TOOL_CALLS] [{"name": "f", "arguments": {"a": 1}, "id": "abcdefghi"}]'),
        ("JSON after [ARGS]", '[TOOL_CALLS]f[CALL_ID]abcdefghi[ARGS]{"a": 1}'),
        ("JSON after an id", '<|tool_call_begin|>functions.f:0<|tool_call_argument_begin|>{"a": 1}<|tool_call_end|>'),
        ("channels", '<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"a":1}'),
        ("Python list", "[f(a=1)]"),
        ("bare JSON", '{"parameters": {"a": 1}, "name": "f"}'),
    ],
)
def test_calls_as_models_write_them(syntax, text):
    assert read(text, syntax) == ("", "", [("f", {"a": 1})])


@pytest.mark.parametrize(
    ("syntax", "text"),
    [
        ("JSON in tags", '<tool_call>{"name": "f", "arguments": {"a": }</tool_call>'),
        ("JSON in tags", "<tool_call>" + "[" * 100_000),
        ("bare JSON", '{"name": "Ada", "age": 36}'),
        ("bare JSON", 'It is {"name": "resnet", "parameters": {}}.'),
        (
            "key and value tags",
            "<tool_call>f<arg_key>a</arg_key><arg_value>1<arg_key>b</arg_key><arg_value></arg_value></tool_call>",
        ),
        ("function and parameter tags", in_tags("1\n<parameter=b>\n2")),
        ("Python calls", "<function_calls>f(a=open('x'))</function_calls>"),
        ("function and parameter tags", "<function=f><parameter=a>" * 5000),
        ("Python calls", "<function_calls>f(1)</function_calls>"),
        ("Python calls", "<function_calls>f(a=</function_calls>"),
        ("JSON list", "[TOOL_CALLS] []"),
        ("JSON in tags", '<tool_call>{"arguments": {"a": 1}}</tool_call>'),
    ],
    ids=range(12),
)
def test_what_is_no_call_stays_text(syntax, text):
    assert read(text, syntax) == ("", text, [])


def test_a_string_among_bare_keys_is_taken_as_written():
    value = 'x, y: None "z" <tool_call|>'
    text = f'<|tool_call>call:f{{a:<|"|>{value}<|"|>,b:{{c:[1,None]}}}}<tool_call|>'
    assert read(text, "bare keys") == ("", "", [("f", {"a": value, "b": {"c": [1, None]}})])


@pytest.mark.parametrize(("is_string", "schema", "value"), [("true", "integer", "7"), ("false", "string", 7)])
def test_a_type_that_the_model_states_counts_before_the_schema(is_string, schema, value):
    text = f'<invoke name="f"><parameter name="a" string="{is_string}">7</parameter></invoke>'
    assert read(text, "invoke tags", schema={"type": schema})[2] == [("f", {"a": value})]


def test_a_named_call_keeps_arguments_that_are_no_json():
    [call] = parse('[TOOL_CALLS]f[ARGS]{"a": ', "", None, SYNTAXES["JSON after [ARGS]"], {"f": None}).calls
    assert call[:2] == ("f", '{"a": ')


@pytest.mark.parametrize(
    ("prompt", "text", "parts"),
    [
        ("", f"<think>{TAGGED}</think>No.", (TAGGED, "No.", [])),
        ("<think>\n", f"Hm.\n{TAGGED}", ("Hm.", "", [("f", {"a": 1})])),
        ("<think>\n", "Hm.\n</think>\n\n    x = 1\n", ("Hm.", "    x = 1", [])),
        ("<think>\n", "It is 42", ("It is 42", "", [])),
        ("<think>\n\n</think>\n\n", " 42\n", ("", " 42\n", [])),
    ],
)
def test_reasoning_is_kept_apart(prompt, text, parts):
    assert read(text, prompt=prompt) == parts


def test_a_call_in_reasoning_that_the_template_does_not_know_is_not_made():
    assert read(text := f"<think>{TAGGED}</think>No.", reasoning=None) == ("", text, [])


PIECES = [*TAGGED.split(), *in_tags("x").split(), "<think>", "</think>", "[TOOL_CALLS]f[ARGS]", "<|tool_call>call:f"]
PIECES += ["<tool_call|>", '<|"|>', "{", "}", "[f(a=", ")]", "\0", "1e999", '"\\ud800"', " to=f<|message|>", "<|end|>"]


@given(
    st.lists(st.sampled_from(PIECES)).map("".join), st.sampled_from(REASONING_SYNTAXES), st.sampled_from(CALL_SYNTAXES)
)
def test_any_reply_can_be_read_and_saved(text, reasoning, calls):
    message = parse(text, "", reasoning, calls, {"f": None}).as_message()
    assert json.loads(json.dumps(message, ensure_ascii=False).encode()) == message


@given(st.lists(st.sampled_from(["<|end|>", "[INST]", "]~b]", "<b>", "[", "<", ">", "]", SEAM])).map("".join))
def test_no_piece_of_guarded_text_holds_a_marker_and_the_pieces_are_the_text(text):
    markers = ["<|end|>", "[INST]", "]~b]"]
    pieces = Markers(markers).with_seams(text).split(SEAM)
    assert "".join(pieces) == text
    assert not [marker for marker in markers for piece in pieces if marker in piece]
