"""Hosted APIs, as mocks that are worded after their documentation and their users' reports."""

import json
from contextlib import asynccontextmanager

import httpx
import pytest

from gym_adapters import Resources, tool
from gym_adapters.asgi import model_app, resources_app
from gym_adapters.engines import OpenAIEngine
from gym_core import Conversation, EngineError, ModelRequest, SetupError
from gym_core.keys import key_headers
from support.chat_server import completion
from support.harness import row, run_one, tool_outputs

pytestmark = pytest.mark.anyio

URL = "data:image/png;base64,AAAA"
IMAGE = {"type": "input_image", "image_url": URL}
SENT_IMAGE = {"type": "image_url", "image_url": {"url": URL, "detail": "auto"}}
SIGNED = {"extra_content": {"google": {"thought_signature": "c2ln"}}}
DETAILS = {"reasoning_details": [{"type": "reasoning.encrypted", "data": "c2ln"}]}


class Look(Resources):
    checkpoint_mode = "stateless"

    @tool
    def look(self):
        return self.task.get("seen", "A hill.")

    def verify(self, response):
        return float(response.output_text == "Done.")


def look(call_id="c1", **fields):
    return {"id": call_id, "type": "function", "function": {"name": "look", "arguments": "{}"}, **fields}


def turn(*calls, **fields):
    return {"role": "assistant", "content": "", "tool_calls": list(calls or [look()]), **fields}


def then_done(first):
    return lambda body: completion("Done.") if body["messages"][1:] else completion(first, "tool_calls")


def error(message, status=400, **fields):
    return status, {"error": {"message": message, **fields}}


@asynccontextmanager
async def asking(url, model=None, **options):
    engine = OpenAIEngine(url, model, **options)
    try:
        await engine.open()
        yield lambda conversation="Go.", **params: engine.generate(ModelRequest(Conversation(conversation), params))
    finally:
        await engine.aclose()


TURNS = {
    "gemini": turn(look(**SIGNED), look("c2")),
    "openrouter": turn(reasoning="Hm.", **DETAILS),
    "deepseek": turn(reasoning_content=""),
    "both_names": turn(reasoning_content="Hm.", reasoning="Hm."),
    "litellm": turn(content="Wait.", reasoning_content="Hm.", thinking_blocks=[{"signature": "c2ln"}]),
    "mistral": turn(content=[{"type": "thinking", "thinking": []}, {"type": "text", "text": "Wait."}]),
}


@pytest.mark.parametrize("said", TURNS.values(), ids=TURNS)
async def test_turn_goes_back_as_it_came_also_from_the_journal(chat_server, tmp_path, said):
    first = completion(said | {"annotations": [{}], "generation_token_ids": [1], "refusal": None}, "tool_calls")
    chat_server.reply = lambda body: error("No credit.", 402) if body["messages"][1:] else first
    with pytest.raises(SetupError):
        await run_one(Look, OpenAIEngine(chat_server.url), journal=tmp_path / "journal")

    chat_server.reply = lambda body: completion("Done.")
    assert (await run_one(Look, OpenAIEngine(chat_server.url), journal=tmp_path / "journal")).reward == 1

    assert [body["messages"][1] for body in chat_server.requests[1:]] == [said, said]


def test_signatures_change_no_digest_and_survive_the_chat_form():
    signed = Conversation([turn(look(**SIGNED), reasoning="Hm.", **DETAILS)])
    assert signed.digest == Conversation([turn(reasoning_content="Hm.")]).digest
    assert Conversation(signed.to_chat()).to_chat() == [
        turn(look(**SIGNED), reasoning="Hm.", reasoning_content="Hm.", **DETAILS)
    ]


def as_it_came(reply):
    return [reply["choices"][0]["message"], {"role": "tool", "tool_call_id": "c1", "content": "x"}]


def rebuilt(reply):
    return [turn(reasoning_content="Hm."), as_it_came(reply)[1]]


def as_items(reply):
    return [*reply["output"], {"type": "function_call_output", "call_id": "c1", "output": "x"}]


def as_blocks(reply):
    result = {"type": "tool_result", "tool_use_id": "c1", "content": "x"}
    return [{"role": "assistant", "content": reply["content"]}, {"role": "user", "content": [result]}]


@pytest.mark.parametrize("prefix", ["", "/ng-rollout/a"])
@pytest.mark.parametrize(
    ("route", "field", "history"),
    [
        ("chat/completions", "messages", as_it_came),
        ("chat/completions", "messages", rebuilt),
        ("responses", "input", as_items),
        ("messages", "messages", as_blocks),
    ],
)
async def test_signatures_pass_through_the_model_server(chat_server, prefix, route, field, history):
    said = turn(look(**SIGNED), reasoning="Hm.", **DETAILS)
    chat_server.reply = then_done(said)
    app, user = model_app(OpenAIEngine(chat_server.url)), {"role": "user", "content": "Go."}
    client = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url=f"http://test{prefix}/v1")
    async with app.router.lifespan_context(app), client:
        reply = (await client.post(route, json={field: [user]})).json()
        (await client.post(route, json={field: [user, *history(reply)]})).raise_for_status()
    assert chat_server.requests[1]["messages"][1] == said


