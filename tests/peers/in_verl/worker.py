"""One of verl's agent-loop workers, given a batch as its trainers give one.

Ray's actors are plain objects here, TransferQueue is a list and a dict, and the inference server is a scripted model.
on_ray.py uses the real Ray and TransferQueue.
"""

import asyncio
import uuid
from collections import defaultdict
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import hydra
import numpy as np
import ray
import transfer_queue
import verl
from on_ray import kill_and_restart, replay_buffer
from verl.experimental.agent_loop import AgentLoopWorker
from verl.protocol import DataProto
from verl.trainer.ppo.v1 import agent_loop_tq
from verl.utils import hf_tokenizer, tensordict_utils
from verl.utils.dataset.rl_dataset import RLHFDataset, collate_fn
from verl.workers.rollout.llm_server import LLMServerClient
from verl.workers.rollout.replica import TokenOutput

from support.trainers import Model, experts_of, fork_for_each_request


def actor(**methods):
    return SimpleNamespace(**{name: SimpleNamespace(remote=method) for name, method in methods.items()})


def answering(value):
    return lambda **_: asyncio.ensure_future(asyncio.sleep(0, value))


class Server:
    """`versions` are those of the weights at each turn. The last one lasts."""

    def __init__(self, tokenizer, versions, routes=False, window=10**6, faults=(), **script):
        self._window, self._faults = window, list(faults)
        self._model, self._versions, self._routes = Model(tokenizer, **script), versions, routes

    async def generate(self, request_id, prompt_ids, sampling_params, image_data, video_data):
        versions = self._versions
        extra = {"global_steps": versions[min(self._model.turn_of(prompt_ids), len(versions) - 1)]}
        if len(prompt_ids) == 1:
            return TokenOutput(token_ids=[0], stop_reason="completed", extra_fields=extra)
        if self._faults:
            is_down = self._faults.pop() == "down"
            raise ray.exceptions.ActorUnavailableError("restarting", None) if is_down else ValueError("no logits")
        if len(prompt_ids) >= self._window:  # As verl's vLLM server raises it, and Ray passes it on.
            error = ValueError(f"Prompt length ({len(prompt_ids)}) leaves no room to generate within the model's ...")
            raise ray.exceptions.RayTaskError("generate", "Traceback", error).as_instanceof_cause()
        ids, logprobs, _ = await self._model.reply(prompt_ids, sampling_params)
        logprobs = logprobs if sampling_params.get("logprobs") else None
        experts = np.array(experts_of(prompt_ids + ids)) if self._routes else None
        return TokenOutput(
            token_ids=ids, log_probs=logprobs, routed_experts=experts, stop_reason="completed", extra_fields=extra
        )


def client_of(config, server):
    balancer = actor(
        require_acquire_fields=answering([]),
        require_release_fields=answering([]),
        acquire_server=answering(("server", actor(generate=server.generate))),
        release_server=lambda **_: None,
    )
    return LLMServerClient(config, balancer)


async def with_default_trainer(config, client, samples, step, validate):
    rows, tags = [], defaultdict(dict)
    prompts = tags["val" if validate else "train"]

    async def put_status(key, partition_id, tag):
        tags[partition_id].setdefault(key, {"is_prompt": True, "global_steps": step}).update(tag)

    async def clear(keys, partition_id):
        del tags[partition_id][keys]

    def poll():
        try:
            replay_buffer(config)._sync_metadata_from_transfer_queue()
        except ValueError as error:
            return str(error)

    async def put_rows(keys, fields, tags, partition_id):
        names = ("prompts", "responses", "response_mask", "rollout_log_probs", "rm_scores", "input_ids", "index")
        names += ("routed_experts",) * ("routed_experts" in fields.keys())  # noqa: SIM118
        for at, key in enumerate(keys):
            tensors = {name: np.asarray(fields[name][at]).tolist() for name in names}
            extra = tensordict_utils.get(fields, "extra_fields")[at]
            rows.append({"key": key, **tensors, "tag": tags[at], "extra_info": extra["reward_extra_info"]})

    agent_loop_tq.tq = SimpleNamespace(init=lambda: None, async_kv_put=put_status, async_kv_batch_put=put_rows)
    transfer_queue.async_kv_put, transfer_queue.async_kv_clear, transfer_queue.kv_list = put_status, clear, lambda: tags
    transfer_queue.async_kv_list = lambda partition_id: asyncio.sleep(0, {partition_id: tags[partition_id]})
    worker = agent_loop_tq.AgentLoopWorkerTQ.__ray_actor_class__(config, client)
    batch = tensordict_utils.get_tensordict(samples)
    tensordict_utils.assign_non_tensor_data(batch, "global_steps", step)
    if validate:
        tensordict_utils.assign_non_tensor_data(batch, "validate", True)
    await worker.generate_sequences(batch)
    await asyncio.gather(*worker.background_tasks)
    result = {"rows": rows, "statuses": [tag["status"] for tag in prompts.values()], "stop": poll()}
    if config.trainer.v1.trainer_mode != "sync":
        await asyncio.sleep(1)
        result["stop"] = [poll()]
        prompts.clear()  # As the trainer does with failures, when it next waits for a batch.
        for seconds in (2, 6):
            await asyncio.sleep(seconds)
            result["stop"].append(poll())
    return result


async def with_older_trainer(config, client, samples, step, validate):
    batch = DataProto.from_single_dict(samples, meta_info={"global_steps": step})
    output = await AgentLoopWorker(config, client).generate_sequences(batch.repeat(config.actor_rollout_ref.rollout.n))
    return {name: tensor.tolist() for name, tensor in output.batch.items()}


def samples_of(dataset, tasks):
    uids = np.array([str(uuid.uuid4()) for _ in tasks], dtype=object)
    return collate_fn([dataset[at] for at in tasks]) | {"uid": uids}


def work(settings, tasks=(0,), versions=(0,), on_ray=False, validate=False, **script):
    with hydra.initialize_config_dir(str(Path(verl.__file__).parent / "trainer/config"), version_base=None):
        config = hydra.compose("ppo_trainer", settings)
    tokenizer = hf_tokenizer(config.actor_rollout_ref.model.path)
    dataset = RLHFDataset(config.data.train_files, tokenizer, config.data)
    if on_ray:
        return kill_and_restart(
            config, partial(ray.remote(Server).remote, tokenizer, versions), partial(samples_of, dataset)
        )
    client = client_of(config, Server(tokenizer, versions, **script))
    generate = with_default_trainer if config.trainer.use_v1 else with_older_trainer
    return asyncio.run(generate(config, client, samples_of(dataset, tasks), versions[0] + 1, validate))


if __name__ == "__main__":
    fork_for_each_request(work)
