"""Token ids on messages, from NeMo RL's workers and from an engine that takes ids."""

import json

import anyio
import httpx
import pytest

from gym_adapters import Resources
from gym_adapters.asgi import agent_app, environment_app, model_app, resources_app
from gym_adapters.engines import OpenAIEngine
from gym_adapters.engines.base import NoEngine
from gym_core import SetupError
from gym_core.dialects.expert_envelope import experts_in
from support.cluster import counter_row
from support.command import TOKEN
from support.harness import row
from support.ids_worker import IdsWorker, WithExperts
from support.in_process import client_of, listening
from support.served import Counter
from support.tokens import AB, END, ToyEngine, experts_at, logprob_at

pytestmark = pytest.mark.anyio

LEDGER = "/training-token-capture/control/rollouts"
FIELDS = {"prompt_token_ids", "generation_token_ids", "generation_log_probs"}
USER = {"role": "user", "content": "Hi"}


@pytest.fixture
def worker():
    with IdsWorker() as server:
        yield server


def policy(engine, **options):
    return model_app(engine, return_token_ids=True, control_token=TOKEN, **options)


def chained(replies):
    """The tokens as NeMo RL joins them, which needs each prompt to begin with all that came before."""
    seen = []
    for reply in replies:
        prompt, generated = reply["prompt_token_ids"], reply["generation_token_ids"]
        assert prompt[: len(seen)] == seen
        assert reply["generation_log_probs"] == [logprob_at(len(prompt) + at) for at in range(len(generated))]
        seen = prompt + generated
    return seen


async def ask(client, prefix, api, history):
    """The items or the message of the reply."""
    field = "input" if api == "responses" else "messages"
    response = await client.post(f"{prefix}/v1/{api}", json={field: history})
    assert response.status_code == 200, response.text
    return response.json()["output"] if api == "responses" else [response.json()["choices"][0]["message"]]


@pytest.mark.parametrize("prefix", ["", "/ng-rollout/a"])
@pytest.mark.parametrize("api", ["responses", "chat/completions"])
@pytest.mark.parametrize("takes_ids", [False, True])
async def test_each_prompt_goes_on_from_the_very_tokens_of_the_last_reply(worker, prefix, api, takes_ids):
    engine = ToyEngine("<think>so</think>able") if takes_ids else OpenAIEngine(worker.url, "m")
    history, replies = [USER], []
    async with client_of(policy(engine)) as client:
        for _ in range(3):
            *earlier, last = await ask(client, prefix, api, history)
            assert not any(FIELDS & item.keys() for item in earlier)
            history += [*earlier, last, USER]
            replies.append(last)
        rows = await client.get(f"{LEDGER}/a/rows")
    assert AB not in chained(replies)
    if prefix:
        assert [row["token_ids"] for row in rows.json()["rows"]] == [chained(replies)]


@pytest.mark.parametrize("prefix", ["", "/ng-rollout/a"])
async def test_a_reply_that_only_ends_its_turn_stays_in_the_chain(prefix):
    async with client_of(policy(ToyEngine("", "next"))) as client:
        [blank] = await ask(client, prefix, "responses", [USER])
        [after] = await ask(client, prefix, "responses", [USER, blank, USER])
        rows = await client.get(f"{LEDGER}/a/rows")
    assert blank["generation_token_ids"] == [END] and chained([blank, after])
    if prefix:
        assert [len(row["calls"]) for row in rows.json()["rows"]] == [2]


async def test_a_saved_reply_has_its_ids_after_a_restart(worker, tmp_path):
    replies = []
    for _ in range(2):
        app = policy(OpenAIEngine(worker.url, "m"), store=tmp_path / "store", reuse_replies=True)
        async with client_of(app) as client:
            replies += await ask(client, "/ng-rollout/a", "responses", [USER])
    assert len(worker.requests) == 1 and replies[0] == replies[1] and chained(replies[1:]) == worker.sequences[0]


