"""A toy tokenizer, and servers with the wire shapes of vLLM and SGLang. tests/engines compares them."""

import base64
import io
import json
import re

import numpy as np

from gym_adapters.engines import Chunk, TokenEngine
from support.http_server import JsonServer

END, AB = 256, 257


class ToyTokenizer:
    """Bytes, one special token and one merge: "ab" always encodes as one token, though a model can sample a, b."""

    name_or_path = "toy"
    chat_template = "tools"

    def __init__(self, *, drops_reasoning=False):
        self.response_template = {"toy": True}
        self._drops_reasoning = drops_reasoning

    def apply_chat_template(self, messages, **_):
        text = ""
        for message in messages:
            thought = "" if self._drops_reasoning else message.get("reasoning_content")
            calls = "".join(f"<call>{json.dumps(call['function'])}" for call in message.get("tool_calls", []))
            text += f"[{message['role']}]{f'<think>{thought}</think>' if thought else ''}{message['content']}{calls}¶"
        return text + "[assistant]"

    def encode(self, text, **_):
        special = {"¶": [END], "ab": [AB]}
        return [token for piece in re.split("(¶|ab)", text) for token in special.get(piece, piece.encode())]

    def decode(self, ids, skip_special_tokens=False, **_):
        spelled = {END: b"" if skip_special_tokens else "¶".encode(), AB: b"ab"}
        return b"".join(spelled[token] if token in spelled else bytes([token]) for token in ids).decode(
            errors="replace"
        )

    def parse_response(self, reply, template, **_):
        text = (reply if isinstance(reply, str) else self.decode(reply)).removesuffix("¶")
        thought, _, rest = text.removeprefix("<think>").rpartition("</think>")
        content, *calls = rest.split("<call>")
        return {
            "reasoning_content": thought,
            "content": content,
            "tool_calls": [{"function": json.loads(c)} for c in calls],
        }


def logprob_at(position):
    """It depends on the context's length, so a token captured in the wrong place shows."""
    return -(position % 64 + 1) / 8


def experts_at(ids, start=0):
    """Two layers of two experts for each token but the last. They depend on the token and its position."""
    return [[[token, at % 300], [at % 7, 299]] for at, token in enumerate(ids[:-1])][start:]


def candidates_at(position, token):
    return [70_000 + position, token][position % 2 :]


def rest_of_reply(replies, prompt_ids):
    """What a model that says these replies in turn, byte by byte, still has to sample after this prompt."""
    text = ToyTokenizer().decode(prompt_ids)
    reply = replies[min(text.count("[assistant]"), len(replies)) - 1]
    return [*reply.encode(), END][len(bytes(t for t in prompt_ids if t < 256).rpartition(b"[assistant]")[2]) :]


class ToyEngine(TokenEngine):
    """Set `before_token` to an async function of the reply's position; it returns true to abort there."""

    def __init__(self, *replies, tokenizer=None, context_length=None):
        super().__init__(tokenizer or ToyTokenizer(), context_length=context_length)
        self.replies, self.samplings, self.version, self.before_token = replies, [], 0, None

    async def sample(self, sampling):
        self.samplings.append(sampling)
        for index, token in enumerate(rest_of_reply(self.replies, sampling.prompt_ids)):
            if self.before_token and await self.before_token(sampling.position + index):
                return
            finish = "stop" if token == END else "length" if index + 1 == sampling.max_tokens else None
            yield Chunk([token], [logprob_at(len(sampling.prompt_ids) + index)], self.version, finish)
            if finish:
                return


def assert_true_to_the_engine(row):
    assert len(row.token_ids) == len(row.token_mask) == len(row.logprobs)
    assert row.logprobs == [logprob_at(at) if trained else 0 for at, trained in enumerate(row.token_mask)]
    covered = [at for start, end, _ in row.weight_version_spans for at in range(start, end)]
    assert covered == [at for at, trained in enumerate(row.token_mask) if trained]


def trained_text(row):
    return ToyTokenizer().decode(
        [token for token, trained in zip(row.token_ids, row.token_mask, strict=True) if trained]
    )


class TokenServer(JsonServer):
    """`faults` holds a fault for each coming request: (its name, such as abort or swallow, at which token)."""

    context_length = 200
    listed = None
    """What its entry in the list of models says in place of the truth."""
    names_version = False
    gives_replay = True
    """Whether it was started so as to give routed experts and sampling masks."""

    def __init__(self, *replies):
        super().__init__()
        self.replies, self.requests, self.chat_requests, self.faults, self.version = replies, [], [], [], "3"
        self.tokenizer = "toy"
        self.rest_of_reply = lambda prompt: rest_of_reply(self.replies, prompt)

    @property
    def url(self):
        return f"{self.root}/v1"

    def handle(self, path, body, headers):
        if path == "/v1/models":
            card = {"id": "m", "owned_by": self.name, "root": self.tokenizer, "max_model_len": self.context_length}
            return 200, {"object": "list", "data": [card | (self.listed or {})]}
        if path == self.info_route:
            version = self.version if self.names_version else "default"
            return 200, {"tokenizer_path": self.tokenizer, "weight_version": version}
        if path == "/v1/chat/completions":
            self.chat_requests.append(body)
            finish = self.faults.pop(0)[0] if self.faults else "stop"
            return 200, {"choices": [{"message": {"content": "By chat."}, "finish_reason": finish}]}
        if path not in self.routes:
            return 404, {"detail": "Not Found"}
        prompt, limit = self.read(body)
        self.requests.append({"prompt": prompt, "limit": limit, "body": body})
        events = self._events(prompt, min(limit, self.context_length - len(prompt)), body)
        return self.refusal(prompt, limit) or (200, events)

    def _events(self, prompt, limit, body):
        fault, at = self.faults.pop(0) if self.faults else (None, None)
        if fault == "paused":
            yield {"error": {"message": "Generation is paused. Please retry after it resumes.", "code": 503}}
            return
        ids, spans = self.rest_of_reply(prompt), []
        sampled = []
        for index, token in enumerate(ids[:limit]):
            if index == at and fault == "drop":
                return
            if index == at and fault == "abort":
                yield self.event(sampled, 0, "abort", spans)
                break
            if index == at and fault == "update":
                self.version = str(int(self.version) + 1)
            if not spans or spans[-1]["version"] != self.version:
                spans.append({"version": self.version, "start": index})
            spans[-1]["end"] = index + 1
            swallowed = fault == "swallow" and index == at
            sampled.append(
                (None if swallowed else token, logprob_at(len(prompt) + index), chr(token) if token < 128 else "")
            )
            finish = "stop" if index + 1 == len(ids) else "length" if index + 1 == limit else None
            event = self.event(sampled, 1, finish, spans)
            self.add_for_replay(event, body, prompt, ids[: index + 1], finish)
            yield from [event] * ({"lose": 0, "repeat": 2}.get(fault, 1) if index == at else 1)
        yield "[DONE]"


