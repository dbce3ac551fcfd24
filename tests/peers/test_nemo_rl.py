"""NeMo RL's own code, from our results to its training batch. $NEMO_RL_DIR names a checkout, such as of 7ea279ab."""

import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import anyio
import httpx
import pytest
import torch
import yaml
from pydantic import BaseModel

from gym_adapters import Resources, Rollouts, formats, tool
from gym_adapters.asgi import agent_app, model_app
from gym_adapters.engines import OpenAIEngine
from support.cluster import AUTHORIZED, counter_row
from support.command import TOKEN, read_jsonl, write_jsonl
from support.docs import example
from support.ids_worker import IdsWorker, WithExperts
from support.in_process import listening, until
from support.nemo import WHEEL, Stack
from support.tokens import AB, ToyEngine, experts_at, logprob_at

pytestmark = [pytest.mark.anyio, pytest.mark.timeout(900)]
needs_nemo_rl = pytest.mark.skipif("NEMO_RL_DIR" not in os.environ, reason="$NEMO_RL_DIR names no checkout")

REPLIES = ('<think>able</think><call>{"name": "add", "arguments": {"amount": 1}}', "All about done.")


class Task(BaseModel):
    name: str
    expected: int


class Adder(Resources):
    task: Task
    count = 3

    @tool
    def add(self, amount: int):
        self.count += amount
        return self.count

    def verify(self, response):
        parts = {"right": float(self.count == self.task.expected), "polite": 0.25}
        return {"reward": sum(parts.values()), "reward_components": parts, "mask_sample": self.task.name == "masked"}


async def their_batches(folder, **cases):
    (folder / "cases").write_bytes(pickle.dumps(cases))
    command = [sys.executable, Path(__file__).parent / "in_nemo_rl/batch.py", folder / "cases", folder / "batches"]
    done = await anyio.run_process(command, env=os.environ | {"PYTHONPATH": os.environ["NEMO_RL_DIR"]}, check=False)
    assert done.returncode == 0, done.stderr.decode()[-6000:]
    return json.loads((folder / "batches").read_text())


def assert_equals_rows(batch, rows):
    width = max(len(row["token_ids"]) for row in rows)
    for theirs, ours in (
        ("token_ids", "token_ids"),
        ("token_loss_mask", "token_mask"),
        ("generation_logprobs", "logprobs"),
    ):
        padded = [row[ours] + [0] * (width - len(row[ours])) for row in rows]
        assert torch.equal(torch.tensor(batch[theirs]), torch.tensor(padded)), theirs
    assert batch["input_lengths"] == [len(row["token_ids"]) for row in rows]
    assert batch["length"] == [row["prompt_len"] for row in rows]


@needs_nemo_rl
async def test_converted_rows_with_a_stale_turn(tmp_path):
    engine, cut = ToyEngine(*REPLIES), []

    async def hold_the_second_turn(position):
        if len(engine.samplings) == 2 and position == 4:
            cut.append(position)
            await anyio.sleep_forever()

    engine.before_token = hold_the_second_turn
    tasks = [counter_row("stale", [1]), counter_row("a much longer name", [2])]
    async with Rollouts(Adder, engine, journal=None, version=1, max_staleness=0) as rollouts:
        await rollouts.submit(tasks[0])
        await until(lambda: cut)
        await rollouts.pause()
        await rollouts.set_version(2)
        await rollouts.resume()
        groups = [*await rollouts.take(), await rollouts.run(tasks[1])]
    rows = [row for group in groups for row in group.training_rows()]
    assert [row.stale_tokens > 0 for row in rows] == [True, False]

    case = {"rows": tasks, "converted": list(map(formats.nemo_rl_result, rows))}
    batch = (await their_batches(tmp_path, case=case))["case"]
    assert_equals_rows(batch, [row.to_json() for row in rows])
    assert (batch["total_reward"], batch["reward/right"]) == ([1.25, 0.25], [1, 0])


