"""`--capture-tokens` and `gym serve model`, as real processes."""

import signal
import socket

import httpx

from support.command import TOKEN, WORLD, read_jsonl, wait_for
from support.world import TURNS

RUN = ["eval", "run", "--environment", "guess_number", "--output", "out.jsonl"]
SCRIPTED = ["--engine", "scripted", "--model", f"{WORLD}:walk_script"]


def test_training_rows_sit_beside_the_results_and_can_be_asked_for_afterwards(gym):
    gym(*RUN, "--engine", "scripted")
    summary = gym.json(*RUN, "--engine", "scripted", "--capture-tokens")

    rows = gym.rows("out_training_rows.jsonl")
    for result, row in zip(gym.rows(), rows, strict=True):
        said = [item["content"][0]["text"] for item in result["response"]["output"] if item["role"] == "assistant"]
        trained = [token for token, mask in zip(row["token_ids"], row["token_mask"], strict=True) if mask]
        assert trained == [token for text in said for token in (*text.encode(), 256)]
        assert row["reward"] == result["reward"]
    assert summary["trained_tokens"] == sum(sum(row["token_mask"]) for row in rows)


def test_overwriting_leaves_no_training_rows_of_the_old_run(gym):
    gym(*RUN, "--engine", "scripted", "--capture-tokens")
    summary = gym.json(*RUN, "--engine", "scripted", "--overwrite")
    assert summary["training_rows"] == 0 and not (gym.folder / "out_training_rows.jsonl").exists()


def test_capture_is_refused_at_the_start_on_an_engine_with_no_ids(gym, chat_server):
    assert "not token ids" in gym(*RUN, "--model-url", chat_server.url, "--capture-tokens", status=1).stderr
    assert chat_server.requests == []


def test_killed_server_answers_a_harness_that_starts_over_from_its_store(gym):
    def play(url, turns):
        messages = [{"role": "user", "content": "walker"}]
        for _ in range(turns):
            reply = httpx.post(f"{url}/ng-rollout/7-0/v1/chat/completions", json={"messages": messages}).json()
            messages.append(message := reply["choices"][0]["message"])
            messages += [
                {"role": "tool", "tool_call_id": call["id"], "content": "ok"} for call in message.get("tool_calls", [])
            ]
        return messages

    options = [*SCRIPTED, "--store", "store.sqlite", "--reuse-replies"]
    server, url = gym.serve_model(*options)
    beginning = play(url, 3)
    assert "in use by process" in gym("serve", "model", "--port", 0, *options, status=1).stderr
    assert "Cannot listen" in gym("serve", "model", "--port", url.rpartition(":")[2], *SCRIPTED, status=1).stderr
    server.kill()
    server.wait()
    assert "another run" in gym("serve", "model", "--port", 0, *options, "--run-id", "other", status=1).stderr

    server, url = gym.serve_model(*options)
    assert play(url, TURNS + 1)[: len(beginning)] == beginning

    assert [event[2] for event in read_jsonl(gym.events)] == list(range(TURNS + 1))
    rows = f"{url}/training-token-capture/control/rollouts/7-0/rows?reward=1"
    [row] = httpx.get(rows, headers={"authorization": f"Bearer {TOKEN}"}).json()["rows"]
    assert (len(row["calls"]), row["reward"]) == (TURNS + 1, 1)


def test_server_stops_on_a_signal_with_a_call_in_flight(gym):
    (gym.folder / "hold-model-0").touch()
    server, url = gym.serve_model(*SCRIPTED)
    host, port = url.removeprefix("http://").split(":")
    with socket.create_connection((host, int(port))) as connection:
        connection.sendall(b'POST /v1/responses HTTP/1.1\r\nhost: x\r\ncontent-length: 13\r\n\r\n{"input":"x"}')
        wait_for(lambda: gym.logged("model"))
        server.terminate()
        assert gym.finish(server, 128 + signal.SIGTERM).stderr == ""
