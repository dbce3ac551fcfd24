"""An inference worker made of NeMo Gym's own staging code, with routes that run its checks. Usage: worker.py PORT."""

import random
import sys
from dataclasses import asdict

import uvicorn
from fastapi import FastAPI
from nemo_gym.token_id_capture.adapters.vllm import VLLMCaptureAdapter
from nemo_gym.token_id_capture.fingerprint import assistant_fingerprint, conversation_digest
from nemo_gym.token_id_capture.staging import records
from nemo_gym.token_id_capture.staging.capture import RolloutTokenCapture
from nemo_gym.token_id_capture.staging.digest import compute_extras_digest
from nemo_gym.token_id_capture.staging.rebuild import ReceiptVerificationError, verify_and_linearize
from nemo_gym.token_id_capture.staging.terminal import select_terminal_call
from nemo_gym.token_id_capture.terminal import resolve_terminal

app, staged, rng = FastAPI(), {}, random.Random(0)


class Sink:
    def stage(self, record):
        staged[record.staging_key] = record
        return records.StageResult(ok=True, staging_key=record.staging_key)


capture = RolloutTokenCapture(sink=Sink(), weight_version_fn=lambda: len(staged) // 7, adapter=VLLMCaptureAdapter())


@app.get("/health")
async def health():
    return {}


@app.post("/v1/chat/completions")
async def complete(body: dict):
    admission = records.CaptureAdmission.model_validate(body["ng_capture"])
    prefix = [each for key in admission.staging_chain for each in staged[key].token_ids_delta]
    call = capture.begin_call(admission, prefix_token_ids=prefix, stream=body.get("stream", False))
    message = {"role": "assistant", "content": f"é {len(staged)}", "routed_experts": rng.choice([None, [[[1, 2]]]])}
    if body.get("tools"):
        function = {"name": "f", "arguments": '{"b": 1e-7, "a": "ü"}'}
        message["tool_calls"] = [{"id": f"call{len(staged)}", "type": "function", "function": function}]
    tokens = [
        {"token": f"token_id:{rng.randrange(150_000)}", "logprob": -rng.random()} for _ in range(rng.randint(1, 9))
    ]
    reply = {"choices": [{"message": message, "finish_reason": "stop", "logprobs": {"content": tokens}}]}
    reply["prompt_token_ids"] = prefix + [rng.randrange(150_000) for _ in range(rng.randint(1, 9))]
    return reply | {"ng_commit_coords": capture.complete_call_from_response(call, reply).model_dump(mode="json")}


@app.post("/verify")
async def verify(body: dict):
    receipt, manifest = records.RolloutReceipt(**body["receipt"]), records.RolloutManifest(**body["manifest"])
    snapshots = [staged[record.staging_key] for record in receipt.manifest]
    named = resolve_terminal(manifest.records, body["response"]).model_call_id
    said = {
        "snapshots": [snapshot.model_dump() for snapshot in snapshots],
        "terminal": named or select_terminal_call(manifest.records).terminal_model_call_id,
    }
    try:
        return said | {"row": asdict(verify_and_linearize(receipt, snapshots))}
    except ReceiptVerificationError as error:
        return said | {"row": error.code}


@app.post("/digests")
async def digests(body: dict):
    return [
        assistant_fingerprint(body["items"]),
        conversation_digest(body["items"]),
        compute_extras_digest(body["extras"]),
    ]


uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[1]), log_level="warning")
