"""The model server, mounted in a host that does not run its lifespan."""

import asyncio
import json
from contextlib import asynccontextmanager

import anyio
import httpx
import pytest
from starlette.applications import Starlette
from starlette.routing import Mount
from starlette.testclient import TestClient

from gym_adapters.asgi import generate, model_app
from gym_adapters.engines import OpenAIEngine, ScriptedEngine
from gym_adapters.storage.store import PendingWrite
from gym_core import RunChangedError, items
from support.in_process import until
from support.tokens import ToyEngine, ToyTokenizer

pytestmark = pytest.mark.anyio

CONTROL = "/training-token-capture/control/rollouts"
USER = {"role": "user", "content": "Hi"}
ASKED = {"messages": [USER], "max_tokens": 20}


class Client(httpx.AsyncClient):
    async def chat(self, key, *messages, status=200, **fields):
        prefix = f"/ng-rollout/{key}" if key else ""
        response = await self.post(f"{prefix}/v1/chat/completions", json={"messages": messages or [USER], **fields})
        assert response.status_code == status, response.text
        return response.json()["choices"][0]["message"] if response.is_success else response.json()["error"]

    async def trained(self, key):
        rows = (await self.get(f"{CONTROL}/{key}/rows")).json()["rows"]
        return [
            ToyTokenizer().decode([t for t, on in zip(r["token_ids"], r["token_mask"], strict=True) if on])
            for r in rows
        ]

    async def remove(self, how, *keys):
        return (await self.post(f"{CONTROL}/{how}", json={"rollout_ids": keys})).json()


def client_of(app):
    host = httpx.ASGITransport(Starlette(routes=[Mount("/policy", app)]))
    return Client(transport=host, base_url="http://test/policy", headers={"authorization": "Bearer secret"})


@asynccontextmanager
async def serving(engine, **options):
    app = model_app(engine, control_token="secret", **options)
    async with app.router.lifespan_context(app), client_of(app) as client:
        yield client


def test_mounted_app_opens_itself_and_has_no_control_routes_without_a_token(monkeypatch):
    async def main():
        client = client_of(model_app(ToyEngine("one")))
        assert [reply["content"] for reply in await asyncio.gather(client.chat("a"), client.chat("b"))] == [
            "one",
            "one",
        ]
        assert (await client.get(f"{CONTROL}/a/rows")).status_code == 404

    monkeypatch.delenv("GYM_CONTROL_TOKEN", raising=False)
    asyncio.run(main())


@pytest.mark.parametrize(("reuse", "sampled"), [(True, [1, 2, 2, 2, 3, 4, 5]), (False, [1, 2, 3, 4, 5, 6, 7])])
async def test_replies_are_reused_only_by_a_new_attempt_and_only_once_each(reuse, sampled):
    engine, counts = ToyEngine("one"), []
    async with serving(engine, reuse_replies=reuse) as client:
        for key in ("r", "r", "r-a1", "r-a1", "r-a1", None, None):
            await client.chat(key)
            counts.append(len(engine.samplings))
        assert (await client.chat("r", status=409))["code"] == "checkpoint_stale_attempt"
        assert await client.trained("r-a1") == ["one¶"] * 3
    assert counts == sampled
    assert len({sampling.seed for sampling in engine.samplings}) == sampled[-1]


async def test_harness_that_starts_over_and_strays_leaves_its_dead_branch_out(tmp_path):
    for follow_up in ("old", "new"):
        engine = ToyEngine("one", follow_up)
        async with serving(engine, store=tmp_path / "s", reuse_replies=True) as client:
            await client.chat("r", USER, await client.chat("r"), {"role": "user", "content": follow_up})
            assert await client.trained("r") == [f"one¶{follow_up}¶"]
    assert len(engine.samplings) == 1


async def test_later_attempt_that_goes_on_from_the_middle_leaves_the_rest_out():
    async with serving(ToyEngine("one", "two")) as client:
        reply = await client.chat("r")
        for key, follow_up in (("r", "dead"), ("r-a1", "live")):
            await client.chat(key, USER, reply, {"role": "user", "content": follow_up})
        assert await client.trained("r-a1") == ["one¶two¶"]


