"""Importing this lets TRL's `AsyncGRPOTrainer` run without a GPU, and notes in the working folder what it does.

TRL has no setting for the three parts that need a GPU, so they are replaced by name.
"""

import json
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import httpx
import torch
from doors import Doors
from trl.trainer import async_grpo_trainer as trl

from gym_adapters.integrations.trl import EnvironmentLoop


def attention(queries, keys, values, *, cu_seqlens_q, cu_seqlens_k, softmax_scale, **_):
    """For FlashAttention's kernel. The queries of a segment belong to the last of its keys."""
    parts = []
    for asking, seen in zip(pairwise(cu_seqlens_q.tolist()), pairwise(cu_seqlens_k.tolist()), strict=True):
        q, k, v = (
            each[slice(*span)].transpose(0, 1) for each, span in [(queries, asking), (keys, seen), (values, seen)]
        )
        mask = torch.ones(q.size(1), k.size(1), dtype=torch.bool).tril(k.size(1) - q.size(1))
        parts.append(torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, scale=softmax_scale))
    return torch.cat(parts, dim=1).transpose(0, 1)


class WeightsByFile:
    """For the transfer over NCCL. The server is paused and resumed by TRL's own client."""

    def __init__(self, vllm_client, **_):
        self._url, self.pause, self.resume = vllm_client.server_url, vllm_client.pause, vllm_client.resume
        self.init_weight_transfer = vllm_client.wait_for_server_ready

    def send_weights(self, weights):
        torch.save(dict(weights), path := Path("sent.pt").resolve())
        body = {"method": "load_weights_from", "args": [str(path)]}
        httpx.post(f"{self._url}/collective_rpc", json=body, timeout=120, trust_env=False).raise_for_status()

    def destroy(self):
        pass


trl._flash_attn = lambda: SimpleNamespace(flash_attn_varlen_func=attention)
trl.WeightTransferClient = WeightsByFile
trl.get_peak_flops_per_device = lambda *_: None


def note(name, **fields):
    with Path(f"{name}.jsonl").open("a") as file:
        print(json.dumps(fields), file=file)


async def noting_post(self, *request, post=trl.AsyncRolloutLoop._post):
    answer = await post(self, *request)
    note("sampled", prompt=request[1]["prompt"], reply=answer["choices"][0]["token_ids"])
    return answer


def noting_verify(self, response, verify=Doors.verify):
    note("verified", reward=(reward := verify(self, response)))
    return reward


async def noting_rollout(self, *task, play=EnvironmentLoop.generate_one, **group):
    rollout = await play(self, *task, **group)
    note("played", turns=[[turn.prompt_ids, turn.output_ids] for turn in rollout.turns], reward=rollout.reward, **group)
    return rollout


def noting_loss(self, model, inputs, *, loss_of=trl.AsyncGRPOTrainer.compute_loss, **further):
    tokens, owners = inputs["shift_labels"][0, inputs["token_index"][0]], inputs["segment_id"][0]
    for own in (owners == each for each in owners.unique()):
        note("trained", tokens=tokens[own].tolist(), advantage=inputs["advantages"][0, own][0].item())
    return loss_of(self, model, inputs, **further)


trl.AsyncRolloutLoop._post = noting_post
Doors.verify = noting_verify
EnvironmentLoop.generate_one = noting_rollout
trl.AsyncGRPOTrainer.compute_loss = noting_loss
