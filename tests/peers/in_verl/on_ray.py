"""verl's agent-loop manager, load balancer and TransferQueue on a local Ray. Only the inference server is scripted."""

import os
import signal
import tempfile
from pathlib import Path

import ray
import transfer_queue
from verl.trainer.ppo.v1.agent_loop_tq import AgentLoopManagerTQ
from verl.utils import tensordict_utils
from verl.workers.rollout.llm_server import LLMServerClient
from verl.workers.rollout.router import GlobalRequestLoadBalancer

from support.command import wait_for
from support.trainers import model_calls


def kill_and_restart(config, new_server, new_samples):
    """Two workers are killed in the last turn, and two new ones get each other's prompts."""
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
            return {"rows": [{"responses": each.tolist()} for each in stored["responses"]]}
        finally:
            ray.shutdown()


def start(config, server, samples):
    balancer = ray.remote(GlobalRequestLoadBalancer).remote({"server": server})
    manager = AgentLoopManagerTQ.create(config=config, llm_client=LLMServerClient(config, balancer))
    batch = tensordict_utils.get_tensordict(samples)
    tensordict_utils.assign_non_tensor_data(batch, "global_steps", 1)
    manager.generate_sequences(batch)
    return manager


def keys_with(status):
    tags = transfer_queue.kv_list("train").get("train", {})
    return [key for key, tag in tags.items() if tag.get("status") == status]
