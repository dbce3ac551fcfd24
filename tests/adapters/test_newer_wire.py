"""What NeMo Gym has added to its requests since 0.7.0."""

import base64
import gzip
import json
import time

import anyio
import httpx
import pytest

from gym_adapters import Agent, EpisodeServer, Resources, Rollouts
from gym_adapters.asgi import agent_app, environment_app, model_app, resources_app
from gym_adapters.engines import OpenAIEngine, ScriptedEngine
from gym_adapters.http import Server
from gym_adapters.workspace.configured import Configured
from gym_core import InputError
from support.cluster import CONTROL
from support.command import TOKEN
from support.harness import in_turn, row, run_one
from support.http_server import JsonServer
from support.in_process import client_of, listening, until
from support.tokens import ToyEngine
from support.worker import Worker

pytestmark = pytest.mark.anyio

LEDGER = "/training-token-capture/control/rollouts"
TRACE = f"/ng-trace/00-{'a' * 32}-{'b' * 16}-01"
VALUES = {"temperature": 0.5, "top_p": 0.9, "max_output_tokens": 64}


def segment(values):
    return "/ng-sampling/" + base64.urlsafe_b64encode(json.dumps(values).encode()).decode().rstrip("=")


def sampled(request):
    return {name: request.params.get(name) for name in VALUES}


class Plain(Resources):
    checkpoint_mode = "stateless"

    def verify(self, response):
        return 1.0


@pytest.fixture
def worker():
    with Worker() as server:
        yield server


@pytest.fixture
def staging(worker, monkeypatch, tmp_path):
    monkeypatch.setenv("NEMO_GYM_TOKEN_CAPTURE_CONTROL_TOKEN", TOKEN)
    options = {"external_staging": True, "store": tmp_path / "store", "instance": "policy"}
    return lambda: client_of(model_app(OpenAIEngine(f"{worker.root}/v1", "m"), **options))


@pytest.mark.parametrize(
    ("prefix", "is_kept"),
    [
        (f"/ng-rollout/a/ng-agent-instance/debater.1/training-token-capture{segment({})}{TRACE}", True),
        (f"/ng-rollout/a{TRACE}", True),
        (TRACE, False),
        (segment({}), False),
        ("/ng-rollout/a/ng-sampling/null", False),
        ("/ng-rollout/a/ng-agent-instance/verify.7", False),
    ],
)
async def test_each_prefix_is_served_and_only_a_trained_agent_s_call_is_kept(prefix, is_kept):
    async with client_of(model_app(ToyEngine("one"), control_token=TOKEN)) as client:
        assert (await client.post(f"{prefix}/v1/responses", json={"input": "Hi"})).status_code == 200
        removal = await client.post(f"{LEDGER}/retire", json={"capture_keys": ["a"]})
    assert removal.json()["removed"] == ["a"] * is_kept


async def test_a_resources_server_takes_the_same_prefixes():
    async with client_of(resources_app(Plain, control_token=TOKEN)) as client:
        assert (await client.post(f"/ng-rollout/a{TRACE}/seed_session", json=row())).status_code == 200


@pytest.mark.parametrize(("own_limit", "limit"), [(None, 64), (999, 64), (8, 8)])
async def test_a_path_s_values_stand_above_all_but_a_lower_limit(own_limit, limit):
    script = in_turn("one")
    async with client_of(model_app(ScriptedEngine(script), sampling={"top_p": 0.1})) as client:
        body = {"messages": [{"role": "user", "content": "Hi"}], "temperature": 0, "max_tokens": own_limit}
        await client.post(f"/ng-rollout/a{segment(VALUES)}/v1/chat/completions", json=body)
    assert sampled(script.requests[0]) == VALUES | {"max_output_tokens": limit}


@pytest.mark.parametrize("bad", [segment({"top_k": 5}), segment({"top_p": 0}), segment([]), "/ng-sampling/!"])
async def test_values_that_cannot_be_honoured_are_refused(bad):
    script = in_turn("one")
    async with client_of(model_app(ScriptedEngine(script))) as client:
        refused = await client.post(f"{bad}/v1/responses", json={"input": "Hi"})
    assert (refused.status_code, script.requests) == (400, []) and "/ng-sampling/" in refused.text


async def test_a_row_s_values_reach_every_call_in_process():
    class Greedy(Agent):
        async def run(self, episode):
            await episode.model(episode.input)
            return (await episode.model(episode.input, temperature=0, max_output_tokens=8)).output_text

    script = in_turn("one")
    await run_one(Plain, script, row(_ng_model_sampling=VALUES), agent=Greedy, sampling={"temperature": 1})
    assert list(map(sampled, script.requests)) == [VALUES, VALUES | {"max_output_tokens": 8}]
    async with Rollouts(Plain, ScriptedEngine(), journal=None) as rollouts:
        with pytest.raises(InputError, match="_ng_model_sampling: top_k: unknown field"):
            await rollouts.submit(row(_ng_model_sampling={"top_k": 5}))


