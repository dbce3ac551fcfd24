import copy
import json
import tracemalloc
from itertools import accumulate

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gym_core import Conversation, EpisodeId, InputError, ModelReply, Response, chat, items, strict_json
from gym_core.dialects.messages import Messages
from gym_core.dialects.responses import Responses

calls = st.lists(
    st.fixed_dictionaries(
        {
            "id": st.text(min_size=1),
            "type": st.just("function"),
            "function": st.fixed_dictionaries({"name": st.text(min_size=1), "arguments": st.text()}),
        }
    ),
    min_size=1,
    max_size=3,
)
assistant = st.fixed_dictionaries(
    {"role": st.just("assistant"), "content": st.text()},
    optional={"tool_calls": calls, "reasoning_content": st.text(min_size=1)},
)
other = st.fixed_dictionaries(
    {"role": st.sampled_from(["user", "system"]), "content": st.text()}
) | st.fixed_dictionaries({"role": st.just("tool"), "tool_call_id": st.text(), "content": st.text()})
chats = st.lists(st.tuples(other, assistant), max_size=4).map(lambda turns: [m for turn in turns for m in turn])


@given(chats)
def test_chat_form_survives_the_round_trip(messages):
    assert Conversation(messages).to_chat() == messages


@given(chats, st.lists(assistant, max_size=2), st.data())
def test_shared_messages_are_the_chat_form_wherever_they_were_last_asked_for(messages, more, data):
    beginnings = list(accumulate(Conversation(more + messages + more), initial=Conversation()))
    for each in data.draw(st.lists(st.sampled_from(beginnings))) + beginnings:
        assert list(each.shared_messages()) == chat.messages_from_items(each)


@given(chats, st.integers(0, 8))
def test_digest_is_the_same_however_the_conversation_was_built(messages, split):
    beginning, whole = Conversation(messages[:split]), Conversation(messages)
    assert (beginning + messages[split:]).digest == whole.digest
    assert whole.after(beginning) == list(Conversation(messages[split:]))
    assert (whole + "more").digest != whole.digest


def test_digest_ignores_what_clients_rewrite_and_nothing_else():
    ours = [
        {"type": "message", "id": "m", "role": "assistant", "content": [{"type": "output_text", "text": "hi"}]},
        {"type": "function_call", "id": "f", "call_id": "c", "name": "f", "arguments": '{"b": 1, "a": 2}'},
    ]

    def echoed(arguments):
        call = {"id": "c", "function": {"name": "f", "arguments": arguments}}
        return Conversation({"role": "assistant", "content": "hi", "tool_calls": [call]})

    assert Conversation(ours) == echoed('{"a":2,"b":1}') != echoed('{"a":2,"b":2}')


def test_unknown_items_are_kept_and_inputs_are_copied():
    item = {"type": "future_call", "payload": [1]}
    conversation = Conversation([item])
    item["payload"].append(2)
    assert list(conversation) == [{"type": "future_call", "payload": [1]}]
    assert conversation != Conversation([item])


def test_long_conversation_can_be_copied_and_indexed():
    conversation = Conversation({"role": "user", "content": str(number)} for number in range(5000))
    assert copy.deepcopy(conversation) == conversation
    assert (conversation[-1]["content"], conversation[1]["content"]) == ("4999", "1")


json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=10,
)


@given(json_values | st.just([10**40, "\ud83d"]))
def test_json_is_exact(value):
    assert strict_json.loads(strict_json.dumps(value)) == json.loads(strict_json.dumps(value)) == value


def test_json_is_strict_on_both_paths():
    assert strict_json.dumps([float("nan")]) == b"[null]"
    assert strict_json.dumps([float("inf"), 2**64]) == b"[null,18446744073709551616]"


@given(st.from_regex(r"[a-z0-9][a-z0-9._-]{0,9}x(-a0|-a01)?", fullmatch=True), st.integers(0, 10**6))
def test_capture_key_is_reversible(rollout_id, attempt):
    episode_id = EpisodeId(rollout_id, attempt)
    assert EpisodeId.from_capture_key(episode_id.capture_key) == episode_id


@pytest.mark.parametrize("key", ["", "-x", "a/b", "x\n", "x-a1-a2", "x" * 201, "x-a" + "9" * 5000])
def test_unsafe_capture_key_is_refused(key):
    with pytest.raises(InputError):
        EpisodeId.from_capture_key(key)


def test_encoded_json_holds_no_more_than_its_bytes():
    tracemalloc.start()
    kept = [strict_json.dumps({"content": "word " * 400}) for _ in range(100)]
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < 2 * sum(map(len, kept))


def test_a_reply_that_is_changed_before_it_is_added_counts_as_changed():
    prompt, output = Conversation("Hi."), [{"role": "assistant", "content": "Hello."}]
    assert prompt.digest_with_reply(output) == Conversation([*prompt, *output]).digest
    output[0]["content"] = "Bye."
    assert list(prompt + output) == [*prompt, *output]


@pytest.mark.parametrize("kept", [0, 1, 2])
@pytest.mark.parametrize("edit", [{}, {"arguments": '{"a":2}'}])
def test_a_reply_that_a_client_sends_back_counts_as_it_was_sent(kept, edit):
    said, call = items.assistant_message("Adding."), items.function_call("add", '{"a":1}', "c1")
    first, _ = Responses().parse({"input": [items.user_message("Hi.")]})
    first.conversation.digest_with_reply([said, call])
    sent = [items.user_message("Hi."), *[said, call | edit][:kept], items.user_message("Go on.")]
    second, _ = Responses().parse({"input": sent}, first)
    assert list(second.conversation) == sent and second.conversation == Conversation(sent)


@pytest.mark.parametrize("arguments", ['{"path": "/tmp/x", ', "[1]", '"x"', '{"a":1}', '{"_":"x"}'])
def test_arguments_come_back_through_the_messages_api_as_the_model_wrote_them(arguments):
    call, asked = items.function_call("submit", arguments, "c1"), {"role": "user", "content": "Go."}
    blocks = Messages().reply(Response.of(ModelReply(output=[call]), "r"), {})["content"]
    assert blocks[0]["input"] != {}
    parsed, _ = Messages().parse({"messages": [asked, {"role": "assistant", "content": blocks}, asked]})
    assert parsed.conversation[1] == call


def test_a_message_to_be_continued_is_refused():
    with pytest.raises(InputError, match="cannot continue"):
        Messages().parse({"messages": [{"role": "user", "content": "2+2?"}, {"role": "assistant", "content": "It is"}]})


def test_a_bad_message_after_a_reply_is_named_by_its_place():
    first, _ = Responses().parse({"input": "Hi."})
    first.conversation.digest_with_reply([said := items.assistant_message("Hello.")])
    with pytest.raises(InputError, match=r"messages\.2\.role"):
        Responses().parse({"input": [items.user_message("Hi."), said, {"role": "usr", "content": "x"}]}, first)


def test_a_reply_that_comes_back_is_checked_like_any_other_message():
    first, _ = Responses().parse({"input": "Hi."})
    first.conversation.digest_with_reply([said := {"type": "message", "role": "assistant"}])
    with pytest.raises(InputError, match=r"messages\.1\.content"):
        Responses().parse({"input": [items.user_message("Hi."), said]}, first)


def test_a_blank_turn_with_blank_reasoning_keeps_its_message():
    turn = {"role": "assistant", "content": "", "reasoning": "", "tool_calls": []}
    assert [item["type"] for item in Conversation(turn)] == ["reasoning", "message"]
