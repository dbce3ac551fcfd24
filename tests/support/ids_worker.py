"""An inference worker as NeMo RL's is by default: it has only a chat route, and puts token ids on its replies."""

import json

from attrs import evolve

from support.http_server import JsonServer
from support.tokens import END, ToyEngine, ToyTokenizer, experts_at, logprob_at


class WithExperts(ToyEngine):
    """An engine that takes ids, and gives routed experts at the end of each reply."""

    async def sample(self, sampling):
        ids = list(sampling.prompt_ids)
        async for chunk in super().sample(sampling):
            ids += chunk.ids
            yield evolve(chunk, routed_experts=experts_at(ids, sampling.experts_from)) if chunk.finish else chunk


class IdsWorker(JsonServer):
    """The prompt is a name and the amounts to add, one per turn.

    It samples "ab" as two tokens, which its tokenizer would make one. So a prompt that is rendered anew shows.
    """

    def __init__(self, tool="add", argument="amount"):
        super().__init__()
        self.requests, self.sequences = [], []
        """Each call's prompt and generated ids, end to end."""
        self.context_length, self.changed = 10_000, lambda message: message
        self._tool, self._argument = tool, argument

    @property
    def url(self):
        return f"{self.root}/v1"

    def handle(self, path, body, headers):
        if path != "/v1/chat/completions":
            return 404, {"detail": "Not Found"}
        self.requests.append(body)
        prompt = self._prompt_of(body["messages"], body.get("required_prefix_token_ids"))
        if len(prompt) >= self.context_length:
            return 400, {"error": {"message": f"This model's maximum context length is {self.context_length} tokens."}}
        message = self._reply_to(body["messages"])
        calls = "".join(f"<call>{json.dumps(call['function'])}" for call in message.get("tool_calls", ()))
        generated = [*(message["content"] + calls).encode(), END]
        self.sequences.append(prompt + generated)
        if body.get("logprobs") and body.get("return_tokens_as_token_ids") and body.get("top_logprobs") is not None:
            logprobs = [logprob_at(len(prompt) + at) for at in range(len(generated))]
            message |= {"prompt_token_ids": prompt, "generation_token_ids": generated, "generation_log_probs": logprobs}
        usage = {"prompt_tokens": len(prompt), "completion_tokens": len(generated)}
        return 200, {"choices": [{"message": self.changed(message), "finish_reason": "stop"}], "usage": usage}

    def _prompt_of(self, messages, prefix):
        ids = ToyTokenizer().encode(ToyTokenizer().apply_chat_template(messages))
        if not prefix:
            return ids
        last_reply = max(at for at, message in enumerate(messages) if message["role"] == "assistant")
        ends = [at for at, token in enumerate(ids) if token == END]
        return prefix + ids[ends[last_reply] + 1 :]

    def _reply_to(self, messages):
        _, *amounts = messages[0]["content"].split()
        turn = sum(message["role"] == "tool" for message in messages)
        if turn >= len(amounts):
            return {"role": "assistant", "content": "All about done."}
        function = {"name": self._tool, "arguments": json.dumps({self._argument: int(amounts[turn])})}
        call = {"id": f"call_{turn}", "type": "function", "function": function}
        return {"role": "assistant", "content": "I am able.", "tool_calls": [call]}