def forbidden(*place):
    faults = [{"type": "extra_forbidden", "loc": ["body", *place], "input": "seed reasoning max_tokens"}]
    return 422, {"object": "error", "message": {"detail": faults}}


def wrapped(refusal):
    return error("Provider returned error", metadata={"raw": json.dumps(refusal[1])})


NO_MAX_TOKENS = error("Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead.")


@pytest.mark.parametrize(
    ("name", "refusal"),
    [
        ("seed", (400, [{"error": {"message": 'Invalid JSON payload received. Unknown name "seed".'}}])),
        ("seed", forbidden("seed")),
        ("max_tokens", NO_MAX_TOKENS),
        ("max_tokens", wrapped(NO_MAX_TOKENS)),
        ("reasoning_content", forbidden("messages", 1, "assistant", "reasoning_content")),
        ("reasoning_content", error("'messages.1' : property 'reasoning_content' is unsupported")),
        ("extra_content", error("Extra inputs are not permitted, field: 'messages[1].tool_calls[0].extra_content'")),
    ],
)
async def test_what_we_added_is_refused_only_once(chat_server, name, refusal):
    chat_server.reply = lambda body: refusal if f'"{name}"' in json.dumps(body) else completion("Done.")
    history = Conversation("Go.") + turn(look(**SIGNED), reasoning_content="Hm.") + "More."
    async with asking(chat_server.url) as ask:
        await ask(history, max_output_tokens=9)
        await ask(history, max_output_tokens=9)
    _, second, third = chat_server.requests
    assert second == third
    assert second.get("max_tokens", second.get("max_completion_tokens")) == 9
    for other in {"seed", "reasoning_content", "extra_content"} - {name}:
        assert other in json.dumps(second)


@pytest.mark.parametrize(
    ("name", "params"), [("temperature", {"temperature": 0.5}), ("seed", {"extra": {"seed": 1}})], ids=str
)
async def test_users_setting_is_refused_and_never_dropped(chat_server, name, params):
    chat_server.reply = lambda body: error(f"Unsupported value: '{name}'.") if name in body else completion("Done.")
    async with asking(chat_server.url) as ask:
        with pytest.raises(EngineError, match=f"refuses {name} as given") as raised:
            await ask(**params)
    assert (raised.value.retryable, len(chat_server.requests)) == (False, 1)


async def test_guess_that_did_not_help_is_forgotten(chat_server):
    chat_server.reply = lambda body: error("Bad: a seed") if "top_p" in body else completion("Done.")
    async with asking(chat_server.url) as ask:
        with pytest.raises(EngineError):
            await ask(top_p=0.5)
        await ask()
    assert ["seed" in body for body in chat_server.requests] == [True, False, True]


async def test_extra_fields_go_as_they_are_except_our_own(chat_server):
    extra = {"top_k": 3, "stop_token_ids": [7], "seed": 5, "chat_template_kwargs": {"enable_thinking": False}}
    async with asking(chat_server.url) as ask:
        await ask(extra=extra | {"keep_reasoning": False})
        with pytest.raises(SetupError, match="Leave keep_reasoning out"):
            await ask(extra={"keep_reasoning": True})
    [body] = chat_server.requests
    assert {name: body[name] for name in body.keys() - {"model", "messages"}} == extra


@pytest.mark.parametrize(
    "refusal",
    [
        error("Refused.", 403, metadata={"reasons": ["violence"], "flagged_input": "Go."}),
        error("Request blocked: prompt injection patterns detected", 403),
        (403, {"code": "permission-denied", "error": "Content violates usage guidelines."}),
        error("The response was filtered.", code="content_filter"),
        error("Refused.", 200, code=403, metadata={"error_type": "content_policy_violation"}),
    ],
)
async def test_moderation_fails_one_rollout_at_once(chat_server, refusal):
    chat_server.reply = lambda body: refusal
    failure = (await run_one(Look, OpenAIEngine(chat_server.url))).failure
    assert (failure.kind, len(chat_server.requests)) == ("model_rejected", 1)
    assert "moderation" in failure.message