async def test_values_pass_through_every_flow_of_our_servers():
    script = in_turn("one")
    async with (
        listening(model_app(ScriptedEngine(script), sampling={"temperature": 1})) as model,
        listening(resources_app(Plain)) as resources,
        listening(agent_app(model, resources)) as agent,
        client_of(environment_app(agent, resources)) as typed,
        client_of(environment_app(agent)) as relay,
        httpx.AsyncClient(base_url=agent) as direct,
    ):
        task = {"task_id": {"taskset": "t", "task_id": "1"}, "task_input": row()}
        requests = [(typed, f"{segment(VALUES)}/run", {"episode_id": {"rollout_id": "a"}, "task": task})]
        requests.append((direct, f"{segment(VALUES)}/v1/responses", {"input": "Hi"}))
        for server in (direct, typed, relay):
            requests += [(server, "/run", row(_ng_model_sampling=VALUES)), (server, f"{segment(VALUES)}/run", row())]
        for server, path, body in requests:
            assert (await server.post(path, json=body)).status_code == 200
    assert list(map(sampled, script.requests)) == [VALUES] * len(requests)


async def test_an_agent_that_knows_no_such_values_gets_them_in_the_request():
    class OlderAgent(JsonServer):
        def handle(self, path, body, headers):
            return 200, {"reward": 1, "response": {"output": []}, **(body or {})}

    with OlderAgent() as agent:
        async with Rollouts(EpisodeServer(agent.root), journal=None) as rollouts:
            group = await rollouts.run(row(_ng_model_sampling=VALUES))
    assert VALUES.items() <= group.outcomes[0].result["responses_create_params"].items()


ZIPPED = gzip.compress(b'{"input": "Hi"}')


@pytest.mark.parametrize(
    ("encoding", "body", "status", "said"),
    [
        ("gzip", ZIPPED, 200, "one"),
        ("gzip", gzip.compress(b'{"input": "Hi"' + b" " * 2**20 + b"}"), 413, "Decompressed"),
        ("gzip", ZIPPED[:-4], 400, "cut short"),
        ("gzip", b'{"input": "Hi"}', 400, "not valid gzip"),
        ("br", ZIPPED, 415, "plain or as gzip"),
    ],
    ids=["whole", "too large", "cut short", "plain", "another encoding"],
)
async def test_a_compressed_body(monkeypatch, encoding, body, status, said):
    monkeypatch.setenv("GYM_MAX_MIB", "1")
    async with client_of(model_app(ToyEngine("one"))) as client:
        reply = await client.post("/v1/responses", content=body, headers={"content-encoding": encoding})
    assert reply.status_code == status and said in reply.text


async def test_a_commit_may_say_that_the_controller_stops(tmp_path):
    body = {"checkpoint_id": "c1", "deadline_ts": time.time() + 600}
    async with client_of(resources_app(Plain, control_token=TOKEN, checkpoint_root=tmp_path)) as client:
        await client.post(f"{CONTROL}/prepare", json=body)
        reply = await client.post(f"{CONTROL}/commit", json=body | {"checkpoint_dir": "c1", "stop": True})
    assert reply.json()["phase"] == "committed"


def staged_call(client, prefix="/ng-rollout/a", prompt="a"):
    return client.post(f"{prefix}/training-token-capture/v1/responses", json={"input": prompt})


async def test_a_manifest_s_filters_choose_agents(staging):
    async with staging() as client:
        for agent in ("debater.1", "debater.2", "judge"):
            await staged_call(client, f"/ng-rollout/a/ng-agent-instance/{agent}")

        async def chosen(**filters):
            manifest = (await client.get(f"{LEDGER}/a/manifest", params=filters)).json()
            return [record["agent_instance"] for record in manifest["records"]]

        assert await chosen() == await chosen(model_ref="policy") == ["debater.1", "debater.2", "judge"]
        assert await chosen(agent_kind="debater") == ["debater.1", "debater.2"]
        assert (await chosen(agent_instance="judge"), await chosen(model_ref="other")) == (["judge"], [])
        assert (await client.get(f"{LEDGER}/a/manifest", params={"agent": "judge"})).status_code == 400


async def test_a_closed_key_keeps_its_rows_and_gets_no_more_even_after_a_restart(staging, worker):
    statuses = []

    async def held_call():
        statuses.append((await staged_call(client, prompt="b")).status_code)

    async with staging() as client, anyio.create_task_group() as tasks:
        await staged_call(client)
        worker.hold_turn = 1
        tasks.start_soon(held_call)
        await until(lambda: worker.held)
        assert (await client.post(f"{LEDGER}/a/close-admission", headers={"authorization": ""})).status_code == 401
        closed = (await client.post(f"{LEDGER}/a/close-admission")).json()
    worker.hold_turn = None
    async with staging() as client:
        statuses += [(await staged_call(client)).status_code]
        assert (await client.get(f"{LEDGER}/a/manifest")).json() == closed
        statuses += [(await staged_call(client, "/ng-rollout/a-a1")).status_code]
    assert statuses == [409, 409, 200] and len(closed["records"]) == 1
    assert [each["model_call_id"] for each in closed["failures"]] == list(worker.held)


async def test_the_run_s_token_goes_only_to_the_servers_of_its_config(monkeypatch):
    class Echo(JsonServer):
        def handle(self, path, body, headers):
            return 200, [headers.get("x-nemo-gym-run-token")]

    with Echo() as own, Echo() as other:
        tree = {"tools": {"resources_servers": {"any": {"host": "127.0.0.1", "port": own.port}}}}
        given = {"NEMO_GYM_CONFIG_DICT": json.dumps(tree), "NEMO_GYM_CONFIG_PATH": "tools", "GYM_RUN_SERVERS": ""}
        for name, value in (given | {"NEMO_GYM_RUN_TOKEN": "ours"}).items():
            monkeypatch.setenv(name, value)
        Configured.read().set_secrets()
        assert [(await Server(each.root).probe("/")).text for each in (own, other)] == ['["ours"]', "[null]"]
