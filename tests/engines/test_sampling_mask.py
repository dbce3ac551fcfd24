"""A real server's sampling masks, judged by a separate forward pass."""

import pytest
import torch

from gym_adapters import Rollouts
from support.harness import row
from support.real_engines import logprobs_under
from support.story import PROMPT, Story


def test_each_token_has_the_candidates_and_the_logprob_of_its_own_position(server):
    if server.name != "sglang":
        pytest.skip("our stand-in for vLLM's worker keeps no mask")
    sampling = {"temperature": 0.8, "top_k": 4, "max_output_tokens": 12, "return_sampling_mask": True}
    with Rollouts(Story, server.engine(), journal=None, sampling=sampling, max_steps=2) as rollouts:
        [only] = rollouts.run(row(PROMPT)).training_rows()
    expected = logprobs_under(1, only.token_ids) / 0.8
    assert (len(only.calls), only.logprob_scale) == (2, "truncated")
    for at in (at for at, trained in enumerate(only.token_mask) if trained):
        scores, candidates = expected[at - 1].topk(4)
        assert sorted(only.sampling_mask[at]) == sorted(candidates.tolist())
        truncated = expected[at - 1][only.token_ids[at]] - torch.logsumexp(scores, 0)
        assert only.logprobs[at] == pytest.approx(float(truncated), abs=1e-3)