THOUGHT_ONLY = {"prompt_tokens": 7, "completion_tokens": 0, "total_tokens": 16}


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        (error("Could not finish the message because max_tokens was reached."), ("max_output_tokens", 9)),
        ((200, completion({}, "length")[1] | {"usage": THOUGHT_ONLY}), ("max_output_tokens", 9)),
        ((200, {"choices": [{"finish_reason": "content_filter: PROHIBITED_CONTENT"}]}), ("content_filter", 0)),
        (wrapped(error("prompt is too long: 9 tokens > 8 maximum")), ("context_length", 0)),
        (error("Invalid request: Your request exceeded model token limit: 8"), ("context_length", 0)),
    ],
)
async def test_reply_that_was_cut_short_before_any_text(chat_server, answer, expected):
    chat_server.reply = lambda body: answer
    async with asking(chat_server.url) as ask:
        reply = await ask(max_output_tokens=9)
    assert (reply.incomplete, reply.output_tokens) == expected


@pytest.mark.parametrize("route", ["", "/chat/completions"])
async def test_azure_deployment_url_names_the_model_and_gets_its_header(chat_server, route):
    seen = []
    chat_server.handle = lambda path, body, headers: seen.append((path, headers.get("api-key"))) or completion("Hi.")
    async with asking(f"{chat_server.root}/openai/deployments/mine{route}?api-version=1", api_key="secret") as ask:
        assert (await ask()).model == "mine"
    assert seen == [("/openai/deployments/mine/chat/completions?api-version=1", "secret")]


@pytest.mark.parametrize(
    ("url", "key", "more"),
    [
        ("https://a.test/v1", "k", set()),
        ("https://a.test/openai/v1", "k", {"api-key"}),
        ("https://a.test/models?api-version=1", "k", {"api-key"}),
        ("https://a.test/openai/v1", "eyJa.b.c", set()),
        ("https://api.anthropic.com/v1", "k", {"x-api-key", "anthropic-version"}),
    ],
)
def test_headers_of_a_key(url, key, more):
    assert key_headers(url, key).keys() == {"authorization", *more}


@pytest.mark.parametrize(
    ("listing", "model"),
    [
        ((200, {"data": [{"id": "gpt-4o", "capabilities": {"chat_completion": True}}]}), "mine"),
        ((200, {"data": [{"id": "qwen/qwen3"}]}), "qwen/qwen3:nitro"),
        ((200, {"data": [{"id": "claude-haiku-4-5-20251001"}]}), "claude-haiku-4-5"),
        (error("Missing scopes: api.model.read", 403), "gpt-4o"),
    ],
)
async def test_model_that_the_list_does_not_show(chat_server, listing, model):
    chat_server.handle = lambda path, body, headers: listing if path.endswith("/models") else completion("Hi.")
    async with asking(chat_server.url, model) as ask:
        assert (await ask()).model == model


@pytest.mark.parametrize(
    "image",
    [
        IMAGE,
        SENT_IMAGE,
        {"type": "image", "mimeType": "image/png", "data": "AAAA"},
        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}},
    ],
)
async def test_images_follow_all_of_a_turns_tool_results(chat_server, image):
    chat_server.reply = then_done(turn(look(), look("c2")))
    outcome = await run_one(Look, OpenAIEngine(chat_server.url), row(seen=["A hill.", image]))

    *tools, user = chat_server.requests[1]["messages"][2:]
    assert [(each["role"], each["content"][:7]) for each in tools] == [("tool", "A hill.")] * 2
    assert (user["role"], user["content"][1::2]) == ("user", [SENT_IMAGE] * 2)
    assert tool_outputs(outcome)[0] == [{"type": "input_text", "text": "A hill."}, IMAGE | {"detail": "auto"}]


async def test_image_stays_in_the_tool_message_where_no_user_may_follow(chat_server):
    refusal, usual = error("Unexpected role 'user' after role 'tool'"), then_done(turn())
    chat_server.reply = lambda body: refusal if body["messages"][3:] else usual(body)
    assert (await run_one(Look, OpenAIEngine(chat_server.url), row(seen=IMAGE))).reward == 1
    assert chat_server.requests[-1]["messages"][-1]["content"] == [SENT_IMAGE]


@pytest.mark.parametrize(
    "seen",
    [json.dumps([IMAGE]), json.dumps({"_gym_parts": [IMAGE]}), {"_gym_parts": [IMAGE]}, [IMAGE | {"title": "Hill"}]],
)
async def test_text_and_data_that_mention_an_image_stay_text(chat_server, seen):
    chat_server.reply = then_done(turn())
    await run_one(Look, OpenAIEngine(chat_server.url), row(seen=seen))
    sent = chat_server.requests[1]["messages"][-1]["content"]
    assert (sent if isinstance(seen, str) else json.loads(sent)) == seen


async def test_served_tool_gives_other_clients_plain_parts():
    app = resources_app(Look)
    client = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://test")
    async with app.router.lifespan_context(app), client:
        await client.post("/seed_session", json=row(seen=[IMAGE]))
        assert (await client.post("/look", json={})).json() == [IMAGE | {"detail": "auto"}]
