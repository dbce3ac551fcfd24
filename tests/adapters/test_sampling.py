"""Settings that the Responses API has no name for, on their way from the user to the engine."""

import json

import httpx
import pytest

from gym_adapters import Agent, EpisodeServer, Resources, Rollouts
from gym_adapters.asgi import agent_app, model_app
from gym_adapters.engines import ScriptedEngine
from gym_core import InputError, RunChangedError, SetupError, chat
from support.harness import in_turn, run_one
from support.http_server import JsonServer
from support.tokens import ToyEngine, ToyTokenizer

pytestmark = pytest.mark.anyio

NO_THINKING = {"enable_thinking": False}
EXTRA = {"chat_template_kwargs": NO_THINKING, "top_k": 20, "min_p": 0.1, "stop": ["END"], "stop_token_ids": [7]}
BODY = {name: value for name, value in EXTRA.items() if name != "chat_template_kwargs"}
METADATA = {"chat_template_kwargs": json.dumps(NO_THINKING), "extra_body": json.dumps(BODY)}
REPLY = {"output": [{"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "ok"}]}]}


class Plain(Resources):
    def verify(self, response):
        return 1


class Game(Plain):
    def respond(self, message):
        return "Again.", message == "last"


class NemoServer(JsonServer):
    """One of NeMo Gym's agents or model servers."""

    def __init__(self):
        super().__init__()
        self.requests = []

    def handle(self, path, body, headers):
        if path.endswith(("/run", "/v1/responses")) and body:
            self.requests.append(body)
            return 200, body | {"response": REPLY, "reward": 1} if path == "/run" else REPLY
        return (200, {}) if path == "/health" else (404, {})


@pytest.fixture
def nemo():
    with NemoServer() as server:
        yield server


def task(**settings):
    return {"responses_create_params": {"input": "Go.", **settings}}


def in_metadata(request):
    return {name: json.loads(text) for name, text in request["metadata"].items()}


async def params_for(row=None, **options):
    await run_one(Plain, script := in_turn("ok"), row, **options)
    return script.requests[0].params


async def post(app, path, body):
    client = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://test")
    async with app.router.lifespan_context(app), client:
        return await client.post(path, json=body)


@pytest.mark.parametrize("given", [EXTRA, EXTRA | {"stop": "END"}, {"extra_body": EXTRA}, {"metadata": METADATA}])
async def test_every_spelling_gives_one_request_from_a_row_or_a_run(given):
    assert await params_for(task(**given)) == await params_for(sampling=given) == {"extra": EXTRA}


@pytest.mark.parametrize(
    "given",
    [
        {"top_k": None, "extra_body": None, "chat_template_kwargs": {"enable_thinking": None}},
        {"stop": [], "keep_reasoning": False, "extra_body": {"n": None}},
    ],
)
async def test_what_sets_nothing_does_not_reach_the_engine(given):
    assert await params_for(task(**given)) == {}


async def test_other_metadata_stays_so_that_saved_steps_still_match():
    for metadata in ({}, {"who": "me"}, {"extra_body": "{}"}):
        assert await params_for(task(metadata=metadata)) == {"metadata": metadata}


async def test_a_run_replaces_a_rows_settings_key_by_key():
    row = task(top_k=5, min_p=0.2, stop=["a"], keep_reasoning=True, chat_template_kwargs={"a": 1, "b": 1})
    sampling = {"top_k": 9, "min_p": None, "stop": "b", "keep_reasoning": False, "chat_template_kwargs": {"b": 2}}
    extra = {"top_k": 9, "min_p": 0.2, "stop": ["b"], "chat_template_kwargs": {"a": 1, "b": 2}}
    assert await params_for(row, sampling=sampling) == {"extra": extra}


async def test_settings_with_a_responses_name_go_under_that():
    row = task(temperature=0.5, reasoning_effort="low", extra_body={"temperature": 1, "max_tokens": 9, "top_a": 1})
    expected = {"temperature": 0.5, "max_output_tokens": 9, "reasoning": {"effort": "low"}, "extra": {"top_a": 1}}
    assert await params_for(row) == expected


async def test_an_agent_changes_and_removes_settings_for_one_call():
    class Changing(Agent):
        async def run(self, episode):
            await episode.model(episode.input, top_k=None, stop="x", chat_template_kwargs={"a": 1}, extra_body=None)
            return (await episode.model(episode.input, temperature=0)).output_text

    await run_one(Plain, script := in_turn("ok"), task(**EXTRA, extra_body={"top_a": 1}), agent=Changing)

    first, second = (request.params["extra"] for request in script.requests)
    assert first == {"chat_template_kwargs": NO_THINKING | {"a": 1}, "min_p": 0.1, "stop": ["x"], "stop_token_ids": [7]}
    assert second == EXTRA | {"top_a": 1}


@pytest.mark.parametrize(
    ("given", "said"),
    [
        ({"top_k": True}, "top_k must be a whole number"),
        ({"top_k": -2}, "top_k must be a whole number"),
        ({"min_p": 1.5}, "min_p must be a number from 0 to 1"),
        ({"min_p": float("nan")}, "min_p must be a number from 0 to 1"),
        ({"stop": ["a", ""]}, "not empty"),
        ({"stop_token_ids": ["<|im_end|>"]}, "list of token ids"),
        ({"keep_reasoning": "false"}, "true or false"),
        ({"reasoning_effort": 3}, "a word such as"),
        ({"topk": 3}, "Did you mean 'top_k'"),
        ({"extra": {}}, "Did you mean 'extra_body'"),
        ({"enable_thinking": False}, "Did you mean 'chat_template_kwargs'"),
        ({"chat_template_kwargs": [1]}, "must be a JSON object"),
        ({"chat_template_kwargs": {"tools": []}}, "chat_template_kwargs.tools"),
        ({"extra_body": {"a": {1}}}, "must be a JSON object"),
        ({"extra_body": {"stream": True}}, "extra_body.stream: gym-core sets"),
        ({"extra_body": {"seed": 1}}, "--seed"),
        ({"extra_body": {"min-p": 0.1}}, "Did you mean 'min_p'"),
        ({"metadata": {"extra_body": '{"top_k": "3"}'}}, "metadata.extra_body.top_k must be"),
        ({"metadata": {"chat_template_kwargs": "{'a': False}"}}, "metadata.chat_template_kwargs must be a JSON"),
    ],
)
def test_a_wrong_setting_is_refused_by_name(given, said):
    with pytest.raises(InputError, match=said):
        Rollouts(Plain, ScriptedEngine(), journal=None, sampling=given)


async def test_a_changed_setting_is_named_and_another_spelling_is_no_change(tmp_path):
    journal = tmp_path / "journal"
    await run_one(Plain, in_turn("ok"), journal=journal, sampling=EXTRA)
    await run_one(Plain, in_turn("ok"), journal=journal, sampling={"metadata": METADATA})
    with pytest.raises(RunChangedError, match=r"Changed: top_k \(was 20, now 5\); extra_body.top_a \(was unset"):
        await run_one(Plain, in_turn(), journal=journal, sampling=EXTRA | {"top_k": 5, "extra_body": {"top_a": 1}})


async def test_a_result_has_nemo_gyms_form_and_runs_again_as_a_row():
    request = (await run_one(Plain, in_turn("ok"), sampling=EXTRA)).result["responses_create_params"]

    assert request.keys() == {"input", "metadata"}
    assert in_metadata(request) == {"chat_template_kwargs": NO_THINKING, "extra_body": BODY}
    assert await params_for({"responses_create_params": request}) == {"extra": EXTRA}


@pytest.mark.parametrize("given", [EXTRA, {"metadata": METADATA | {"user_id": "changes"}}])
@pytest.mark.parametrize(
    ("path", "prompt"), [("responses", "input"), ("chat/completions", "messages"), ("messages", "messages")]
)
async def test_the_model_server_takes_them_in_every_dialect(path, prompt, given):
    app = model_app(
        ScriptedEngine(script := in_turn("ok")),
        sampling={"top_k": 3},
        sampling_defaults={"min_p": 0.9, "chat_template_kwargs": {"enable_thinking": True, "a": 1}},
    )

    response = await post(app, f"/v1/{path}", {prompt: [{"role": "user", "content": "Go."}], **given})

    assert response.status_code == 200, response.text
    assert script.requests[0].params == {"extra": EXTRA | {"top_k": 3, "chat_template_kwargs": NO_THINKING | {"a": 1}}}


async def test_nemo_gyms_agent_gets_them_in_its_own_form_or_the_run_stops(nemo):
    async def run(**options):
        async with Rollouts(EpisodeServer(nemo.root), journal=None, **options) as rollouts:
            await rollouts.submit(task(**EXTRA))
            await rollouts.take()

    await run()
    with pytest.raises(SetupError, match="keep_reasoning"):
        await run(sampling={"keep_reasoning": True})

    [request] = (body["responses_create_params"] for body in nemo.requests)
    assert request.keys() == {"input", "metadata"}
    assert in_metadata(request) == {"chat_template_kwargs": NO_THINKING, "extra_body": BODY}


async def test_nemo_gyms_model_server_gets_them_in_its_own_form_or_the_call_is_refused(nemo):
    assert (await post(agent_app(nemo.root, Plain), "/run", task(**EXTRA))).is_success
    refused = await post(agent_app(nemo.root, Plain), "/run", task(keep_reasoning=True))

    [request] = nemo.requests
    assert request.keys() == {"input", "metadata"}
    assert in_metadata(request) == {"chat_template_kwargs": NO_THINKING, "extra_body": BODY}
    assert not refused.is_success
    assert "keep_reasoning" in refused.text


@pytest.mark.parametrize(("drops", "captures", "warnings"), [(True, True, 1), (True, False, 0), (False, True, 0)])
async def test_a_run_that_branches_says_so_once(caplog, drops, captures, warnings):
    engine = ToyEngine("<think>Hm.</think>first", "last", tokenizer=ToyTokenizer(drops_reasoning=drops))
    async with Rollouts(Game, engine, journal=None, capture_tokens=captures) as rollouts:
        await rollouts.submit(task(), size=3)
        [group] = await rollouts.take()

    assert len(group.training_rows()) == (6 if drops else 3)
    assert caplog.text.count("--keep-reasoning") == warnings


@pytest.mark.parametrize(
    ("setting", "said"),
    [
        ({"text": {"verbosity": "low"}}, "the setting verbosity"),
        ({"context_management": [{"type": "compaction"}]}, "context_management: no engine"),
        ({"previous_response_id": "resp_1"}, "whole input"),
    ],
)
async def test_a_rows_setting_that_the_engine_lacks_fails_the_rollout(setting, said):
    outcome = await run_one(Plain, ToyEngine("ok"), task(**setting))
    assert said in outcome.failure.message


def test_a_chat_server_gets_a_rows_verbosity():
    assert chat.params_to_chat({"text": {"verbosity": "low"}}) == {"verbosity": "low"}
    assert chat.params_to_chat({"text": {"verbosity": "medium"}}) == {}
