"""Runs NeMo RL's own code from results to a training batch. Arguments: a pickle of cases, and where the JSON goes.

Stood in for: Ray's call of the actor, NeMo Gym's collector, the tokenizer, wandb's histogram, and packages that this
path only imports.
"""

import asyncio
import importlib.abc
import importlib.machinery
import json
import pickle
import sys
import types
import typing
from pathlib import Path
from types import SimpleNamespace

import httpx
import torch
import transformers.processing_utils  # noqa: F401  First, so that it takes no stand-in for an installed package.
import typing_extensions

ONLY_IMPORTED = {"PIL", "fastapi", "matplotlib", "mlflow", "nemo_automodel", "prometheus_client", "pynvml"}
ONLY_IMPORTED |= {"absl", "aiohttp", "hydra", "scipy", "soundfile", "swanlab", "tensordict", "torchdata", "zmq"}
PAD = 0
GENERATION = {"temperature": 0.7, "top_p": 0.9, "top_k": None, "max_new_tokens": 200}
GENERATION |= {"stop_strings": None, "stop_token_ids": None, "max_total_sequence_length": 4096}
PENALTIES = {"penalize_empty_final_answer": True, "penalize_duplicated_reasoning": True}


class Anything(type):
    def __getattr__(cls, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return Anything(name, (), {})

    def __getitem__(cls, item):
        return cls


class Absent(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Its modules hold empty classes, so any real use of one fails."""

    def find_spec(self, name, path, target=None):
        if name.partition(".")[0] in ONLY_IMPORTED:
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def exec_module(self, module):
        module.__getattr__ = types.MethodType(Anything.__getattr__, Anything)


sys.meta_path.append(Absent())
typing.TypedDict = typing_extensions.TypedDict  # NeMo RL is written for Python 3.13, where pydantic takes either.
sys.modules["torch.utils.tensorboard"] = SimpleNamespace(SummaryWriter=None)
sys.modules["wandb"] = SimpleNamespace(Histogram=list, Table=None)
sys.modules["transformers"].__version__ = "5.8.0"  # NeMo RL refuses a newer one on import. This path loads no model.

from nemo_rl.algorithms import grpo  # noqa: E402
from nemo_rl.data.llm_message_utils import batched_message_log_to_flat_message  # noqa: E402
from nemo_rl.distributed.batched_data_dict import BatchedDataDict  # noqa: E402
from nemo_rl.environments.nemo_gym import NemoGym  # noqa: E402
from nemo_rl.experience.rollouts import run_nemo_gym_rollout_sync  # noqa: E402

TOKENIZER = SimpleNamespace(pad_token_id=PAD, batch_decode=lambda batch: list(map(str, batch)))


async def ready(value):
    return value


def real_actor(result_of):
    """Their actor's own methods, in this process. `result_of` gives the reply to a row's /run."""

    async def pair(row):
        return row, result_of(row)

    actor = NemoGym.__ray_metadata__.modified_class({})
    actor.rh, actor.rch = object(), SimpleNamespace(run_examples=lambda examples, **_: map(pair, examples))
    actor.set_tokenizer(TOKENIZER)
    return actor.run_rollouts


def run_rollouts_of(case):
    async def ours(rows, *_):
        for row in rows:
            yield row["_rowidx"], case["converted"][row["_rowidx"]], None

    if "converted" in case:
        return ours
    if "results" in case:
        return real_actor(lambda row: case["results"][row["_rowidx"]])
    return real_actor(lambda row: httpx.post(f"{case['url']}/run", json=row, timeout=120).raise_for_status().json())


def batch_of(case):
    async def remote(*arguments):
        async for each in run_rollouts_of(case)(*arguments):
            yield asyncio.ensure_future(ready(each))

    handle = SimpleNamespace(run_rollouts=SimpleNamespace(options=lambda **_: SimpleNamespace(remote=remote)))
    rows = [row | {"agent_ref": {"name": "agent"}} for row in case["rows"]]
    batch = run_nemo_gym_rollout_sync(
        policy_generation=SimpleNamespace(cfg=GENERATION),
        input_batch=BatchedDataDict({"extra_env_info": rows, "loss_multiplier": torch.ones(len(rows))}),
        tokenizer=TOKENIZER,
        task_to_env={"nemo_gym": handle},
        generation_config=GENERATION,
        log_full_result_tables=False,
        reward_penalty_config=PENALTIES,
    ).final_batch
    # The three calls with which `grpo_train` goes on.
    grpo._apply_mask_sample_filter(batch)
    grpo.add_grpo_token_loss_masks_and_generation_logprobs(batch["message_log"])
    flat, lengths = batched_message_log_to_flat_message(batch["message_log"], pad_value_dict={"token_ids": PAD})
    tensors = {name: each for name, each in {**batch, **flat}.items() if isinstance(each, torch.Tensor)}
    return {name: each.tolist() for name, each in (tensors | {"input_lengths": lengths}).items()}


cases = pickle.loads(Path(sys.argv[1]).read_bytes())
Path(sys.argv[2]).write_text(json.dumps({name: batch_of(case) for name, case in cases.items()}))
