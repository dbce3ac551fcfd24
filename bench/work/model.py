"""A model with no latency: tool calls and then an answer, of 2,000 characters each. `GET /calls` counts its calls."""

import sys

import orjson
import uvicorn

TEXT = "word " * 400
CALL = {"name": "increment_counter", "arguments": '{"count":1}'}
calls = 0


def message(number, turns):
    tool_calls = {"tool_calls": [{"id": f"call_{number}", "type": "function", "function": CALL}]}
    return {"role": "assistant", "content": TEXT} | (tool_calls if number < turns - 1 else {})


async def app(scope, receive, send):
    global calls
    body, more = b"", True
    while more:
        part = await receive()
        body, more = body + part.get("body", b""), part.get("more_body")
    reply = {"data": [{"id": "fake"}]} if scope["path"].endswith("/models") else calls
    if scope["method"] == "POST":
        calls += 1
        said = message(body.count(b'"tool_call_id"'), int(sys.argv[2]))
        choice = {"index": 0, "message": said, "finish_reason": "tool_calls" if "tool_calls" in said else "stop"}
        usage = {"prompt_tokens": len(body) // 5, "completion_tokens": 400, "total_tokens": len(body) // 5 + 400}
        reply = {
            "id": "c",
            "object": "chat.completion",
            "created": 0,
            "model": "fake",
            "choices": [choice],
            "usage": usage,
        }
    content = orjson.dumps(reply)
    headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(content))]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    await send({"type": "http.response.body", "body": content})


if __name__ == "__main__":
    uvicorn.run(app, port=int(sys.argv[1]), lifespan="off", log_level="error", backlog=16384, timeout_keep_alive=600)