async def test_restart_keeps_turns_whose_reasoning_the_template_drops_and_owns_up_when_unsure(tmp_path):
    def engine():
        return ToyEngine("<think>hm</think>one", "two", tokenizer=ToyTokenizer(drops_reasoning=True))

    async with serving(engine(), store=tmp_path / "s") as client:
        reply, _ = await client.chat("r"), await client.chat("reset")
    async with serving(engine(), store=tmp_path / "s") as client:
        await client.chat("r", USER, reply, USER)
        assert await client.trained("r") == ["<think>hm</think>one¶", "two¶"]
        await client.chat("reset", {"role": "user", "content": "A summary."})
        assert "before a restart" in (await client.get(f"{CONTROL}/reset/rows")).json()["rows"][1]["untrainable"]


async def test_reply_that_was_saved_but_never_delivered_is_not_trained(monkeypatch):
    wait = PendingWrite.wait

    async def hang_up_once(commit):
        if any(slot.startswith("used/") for _, slot, _ in commit.batch.puts):
            monkeypatch.undo()
            asyncio.current_task().cancel()
        await wait(commit)

    async with serving(ToyEngine("one")) as client:
        monkeypatch.setattr(PendingWrite, "wait", hang_up_once)
        await asyncio.wait([lost := asyncio.create_task(client.chat("r"))])
        await client.chat("r")
        assert (lost.cancelled(), await client.trained("r")) == (True, ["one¶"])


async def as_a_retry(client, key):
    retry = {"x-stainless-retry-count": "1"}
    return (await client.post(f"/ng-rollout/{key}/v1/chat/completions", json=ASKED, headers=retry)).json()["id"]


async def test_a_client_s_own_retry_gets_the_reply_that_it_missed(tmp_path):
    async def ask(key):
        return (await client.post(f"/ng-rollout/{key}/v1/chat/completions", json=ASKED)).json()["id"]

    engine = ToyEngine("one")
    async with serving(engine, store=tmp_path / "s") as client:
        _, missed, missed_at_a_kill = await ask("r"), await ask("r"), await ask("killed")
        assert await as_a_retry(client, "r") == missed
        assert await client.trained("r") == ["one¶"] * 2
        assert await as_a_retry(client, "r-a1") != missed  # Its first try never arrived.
    async with serving(engine, store=tmp_path / "s") as client:
        assert await as_a_retry(client, "killed") == missed_at_a_kill
        assert await client.trained("killed") == ["one¶"]


@pytest.mark.parametrize("were_broken_off", [False, True])
async def test_retries_of_like_requests_each_get_their_own_sample(were_broken_off):
    async def stall(position):
        stalled.release()
        await anyio.sleep_forever()

    def ask():
        return asyncio.create_task(client.post("/ng-rollout/r/v1/chat/completions", json=ASKED))

    engine, stalled = ToyEngine("one"), anyio.Semaphore(0)
    async with serving(engine) as client:
        seen, go_on = (await ask()).json()["id"], engine.before_token
        engine.before_token = stall if were_broken_off else go_on
        first_tries = [ask() for _ in range(3)]
        if were_broken_off:
            for _ in first_tries:
                await stalled.acquire()
            for each in first_tries:
                each.cancel()
        await asyncio.wait(first_tries)
        engine.before_token = go_on
        others = [(await ask()).json()["id"]] if were_broken_off else []  # It goes on from one of their prefixes.
        given = {seen, *others, *[await as_a_retry(client, "r") for _ in first_tries]}
        assert len(given) == len(await client.trained("r")) == 4 + len(others)


async def test_a_retry_gets_the_reply_of_its_own_attempt():
    async with serving(ToyEngine("one"), reuse_replies=True) as client:
        for key in ("r", "r", "r-a1"):
            given = (await client.post(f"/ng-rollout/{key}/v1/chat/completions", json=ASKED)).json()["id"]
        assert (await as_a_retry(client, "r-a1"), await client.trained("r-a1")) == (given, ["one¶"])