async def test_a_prefix_that_another_engine_saved_is_not_joined_to_a_worker_s_reply(worker, tmp_path):
    engine, options = ToyEngine("one two"), {"store": tmp_path / "store", "allow_changes": True}

    async def hang_up(position):
        if position == 3:
            caller.cancel()
            await anyio.sleep_forever()

    engine.before_token = hang_up
    async with client_of(policy(engine, **options)) as client:
        with anyio.CancelScope() as caller:
            await ask(client, "/ng-rollout/a", "responses", [USER])
    async with client_of(policy(OpenAIEngine(worker.url, "m"), **options)) as client:
        assert chained(await ask(client, "/ng-rollout/a", "responses", [USER])) == worker.sequences[0]


async def test_a_turn_that_the_agent_wrote_is_not_replaced_by_earlier_tokens(worker):
    async with client_of(policy(OpenAIEngine(worker.url, "m"))) as client:
        [first] = await ask(client, "", "responses", [USER])
        await ask(client, "", "responses", [USER, first, USER, {"role": "assistant", "content": "Mine."}, USER])
    assert "required_prefix_token_ids" not in worker.requests[1]


@pytest.mark.parametrize("prefix", ["", "/ng-rollout/a"])
async def test_a_worker_s_routed_experts_are_passed_on_as_they_came(worker, prefix):
    worker.changed = lambda given: given | {"routed_experts": "nrlre1:int8:1x1x1:/w=="}
    async with client_of(policy(OpenAIEngine(worker.url, "m"))) as client:
        [reply] = await ask(client, prefix, "responses", [USER])
    assert reply["routed_experts"] == "nrlre1:int8:1x1x1:/w==" and chained([reply])


@pytest.mark.parametrize(("prefix", "status_without"), [("", 400), ("/ng-rollout/a", 200)])
async def test_an_engine_s_routed_experts_cover_the_whole_sequence(prefix, status_without):
    async with client_of(policy(WithExperts("able"))) as client:
        [first] = await ask(client, prefix, "responses", [USER])
        [second] = await ask(client, prefix, "responses", [USER, first, USER])
        del first["routed_experts"]
        without = await client.post(f"{prefix}/v1/responses", json={"input": [USER, first, USER]})
    assert experts_in(second["routed_experts"]).tolist() == [*experts_at(chained([first, second])), [[0, 1], [0, 1]]]
    assert without.status_code == status_without


async def test_a_full_context_is_a_blank_reply_at_the_limit(worker):
    worker.context_length = 1
    async with client_of(policy(OpenAIEngine(worker.url, "m"))) as client:
        reply = (await client.post("/v1/responses", json={"input": "Hi"})).json()
    assert (reply["output"], reply["incomplete_details"]) == ([], {"reason": "max_output_tokens"})


@pytest.mark.parametrize(
    "spoil", [lambda given: {"content": "No ids."}, lambda given: given | {"generation_log_probs": [-1.0]}]
)
async def test_no_reply_leaves_without_sound_ids(worker, spoil):
    worker.changed = spoil
    async with client_of(policy(OpenAIEngine(worker.url, "m"))) as client:
        refused = await client.post("/v1/responses", json={"input": "Hi"})
    assert refused.status_code == 502 and "no usable token ids" in refused.text


async def test_damaged_ids_in_a_request_are_refused():
    damaged = {"role": "assistant", "content": "x", "generation_token_ids": [1], "generation_log_probs": [-1.0]}
    async with client_of(policy(ToyEngine("one"))) as client:
        refused = await client.post("/v1/responses", json={"input": [USER, damaged, USER]})
    assert refused.status_code == 400 and "input.1: It has no list prompt_token_ids" in refused.text


async def test_a_server_that_could_give_no_ids_does_not_start(monkeypatch):
    with pytest.raises(SetupError, match="gives text"):
        async with client_of(policy(NoEngine())):
            pass
    monkeypatch.setenv("NEMO_GYM_TOKEN_CAPTURE_CONTROL_TOKEN", "secret")
    with pytest.raises(SetupError, match="return_token_id_information"):
        policy(OpenAIEngine("http://127.0.0.1:9/v1", "m"), external_staging=True)


