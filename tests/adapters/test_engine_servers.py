"""The vLLM and SGLang engines, against stand-ins. tests/engines has the real servers."""

from collections import Counter
from contextlib import aclosing

import httpx
import pytest

from gym_adapters import Resources, Rollouts, tool
from gym_adapters.asgi import model_app
from gym_adapters.engines import VLLMEngine
from gym_adapters.engines.choose import choose_engine
from gym_adapters.engines.tokenizer_format import TokenizerFormat
from gym_core import Conversation, EngineError, InputError, ModelRequest, SetupError, UnavailableError
from support.harness import row, run_one
from support.tokens import (
    FakeSGLang,
    FakeVLLM,
    IncrementalSGLang,
    ToyEngine,
    ToyTokenizer,
    assert_true_to_the_engine,
    trained_text,
)

pytestmark = pytest.mark.anyio

REPLIES = ("ab, first", "second")


class TwoTurns(Resources):
    def respond(self, message):
        return "Go on.", message != REPLIES[0]

    def verify(self, response):
        return 1


def auto(*servers, needs_ids=True):
    return choose_engine(
        "auto", None, [server.url for server in servers], api_key=None, tokenizer=None, needs_ids=needs_ids
    )


@pytest.fixture(params=[FakeVLLM, FakeSGLang, IncrementalSGLang])
def server(request, monkeypatch):
    monkeypatch.setattr(TokenizerFormat, "load", lambda name, *_: TokenizerFormat({"toy": ToyTokenizer()}[name]))
    with request.param(*REPLIES) as running:
        yield running


async def test_calls_that_cannot_be_read_go_by_the_chat_route_and_are_not_captured(server, monkeypatch):
    tokenizer = ToyTokenizer()
    tokenizer.response_template = None
    monkeypatch.setattr(TokenizerFormat, "load", lambda *_: TokenizerFormat(tokenizer))
    settings = {"tools": [{"type": "function", "name": "look"}]}
    assert (await run_one(TwoTurns, auto(server), sampling=settings)).response.output_text == "By chat."
    with pytest.raises(SetupError, match="cannot be read"):
        await run_one(TwoTurns, auto(server), sampling=settings, capture_tokens=True)

    app = model_app(auto(server), control_token="secret")
    client = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://model")
    async with app.router.lifespan_context(app), client:
        refusal = await client.post("/ng-rollout/a/v1/responses", json={"input": "Go.", **settings})
    assert (refusal.is_success, "cannot be read" in refusal.text, len(server.chat_requests)) == (False, True, 1)


async def test_capture_of_calls_that_cannot_be_read_is_refused_before_any_rollout(server, monkeypatch):
    class WithTool(TwoTurns):
        @tool
        def look(self) -> str:
            """Look around."""
            return "Nothing."

    tokenizer = ToyTokenizer()
    tokenizer.response_template = None
    monkeypatch.setattr(TokenizerFormat, "load", lambda *_: TokenizerFormat(tokenizer))
    with pytest.raises(SetupError, match=r"cannot be read.*--chat-template"):
        async with Rollouts(WithTool, auto(server), journal=None, capture_tokens=True):
            pass

    async with Rollouts(TwoTurns, auto(server), journal=None, capture_tokens=True) as rollouts:
        request = {"input": "Go.", "tools": [{"type": "function", "name": "look"}]}
        with pytest.raises(SetupError, match="cannot be read"):
            await rollouts.submit({"responses_create_params": request})
        assert not rollouts.submitted()


async def test_auto_finds_the_engine_and_versions_come_from_the_server(server):
    server.faults = [("update", 4)]
    [only] = (await run_one(TwoTurns, auto(server), capture_tokens=True)).training_rows()
    assert_true_to_the_engine(only)
    assert trained_text(only) == "ab, first¶second¶"
    assert [(end - start, version) for start, end, version in only.weight_version_spans] == [(4, 3), (6, 4), (7, 4)]
    assert only.logprob_scale == {"vllm": "raw", "sglang": "tempered"}[server.name]


