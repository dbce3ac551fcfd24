"""The small forms of text and tokens lose nothing."""

import enum
import math
from array import array

import pytest
from attrs import evolve
from hypothesis import example, given
from hypothesis import strategies as st

from gym_core import Call, Conversation, InputError, StaleAttemptError, chat, items, sharing, strict_json
from gym_core.capture.packed_ids import packed_ids
from gym_core.capture.prompt import Prompt
from gym_core.rollout.journal import Journal
from gym_core.rollout.step import StepKind

texts = st.text(st.characters() | st.sampled_from("\ud83d\ude00"), max_size=30)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | texts,
    lambda inner: st.lists(inner) | st.tuples(inner) | st.dictionaries(texts | st.integers(), inner),
    max_leaves=12,
)
ids = st.sampled_from([0, 8, 16, 24, 32]).flatmap(lambda bits: st.lists(st.integers(0, 2**bits - 1), max_size=6))


def through_json(value):
    return strict_json.loads(strict_json.dumps(value))


@given(values)
@example([enum.StrEnum("Colour", "red").red, 0, 0.0, -0.0, False, list(range(40))])
def test_copy_and_fold_give_what_json_gives(value):
    expected = repr(through_json(value))
    copy = sharing.copied(value)
    assert repr(copy) == expected
    if folded := sharing.folded({"value": copy}):
        assert repr(sharing.unfolded(folded)["value"]) == expected
    text, copy = strict_json.dumps_and_copy(value)
    assert (text, repr(copy)) == (strict_json.dumps(value), expected)


def test_old_items_read_as_before_and_keep_the_very_same_text():
    said = [f"This is message number {number}." for number in range(100)]
    conversation = Conversation([items.assistant_message(text) for text in said])
    before = list(conversation)
    conversation.fold_old_items()
    assert list(conversation) == before and conversation[0] is not before[0]
    assert all(item["content"][0]["text"] is text for item, text in zip(conversation, said, strict=True))


def exchange(number, calls):
    """A reply with this many tool calls, and what answers it."""
    asked = [items.function_call("add", "{}", f"call_{number}_{each}") for each in range(calls)]
    answers = [items.function_call_output(each["call_id"], "3") for each in asked]
    question = {"role": "user", "content": f"This is question number {number}."} | ({"name": "ann"} if calls else {})
    return [items.assistant_message(f"This is answer number {number}."), *asked, *answers, question]


@given(st.lists(st.integers(0, 5), min_size=35, max_size=40), st.integers(0, 34), st.slices(90))
def test_conversation_folded_at_each_turn_reads_like_one_never_folded(turns, branch_at, wanted):
    conversations, plain = [Conversation("Begin.")], [items.user_message("Begin.")]
    for number, calls in enumerate(turns):
        conversations[-1].fold_old_items()
        conversations[-1].shared_messages()
        conversations.append(conversations[-1] + exchange(number, calls))
        plain += exchange(number, calls)
    last, earlier = conversations[-1], conversations[branch_at]
    last.fold_old_items()
    assert list(last) == plain and last[wanted] == plain[wanted] and last[1] == plain[1]
    assert list(last.prefixes()) == list(Conversation(plain).prefixes())
    assert last.after(earlier) == plain[len(earlier) :]
    branch = earlier + "Another way."
    branch.fold_old_items()
    for each in (branch, last):
        for as_received in (False, True):
            expected = chat.messages_from_items(each, as_received=as_received)
            assert list(each.shared_messages(as_received=as_received)) == expected
    assert list(branch) == [*plain[: len(earlier)], items.user_message("Another way.")]


def test_folding_after_a_turn_of_many_items_does_not_have_old_messages_converted_again():
    conversation = Conversation([item for number in range(40) for item in exchange(number, 1)])
    before = conversation.shared_messages()
    conversation += exchange(40, 10)
    conversation.fold_old_items()
    assert "tool_calls" in before[0] and conversation.shared_messages()[0] is before[0]


def test_reply_that_was_put_away_is_recalled_from_its_record():
    journal = Journal("r", {})
    attempt, _ = journal.begin(use_state=False)
    step, text = attempt.ask(StepKind.MODEL, "digest"), b'{"output":[]}'
    [put] = journal.record(attempt, step, text, call=Call("a", None, [1], [2], [-0.5]))
    journal.put_away(step)
    assert journal.places_of_put_away() == [(put.owner, put.slot)]
    with pytest.raises(StaleAttemptError, match="discarded while it ran"):
        journal.recall({})
    journal.recall({(put.owner, put.slot): put.body})
    again, _ = journal.begin(use_state=False)
    assert again.release(again.ask(StepKind.MODEL, "digest")) == text


@given(st.lists(ids, max_size=5), st.slices(30))
def test_prompt_is_its_parts_end_to_end(parts, wanted):
    prompt, whole = Prompt(map(packed_ids, parts)), [token for part in parts for token in part]
    assert (len(prompt), list(prompt), prompt[wanted].tolist()) == (len(whole), whole, whole[wanted])
    assert prompt[wanted.start :].tolist() == whole[wanted.start :]


@given(ids, ids, st.sampled_from([-0.5, -0.1]))
def test_call_gives_back_ids_of_any_width_and_logprobs_of_any_precision(prompt, generated, logprob):
    call = Call("a", None, prompt, generated, [logprob] * len(generated))
    assert list(Call.unpack(call.pack())) == [call]
    assert (call.prompt.tolist(), call.generated.tolist()) == (prompt, generated)
    assert (call.logprobs.tolist(), call.logprobs.typecode) == ([logprob] * len(generated), "d")


@given(st.floats(width=32), st.sampled_from([list, tuple, lambda values: array("f", values)]))
@example(-math.inf, list)
@example(-3.4028234663852886e38, list)
@example(2.0**-10, list)
@example(2.0**-9, list)
def test_logprob_of_four_bytes_is_kept_exactly_unless_it_is_out_of_range(logprob, given_as):
    logprobs = given_as([-0.5, logprob])
    if math.isfinite(logprob) and logprob <= 1e-3:
        assert Call("a", None, [1], [2, 3], logprobs).logprobs.tobytes() == array("d", logprobs).tobytes()
    else:
        with pytest.raises(InputError, match="finite and at most 0"):
            Call("a", None, [1], [2, 3], logprobs)


@pytest.mark.parametrize("versions", [(), ((0, 2, None),), ((0, 2, 7),), ((0, 2, "7"),), ((0, 1, 7), (1, 2, 8))])
def test_call_gives_back_its_versions(versions):
    call = Call("a", None, [1], [2, 3], [-1, -1], versions)
    [stored] = Call.unpack(call.pack())
    assert call.versions == stored.versions == evolve(call, id="b").versions == versions
