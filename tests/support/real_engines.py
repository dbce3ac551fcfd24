"""The real server that scripts/engines/serve has started, driven as a trainer would, and a forward pass to judge it."""

import os
from functools import cache

import httpx
import torch
import transformers
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

from gym_adapters.engines import SGLangEngine, VLLMEngine
from gym_adapters.engines.transformers import DEFAULT_MODEL

SCALES = {1: 1.0, 2: 1.25, 3: 0.8}
"""The weights of each version: the model's own, with its attention values scaled by this."""


class RealServer:
    def __init__(self, folder):
        self.name, self.url = os.environ["ENGINE"], os.environ["MODEL_URL"]
        self.root = self.url.removesuffix("/v1")
        self._folder, self._scale = folder, 1.0

    def engine(self):
        return {"vllm": VLLMEngine, "sglang": SGLangEngine}[self.name](self.url)

    def post(self, path, body=None):
        key = os.environ.get("ENGINE_ADMIN_KEY")
        headers = {"authorization": f"Bearer {key}"} if key else {}
        response = httpx.post(self.root + path, json=body or {}, headers=headers, timeout=120, trust_env=False)
        assert response.is_success, response.text
        return response

    def pause(self):
        """Running requests are aborted, and the prefix cache is kept."""
        if self.name == "vllm":
            self.post("/pause?mode=abort&clear_cache=false")
        else:
            self.post("/pause_generation", {"mode": "abort"})

    def resume(self):
        self.post({"vllm": "/resume", "sglang": "/continue_generation"}[self.name])

    def abort(self):
        if self.name == "vllm":
            self.post("/abort_requests")
        else:
            self.post("/abort_request", {"abort_all": True})

    def load(self, version, label=None):
        """New weights. The prefix cache is left as it is, which is the worst that a trainer can do."""
        scale, label = SCALES[version], label or str(version)
        if self.name == "vllm":
            self.post("/collective_rpc", {"method": "scale_weights", "args": [str(scale / self._scale)]})
            self.post("/update_weight_version", {"new_version": label})
        else:
            model, values = _reference()
            model.config.save_pretrained(self._folder)
            save_file({name: value * scale for name, value in values.items()}, self._folder / "model.safetensors")
            body = {"model_path": str(self._folder), "weight_version": label, "flush_cache": False}
            self.post("/update_weights_from_disk", body)
        self._scale = scale


@cache
def _reference():
    transformers.logging.disable_progress_bar()
    model = AutoModelForCausalLM.from_pretrained(DEFAULT_MODEL, dtype=torch.float32).requires_grad_(False)
    return model, {name: value.clone() for name, value in model.named_parameters() if "v_proj" in name}


def logprobs_under(version, ids):
    """For each position but the first, the logprob of every token."""
    model, values = _reference()
    for name, value in values.items():
        model.get_parameter(name).copy_(value * SCALES[version or 1])
    return model(torch.tensor([ids[:-1]])).logits[0].log_softmax(-1)


def versions_in(row):
    return [span["version"] for span in row["weight_version_spans"] for _ in range(span["start"], span["end"])]


def check_by_forward_pass(row, *, is_greedy=True):
    """Each sampled token has the logprob that the weights of its version give it, and if greedy, is their choice."""
    assert not row["untrainable"]
    ids, gaps = row["token_ids"], []
    sampled = [at for at, mask in enumerate(row["token_mask"]) if mask]
    expected = {version: logprobs_under(version, ids) for version in set(versions_in(row))}
    for at, version in zip(sampled, versions_in(row), strict=True):
        logprobs = expected[version][at - 1]
        gaps.append(abs(float(logprobs[ids[at]]) - row["logprobs"][at]))
        assert not is_greedy or logprobs[ids[at]] > logprobs.max() - 1e-3
    print(f"largest logprob gap {max(gaps):.1e} over {len(gaps)} tokens of versions {list(expected)}")
    assert max(gaps) < 1e-3
