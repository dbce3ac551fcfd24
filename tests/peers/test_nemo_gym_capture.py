"""Token capture against nemo-gym 0.7.0's own code: its conformance kit, its model server and its worker side."""

import json
import os
import subprocess
import uuid

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from gym_core import staging
from support.chat_server import completion
from support.cluster import AUTHORIZED, http
from support.command import Gym, free_port, wait_for
from support.docs import example
from support.nemo import ROOT, THEIRS, in_their_python, their_policy


def with_store(function, *arguments, given=None):
    process = in_their_python("token_store.py", function, *arguments, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    return json.loads(process.communicate(json.dumps(given))[0].splitlines()[-1])


def wait_until_up(process, url):
    def is_up():
        assert process.poll() is None
        try:
            return http("GET", f"{url}/health").is_success
        except Exception:
            return False

    wait_for(is_up, 120)


@pytest.mark.smoke
def test_conformance(tmp_path):
    assert len(set(with_store("conform", tmp_path / "tokens.sqlite"))) == 10


def test_processes_share_a_store(tmp_path):
    writers = [in_their_python("token_store.py", "write", tmp_path / "tokens.sqlite", name) for name in "abcd"]
    assert [writer.wait() for writer in writers] == [0] * 4
    assert with_store("freeze", tmp_path / "tokens.sqlite") == [200, False]


@pytest.mark.parametrize("delta_records", [False, True])
def test_their_model_server_captures_a_rollout_in_our_store(tmp_path, chat_server, delta_records):
    def ids_of(messages):
        return [byte for message in messages for byte in str(message["content"]).encode()]

    def reply(body):
        text = f"turn {len(body['messages'])}"
        status, answer = completion(text)
        tokens = [{"token": f"token_id:{byte}", "logprob": -0.25} for byte in text.encode()]
        answer["choices"][0] |= {"index": 0, "logprobs": {"content": tokens}, "token_ids": list(text.encode())}
        answer["usage"]["total_tokens"] = 12
        told = {"id": uuid.uuid4().hex, "created": 0, "model": "tiny", "object": "chat.completion"}
        return status, answer | told | {"prompt_token_ids": ids_of(body["messages"])}

    chat_server.reply, port, path = reply, free_port(), tmp_path / "tokens.sqlite"
    documented = example("docs/nemo-gym.md", "sink_kwargs").replace("/runs/1/tokens.sqlite", str(path))
    capture = yaml.safe_load(documented)["token_id_capture"] | {"delta_records": delta_records}
    policy = their_policy(chat_server.url, host="127.0.0.1", port=port, num_workers=2, return_token_id_information=True)
    head = {"host": "127.0.0.1", "port": free_port()}
    tree = {"dry_run": False, "head_server": head, "policy": policy, "token_id_capture": capture}
    env = {"NEMO_GYM_CONFIG_DICT": json.dumps(tree), "NEMO_GYM_CONFIG_PATH": "policy", "PYTHONPATH": str(ROOT / "src")}
    command = [THEIRS / "bin/python", "-m", "responses_api_models.vllm_model.app"]
    with subprocess.Popen(command, cwd=tmp_path, env=os.environ | env) as process:
        try:
            wait_until_up(process, url := f"http://127.0.0.1:{port}")
            conversation = []
            for turn in range(6):
                conversation.append({"role": "user", "content": f"question {turn}"})
                answer = http(
                    "POST", f"{url}/ng-rollout/r/training-token-capture/v1/responses", {"input": conversation}
                )
                response = answer.json()
                assert answer.is_success, response
                conversation += [{"role": "assistant", "content": response["output"][0]["content"][0]["text"]}]
        finally:
            process.terminate()

    result = with_store(
        "rebuild", path, given={"_ng_rollout_id": "r", "response": response | {"output": conversation[1:]}}
    )
    trained = [item for item in result["response"]["output"] if "generation_token_ids" in item]
    assert not result.get("mask_sample"), result["_ng_token_capture"]
    assert [bytes(item["generation_token_ids"]).decode() for item in trained] == [f"turn {n}" for n in range(1, 12, 2)]
    assert trained[-1]["prompt_token_ids"] == ids_of(conversation[:-1])
    assert "retired" in result["late_write"]


@pytest.fixture(scope="module")
def worker():
    with in_their_python("worker.py", port := free_port()) as process:
        try:
            wait_until_up(process, url := f"http://127.0.0.1:{port}")
            yield url
        finally:
            process.kill()


@pytest.fixture(scope="module")
def policy(worker, tmp_path_factory):
    with Gym(tmp_path_factory.mktemp("policy")) as gym:
        yield gym.serve_model("--external-staging", "--model-url", f"{worker}/v1", "--model", "m")[1]


def turn_in(api, url, conversation, with_tools):
    """The reply's id, and the conversation with the reply and what answers it."""
    tool = {"name": "f", "parameters": {}, "input_schema": {}}
    tool = {"type": "function", "function": tool} if api == "chat/completions" else {"type": "function", **tool}
    body = {"input" if api == "responses" else "messages": conversation, "tools": [tool] * with_tools}
    reply = http("POST", f"{url}/v1/{api}", body).json()
    if api == "responses":
        said = reply["output"]
        outputs = [{"type": "function_call_output", "call_id": said[-1].get("call_id"), "output": "1"}]
    elif api == "messages":
        said = [{"role": "assistant", "content": reply["content"]}]
        outputs = [
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": reply["content"][-1].get("id")}]}
        ]
    else:
        said = [reply["choices"][0]["message"]]
        outputs = [{"role": "tool", "tool_call_id": said[0].get("tool_calls", [{}])[0].get("id"), "content": "1"}]
    return reply["id"], said, outputs if with_tools else [{"role": "user", "content": "Go on."}]


@pytest.mark.smoke
@settings(max_examples=150)
@given(
    api=st.sampled_from(["responses", "chat/completions", "messages"]),
    with_tools=st.booleans(),
    parents=st.lists(st.integers(0, 99), min_size=1, max_size=10),
    scored=st.integers(0, 99),
    witness=st.sampled_from(["id", "output", "none"]),
)
def test_their_verifier_and_ours_make_one_row_of_a_call_tree(worker, policy, api, with_tools, parents, scored, witness):
    key = uuid.uuid4().hex
    places, calls = [([{"role": "user", "content": "Begin."}], 0)], []
    for choice in parents:  # Each call goes on from the start or from an earlier one.
        request, depth = places[-1 - choice % len(places)]
        response_id, said, answers = turn_in(
            api, f"{policy}/ng-rollout/{key}/training-token-capture", request, with_tools
        )
        calls.append(({"id": response_id, "output": [*request[1:], *said]}, depth + 1))
        places.append(([*request, *said, *answers], depth + 1))
    response, depth = calls[scored % len(calls)]
    response = {name: value for name, value in response.items() if name == witness}

    manifest = http(
        "GET", f"{policy}/training-token-capture/control/rollouts/{key}/manifest", headers=AUTHORIZED
    ).json()
    receipt = staging.build_receipt(manifest, {"reward": 0.5, "response": response})
    theirs = http("POST", f"{worker}/verify", {"receipt": receipt, "manifest": manifest, "response": response}).json()
    try:
        ours = staging.verify_and_linearize(receipt, theirs["snapshots"])
    except staging.ReceiptError as error:
        ours = error.reason

    assert (ours, receipt["terminal_model_call_id"]) == (theirs["row"], theirs["terminal"])
    assert (len(manifest["records"]), manifest["failures"]) == (len(parents), [])
    assert witness == "none" or len(ours["model_call_ids"]) == depth


texts = st.text(max_size=6)
values = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-(2**63), 2**63 - 1)
    | st.floats(allow_nan=False, allow_infinity=False)
    | texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3),
    max_leaves=6,
)
arguments = values | values.map(json.dumps) | st.just(" [NaN] ")
names = dict.fromkeys(
    ("id", "call_id", "tool_call_id", "tool_use_id", "name", "namespace"), st.text(min_size=1, max_size=3)
)
blocks = st.fixed_dictionaries(
    {"type": st.sampled_from(["text", "output_text", "input_image", "thinking", "tool_use", "tool_result"])},
    optional=names | {"text": texts, "input": arguments, "content": values},
)
function = st.fixed_dictionaries({}, optional={"name": texts, "arguments": arguments})
items = st.fixed_dictionaries(
    {},
    optional=names
    | {
        "role": st.sampled_from(["user", "assistant", "tool"]),
        "type": st.sampled_from(["message", "function_call", "function_call_output", "reasoning"]),
        "content": st.none() | texts | st.lists(texts | blocks, max_size=3),
        "tool_calls": st.lists(st.fixed_dictionaries({}, optional={"id": texts, "function": function}), max_size=2),
        "arguments": arguments,
        "output": values,
    },
)


@settings(max_examples=1000)
@given(st.lists(items, max_size=4), st.dictionaries(texts, values, max_size=3))
def test_fingerprints_and_extras_have_their_digests(worker, items, extras):
    ours = [staging.fingerprint(items), staging.context_digest(items), staging.extras_digest(extras)]
    assert ours == http("POST", f"{worker}/digests", {"items": items, "extras": extras}).json()
