"""Each key and token reaches only the server that it is for."""

import json
import os

import pytest

from gym_adapters.workspace.configured import Configured
from gym_core import InputError
from gym_core.keys import judge_keys, key_for
from support.chat_server import ChatServer
from support.command import TOKEN

OPENAI = {"OPENAI_API_KEY": "openai"}


@pytest.mark.parametrize(
    ("url", "base", "is_sent"),
    [
        ("https://api.openai.com/v1", "", True),
        (" HTTPS://API.openai.com:443", "", True),
        ("https://eu.api.openai.com/v1", "http://proxy.test", True),
        ("http://api.openai.com/v1", "", False),
        ("https://api.openai.com.other.test/v1", "", False),
        ("https://notapi.openai.com/v1", "", False),
        ("https://api.openai.com@other.test/v1", "", False),
        ("https://other.test/api.openai.com", "", False),
        ("http://proxy.test/other/v1", "http://PROXY.test:80/v1", True),
        ("http://[::1]:8000/v1", "http://[::1]:8000", True),
        ("http://proxy.test:8001/v1", "http://proxy.test:8000/v1", False),
        ("http://proxy.test/v1", "https://proxy.test/v1", False),
        ("no URL", "no URL", False),
    ],
)
def test_where_the_openai_key_belongs(url, base, is_sent):
    variables = OPENAI | {"OPENAI_BASE_URL": base}
    assert key_for(url, None, variables) == ("openai" if is_sent else None)
    assert key_for(url, "given", variables) == "given"


def test_the_shared_key_of_judges_goes_to_one_host():
    shared, urls = {"GYM_JUDGE_API_KEY": "shared"}, {"a": "https://one.test/v1", "b-2": "https://two.test/v1"}
    with pytest.raises(InputError, match=r"\$GYM_JUDGE_API_KEY_A, \$GYM_JUDGE_API_KEY_B_2"):
        judge_keys(urls, shared)
    assert judge_keys(urls, shared | {"GYM_JUDGE_API_KEY_B_2": "own"}) == {"a": "shared", "b-2": "own"}
    assert judge_keys(urls, shared | {"GYM_JUDGE_API_KEY_A": ""}) == {"a": None, "b-2": "shared"}
    assert judge_keys(urls | {"a": "https://two.test:8443"}, shared) == {"a": "shared", "b-2": "shared"}
    assert judge_keys(urls | {"a": "https://api.openai.com/v1"}, shared | OPENAI) == {"a": None, "b-2": "shared"}


class Watching(ChatServer):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def handle(self, path, body, headers):
        self.seen.add(headers.get("authorization"))
        return super().handle(path, body, headers)


@pytest.mark.parametrize("command", ["eval run --environment counter --output out.jsonl", "env start counter --json"])
def test_of_two_model_urls_only_openai_s_base_gets_its_key(gym, command):
    with Watching() as base, Watching() as other:
        urls = ["--model-url", base.url, "--model-url", other.url]
        process = gym.start(*command.split(), *urls, env=OPENAI | {"OPENAI_BASE_URL": base.url})
        assert process.stdout.readline(), process.stderr.read()
    assert other.seen == {None}
    assert base.seen == {"Bearer openai"}


def test_a_provider_s_401_does_not_earn_it_the_control_token(gym):
    with Watching() as provider:
        provider.key = "its own"
        refused = gym("checkpoint", "status", provider.url, env={"GYM_CONTROL_TOKEN": TOKEN}, status=1)
    assert provider.seen == {None}
    assert "no control routes" in refused.stderr


@pytest.mark.parametrize(
    ("name", "kept"), [("policy", {"MODEL", "JUDGE"}), ("grader", {"JUDGE"}), ("own", {"JUDGE"}), ("loop", {"MODEL"})]
)
def test_under_the_launcher_a_server_keeps_only_its_own_keys(monkeypatch, name, kept):
    def model(**settings):
        return {"responses_api_models": {"ours": {"host": "127.0.0.1", "port": 1, **settings}}}

    called = {"model_server": "policy", "judge_model_server": "grader"}
    loop = {key: {"type": "responses_api_models", "name": each} for key, each in called.items()}
    tree = {"policy": model(), "grader": model(), "own": model(gym_core={"model_api_key": "its own"})}
    monkeypatch.setenv("NEMO_GYM_CONFIG_DICT", json.dumps(tree | {"loop": {"responses_api_agents": {"ours": loop}}}))
    monkeypatch.setenv("NEMO_GYM_CONFIG_PATH", name)
    for whose in ("MODEL", "JUDGE"):
        monkeypatch.setenv(f"GYM_{whose}_API_KEY", "key")
    Configured.read().set_secrets()
    assert {whose for whose in ("MODEL", "JUDGE") if f"GYM_{whose}_API_KEY" in os.environ} == kept