@pytest.mark.parametrize("fault", ["abort", "drop"])
async def test_broken_stream_is_continued_and_the_caller_sees_one_reply(server, fault):
    server.faults = [(fault, 5)]
    outcome = await run_one(TwoTurns, auto(server), max_attempts=1, sampling={"max_output_tokens": 50})
    [only] = outcome.training_rows()
    assert_true_to_the_engine(only)
    assert trained_text(only) == "ab, first¶second¶"
    first, second, _ = server.requests
    assert (second["prompt"], second["limit"]) == ([*first["prompt"], *b"ab, f"], 45)


async def test_missing_ids_make_that_call_untrainable_and_the_next_a_new_branch(server):
    server.faults = [("swallow", 2)]
    good, bad = (await run_one(TwoTurns, auto(server))).training_rows()
    assert trained_text(good) == "second¶"
    assert "did not send an id for each token" in bad.untrainable


@pytest.mark.parametrize("fault", ["lose", "repeat"])
async def test_an_event_that_is_lost_or_repeated_on_the_way_leaves_no_trace(server, fault):
    server.faults = [(fault, 2)]
    outcome = await run_one(TwoTurns, auto(server), max_attempts=1)
    [only] = outcome.training_rows()
    assert_true_to_the_engine(only)
    assert trained_text(only).endswith("first¶second¶")


async def test_limit_beyond_the_context_still_gives_what_fits(server):
    server.context_length = 25
    outcome = await run_one(TwoTurns, auto(server), sampling={"max_output_tokens": 1000})
    assert (outcome.response.output_text, outcome.response.truncated) == (
        {"vllm": "ab, ", "sglang": "ab"}[server.name],
        "context_length",
    )


async def test_image_passes_through_and_the_row_says_that_it_is_not_exact(server):
    content = [{"type": "input_image", "image_url": "data:image/png;base64,AAAA"}]
    outcome = await run_one(TwoTurns, auto(server), row([{"role": "user", "content": content}]))
    assert server.chat_requests[0]["messages"][0]["content"][0]["type"] == "image_url"
    assert "images" in outcome.training_rows()[0].untrainable


async def test_rollouts_spread_and_stay_on_their_server_until_it_dies(server):
    with type(server)(*REPLIES) as other:
        async with Rollouts(TwoTurns, auto(server, other), journal=None, max_attempts=1) as rollouts:

            async def run_ten():
                for number in range(10):
                    await rollouts.submit(row(f"task {number}"))
                assert [group.outcomes[0].reward for group in await rollouts.take(10)] == [1] * 10

            await run_ten()
            for each in (server, other):
                calls_by_task = Counter(bytes(request["prompt"][:12]) for request in each.requests)
                assert set(calls_by_task.values()) == {2}
            other.stop()
            await run_ten()
            other.start()


@pytest.fixture
def no_tokenizer(server, monkeypatch):
    def missing(name, *_):
        raise SetupError("No tokenizer.")

    monkeypatch.setattr(TokenizerFormat, "load", missing)


async def test_auto_without_a_tokenizer_refuses_what_the_server_would_ignore(server, no_tokenizer):
    with pytest.raises(EngineError, match="would ignore the setting top_a"):
        await ask(auto(server, needs_ids=False), top_a=0.1)
    with pytest.raises(EngineError, match="would ignore the setting return_routed_experts"):
        await ask(auto(server, needs_ids=False), return_routed_experts=True)
    with pytest.raises(SetupError, match="keep_reasoning"):
        await ask(auto(server, needs_ids=False), keep_reasoning=True)
    await ask(auto(server, needs_ids=False), top_k=5)
    assert [body["top_k"] for body in server.chat_requests] == [5]


async def test_auto_without_a_tokenizer_takes_an_abort_for_a_cut(server, no_tokenizer):
    server.faults = [("abort", 0)]
    async with aclosing(auto(server, needs_ids=False)) as engine:
        await engine.open()
        with pytest.raises(UnavailableError):
            await engine.generate(ModelRequest(Conversation("Go.")))
        for _ in range(2):
            await engine.generate(ModelRequest(Conversation("Go.")))
    aborted, second, third = (body["cache_salt"] for body in server.chat_requests)
    assert aborted != second == third