async def test_harness_that_outlives_the_server_keeps_all_its_branches(tmp_path):
    async with serving(ToyEngine("ab"), store=tmp_path / "s") as client:
        reply = await client.chat("r")
        await client.chat("r", {"role": "user", "content": "A side question."})
    async with serving(ToyEngine("ab", "two"), store=tmp_path / "s") as client:
        assert await client.trained("r") == ["ab¶", "ab¶"]
        await client.chat("r", USER, reply, USER)
        assert await client.trained("r") == ["ab¶", "ab¶two¶"]


async def test_call_that_is_dropped_or_replaced_is_continued_and_trained_once():
    engine, stalls = ToyEngine("0123456789"), [3, 6]
    stuck = anyio.Semaphore(0)

    async def stall(position):
        if stalls and position == stalls[0]:
            stalls.pop(0)
            stuck.release()
            await anyio.sleep_forever()

    engine.before_token = stall
    async with serving(engine) as client:
        dropped = asyncio.create_task(client.chat("r"))
        await stuck.acquire()
        dropped.cancel()
        await asyncio.wait([dropped])
        replaced = asyncio.create_task(client.chat("r", status=409))
        await stuck.acquire()
        assert (await client.chat("r-a1"))["content"] == "0123456789"
        await replaced
        assert await client.trained("r-a1") == ["0123456789¶"]
    assert [sampling.position for sampling in engine.samplings] == [0, 3, 6]


async def test_fence_outlives_a_restart_until_it_is_deleted(tmp_path):
    async with serving(ToyEngine("one"), store=tmp_path / "s") as client:
        await client.chat("r-a1")
        await client.chat("kept-a1")
        assert "not a valid" in (await client.remove("retire", "r-a1", "../x"))["error"]["detail"]
        assert await client.remove("retire", "r-a1", "unused", "r-a1", "kept") == {
            "removed": ["r-a1"],
            "absent": ["unused", "kept"],
        }
    async with serving(ToyEngine("one"), store=tmp_path / "s") as client:
        for key in ("r", "r-a1", "unused"):
            assert "retired" in (await client.chat(key, status=409))["detail"]
        assert (await client.get(f"{CONTROL}/r-a1/rows")).status_code == 410
        assert await client.trained("kept-a1") == ["one¶"]
        await client.remove("delete", "r-a1")
        assert (await client.get(f"{CONTROL}/r-a1/rows")).status_code == 404
        await client.chat("r")


@pytest.mark.parametrize("change", [{"run_id": "second"}, {"sampling": {"temperature": 0.5}}, {"seed": 1}])
async def test_store_cannot_answer_for_another_run(tmp_path, change):
    async with serving(ToyEngine("one"), store=tmp_path / "s"):
        pass
    with pytest.raises(RunChangedError, match=r"run id|temperature|seed"):
        async with serving(ToyEngine("one"), store=tmp_path / "s", **change):
            pass


async def test_stop_string_ends_the_reply_and_the_row_holds_what_was_sampled():
    async with serving(ToyEngine("Action: go\nObservation: made up")) as client:
        assert (await client.chat("r", stop="\nObs"))["content"] == "Action: go"
        assert await client.trained("r") == ["Action: go\nObs"]


async def test_slow_stream_gets_keepalives_and_then_its_reply_or_its_error(monkeypatch):
    monkeypatch.setattr(generate, "_KEEPALIVE_SECONDS", 0.01)
    engine = ToyEngine("a\u2028")

    async def slowly(position):
        await anyio.sleep(0.03)
        return len(engine.samplings) > 1

    engine.before_token = slowly
    async with serving(engine) as client:
        request = {"messages": [USER], "stream": True}
        good, bad = [(await client.post("/v1/chat/completions", json=request)).text for _ in range(2)]
    assert good.startswith(": keepalive")
    events = [line.removeprefix("data: ") for line in good.splitlines() if line.startswith("data")]
    assert (json.loads(events[0])["choices"][0]["delta"]["content"], events[-1]) == ("a\u2028", "[DONE]")
    assert "event: error" in bad


