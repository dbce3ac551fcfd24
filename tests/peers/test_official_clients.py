"""The official `openai` and `anthropic` clients, through `gym serve model`."""

import json

import anthropic
import httpx
import openai
import pytest

from support.command import TOKEN, WORLD, free_port
from support.world import TURNS

SCHEMA = {"type": "object", "properties": {"size": {"type": "integer"}}}


def chat_turn(base, history, stream):
    completions = openai.OpenAI(base_url=f"{base}/v1", api_key="none").chat.completions
    request = {
        "model": "m",
        "messages": history,
        "tools": [{"type": "function", "function": {"name": "move", "parameters": SCHEMA}}],
    }
    if stream:
        with completions.stream(**request, stream_options={"include_usage": True}) as events:
            message = events.get_final_completion().choices[0].message
    else:
        message = completions.create(**request).choices[0].message
    history.append(message)
    for call in message.tool_calls or []:
        history.append(
            {"role": "tool", "tool_call_id": call.id, "content": str(json.loads(call.function.arguments)["size"])}
        )
    return message.content


def responses_turn(base, history, stream):
    responses = openai.OpenAI(base_url=f"{base}/v1", api_key="none").responses
    request = {
        "model": "m",
        "input": history,
        "tools": [{"type": "function", "name": "move", "parameters": SCHEMA, "strict": False}],
    }
    if stream:
        with responses.stream(**request) as events:
            response = events.get_final_response()
    else:
        response = responses.create(**request)
    history += response.output
    for call in (item for item in response.output if item.type == "function_call"):
        history.append(
            {"type": "function_call_output", "call_id": call.call_id, "output": str(json.loads(call.arguments)["size"])}
        )
    return response.output_text


def messages_turn(base, history, stream):
    messages = anthropic.Anthropic(base_url=base, api_key="none").messages
    request = {"model": "m", "max_tokens": 99, "messages": history, "tools": [{"name": "move", "input_schema": SCHEMA}]}
    if stream:
        with messages.stream(**request) as events:
            message = events.get_final_message()
    else:
        message = messages.create(**request)
    history.append({"role": "assistant", "content": message.content})
    if message.stop_reason != "tool_use":
        return message.content[0].text
    results = [
        {"type": "tool_result", "tool_use_id": use.id, "content": str(use.input["size"])} for use in message.content
    ]
    history.append({"role": "user", "content": results})
    return None


@pytest.mark.parametrize("stream", [False, pytest.param(True, marks=pytest.mark.smoke)])
@pytest.mark.parametrize("turn", [chat_turn, responses_turn, messages_turn])
def test_tool_loop_started_over_repeats_no_finished_turn(gym, turn, stream):
    def play(key, turns):
        history = [{"role": "user", "content": "walker"}]
        return [turn(f"{url}/ng-rollout/{key}", history, stream) for _ in range(turns)][-1]

    port = free_port()
    options = ["--engine", "scripted", "--model", f"{WORLD}:walk_script", "--store", "store.sqlite", "--reuse-replies"]
    server, url = gym.serve_model(*options, port=port)
    play("7-0", 2)
    play("7-0-a1", 4)  # The harness alone was lost.
    server.kill()
    server.wait()
    gym.serve_model(*options, port=port)

    assert play("7-0-a1", TURNS + 1).startswith("Done")

    assert [event[2] for event in gym.logged("model")] == list(range(TURNS + 1))
    rows = f"{url}/training-token-capture/control/rollouts/7-0-a1/rows"
    [row] = httpx.get(rows, headers={"authorization": f"Bearer {TOKEN}"}).json()["rows"]
    assert len(row["calls"]) == TURNS + 1
    with pytest.raises((openai.ConflictError, anthropic.ConflictError), match="replaced"):
        play("7-0", 1)


def losing_its_first_reply(library):
    def lose(response):
        if losses:
            response.status_code = losses.pop()

    losses = [504]  # As from a proxy that has given up on it.
    return {"api_key": "none", "http_client": library.DefaultHttpxClient(event_hooks={"response": [lose]})}


def test_a_client_s_own_retry_adds_no_reply_that_its_agent_never_saw(gym):
    _, url = gym.serve_model("--engine", "scripted", "--model", f"{WORLD}:walk_script")
    asked = {"model": "m", "max_tokens": 99, "messages": [{"role": "user", "content": "walker"}]}
    openai.OpenAI(base_url=f"{url}/ng-rollout/a/v1", **losing_its_first_reply(openai)).chat.completions.create(**asked)
    anthropic.Anthropic(base_url=f"{url}/ng-rollout/b", **losing_its_first_reply(anthropic)).messages.create(**asked)
    assert len(gym.logged("model")) == 2
