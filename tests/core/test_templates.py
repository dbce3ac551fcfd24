"""Learning a chat template and fitting a conversation to it, on small templates that have one quirk each.

tests/peers/test_families.py has the real templates.
"""

import json
import re
from copy import deepcopy

import pytest

from gym_core.errors import SetupError
from gym_core.templates.probe import Probe
from gym_core.templates.profile import Profile
from gym_core.templates.replies import parse
from gym_core.templates.splice import Splice
from gym_core.templates.syntaxes import JSON_IN_TAGS
from gym_core.templates.workarounds import Workarounds

TOOL = {"type": "function", "function": {"name": "add", "description": "Adds."}}


def said(role, content):
    return {"role": role, "content": content}


def calling(*ids, text="", arguments='{"a": 1}'):
    calls = [{"id": each, "type": "function", "function": {"name": "add", "arguments": arguments}} for each in ids]
    return said("assistant", text) | {"tool_calls": calls}


def output(call_id, content):
    return said("tool", content) | {"tool_call_id": call_id}


def adapted(messages, tools=(), **workarounds):
    before = deepcopy(messages)
    result = Workarounds(**workarounds).applied(messages, tools)
    assert messages == before
    return result


def outline(messages):
    return [(each["role"], each["content"], *(call["id"] for call in each.get("tool_calls", ()))) for each in messages]


def test_with_one_call_to_a_turn_each_call_stands_just_before_its_own_output():
    messages = [calling("a", "b", text="Both."), output("b", "B"), output("a", "A"), said("assistant", "Done.")]
    assert outline(adapted(messages, one_call_per_turn=True)) == [
        ("assistant", "Both.", "a"),
        ("tool", "A"),
        ("assistant", "", "b"),
        ("tool", "B"),
        ("assistant", "Done."),
    ]


def test_text_beside_a_call_can_be_a_turn_of_its_own_unless_it_is_blank():
    messages = [calling("a", text="First."), output("a", "A"), calling("b", text="\n")]
    assert outline(adapted(messages, text_in_own_turn=True)) == [
        ("assistant", "First."),
        ("assistant", "", "a"),
        ("tool", "A"),
        ("assistant", "", "b"),
    ]


def test_text_that_can_stand_nowhere_else_joins_the_reasoning():
    [turn] = adapted([calling("a", text="First.") | {"thinking": "Hm."}], no_text_beside_calls=True)
    assert (turn["content"], turn["reasoning_content"], turn["thinking"]) == ("", "Hm.\n\nFirst.", "Hm.\n\nFirst.")


def test_a_shortened_id_still_pairs_a_call_with_its_output():
    messages = [calling("call_1", "call_2", "abcdefghi"), output("call_1", ""), output("call_2", "")]
    turn, *outputs = adapted(messages, short_call_ids=True)
    first, second, short = (call["id"] for call in turn["tool_calls"])
    assert [each["tool_call_id"] for each in outputs] == [first, second]
    assert first != second and re.fullmatch("[A-Za-z0-9]{9}", first) and short == "abcdefghi"


@pytest.mark.parametrize(
    ("workarounds", "expected"),
    [
        ({"no_later_system": True}, [("system", "A\n\nB"), ("user", "C"), ("user", "D")]),
        ({"no_later_system": True, "roles_alternate": True}, [("system", "A\n\nB"), ("user", "C\n\nD")]),
        ({"no_system_role": True, "roles_alternate": True}, [("user", "A\n\nB\n\nC\n\nD")]),
    ],
)
def test_no_system_message_is_lost_where_a_template_has_no_place_for_it(workarounds, expected):
    messages = [said("system", "A"), said("system", "B"), said("user", "C"), said("system", "D")]
    assert outline(adapted(messages, **workarounds)) == expected


def test_the_list_of_tools_follows_the_system_message_or_becomes_one():
    listed = (
        'You can call these tools:\n{"name": "add", "description": "Adds."}\n\n'
        "To call one, write this and end your turn:\nEXAMPLE"
    )
    asked = said("user", "Hi")
    assert adapted([asked], [TOOL], call_example="EXAMPLE") == [said("system", listed), asked]
    with_order = adapted([said("system", "Be brief."), asked], [TOOL], call_example="EXAMPLE")
    assert with_order == [said("system", f"Be brief.\n\n{listed}"), asked]
    assert adapted([asked], call_example="EXAMPLE") == [asked]


def text_and_calls(message):
    calls = (f"<tool_call>{json.dumps(call['function'])}</tool_call>" for call in message.get("tool_calls", ()))
    return message["content"] + "".join(calls)


def only_text(message):
    return message["content"]


def probe(body=text_and_calls, *, source="", lists_tools=True, refuses=lambda messages: False):
    """Of a template that writes `body` of each message between its role and `<end>`."""

    def render(messages, tools, opens_turn):
        if refuses(messages):
            return None
        turns = "".join(f"<{message['role']}>{body(message)}<end>" for message in messages)
        return (json.dumps(tools) if tools and lists_tools else "") + turns + ("<assistant>" if opens_turn else "")

    return Probe(source, render, ["<system>", "<user>", "<assistant>", "<tool>", "<end>"])


def has_text_beside_calls(messages):
    return any(message["content"] and message.get("tool_calls") for message in messages)


def has_two_replies_running(messages):
    return "assistant assistant" in " ".join(message["role"] for message in messages)