async def test_auto_without_a_tokenizer_uses_chat_unless_ids_are_needed(server, no_tokenizer, caplog):
    assert (await run_one(TwoTurns, auto(server, needs_ids=False))).response.output_text == "By chat."
    assert "No tokenizer." in caplog.text
    with pytest.raises(SetupError, match="No tokenizer"):
        await run_one(TwoTurns, auto(server))


async def test_request_with_no_limit_does_not_get_the_servers_small_default(server):
    server.replies = ("x" * 150,)
    assert (await run_one(TwoTurns, auto(server))).response.output_text == "x" * 150


async def ask(engine, prompt="Go.", **extra):
    """The reply to one call with these further settings, and its draft."""
    request = ModelRequest(Conversation(prompt), {"extra": extra})
    async with aclosing(engine):
        await engine.open()
        return await engine.generate(request), request.draft


def settings_in(request):
    return request["body"].get("sampling_params", request["body"])


def salts(server):
    return [request["body"]["cache_salt"] for request in server.requests]


@pytest.mark.parametrize("listed", [None, 8192])
async def test_true_window_is_learnt_from_one_refusal(server, listed):
    server.listed = {"max_model_len": listed}
    [only] = (await run_one(TwoTurns, auto(server))).training_rows()
    assert trained_text(only) == "ab, first¶second¶"
    assert len(server.requests) == 3


async def test_refusal_that_names_no_window_is_met_with_lower_limits(server):
    server.listed = {"max_model_len": None}
    full = 400, {"error": {"code": "context_length_exceeded"}}
    server.refusal = lambda prompt, limit: full if len(prompt) + limit > 200 else None
    assert (await run_one(TwoTurns, auto(server))).response.output_text == "second"


async def test_prompt_beyond_an_unlisted_window_is_a_full_context(server):
    server.listed = {"max_model_len": None}
    reply, _ = await ask(auto(server), "x" * 300)
    assert (reply.incomplete, reply.output_tokens, len(server.requests)) == ("context_length", 0, 1)


async def test_auto_finds_sglang_behind_its_router(server):
    server.listed, server.info_route = {"owned_by": "local", "max_model_len": None}, "/get_model_info"
    if server.name == "vllm":
        server.info_route = None
    outcome = await run_one(TwoTurns, auto(server))
    assert outcome.response.output_text == {"vllm": "By chat.", "sglang": "second"}[server.name]


async def test_any_number_of_aborts_and_pauses_costs_no_attempt(server):
    server.faults = [("abort", 0), ("paused", 0), *[("abort", 1), ("abort", 0)] * 7]
    [only] = (await run_one(TwoTurns, auto(server), max_attempts=1)).training_rows()
    assert_true_to_the_engine(only)
    assert trained_text(only) == "ab, first¶second¶"
    assert len(set(salts(server))) == 17


async def test_abort_on_the_chat_route_is_waited_out(server):
    server.faults = [("abort", 0)]
    with pytest.raises(UnavailableError):
        await ask(auto(server), skip_special_tokens=False)


async def test_prompt_that_sglang_shortens_is_a_full_context(monkeypatch):
    class Shortening(FakeSGLang):
        def event(self, *arguments):
            event = super().event(*arguments)
            event["meta_info"]["prompt_tokens"] = 10
            return event

    monkeypatch.setattr(TokenizerFormat, "load", lambda *_: TokenizerFormat(ToyTokenizer()))
    with Shortening(*REPLIES) as server:
        reply, _ = await ask(auto(server))
    assert (reply.incomplete, reply.output_tokens) == ("context_length", 0)


async def test_cache_is_shared_until_a_pause(server):
    async with Rollouts(TwoTurns, auto(server), journal=None) as rollouts:
        for _ in range(2):
            await rollouts.submit(row(), size=2)
            await rollouts.take()
            await rollouts.pause()
            await rollouts.resume()
    assert list(Counter(salts(server)).values()) == [4, 4]


