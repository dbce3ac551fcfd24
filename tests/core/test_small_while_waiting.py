"""The small forms of text and tokens lose nothing."""

import enum

from hypothesis import example, given
from hypothesis import strategies as st

from gym_core import Call, Conversation, items, sharing, strict_json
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
    if folded := sharing.folded(copy):
        assert repr(sharing.unfolded(folded)) == expected


def test_old_items_read_as_before_and_keep_the_very_same_text():
    said = [f"This is message number {number}." for number in range(100)]
    conversation = Conversation([items.assistant_message(text) for text in said])
    before = list(conversation)
    conversation.fold_old_items()
    assert list(conversation) == before and conversation[0] is not before[0]
    assert all(item["content"][0]["text"] is text for item, text in zip(conversation, said, strict=True))


def test_loop_that_changes_a_reply_does_not_change_the_saved_one():
    journal = Journal("r", {})
    attempt, _ = journal.begin(use_state=False)
    reply = {"output": [items.assistant_message("A text that is long enough to be shared.")], "count": 3}
    step, text = attempt.ask(StepKind.MODEL, "digest"), strict_json.dumps(reply)
    journal.record(attempt, step, text)
    journal.use(attempt, step, reply)
    reply["output"][0]["content"].clear()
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