@needs_nemo_rl
async def test_their_actor_on_our_servers(tmp_path):
    tasks = [counter_row("a", [1]), counter_row("masked", [2, 3])]
    tasks = [task | {"_ng_rollout_id": task["name"]} for task in tasks]
    options = {"return_token_ids": True, "control_token": TOKEN}
    with IdsWorker() as worker:
        async with (
            listening(model_app(OpenAIEngine(worker.url, "m"), **options)) as on_workers,
            listening(model_app(WithExperts(*REPLIES), **options)) as on_an_engine,
            listening(agent_app(on_workers, Adder)) as first,
            listening(agent_app(on_an_engine, Adder)) as second,
            httpx.AsyncClient(headers=AUTHORIZED) as client,
        ):
            cases = {"workers": {"rows": tasks, "url": first}, "engine": {"rows": tasks, "url": second}}
            batches = await their_batches(tmp_path, **cases)
            for name, url in (("workers", on_workers), ("engine", on_an_engine)):
                ledger = f"{url}/training-token-capture/control/rollouts"
                replies = [await client.get(f"{ledger}/{task['name']}/rows") for task in tasks]
                assert_equals_rows(batches[name], [row for reply in replies for row in reply.json()["rows"]])
                assert batches[name]["loss_multiplier"] == [1, 0]
    assert (batches["workers"]["total_reward"], batches["engine"]["total_reward"]) == ([1.25, 1.25], [1.25, 0.25])
    routed = batches["engine"]
    for experts, ids, length in zip(
        routed["routed_experts"], routed["token_ids"], routed["input_lengths"], strict=True
    ):
        assert experts[: length - 1] == experts_at(ids[:length])
    # A worker refuses a request with any other.
    assert {(each["temperature"], each["top_p"]) for each in worker.requests} == {(0.7, 0.9)}


@pytest.fixture(scope="module")
def by_the_recipe(tmp_path_factory):
    """The tasks, the results of NeMo Gym's own agent and collector, and each rollout's tokens at the worker."""
    folder, name = tmp_path_factory.mktemp("recipe"), "example_session_state_mgmt"
    script = example("docs/nemo-rl.md", "NEMO_GYM_EXTRA_ROOTS")
    written = example("docs/nemo-rl.md", "should_use_nemo_gym")
    roots = subprocess.check_output(f"{script}echo $NEMO_GYM_EXTRA_ROOTS", shell=True, cwd=folder, text=True).strip()
    request = read_jsonl(WHEEL / f"resources_servers/{name}/data/example.jsonl")[0]["responses_create_params"]
    tasks = [
        {"responses_create_params": request | {"input": [{"role": "user", "content": prompt}]}}
        | {"initial_count": 0, "expected_count": 3}
        for prompt in ("a 1 2", "b 4", "c 3 1 1 1 1 1 1 1 1 1")
    ]
    with IdsWorker("increment_counter", "count") as worker:
        worker.context_length = 600  # The last task runs into it.
        # As NeMo RL fills them in, and as its own configs override the server.
        policy = {"policy_base_url": [worker.url], "policy_api_key": "dummy_key", "policy_model_name": "m"}
        policy["policy_model"] = {"responses_api_models": {"vllm_model": {"uses_reasoning_parser": False}}}
        config = yaml.safe_load(written)["env"]["nemo_gym"] | policy
        venvs = {"responses_api_models/vllm_model": sys.prefix}
        with Stack(folder, config, venvs, {"NEMO_GYM_EXTRA_ROOTS": roots}) as stack:
            results = stack.collect(f"{name}_simple_agent", write_jsonl(folder / "rows.jsonl", tasks), "out.jsonl")
    by_name = {bytes(each[6:7]): each for each in worker.sequences}
    assert any(each.get("required_prefix_token_ids") for each in worker.requests)  # NeMo Gym's own server sends none.
    return tasks, results, [by_name[each] for each in (b"a", b"b", b"c")]


def test_the_recipe_under_nemo_gym(by_the_recipe):
    _, results, sequences = by_the_recipe
    last = [[item for item in each["response"]["output"] if "prompt_token_ids" in item][-1] for each in results]
    assert [item["prompt_token_ids"] + item["generation_token_ids"] for item in last] == sequences
    assert [each["reward"] for each in results] == [1, 0, 0] and AB not in sequences[0]
    assert [each["response"]["status"] for each in results] == ["completed", "completed", "incomplete"]


@needs_nemo_rl
async def test_the_recipe_s_results_make_a_batch(by_the_recipe, tmp_path):
    tasks, results, sequences = by_the_recipe
    batch = (await their_batches(tmp_path, case={"rows": tasks, "results": results}))["case"]
    assert [ids[:length] for ids, length in zip(batch["token_ids"], batch["input_lengths"], strict=True)] == sequences
    for mask, logprobs in zip(batch["token_loss_mask"], batch["generation_logprobs"], strict=True):
        assert 1 in mask and logprobs == [logprob_at(at) * is_sampled for at, is_sampled in enumerate(mask)]
    assert batch["total_reward"] == [1, 0, 0]
