"""One batch, from SkyRL's dataset through the docs' script and SkyRL's HTTP client to its validator.

A scripted model answers in the place of vLLM and its router.
"""

import asyncio
import sys
import typing

import typing_extensions

if sys.version_info < (3, 12):  # SkyRL asks for 3.12, before which pydantic refuses the standard one.
    typing.TypedDict = typing_extensions.TypedDict

import numpy as np
import orjson
from aiohttp import web
from skyrl.backends.skyrl_train.inference_servers import remote_inference_client
from skyrl.backends.skyrl_train.inference_servers.engine_utils import get_sampling_params_for_backend
from skyrl.backends.skyrl_train.inference_servers.generate_wire import pack_routed_experts, pack_sample_support
from skyrl.backends.skyrl_train.inference_servers.remote_inference_client import RemoteInferenceClient
from skyrl.backends.skyrl_train.utils.sample_support import CompactSampleSupport
from skyrl.train.config import SkyRLTrainConfig
from skyrl.train.dataset import PromptDataset
from skyrl.train.generators.utils import prepare_generator_input
from skyrl.train.utils.trainer_utils import validate_generator_output, zero_variance_filter
from skyrl.utils.tok import get_tokenizer

from support.docs import example
from support.trainers import Model, experts_of, fork_for_each_request

exec(example("docs/skyrl.md", "class Experiment"), SCRIPT := {"__name__": "script"})


async def serve(model, finished, window, faults):
    async def generate(request):
        body = await request.json()
        match faults and faults.pop():
            case "dropped":
                request.transport.abort()
                return web.Response()
            case "text":
                return web.Response(text="No available workers", status=503)
            case "json":
                return web.json_response({"error": {"message": "Loading."}}, status=503)
        if (length := len(body["token_ids"])) >= window:
            said = f"The decoder prompt (length {length}) is longer than the maximum model length of {window}."
            return web.json_response({"error": {"message": said}}, status=400)
        noted = {"salt": body.get("cache_salt"), "session": request.headers["X-Session-ID"]}
        ids, logprobs, has_stopped = await model.reply(body["token_ids"], body["sampling_params"], **noted)
        choice = {"token_ids": ids, "finish_reason": "stop" if has_stopped else "length"}
        if body["sampling_params"]["logprobs"] is not None:
            choice["logprobs"] = {"content": [{"logprob": each} for each in logprobs]}
        if request.path.startswith("/skyrl"):
            choice["routed_experts"] = pack_routed_experts(np.array(experts_of(body["token_ids"] + ids)))
        if body.get("return_sample_support"):
            candidates = np.array([(token, 999) for token in ids], dtype=np.int32).ravel()
            support = CompactSampleSupport.from_token_ids(candidates, [2] * len(ids), top_k=4)
            choice["rollout_sample_support"] = pack_sample_support(support)
        return web.Response(body=orjson.dumps({"choices": [choice]}), content_type="application/json")

    async def finish_session(request):
        finished.append(request.query["session_id"])
        return web.json_response({})

    app = web.Application()
    app.add_routes([web.post("/inference/v1/generate", generate), web.post("/finish_session", finish_session)])
    app.add_routes([web.post("/skyrl/v1/generate", generate)])
    runner = web.AppRunner(app)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    return f"http://127.0.0.1:{runner.addresses[0][1]}"


async def generate(cfg, tokenizer, batch, model, options, window, faults):
    finished = []
    url = await serve(model, finished, window, list(faults))
    if faults:
        remote_inference_client._DATA_PLANE_RETRIES = 1  # Its own 30 take a second each.
    client = RemoteInferenceClient(proxy_url=url, server_urls=[url], data_parallel_size=1, tokenizer=tokenizer)
    engines = cfg.generator.inference_engine
    client.enable_return_routed_experts = engines.enable_return_routed_experts
    client.enable_return_sample_support_set = engines.enable_return_sample_support_set
    client.increment_weight_version()  # The trainer sends its weights before the first step.
    if options:
        generator = SCRIPT["EnvironmentGenerator"](cfg, tokenizer, client, **options)
    else:
        generator = SCRIPT["Experiment"].get_generator(None, cfg, tokenizer, client)
    return await generator.generate(batch), finished


def work(settings, step=1, phase="train", options=None, window=10**6, faults=(), **script):
    cfg = SkyRLTrainConfig.from_cli_overrides(settings)
    tokenizer = get_tokenizer(cfg.trainer.policy.model.path)
    dataset = PromptDataset(cfg.data.train_data, tokenizer, cfg.trainer.max_prompt_length, num_workers=1)
    prompts = dataset.collate_fn([dataset[at] for at in range(len(dataset))])
    params = get_sampling_params_for_backend("vllm", cfg.generator.sampling_params)
    size = cfg.generator.n_samples_per_prompt
    batch, _ = prepare_generator_input(prompts, size, params, cfg.environment.env_class, phase, step)
    model = Model(tokenizer, **script)
    output, finished = asyncio.run(generate(cfg, tokenizer, batch, model, options, window, faults))
    validate_generator_output(len(batch["prompts"]), output, step_wise=cfg.generator.step_wise_trajectories)
    output["rollout_expert_indices"] = [each.tolist() for each in output["rollout_expert_indices"] or ()]
    supports = output.get("rollout_sample_support") or ()
    output["rollout_sample_support"] = [(each.row_lengths.tolist(), each.token_ids.tolist()) for each in supports]
    uids = [each.instance_id for each in output["trajectory_ids"]]
    output["with_variance"] = zero_variance_filter(output["rewards"], uids, output["loss_masks"])
    ids = [each.to_string() for each in output["trajectory_ids"]]
    metrics = {name: float(value) for name, value in output["rollout_metrics"].items()}
    return output | {"trajectory_ids": ids, "rollout_metrics": metrics, "finished_sessions": finished}


if __name__ == "__main__":
    fork_for_each_request(work)