@pytest.mark.parametrize(
    ("path", "body", "said"),
    [
        ("/v1/responses", "{oops", "not valid JSON"),
        ("/v1/responses", [], "JSON object"),
        ("/v1/responses", {"input": "x", "previous_response_id": "r"}, "whole input"),
        ("/v1/responses", {"input": "x", "temprature": 1}, "Did you mean"),
        ("/v1/responses", {"input": [{"type": "item_reference"}]}, "cannot be sent"),
        ("/v1/responses", {"input": "x" * 99}, "maximum context length"),
        ("/v1/messages", {}, "'messages' is missing"),
        ("/v1/messages", {"messages": [{"role": "user", "content": [5]}]}, "wrong type"),
        ("/v1/chat/completions", {"messages": [USER], "n": 2}, "one choice"),
        ("/v1/chat/completions", {"messages": [USER], "stop": [5]}, "stop"),
        ("/v1/chat/completions", {"messages": [USER], "min_p": 0.1}, "the setting min_p"),
        ("/v1/chat/completions", {"messages": [USER], "logprobs": True}, "logprobs: replies carry no"),
        ("/v1/responses", {"input": "x", "top_logprobs": 2}, "top_logprobs: replies carry no"),
        ("/v1/responses", {"input": "x", "include": ["message.output_text.logprobs"]}, "include: replies carry no"),
        ("/v1/responses", {"input": "x", "context_management": [{"type": "compaction"}]}, "context_management"),
        ("/v1/responses", {"input": "x", "text": {"verbosity": "low"}}, "the setting verbosity"),
        ("/v1/messages", ASKED | {"thinking": {"type": "enabled", "budget_tokens": 10}}, "budget_tokens"),
        ("/v1/messages", ASKED | {"thinking": {"type": "sometimes"}}, "thinking.type"),
        ("/v1/messages", ASKED | {"output_config": {"effort": "low"}}, "reasoning_effort"),
        ("/v1/messages", ASKED | {"output_config": {"task_budget": {"total": 9}}}, "output_config.task_budget"),
        ("/v1/messages", ASKED | {"context_management": {"edits": [{"type": "clear_tool_uses"}]}}, "does not edit"),
        ("/v1/messages", ASKED | {"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "input_schema"),
        ("/v1/messages", ASKED | {"tool_choice": {"type": "required"}}, "tool_choice.type"),
        ("/v1/messages", ASKED | {"temprature": 0}, "temprature"),
        ("/ng-rollout/x-a1-a2/v1/responses", {"input": "x"}, "ends like an attempt"),
        (f"{CONTROL}/retire", {"rollout_ids": "r"}, "1 to 4096"),
        (f"{CONTROL}/delete", {"rollout_ids": [5]}, "not a valid"),
    ],
)
async def test_bad_request_is_a_400_with_its_cause(path, body, said):
    async with serving(ToyEngine("one", context_length=50)) as client:
        response = await client.post(path, content=body if isinstance(body, str) else json.dumps(body))
    assert response.status_code == 400
    assert said in response.json()["error"]["detail"]


@pytest.mark.parametrize("authorization", [b"", b"Bearer wrong", "Bearer sécret".encode()])
async def test_control_routes_check_the_token_before_the_body(authorization):
    async with serving(ToyEngine("one")) as client:
        headers = {"authorization": authorization}
        assert (await client.post(f"{CONTROL}/retire", content="{oops", headers=headers)).status_code == 401
        assert (await client.get(f"{CONTROL}/r/rows", headers=headers)).status_code == 401


async def test_body_over_the_limit_is_refused(monkeypatch):
    monkeypatch.setenv("GYM_MAX_MIB", "1")
    async with serving(ToyEngine("one")) as client:
        await client.chat("r", {"role": "user", "content": "x" * 2**20}, status=413)


async def whole_and_streamed(path, **request):
    async with serving(ToyEngine('<think>Hm.</think>So.<call>{"name":"look","arguments":{"at":1}}')) as client:
        whole, streamed = [await client.post(path, json=request | {"stream": each}) for each in (False, True)]
    data = (line.removeprefix("data: ") for line in streamed.text.splitlines() if line.startswith("data: {"))
    return whole.json(), list(map(json.loads, data))


async def test_a_messages_stream_adds_up_to_the_whole_reply():
    whole, events = await whole_and_streamed("/v1/messages", messages=[USER], max_tokens=99)
    assert [block["type"] for block in whole["content"]] == ["thinking", "text", "tool_use"]
    thought, text, call = (event["delta"] for event in events if event["type"] == "content_block_delta")
    assert (thought["thinking"], text["text"], json.loads(call["partial_json"])) == ("Hm.", "So.", {"at": 1})
    assert events[-2]["delta"]["stop_reason"] == whole["stop_reason"] == "tool_use"
    assert (events[0]["type"], events[-1]["type"]) == ("message_start", "message_stop")


async def test_a_responses_stream_adds_up_to_the_whole_reply():
    whole, events = await whole_and_streamed("/v1/responses", input="Hi")
    text, arguments = (event["delta"] for event in events if "delta" in event)
    assert (text, arguments) == ("So.", whole["output"][-1]["arguments"])
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    done = [event["item"] for event in events if event["type"] == "response.output_item.done"]
    assert (events[-1]["type"], events[-1]["response"]["output"]) == ("response.completed", done)


async def test_a_chat_stream_numbers_its_tool_calls_and_ends_with_the_usage():
    options = {"stream_options": {"include_usage": True}}
    whole, events = await whole_and_streamed("/v1/chat/completions", messages=[USER], **options)
    [call] = events[0]["choices"][0]["delta"]["tool_calls"]
    assert (call["index"], call["function"]) == (0, whole["choices"][0]["message"]["tool_calls"][0]["function"])
    assert (events[-1]["choices"], events[-1]["usage"]) == ([], whole["usage"])


CLAUDE_CODE = {
    "thinking": {"type": "adaptive", "display": "omitted"},
    "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
    "output_config": {"effort": "high"},
}


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/chat/completions", {"messages": [USER], "logprobs": False, "top_logprobs": 0, "verbosity": "medium"}),
        ("/v1/responses", {"input": "x", "top_logprobs": 0, "text": {"verbosity": "medium"}, "truncation": "disabled"}),
        ("/v1/responses", {"input": "x", "include": ["reasoning.encrypted_content"], "store": False}),
        ("/v1/messages", ASKED | CLAUDE_CODE),
        ("/v1/messages", ASKED | {"thinking": {"type": "enabled", "budget_tokens": 19}, "mcp_servers": []}),
        ("/v1/messages", ASKED | {"thinking": {"type": "disabled"}, "cache_control": {"type": "ephemeral"}}),
    ],
)
async def test_settings_that_ask_for_nothing_more_are_taken(path, body):
    async with serving(ToyEngine("one")) as client:
        response = await client.post(path, json=body)
    assert response.is_success, response.text


