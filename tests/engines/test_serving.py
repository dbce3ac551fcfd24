"""The engine contract, windows, settings and routers on a real server, and our stand-ins beside it."""

import json
import os
import subprocess
from contextlib import aclosing, suppress

import httpx
import pytest
from transformers import AutoTokenizer

from gym_adapters.engines.choose import choose_engine
from gym_adapters.engines.served import REPLAY_SETTINGS
from gym_adapters.engines.transformers import DEFAULT_MODEL
from gym_core import CaptureLedger, Conversation, EngineError, ModelRequest
from gym_core.server_errors import window_in
from gym_core.testing.contracts import EngineContract
from support.command import free_port, wait_for
from support.real_engines import check_by_forward_pass, versions_in
from support.tokens import FakeSGLang, FakeVLLM

pytestmark = pytest.mark.anyio

QUESTION = "What is the capital of France? Answer in one word."


class TestContract(EngineContract):
    @pytest.fixture(autouse=True)
    def use(self, started):
        self.make = started.engine


async def ask(engine, prompt=QUESTION, extra=(), **params):
    request = ModelRequest(Conversation(prompt), {"temperature": 0, "extra": dict(extra), **params})
    async with aclosing(engine):
        await engine.open()
        return await engine.generate(request), request.draft


async def test_request_with_no_limit_is_answered(started):
    """SGLang has less memory than the window that it lists."""
    reply, draft = await ask(started.engine())
    assert (draft.finish, reply.incomplete) == ("stop", None)
    assert "Paris" in str(reply.output)


async def test_prompt_beyond_the_true_window_is_a_full_context(started):
    reply, _ = await ask(started.engine(), "word " * {"vllm": 9000, "sglang": 2000}[started.name])
    assert (reply.incomplete, reply.output_tokens) == ("context_length", 0)


async def test_stop_token_ends_the_reply_and_is_kept(started):
    _, whole = await ask(started.engine(), max_output_tokens=4)
    _, draft = await ask(started.engine(), extra={"stop_token_ids": [whole.generated[1]]})
    assert (draft.generated, draft.finish) == (whole.generated[:2], "stop")


async def test_further_settings_go_with_the_ids(started):
    grammar = {"vllm": {"structured_outputs": {"regex": "Rome"}}, "sglang": {"regex": "Rome"}}[started.name]
    extra = {"top_k": 5, "min_p": 0.1, "min_tokens": 1, "logit_bias": {"7": -1}, "cache_salt": "mine", "priority": 0}
    _, draft = await ask(started.engine(), extra=extra | grammar, temperature=1, max_output_tokens=8)
    assert not draft.untrainable
    assert AutoTokenizer.from_pretrained(DEFAULT_MODEL).decode(draft.generated.tolist()).startswith("Rome")


@pytest.mark.parametrize("extra", [{}, {"presence_penalty": 0.0}], ids=["an event a token", "rare events"])
async def test_long_reply_is_exact_however_it_is_streamed(started, extra):
    engine = started.engine()
    _, draft = await ask(engine, extra=extra | {"ignore_eos": True}, max_output_tokens=70)
    ledger = CaptureLedger()
    ledger.record("r", draft.seal("c", Conversation(QUESTION), {}, []))
    check_by_forward_pass(ledger.rows("r")[0].to_json())
    assert len(draft.generated) == 70
    assert bool(engine._habits.shape) == (started.name == "vllm" and not extra)


async def test_chat_route_takes_its_own_settings_and_others_are_refused(started):
    reply, draft = await ask(started.engine(), extra={"skip_special_tokens": True}, max_output_tokens=2)
    assert (reply.output_tokens, bool(draft.untrainable)) == (2, True)
    with pytest.raises(EngineError, match="would ignore the setting top_kk"):
        await ask(started.engine(), extra={"top_kk": 5})


