"""The flags for sampling and for chat templates."""

import json
import re

import httpx
import pytest

from support.command import write_jsonl

ENVIRONMENT = """
from gym_adapters import Resources

class Plain(Resources):
    def verify(self, response):
        return 1
"""
FLAGS = ("--top-k", 20, "--min-p", 0.1, "--stop", "a", "--stop", "b", "--stop-token-id", 0, "--reasoning-effort", "low")
FLAGS += ("--chat-template-kwargs", '{"enable_thinking": false}', "--extra-body", '{"top_a": 1}')
SENT = {"top_k": 20, "min_p": 0.1, "stop": ["a", "b"], "stop_token_ids": [0], "reasoning_effort": "low", "top_a": 1}
SENT |= {"chat_template_kwargs": {"enable_thinking": False}}


@pytest.fixture
def run(gym, chat_server):
    (gym.folder / "plain.py").write_text(ENVIRONMENT)
    write_jsonl(gym.folder / "rows.jsonl", [{"responses_create_params": {"input": "Go."}}])
    words = ("eval", "run", "--environment", "plain.py:Plain", "-i", "rows.jsonl", "-o", "out.jsonl")
    return lambda *flags, **options: gym(*words, "--model-url", chat_server.url, *flags, **options)


def url_of(process):
    ready = process.stderr.readline()
    assert ready.startswith("Ready"), ready + process.stderr.read()
    return re.search(r"http://[\d.:]+", ready)[0]


def test_flags_reach_the_engine_and_a_change_is_refused_by_name(run, chat_server):
    run(*FLAGS)

    assert chat_server.requests[0].items() >= SENT.items()
    assert "Changed: top_k (was 20, now 5)." in run(*FLAGS, "--top-k", 5, status=1).stderr


def test_flags_cross_a_served_agent_and_its_model_server(gym, chat_server):
    (gym.folder / "plain.py").write_text(ENVIRONMENT)
    write_jsonl(gym.folder / "rows.jsonl", [{"responses_create_params": {"input": "Go."}}])
    _, model = gym.serve_model("--model-url", chat_server.url, "--chat-template-kwargs", '{"a": 1}')
    serve_agent = ("serve", "agent", "--port", 0, "--environment", "plain.py:Plain", "--model-url", f"{model}/v1")

    gym("eval", "run", "--agent-url", url_of(gym.start(*serve_agent)), "-i", "rows.jsonl", "-o", "out.jsonl", *FLAGS)

    merged = {"chat_template_kwargs": {"enable_thinking": False, "a": 1}}
    assert chat_server.requests[0].items() >= (SENT | merged).items()
    refused = gym(*serve_agent, "--chat-template", "plain.py", status=1)
    assert "Give --chat-template to it" in refused.stderr


@pytest.mark.parametrize(
    ("flags", "status", "said"),
    [
        (("--chat-template-kwargs", "{enable_thinking: false}"), 2, "--chat-template-kwargs"),
        (("--extra-body", '{"n": 4}'), 2, "extra_body.n"),
        (("--chat-template", "absent.jinja"), 2, "cannot read absent.jinja"),
        (("--chat-template", "plain.py"), 1, "chat route"),
    ],
)
def test_what_cannot_be_honoured_is_refused_before_any_call(run, chat_server, flags, status, said):
    assert said in run(*flags, status=status).stderr
    assert not chat_server.requests


def test_a_model_config_under_nemo_gyms_launcher_is_applied(gym, chat_server):
    settings = {"base_url": chat_server.url, "host": "127.0.0.1", "port": 0, "gym_core": {"extra_body": {"top_a": 1}}}
    settings |= {"chat_template_kwargs": {"a": 1, "b": 1}, "extra_body": {"top_k": 5, "min_p": 0.1}}
    settings |= {"sampling_overrides": {"temperature": 1.0, "stop": ["x"]}}
    tree = {"policy": {"responses_api_models": {"vllm_model": settings}}}
    url = url_of(gym.start("serve", env={"NEMO_GYM_CONFIG_DICT": json.dumps(tree), "NEMO_GYM_CONFIG_PATH": "policy"}))
    metadata = {"chat_template_kwargs": '{"b": 2}', "extra_body": '{"top_k": 9, "stop": "y"}'}

    httpx.post(f"{url}/v1/responses", json={"input": "Go.", "temperature": 0, "metadata": metadata}).raise_for_status()

    sent = {"chat_template_kwargs": {"a": 1, "b": 2}, "top_k": 9, "min_p": 0.1, "temperature": 1, "stop": ["x"]}
    assert chat_server.requests[0].items() >= (sent | {"top_a": 1}).items()