@pytest.mark.parametrize(
    ("given", "sent"),
    [
        ({"thinking": {"type": "disabled"}}, {"reasoning_effort": "none"}),
        ({"thinking": {"type": "adaptive"}}, {"reasoning_effort": "default"}),
        ({"output_config": {"effort": "low"}}, {"reasoning_effort": "low"}),
        ({"messages": [USER | {"output_config": {"effort": "max"}}]}, {"reasoning_effort": "max"}),
        (
            {"tools": [{"name": "look"}], "tool_choice": {"type": "any", "disable_parallel_tool_use": True}},
            {"tool_choice": "required", "parallel_tool_calls": False},
        ),
    ],
)
async def test_settings_of_the_messages_api_reach_a_chat_server(chat_server, given, sent):
    async with serving(OpenAIEngine(chat_server.url), sampling_defaults={"reasoning_effort": "default"}) as client:
        await client.post("/v1/messages", json=ASKED | given)
    assert {name: chat_server.requests[0].get(name) for name in sent} == sent


@pytest.mark.parametrize(
    ("said", "sends_reasoning", "rows", "warnings"),
    [("<think>hm</think>one", False, 3, 1), ("<think>hm</think>one", True, 1, 0), ("one", False, 1, 0)],
)
async def test_client_that_leaves_reasoning_out_is_told_once(caplog, said, sends_reasoning, rows, warnings):
    history = [USER]
    async with serving(ToyEngine(said)) as client:
        for _ in range(3):
            reply = await client.chat("r", *history)
            history += [reply if sends_reasoning else {"role": "assistant", "content": reply["content"]}, USER]
        assert len(await client.trained("r")) == rows
    assert caplog.text.count("does not send the model's reasoning back") == warnings


