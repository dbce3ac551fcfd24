"""NeMo Gym's token store on the benchmark's rollout. It runs in nemo-gym's own environment and prints JSON."""

import asyncio
import json
import sys
import tempfile
import time
from pathlib import Path

from nemo_gym.token_id_capture import sink
from nemo_gym.token_id_capture.consumer import trajectories_from_source
from nemo_gym.token_id_capture.lineage import FileLineageStore
from nemo_gym.token_id_capture.store import TokenCaptureStore
from workload import turns


async def measure(work, deltas):
    with tempfile.TemporaryDirectory() as folder:
        stores = {"token_sink": TokenCaptureStore(folder), "lineage_store": FileLineageStore(folder)}
        messages, so_far, began = [], [], time.process_time()
        for number, (new, sampled, logprobs) in enumerate(work):
            messages.append({"role": "user", "content": f"question {number}"})
            reply = {"role": "assistant", "content": f"answer {number}"}
            ids = {"prompt_token_ids": so_far + new, "generation_token_ids": sampled, "generation_log_probs": logprobs}
            call = sink.CaptureContext(rollout_id="r", model_call_id=f"c{number}", delta_records=deltas, **stores)
            handle = sink.set_token_sink(call)
            await sink.resolve_parent(messages)
            await sink.register_call_intent()
            await sink.capture_tokens({"id": f"r{number}", "choices": [{"message": reply | ids}]}, messages)
            sink.reset_token_sink(handle)
            messages.append(reply)
            so_far += new + sampled
        size = sum(file.stat().st_size for file in Path(folder).iterdir())
        rebuilt = await trajectories_from_source("r", stores["token_sink"])
        assert not rebuilt["mask_sample"]
        return {"cpu": time.process_time() - began, "bytes": size}


work = turns(int(sys.argv[1]))
print(
    json.dumps(
        {mode: [asyncio.run(measure(work, mode == "deltas")) for _ in range(3)] for mode in ("default", "deltas")}
    )
)