async def test_cache_is_left_when_the_server_names_a_new_version(server):
    server.names_version = True
    async with aclosing(auto(server)) as engine:
        await engine.open()
        for server.version in ("3", "3", "4"):
            await engine.generate(ModelRequest(Conversation("Go.")))
            await engine.generate(ModelRequest(Conversation("Go."), {"extra": {"skip_special_tokens": False}}))
    assert list(Counter(salts(server)).values()) == [2, 1]
    assert [body["cache_salt"] for body in server.chat_requests] == salts(server)


async def test_update_in_mid_reply_cuts_it_so_that_no_token_rests_on_the_old_cache(server):
    server.names_version, server.faults = True, [("update", 4)]
    [only] = (await run_one(TwoTurns, auto(server))).training_rows()
    assert_true_to_the_engine(only)
    assert trained_text(only) == "ab, first¶second¶"
    first, again, _ = server.requests
    kept = len(again["prompt"]) - len(first["prompt"])
    versions = [version for start, end, version in only.weight_version_spans for _ in range(start, end)]
    assert kept <= 4
    assert versions == [3] * kept + [4] * (17 - kept)
    assert salts(server)[0] != salts(server)[1] == salts(server)[2]


async def test_failed_lookup_of_the_version_is_no_cut(server):
    server.names_version, handle = True, server.handle

    def failing_once_it_generates(path, body, headers):
        return (500, {}) if path == server.info_route and server.requests else handle(path, body, headers)

    server.handle, event = failing_once_it_generates, server.event
    server.event = lambda sampled, new, finish, spans: event(sampled, new, finish, [])  # So that it must be asked.
    [only] = (await run_one(TwoTurns, auto(server))).training_rows()
    assert trained_text(only) == "ab, first¶second¶"
    assert list(Counter(salts(server)).values()) == [2]


async def test_stop_tokens_are_sent_and_hold_even_if_the_server_runs_on(server):
    _, draft = await ask(auto(server), stop_token_ids=[ord(",")], keep_reasoning=True)
    assert (bytes(draft.generated.tolist()), draft.finish) == (b"ab,", "stop")
    assert ord(",") in settings_in(server.requests[0])["stop_token_ids"]
    assert "keep_reasoning" not in str(server.requests)


async def test_further_settings_go_with_the_ids(server):
    server.faults = [("abort", 2)]
    _, draft = await ask(auto(server), top_k=5, min_p=0.1, min_tokens=6, logit_bias={"7": 1})
    sent = settings_in(server.requests[-1])
    assert (sent["top_k"], sent["min_p"], sent["logit_bias"]) == (5, 0.1, {"7": 1})
    assert sent[{"vllm": "min_tokens", "sglang": "min_new_tokens"}[server.name]] == 4
    assert not draft.untrainable


@pytest.mark.parametrize("extra", [{"top_kk": 5}, {"stop_token_ids": "7"}, {"min_tokens": "7"}])
async def test_unusable_setting_is_refused(server, extra):
    with pytest.raises(EngineError, match=next(iter(extra))):
        await ask(auto(server), **extra)
    assert not server.requests + server.chat_requests


async def test_own_engine_gets_the_settings_that_it_names():
    engine = ToyEngine("Yes.")
    with pytest.raises(EngineError, match="top_k"):
        await ask(engine, top_k=5)
    engine.extra_settings = ("top_k", "min_p")
    await ask(engine, top_k=5, min_p=0.1)
    assert [(each.top_k, each.min_p) for each in engine.samplings] == [(5, 0.1)]


@pytest.mark.parametrize(
    ("extra", "is_rare"),
    [({}, False), ({"presence_penalty": 1}, True), ({"presence_penalty": 1, "stop": ["z"]}, False)],
)
async def test_events_are_rare_only_where_no_prefix_is_of_use(server, extra, is_rare):
    await ask(auto(server), **extra)
    assert ("stream_interval" in settings_in(server.requests[0])) == is_rare


async def test_a_logprob_scale_that_does_not_exist_is_refused_at_once():
    with pytest.raises(InputError, match="raw, tempered, truncated"):
        VLLMEngine("http://127.0.0.1:1/v1", logprob_scale="Raw")