def test_tools_in_a_namespace_are_flat_for_the_model_and_grouped_for_the_client():
    asked = []

    def script(request):
        asked.append(request)
        return [items.function_call("files__count", {})]

    inner = {"type": "function", "name": "count", "description": "Counts.", "parameters": {"type": "object"}}
    body = {"tools": [{"type": "namespace", "name": "files", "description": "Of files.", "tools": [inner]}]}
    history = [{"role": "user", "content": "How long is it?"}]
    with TestClient(model_app(ScriptedEngine(script))) as client:
        for session in ("first", "second"):
            sent = body | {"input": history, "client_metadata": {"session_id": session}}
            [call] = client.post("/ng-rollout/a/v1/responses", json=sent).json()["output"]
            assert (call["name"], call["namespace"]) == ("count", "files")
            history = [*history, call, items.function_call_output(call["call_id"], "3")]

    [tool] = asked[1].params["tools"]
    assert (tool["name"], tool["description"]) == ("files__count", "Of files.\nCounts.")
    assert asked[1].messages[1]["tool_calls"][0]["function"]["name"] == "files__count"


async def test_keyed_retries_of_like_requests_get_their_own_steps_in_any_order():
    async def stall(position):
        stalled.release()
        await anyio.sleep_forever()

    def ask(key):
        path = "/ng-rollout/r/v1/chat/completions"
        return asyncio.create_task(client.post(path, json=ASKED, headers={"idempotency-key": key}))

    engine, stalled, first_tries = ToyEngine("one"), anyio.Semaphore(0), []
    go_on, engine.before_token = engine.before_token, stall
    async with serving(engine) as client:
        for key in "ab":
            first_tries.append(ask(key))
            await stalled.acquire()
        for each in first_tries:
            each.cancel()
        await asyncio.wait(first_tries)
        engine.before_token = go_on
        assert len({(await ask(key)).json()["id"] for key in "ba"}) == 2


async def test_an_attempt_is_fenced_on_disk_while_its_successor_still_generates(tmp_path):
    async def hang(request):
        await anyio.sleep_forever()

    def is_saved():
        return b"key_attempt" in (tmp_path / "store-wal").read_bytes()

    async with serving(ScriptedEngine(hang), store=tmp_path / "store") as client, anyio.create_task_group() as tasks:
        tasks.start_soon(client.chat, "r-a2")
        await until(is_saved)
        tasks.cancel_scope.cancel()


@pytest.mark.parametrize("head_start", range(8))
async def test_a_call_that_is_replaced_at_any_moment_leaves_the_engine(head_start):
    async def answer(request):
        if request.messages[-1]["content"] == "Hang.":
            await anyio.sleep_forever()
        return "Hello"

    async with serving(ScriptedEngine(answer)) as client:
        await client.chat("r")
        replaced = asyncio.create_task(client.chat("r", {"role": "user", "content": "Hang."}, status=409))
        for _ in range(head_start):
            await asyncio.sleep(0)
        await client.chat("r-a1")
        with anyio.fail_after(10):
            assert (await replaced)["code"] == "checkpoint_stale_attempt"
