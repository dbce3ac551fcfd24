"""verl's agent-loop manager, load balancer and TransferQueue on a local Ray. Only the inference server is scripted."""

import os
import signal
import tempfile
from pathlib import Path

import ray
import transfer_queue
from verl.trainer.ppo.v1.agent_loop_tq import AgentLoopManagerTQ
from verl.trainer.ppo.v1.replay_buffer import ReplayBuffer
from verl.utils import tensordict_utils
from verl.workers.rollout.llm_server import LLMServerClient
from verl.workers.rollout.router import GlobalRequestLoadBalancer

from support.command import wait_for
from support.trainers import model_calls


def kill_and_restart(config, new_server, new_samples):
    """Two workers are killed in the last turn, and two new ones get each other's prompts. Then a batch is wrong."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")  # Without it, Ray asks for cloud metadata.
        os.environ.update(HOME=home, RAY_TMPDIR=home)
        ray.init(num_cpus=4, include_dashboard=False, object_store_memory=200 * 2**20, _node_ip_address="127.0.0.1")
        try:
            transfer_queue.init(config.transfer_queue)
            killed = start(config, new_server(job="a", hold_turn=2), new_samples([0, 1]))
            wait_for(lambda: sum(call["turn"] == 2 for call in model_calls("a")) == 4, 240)
            for worker in killed.agent_loop_workers:
                os.kill(ray.get(worker.__ray_call__.remote(lambda _: os.getpid())), signal.SIGKILL)
            restarted = start(config, new_server(job="b"), new_samples([1, 0]))
            wait_for(lambda: len(keys_with("finished")) == len(restarted.agent_loop_workers), 240)
            stored = transfer_queue.kv_batch_get(keys_with("success"), "train", select_fields=["responses"])
            rows = [{"responses": each.tolist()} for each in stored["responses"]]
            return {"rows": rows, "stop": stop_after_a_wrong_batch(config, restarted, new_samples([0, 1]))}
        finally:
            ray.shutdown()


def stop_after_a_wrong_batch(config, manager, samples):
    for fields in samples["extra_info"]:
        fields["responses_create_params"] = "no object"
    send(manager, samples)
    try:
        replay_buffer(config).sample(global_steps=1, partition_id="train", batch_size=6)
    except ValueError as error:
        return str(error)


def replay_buffer(config):
    return ReplayBuffer("sync", config.trainer, None, "drop", {})


def start(config, server, samples):
    balancer = ray.remote(GlobalRequestLoadBalancer).remote({"server": server})
    manager = AgentLoopManagerTQ.create(config=config, llm_client=LLMServerClient(config, balancer))
    send(manager, samples)
    return manager


def send(manager, samples):
    batch = tensordict_utils.get_tensordict(samples)
    tensordict_utils.assign_non_tensor_data(batch, "global_steps", 1)
    manager.generate_sequences(batch)


def keys_with(status):
    tags = transfer_queue.kv_list("train").get("train", {})
    return [key for key, tag in tags.items() if tag.get("status") == status]