def test_every_setting_that_we_pass_on_is_one_of_the_servers(started):
    schemas = httpx.get(f"{started.root}/openapi.json", timeout=60, trust_env=False).json()["components"]["schemas"]
    engine = started.engine()
    passed_on = {*engine._extras, *engine._chat_extras} - {"keep_reasoning", *REPLAY_SETTINGS}
    assert passed_on <= schemas["ChatCompletionRequest"]["properties"].keys()


@pytest.fixture
def router(started, tmp_path):
    port = free_port()
    command = [os.environ["ENGINE_PYTHON"], "-m", f"{started.name}_router.launch_router", "--worker-urls", started.root]
    command += ["--host", "127.0.0.1", "--port", str(port)]
    command += ["--prometheus-host", "127.0.0.1", "--prometheus-port", str(free_port())]
    url, log = f"http://127.0.0.1:{port}/v1", tmp_path / "router.log"

    def lists_the_model():
        assert process.poll() is None, log.read_text()
        with suppress(httpx.TransportError):
            return DEFAULT_MODEL in httpx.get(f"{url}/models", trust_env=False).text
        return False

    with log.open("w") as output, subprocess.Popen(command, stdout=output, stderr=output) as process:
        try:
            wait_for(lists_the_model)
            yield url
        finally:
            process.kill()


async def test_auto_works_behind_the_router_and_through_an_update(server, router):
    engine = choose_engine("auto", None, [router], api_key=None, tokenizer=None, needs_ids=True)
    async with aclosing(engine):
        await engine.open()
        for version in (1, 2):
            server.load(version)
            engine.weights_may_have_changed()
            request = ModelRequest(Conversation(QUESTION), {"temperature": 0, "extra": {"stop": ["France"]}})
            reply = await engine.generate(request)
            ledger = CaptureLedger()
            ledger.record("r", request.draft.seal("c", request.conversation, request.params, reply.output))
            only = ledger.rows("r")[0].to_json()
            assert set(versions_in(only)) == {version}
            check_by_forward_pass(only)


def events_from(root, name, limit):
    prompt = list(b"[assistant]")
    if name == "vllm":
        path, body = "/v1/completions", {"prompt": prompt, "max_tokens": limit, "logprobs": 0, "ignore_eos": True}
        body |= {"return_token_ids": True, "return_weight_versions": True}
        body |= {"stream_options": {"include_usage": True, "continuous_usage_stats": True}}
    else:
        settings = {"max_new_tokens": limit, "ignore_eos": True}
        path, body = "/generate", {"input_ids": prompt, "sampling_params": settings, "return_logprob": True}
    response = httpx.post(root + path, json=body | {"stream": True}, timeout=120, trust_env=False)
    if not response.is_success:
        return response.status_code, [response.json()]
    events = [json.loads(line[5:]) for line in response.text.split("\n") if line.startswith("data: {")]
    return 200, [event for event in events if event.get("choices") != []]


def shape_of(value, path=""):
    """Each field's path, with its type."""
    if isinstance(value, dict):
        return {field for key, inner in value.items() for field in shape_of(inner, f"{path}.{key}")}
    if isinstance(value, list):
        return {field for inner in value for field in shape_of(inner, f"{path}[]")}
    return {(path, type(value).__name__)}


@pytest.mark.parametrize("limit", [3, 100_000], ids=["reply", "refusal"])
def test_stand_in_sends_nothing_that_the_real_server_does_not(started, limit):
    with {"vllm": FakeVLLM, "sglang": FakeSGLang}[started.name]("A reply.") as fake:
        fake_status, fake_events = events_from(fake.root, started.name, limit)
    status, events = events_from(started.root, started.name, limit)

    assert fake_status == status
    assert shape_of(fake_events[-1]) <= shape_of(events[-1])
    if error := events[-1].get("error"):
        assert window_in(error["message"], len(b"[assistant]")) == {"vllm": 8192, "sglang": 1024}[started.name]
