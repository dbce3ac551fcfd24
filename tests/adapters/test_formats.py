"""The trainers' formats hold what those trainers read."""

import pytest
from attrs import evolve

from gym_adapters import Resources, Rollouts
from gym_adapters.engines import ScriptedEngine
from gym_adapters.formats import nemo_rl_result, padded, verl_fields
from gym_core import InputError
from support.harness import in_turn, row


class Game(Resources):
    turns = 0

    def respond(self, message):
        self.turns += 1
        return "Go on.", self.turns == 3

    def verify(self, response):
        return {"reward": 1.0, "reward_components": {"form": 0.25, "answer": 0.75}, "level": "seen", "why": None}


class Sum(Resources):
    def verify(self, response):
        return sum(map(float, response.output_text.split()))


def played(replies=("One.", "Two.", "Three."), *, first_is_stale=False):
    with Rollouts(Game, ScriptedEngine(in_turn(*replies)), journal=None, version=0, max_staleness=0) as rollouts:
        rollouts.pause()
        rollouts.submit(row(level=3, secret=7))
        if first_is_stale:
            rollouts.advance()
            rollouts.set_version(1)
        rollouts.resume()
        [group] = rollouts.take()
    return group.outcomes[0], group.training_rows()[0]


def test_nemo_rl_gets_a_copy_of_the_whole_result():
    outcome, tokens = played()
    whole = nemo_rl_result(tokens, arrays="numpy")["full_result"]
    assert whole == outcome.result
    whole["response"]["output"].clear()
    assert outcome.response.output and "result" not in tokens.to_json()


def test_a_row_with_no_result_is_refused_until_it_is_given_one():
    outcome, tokens = played()
    bare = evolve(tokens, result=None)
    with pytest.raises(InputError, match="give result="):
        nemo_rl_result(bare, arrays="numpy")
    assert nemo_rl_result(bare, arrays="numpy", result=outcome.result)["full_result"] == outcome.result


def test_nemo_rl_s_flags_mark_the_reply_that_earned_them():
    _, tokens = played(["Fine.", "I call </function_call>", "A stray <think> tag"])
    replies = nemo_rl_result(tokens, arrays="numpy")["message_log"][1::2]
    assert [each["is_invalid_tool_call"] for each in replies] == [False, True, False]
    assert [each["has_malformed_thinking"] for each in replies] == [False, False, True]


def test_a_stale_turn_stays_a_turn_and_is_not_trained_on():
    (_, fresh), (_, stale) = played(), played(first_is_stale=True)
    assert stale.stale_tokens and stale.prompt_len == fresh.prompt_len

    def messages(tokens):
        return nemo_rl_result(tokens, arrays="numpy")["message_log"]

    assert [(each["role"], each["token_ids"].tolist()) for each in messages(stale)] == [
        (each["role"], each["token_ids"].tolist()) for each in messages(fresh)
    ]
    trained = [int("generation_logprobs" in each) for each in messages(stale) for _ in each["token_ids"]]
    assert trained == stale.token_mask
    for name in ("prompt_ids", "response_ids", "num_turns"):
        assert verl_fields(stale)[name] == verl_fields(fresh)[name]


def test_verl_s_lengths_are_kept():
    _, tokens = played(first_is_stale=True)
    first_trained = tokens.token_mask.index(1) - tokens.prompt_len
    fields = verl_fields(tokens, prompt_length=tokens.prompt_len, response_length=first_trained + 2)
    assert {len(fields[f"response_{name}"]) for name in ("ids", "mask", "logprobs")} == {first_trained + 2}
    assert (sum(fields["response_mask"]), fields["num_turns"]) == (2, 4)
    with pytest.raises(InputError, match=r"Raise rollout\.response_length"):
        verl_fields(tokens, response_length=first_trained)
    with pytest.raises(InputError, match=r"Raise rollout\.prompt_length"):
        verl_fields(tokens, prompt_length=tokens.prompt_len - 1)


def test_verl_gets_the_verifier_s_fields_flat():
    extra = verl_fields(played()[1])["extra_fields"]["reward_extra_info"]
    assert extra == {"reward_components/form": 0.25, "reward_components/answer": 0.75, "level": "seen", "why": None}


def test_a_trainer_that_standardises_rewards_itself_finds_no_rounding():
    engine = ScriptedEngine(lambda request: "0" if request.rollout_id.endswith("0") else "0.1 0.2 -0.3")
    with Rollouts(Sum, engine, journal=None) as rollouts:
        rollouts.submit(row(), size=2)
        [group] = rollouts.take()
    assert group.outcomes[1].reward != 0
    assert padded(group.training_rows(), pad_id=0, arrays="numpy")["rewards"].tolist() == [0, 0]