class FakeVLLM(TokenServer):
    name, routes, info_route = "vllm", ("/v1/completions", "/inference/v1/generate"), "/weight_info"

    def refusal(self, prompt, limit):
        if limit > self.context_length:
            message = f"max_tokens={limit} cannot be greater than max_model_len={self.context_length}."
        elif len(prompt) >= self.context_length:
            message = f"This model's maximum context length is {self.context_length} tokens."
        else:
            return None
        return 400, {"error": {"message": message, "code": 400}}

    def read(self, body):
        if "token_ids" in body:
            assert body["stream"] and body["sampling_params"]["logprobs"] is not None
            return body["token_ids"], body["sampling_params"]["max_tokens"]
        assert body["stream"] and body["return_token_ids"] and body["logprobs"] is not None
        return body["prompt"], body.get("max_tokens") or 16

    def event(self, sampled, new, finish, spans):
        latest = sampled[len(sampled) - new :]
        known = [entry for entry in latest if entry[0] is not None]
        choice = {
            "index": 0,
            "text": "".join(entry[2] for entry in latest),
            "token_ids": [entry[0] for entry in known],
            "logprobs": {"token_logprobs": [entry[1] for entry in known]},
            "finish_reason": finish,
            "weight_versions": spans if finish else None,
        }
        return {"object": "text_completion", "choices": [choice], "usage": {"completion_tokens": len(sampled)}}

    def add_for_replay(self, event, body, prompt, ids, finish):
        if "token_ids" not in body:
            return
        [choice] = event["choices"]
        del choice["text"]
        choice["logprobs"] = {"content": [{"token_id": ids[-1], "logprob": choice["logprobs"]["token_logprobs"][0]}]}
        choice["sampling_mask"] = [candidates_at(len(prompt) + len(ids) - 1, ids[-1])] if self.gives_replay else None
        if finish and self.gives_replay:
            file = io.BytesIO()
            start = body["sampling_params"]["routed_experts_prompt_start"]
            np.save(file, np.array(experts_at(prompt + ids, start), "uint16"))
            choice["routed_experts"] = base64.b64encode(file.getvalue()).decode()


class FakeSGLang(TokenServer):
    name, routes, info_route, incremental = "sglang", ("/generate",), "/model_info", False

    def refusal(self, prompt, limit):
        if len(prompt) + limit <= self.context_length:
            return None
        message = (
            "Requested token count exceeds the model's maximum context length. "
            f"This model's maximum context length is {self.context_length} tokens on this server."
        )
        return 200, (event for event in [{"error": {"message": message, "code": 400}}, "[DONE]"])

    def read(self, body):
        assert body["stream"] and body["return_logprob"]
        return body["input_ids"], body["sampling_params"].get("max_new_tokens") or 128

    def event(self, sampled, new, finish, spans):
        shown = sampled[len(sampled) - new :] if self.incremental else sampled
        known = [entry for entry in shown if entry[0] is not None]
        meta = {
            "finish_reason": finish and {"type": finish},
            "completion_tokens": len(sampled),
            "weight_version": self.version,
            "output_token_logprobs": [[logprob, token, None] for token, logprob, _ in known],
        }
        text, ids = "".join(entry[2] for entry in shown), [entry[0] for entry in known]
        return {"text": text, "output_ids": ids, "meta_info": meta | ({"weight_versions": spans} if finish else {})}

    def add_for_replay(self, event, body, prompt, ids, finish):
        meta = event["meta_info"]
        if body.get("return_sampling_mask") and self.gives_replay:
            shown = list(enumerate(ids, len(prompt)))[-1 if self.incremental else 0 :]
            meta["output_token_sampling_mask"] = [candidates_at(at, token) for at, token in shown]
            meta["output_token_sampling_logprobs"] = [logprob_at(at) for at, _ in shown]
            for entry in meta["output_token_logprobs"]:
                entry[0] -= 1  # These are over the whole vocabulary.
        if body.get("return_routed_experts") and finish and self.gives_replay:
            experts = np.array(experts_at(prompt + ids, body["routed_experts_start_len"]), "int32")
            meta["routed_experts"] = base64.b64encode(experts.tobytes()).decode()


class IncrementalSGLang(FakeSGLang):
    incremental = True