def test_a_template_with_no_quirk_needs_no_workaround():
    expected = Profile(calls=JSON_IN_TAGS, stops=("<end>",), closers=("<end>",), needs_whole_history=False)
    assert probe().profile() == expected


@pytest.mark.parametrize(
    ("refuses", "workarounds"),
    [
        (has_text_beside_calls, Workarounds(text_in_own_turn=True)),
        (
            lambda messages: has_text_beside_calls(messages) or has_two_replies_running(messages),
            Workarounds(no_text_beside_calls=True),
        ),
        (
            lambda messages: any(len(message.get("tool_calls", ())) > 1 for message in messages),
            Workarounds(one_call_per_turn=True),
        ),
    ],
)
def test_what_a_template_refuses_gets_its_workaround_and_no_other(refuses, workarounds):
    assert probe(refuses=refuses).profile().workarounds == workarounds


def test_a_template_that_reads_only_content_parts_is_given_them():
    def parts(message):
        return "".join(part["text"] for part in message["content"] if isinstance(part, dict))

    workarounds = probe(parts).profile().workarounds
    assert workarounds.applied([said("user", "Hi")], []) == [said("user", [{"type": "text", "text": "Hi"}])]


def test_a_template_that_leaves_the_question_out_is_refused():
    with pytest.raises(SetupError, match="leaves the user's message out: it wrote '<user><end><assistant>'"):
        probe(lambda message: "").profile()


def test_a_template_that_lists_no_tools_gives_the_example_in_its_own_notation():
    example = '<tool_call>{"name": "tool_name", "arguments": {"parameter_name": "value"}}</tool_call>'
    assert probe(lists_tools=False).profile().workarounds == Workarounds(call_example=example)


@pytest.mark.parametrize(
    ("source", "shown"),
    [("", ("user", "<tool_response>\n2\n</tool_response>")), ("{% if message.role == 'tool' %}", ("tool", "2"))],
)
def test_a_template_that_knows_no_tools_is_taught_calls_that_read_back(source, shown):
    profile = probe(only_text, source=source, lists_tools=False).profile()
    system, turn, answer = profile.workarounds.applied([calling("a", text="Adding."), output("a", "2")], [TOOL])
    assert '"name": "add"' in system["content"] and system["content"].endswith("</tool_call>")
    reply = parse(turn["content"], "", None, profile.calls, {"add": None})
    assert (reply.text, reply.calls) == ("Adding.", [("add", '{"a":1}', None)])
    assert outline([answer]) == [shown] and "tool_calls" not in turn


def test_calls_in_an_unknown_notation_are_not_replaced_by_a_taught_one():
    profile = probe(lambda message: message["content"] + repr(message.get("tool_calls", ""))).profile()
    assert (profile.calls, profile.workarounds) == (None, Workarounds())


def test_a_template_that_numbers_its_turns_needs_the_whole_history():
    def render(messages, tools, opens_turn):
        turns = "".join(f"{number}. {message['content']}<end>" for number, message in enumerate(messages))
        return turns + (f"{len(messages)}. " if opens_turn else "")

    assert Probe("", render, ["<end>"]).profile().needs_whole_history


def test_another_parser_counts_only_if_it_reads_the_sample_call():
    def parser(syntax):
        return lambda reply, prompt, tools: parse(reply, prompt, None, syntax, {"tool_name": None}).as_message()

    assert probe().is_read_by(parser(JSON_IN_TAGS))
    assert not probe().is_read_by(parser(None))


ANSWER = said("assistant", "Four.")


def new_text(reply, stop, *, closing="<end>", at_any_cost=False):
    """What follows a reply that ended on `stop`, where the template ends it with `closing`."""
    profile = Profile(stops=("<end>", "<call>"), closers=("<end>", "<return>"))
    splice = Splice(profile, [said("user", "2 + 2?")], reply, [said("user", "Sure?")])
    asked, stub, new = splice.messages_now()
    written = stub["content"] or stub["tool_calls"][0]["function"]["arguments"]
    now = f"<user>{asked['content']}<end><assistant>{written}{closing}<user>{new['content']}<end>"
    return splice.new_text(now, stop, at_any_cost=at_any_cost)


@pytest.mark.parametrize(
    ("reply", "stop", "closing", "exactly", "at_any_cost"),
    [
        (ANSWER, "<end>", "<end>", "<end>", "<end>"),
        (ANSWER, "<return>", "<end>", "<return>", "<return>"),
        (calling("a"), "<|eom_id|>", "<end>", "<|eom_id|>", "<|eom_id|>"),
        (ANSWER, "<call>", "<end>", None, "<call><end>"),
        (ANSWER, "<end>", "", None, "<end>"),
    ],
)
def test_the_new_text_begins_with_the_stop_that_the_model_sampled(reply, stop, closing, exactly, at_any_cost):
    rest = "<user>Sure?<end>"
    assert new_text(reply, stop, closing=closing) == (exactly and exactly + rest)
    assert new_text(reply, stop, closing=closing, at_any_cost=True) == at_any_cost + rest


def test_there_is_no_new_text_where_the_template_leaves_the_reply_out():
    splice = Splice(Profile(stops=("<end>",)), [said("user", "2 + 2?")], ANSWER, [said("user", "Sure?")])
    assert splice.new_text("<user>Sure?<end>", "<end>", at_any_cost=True) is None
