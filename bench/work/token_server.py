"""A mock of vLLM and SGLang that does no work of its own: its replies are made once, and sent in turn.

The first segment of a request's path is the gap between tokens, in milliseconds. Each token is one event. With no gap
all events go in one write, and otherwise each in its own. SGLang's `/generate` repeats the whole reply in each event,
as it does by default, unless the path has `/incremental/`. The chat route is for NeMo Gym, which does not stream.
With `/stalling/` in the path, the reply to a prompt of `LONG_PROMPT` ids or more stops after a few tokens.
"""

import itertools
import multiprocessing
import random
import time
from array import array
from collections import Counter
from contextlib import contextmanager, suppress
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

import orjson

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS = 256  # In each reply, and about as many in each observation.
NEMO_TURNS = 64
LONG_PROMPT = 30_000

REPLIES, WHOLE_REPLIES = 64, 8  # Each of the second kind takes over a megabyte.
HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"


class Token(NamedTuple):
    id: int
    text: str
    logprob: float


def framed(data):
    return b"%x\r\ndata: %b\n\n\r\n" % (len(data) + 8, data)


def vllm_event(token, count, prompt=None):
    scores = {"token_logprobs": [token.logprob], "tokens": [token.text], "top_logprobs": [{token.text: token.logprob}]}
    choice = {
        "index": 0,
        "finish_reason": "stop" if count == TOKENS else None,
        "stop_reason": None,
        "prompt_token_ids": prompt,
        "text": token.text,
        "token_ids": [token.id],
        "logprobs": scores | {"text_offset": [0]},
    }
    head = {"id": "cmpl-1", "object": "text_completion", "created": 1, "model": MODEL}
    return framed(orjson.dumps(head | {"choices": [choice], "usage": {"completion_tokens": count}}))


def sglang_event(shown, count):
    meta = {
        "id": "1",
        "finish_reason": {"type": "stop"} if count == TOKENS else None,
        "weight_version": "default",
        "output_token_logprobs": [[token.logprob, token.id, None] for token in shown],
        "completion_tokens": count,
    }
    text, ids = "".join(token.text for token in shown), [token.id for token in shown]
    return framed(orjson.dumps({"text": text, "output_ids": ids, "meta_info": meta}))


def _logprob(draw):
    """Servers work them out in 32 bits."""
    return array("f", [-draw.random()])[0]


class Replies:
    def __init__(self, words, stop):
        draw = random.Random(0)
        self._replies = [
            [Token(token, text, _logprob(draw)) for token, text in [*draw.choices(words, k=TOKENS - 1), (stop, "")]]
            for _ in range(REPLIES)
        ]
        self._observation = [token for token, _ in words[:TOKENS]]
        self._numbers = itertools.count()
        self._events = cache(self._events)

    def streamed(self, path, body):
        number = next(self._numbers) % REPLIES
        if path.endswith("/completions"):  # vLLM echoes the prompt's ids.
            return [vllm_event(self._replies[number][0], 1, body["prompt"]), *self._events("vllm", number)[1:]]
        if "/incremental/" in path:
            return self._events("incremental", number)
        return self._events("whole", number % WHOLE_REPLIES)

    def chat(self, body):
        """A tool call in each turn but the last. The prompt's ids extend those of the turn before."""
        turn = sum(message["role"] == "assistant" for message in body["messages"])
        prompt = list(self._observation)
        for earlier in self._replies[:turn]:
            prompt += [token.id for token in earlier] + self._observation
        reply = self._replies[turn]
        message = {"role": "assistant", "content": "".join(token.text for token in reply)}
        if turn < NEMO_TURNS - 1:
            function = {"name": "increment_counter", "arguments": '{"count":1}'}
            message["tool_calls"] = [{"id": f"call_{turn}", "type": "function", "function": function}]
        choice = {
            "index": 0,
            "message": message,
            "finish_reason": "tool_calls" if "tool_calls" in message else "stop",
            "token_ids": [token.id for token in reply],
            "logprobs": {"content": [{"token": f"token_id:{token.id}", "logprob": token.logprob} for token in reply]},
        }
        usage = {"prompt_tokens": len(prompt), "completion_tokens": TOKENS, "total_tokens": len(prompt) + TOKENS}
        head = {"id": f"chat-{next(self._numbers)}", "object": "chat.completion", "created": 1, "model": MODEL}
        return head | {"choices": [choice], "usage": usage, "prompt_token_ids": prompt}

    def _events(self, kind, number):
        reply = self._replies[number]
        if kind == "vllm":
            return [vllm_event(token, count) for count, token in enumerate(reply, 1)]
        counts = range(1, TOKENS + 1)
        return [sglang_event(reply[count - 1 if kind == "incremental" else 0 : count], count) for count in counts]


def mock(pipe):
    """Takes the words, as ids with their texts, and the stop token from `pipe`. Sends its port back."""
    replies = Replies(*pipe.recv())
    counts = Counter()

    class Handler(BaseHTTPRequestHandler):
        protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

        def handle(self):
            with suppress(ConnectionError):
                super().handle()

        def do_GET(self):
            card = {"id": MODEL, "root": MODEL, "owned_by": "vllm", "max_model_len": 2**17}
            name = self.path.rpartition("/")[2]
            self.answer(counts[name] if name in ("calls", "stalled") else {"data": [card]})

        def do_POST(self):
            counts["calls"] += 1
            body = orjson.loads(self.rfile.read(int(self.headers["content-length"])))
            if self.path.endswith("/chat/completions"):
                return self.answer(replies.chat(body))
            gap, events = float(self.path.split("/")[1]) / 1000, replies.streamed(self.path, body)
            parts = [HEAD + events[0], *events[1:-1], events[-1] + framed(b"[DONE]") + b"0\r\n\r\n"]
            if "/stalling/" in self.path and len(body["prompt"]) >= LONG_PROMPT:
                return self.stall(parts[:8])
            began = time.monotonic()
            for number, part in enumerate(parts if gap else [b"".join(parts)]):
                time.sleep(max(began + number * gap - time.monotonic(), 0))
                self.wfile.write(part)
            return None

        def stall(self, parts):
            self.wfile.write(b"".join(parts))
            counts["stalled"] += 1
            self.rfile.read()

        def answer(self, value):
            body = orjson.dumps(value)
            head = b"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n" % len(body)
            self.wfile.write(head + body)

    ThreadingHTTPServer.request_queue_size = 1024
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    pipe.send(server.server_port)
    server.serve_forever()


@contextmanager
def mock_process():
    """Yields the pipe of `mock`. Enter it before the tokenizer is loaded, since that starts threads."""
    pipe, far_end = multiprocessing.Pipe()
    process = multiprocessing.get_context("fork").Process(target=mock, args=(far_end,), daemon=True)
    process.start()
    try:
        yield pipe
    finally:
        process.kill()
        process.join()