@pytest.mark.parametrize("named", [{}, {"_ng_rollout_id": "a"}])
async def test_our_agent_s_result_has_the_ids_of_every_turn(worker, named, tmp_path, monkeypatch):
    monkeypatch.setenv("EVENTS", str(tmp_path / "events.log"))
    async with (
        listening(policy(OpenAIEngine(worker.url, "m"))) as url,
        client_of(agent_app(url, Counter, control_token="")) as agent,
    ):
        result = (await agent.post("/run", json=counter_row("a") | named)).json()
    replies = [item for item in result["response"]["output"] if FIELDS & item.keys()]
    assert (result["reward"], len(replies)) == (1, 3)
    assert chained(replies) == worker.sequences[-1] and AB not in worker.sequences[-1]


async def test_every_server_puts_a_verifier_s_mask_where_nemo_rl_reads_it():
    class Masking(Resources):
        checkpoint_mode = "stateless"

        def verify(self, response):
            return {"reward": 0.0, "mask_sample": True}

    task = row(instance_config={"name": "kept"})
    async with (
        listening(resources_app(Masking)) as tools,
        listening(agent_app(ToyEngine("one"), tools)) as agent,
        client_of(environment_app(agent, tools)) as front,
        httpx.AsyncClient() as client,
    ):
        replies = [await client.post(f"{agent}/run", json=task), await front.post("/run", json=task)]
        await client.post(f"{tools}/seed_session", json=task)
        replies.append(await client.post(f"{tools}/verify", json=task | {"response": {"output": []}}))
    assert [reply.json()["instance_config"] for reply in replies] == [{"name": "kept", "mask_sample": True}] * 3


def launched(worker_url, *, settings, **top):
    server = {"port": 0, "base_url": [worker_url], "api_key": "dummy_key", "model": "m", **settings}
    tree = {"policy_model": {"responses_api_models": {"vllm_model": server}}, **top}
    return {"NEMO_GYM_CONFIG_DICT": json.dumps(tree), "NEMO_GYM_CONFIG_PATH": "policy_model"}


def url_of(process):
    ready = process.stderr.readline()
    assert ready.startswith("Ready"), ready
    return ready.partition("base URL is ")[2].partition("/ng-rollout")[0]


def test_under_the_launcher_it_waits_for_workers_that_are_still_loading(gym, worker):
    worker.stop()
    settings = {"return_token_id_information": True, "uses_reasoning_parser": True, "num_workers": 16}
    process = gym.start("serve", env=launched(worker.url, settings=settings))
    assert f"Waiting for {worker.url}" in process.stderr.readline()
    worker.start()
    reply = httpx.post(f"{url_of(process)}/v1/responses", json={"input": "Hi"}).json()
    assert chained(reply["output"]) == worker.sequences[0]


def test_the_config_names_the_variable_with_the_trainer_s_token(gym, worker):
    capture = {"enabled": True, "external_staging": True, "control_auth_token_env": "MY_TOKEN"}
    env = launched(worker.url, settings={"return_token_id_information": False}, token_id_capture=capture)
    assert "Set $MY_TOKEN" in gym("serve", env=env, status=1).stderr
    url = url_of(gym.start("serve", env=env | {"MY_TOKEN": "mine"}))
    assert httpx.get(f"{url}{LEDGER}/a/manifest", headers={"authorization": "Bearer mine"}).status_code == 200


def test_settings_under_two_implementations_are_refused_with_the_remedy(gym):
    tree = {"policy_model": {"responses_api_models": {"gym_core": {"port": 0}, "vllm_model": {"num_workers": 4}}}}
    env = {"NEMO_GYM_CONFIG_DICT": json.dumps(tree), "NEMO_GYM_CONFIG_PATH": "policy_model"}
    assert "both gym_core and vllm_model" in gym("serve", env=env, status=1).stderr


@pytest.mark.parametrize("prefix", ["", "/ng-rollout/a"])
async def test_the_ids_on_a_reply_do_not_hide_an_edit_before_it(prefix):
    async with client_of(policy(engine := ToyEngine("yes"))) as client:
        reply = await ask(client, prefix, "responses", [{"role": "user", "content": "My card is ACE"}])
        await ask(client, prefix, "responses", [{"role": "user", "content": "My card is TWO"}, *reply, USER])
    assert b"TWO" in bytes(token for token in engine.samplings[-1].prompt_ids if token < 256)
