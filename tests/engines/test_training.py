"""Capture, cuts, pauses and weight updates on a real server, judged by a separate forward pass."""

import os
import shutil
import sys
from itertools import groupby

from gym_adapters import Rollouts
from support import story
from support.command import wait_for, write_jsonl
from support.harness import row
from support.real_engines import check_by_forward_pass, logprobs_under, versions_in
from support.story import PROMPT, Story, saved_cuts, wait_for_a_cut

GREEDY = {"temperature": 0, "max_output_tokens": 32}


def only_row(rollouts):
    [outcome] = rollouts.take()[0].outcomes
    assert outcome.reward == 1, outcome.failure
    [only] = outcome.training_rows()
    return only.to_json()


def in_turn(versions):
    return [version for version, _ in groupby(versions)]


def test_run_is_paused_given_new_weights_and_killed(server, gym):
    write_jsonl(gym.folder / "rows.jsonl", [row(PROMPT)])
    shutil.copy(story.__file__, gym.folder)
    command = ["eval", "run", "--environment", "story.py:Story", "--input", "rows.jsonl", "--output", "out.jsonl"]
    command += ["--model-url", server.url, "--capture-tokens"]
    command += ["--temperature", 0, "--max-output-tokens", 32, "--max-steps", 3]
    journal, tests = gym.folder / "out_journal.sqlite", {"PYTHONPATH": os.pathsep.join(sys.path)}
    server.load(1)

    run = gym.start(*command, env=tests)
    wait_for_a_cut(journal, 1)
    server.pause()
    server.load(2)
    server.resume()
    wait_for_a_cut(journal, 2)
    run.kill()
    run.wait()
    prefix = [token for cut in saved_cuts(journal) for token in cut.generated]
    server.pause()
    server.load(3)
    server.resume()
    summary = gym.json(*command, env=tests, timeout=250)

    [only] = gym.rows("out_training_rows.jsonl")
    replies = [only["token_ids"][call["start"] : call["end"]] for call in only["calls"]]
    assert len(replies) == 3
    assert summary["recovery"]["tokens_saved"] >= len(prefix)
    assert any(reply[: len(prefix)] == prefix for reply in replies)
    assert in_turn(versions_in(only)) == [1, 2, 3]
    check_by_forward_pass(only)


def test_trainer_pauses_and_gives_the_versions(server, tmp_path):
    journal = tmp_path / "journal"
    with Rollouts(Story, server.engine(), journal=journal, version=1, sampling=GREEDY, max_steps=2) as rollouts:
        rollouts.submit(row(PROMPT))
        wait_for_a_cut(journal, 1)
        rollouts.pause()
        server.load(2, label="default")
        rollouts.set_version(2)
        rollouts.resume()
        only = only_row(rollouts)

    assert in_turn(versions_in(only)) == [1, 2]
    check_by_forward_pass(only)


def test_sampled_turns_are_captured(server):
    with Rollouts(Story, server.engine(), journal=None, sampling={"max_output_tokens": 6}, max_steps=3) as rollouts:
        rollouts.submit(row(PROMPT))
        only = only_row(rollouts)

    assert len(only["calls"]) == 3
    check_by_forward_pass(only, is_greedy=False)


def test_aborts_cost_no_attempt(server):
    engine, samplings = server.engine(), []
    sample, sampling = engine.sample, GREEDY | {"max_output_tokens": 64}

    def noting(each):
        samplings.append(each)
        return sample(each)

    def abort_under_way():
        count = len(samplings)
        wait_for(lambda: len(samplings[-1].request.draft.generated) > samplings[-1].position)
        server.abort()
        wait_for(lambda: len(samplings) > count)

    engine.sample = noting
    with Rollouts(Story, engine, journal=None, sampling=sampling, max_steps=1, max_attempts=1) as rollouts:
        rollouts.submit(row(PROMPT))
        wait_for(lambda: samplings)
        for _ in range(7):
            abort_under_way()
        only = only_row(rollouts)

    assert sum(only["token_mask"]) == 64
    check_by_forward_pass(only)


def test_update_between_calls_leaves_the_cache_behind(server):
    """Nobody tells the client of it, as with our model server under a trainer."""
    sampling = GREEDY | {"max_output_tokens": 3}
    with Rollouts(Story, server.engine(), journal=None, sampling=sampling, max_steps=1) as rollouts:
        for version in (1, 2):
            server.load(version)
            rollouts.submit(row(PROMPT))
            only = only_row(rollouts)
            assert versions_in(only) == [version] * 3
            check_by_forward_pass(only)


def test_control_an_unsalted_cache_outlives_an_update(server):
    """So the tests above would notice it."""
    ids = list(range(1000, 1070))

    def next_logprob():
        if server.name == "vllm":
            body = {"prompt": ids, "max_tokens": 1, "temperature": 0, "logprobs": 0}
            return server.post("/v1/completions", body).json()["choices"][0]["logprobs"]["token_logprobs"][0]
        body = {"input_ids": ids, "sampling_params": {"max_new_tokens": 1, "temperature": 0}, "return_logprob": True}
        return server.post("/generate", body).json()["meta_info"]["output_token_logprobs"][0][0]

    next_logprob()
    server.load(2)
    gap = abs(next_logprob() - float(logprobs_under(2, [*ids, 0])[-1].max()))
    print(f"logprob gap on a stale cache {gap:.1e}")
    assert gap > 1e-3
