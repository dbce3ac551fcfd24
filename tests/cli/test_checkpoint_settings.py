"""A server that could take no sound checkpoint says so at its start."""

import json
import time

import httpx
import pytest
from starlette.applications import Starlette

from gym_adapters.asgi import CheckpointMiddleware, resources_app
from gym_adapters.asgi.common import checkpoint_root_of
from gym_adapters.workspace.configured import Configured
from gym_core import InputError
from support.command import TOKEN, TOKENS, free_port
from support.served import Counter

ON = {"enabled": True, "control_auth_token": TOKEN}


async def commit_statuses(client, *directories):
    def post(route, **fields):
        body = {"checkpoint_id": "c1", "deadline_ts": time.time() + 30, **fields}
        return client.post(
            f"/ng-control/v1/checkpoint/{route}", json=body, headers={"authorization": f"Bearer {TOKEN}"}
        )

    assert (await post("prepare")).status_code == 200
    return [(await post("commit", checkpoint_dir=str(each), episode_ids=[])).status_code for each in directories]


@pytest.mark.parametrize(
    "make",
    [
        lambda: resources_app(Counter, control_token=TOKEN),
        lambda: Starlette(middleware=[(CheckpointMiddleware, (), {"control_token": TOKEN})]),
    ],
    ids=["app", "middleware"],
)
@pytest.mark.anyio
async def test_with_only_a_token_an_app_commits_under_the_working_directory(make, tmp_path, monkeypatch):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    async with httpx.AsyncClient(transport=httpx.ASGITransport(make()), base_url="http://app") as client:
        assert await commit_statuses(client, tmp_path / "c1", tmp_path / "here/c1") == [422, 200]


def test_the_default_root_is_never_the_whole_file_system(monkeypatch):
    monkeypatch.chdir("/")
    assert str(checkpoint_root_of(TOKEN, None)) == "/checkpoints"


@pytest.mark.anyio
async def test_a_policy_with_only_a_token_names_its_root_and_commits(gym):
    process, url = gym.serve_model("--engine", "scripted", "--policy")
    assert f"only under {gym.folder}. --checkpoint-root" in process.stderr.readline()
    async with httpx.AsyncClient(base_url=url) as client:
        assert await commit_statuses(client, gym.folder / "c1") == [200]


def test_a_workload_that_is_started_with_only_a_token_can_be_saved(gym):
    process = gym.start("env", "start", "counter", "--engine", "scripted", "--json", env=TOKENS)
    urls = json.loads(process.stdout.readline())["urls"]
    gym("checkpoint", "save", "c1", urls["model"], urls["resources"], urls["agent"], env=TOKENS)
    assert len(list(gym.folder.glob("c1/gym/*/*/manifest.json"))) == 3


def launching(name, *, policy=(("policy", True),), **top):
    def server(server_type, **settings):
        return {server_type: {"ours": {"host": "127.0.0.1", "port": free_port(), **settings}}}

    def agent(model):
        return server("responses_api_agents", model_server={"type": "responses_api_models", "name": model})

    tree = {
        "checkpoint": ON,
        "policy": server("responses_api_models", checkpoint=dict(policy), gym_core={"engine": "scripted"}),
        "helper": server("responses_api_models", gym_core={"engine": "scripted"}),
        "loop": agent("policy"),
        "side": agent("helper"),
    }
    return {"NEMO_GYM_CONFIG_DICT": json.dumps(tree | top), "NEMO_GYM_CONFIG_PATH": name}


@pytest.mark.parametrize(
    ("name", "changes", "said"),
    [
        ("policy", {}, "no checkpoint_root"),
        ("loop", {}, "no checkpoint_root"),
        ("loop", {"checkpoint_root": ".", "policy": {}}, "Turn checkpoint.policy on"),
        ("policy", {"checkpoint_root": ".", "policy": {}}, "Turn checkpoint.policy on"),
        ("helper", {"token_id_capture": {"enabled": True, "all_agents": True}}, "Turn checkpoint.policy on"),
        ("policy", {"checkpoint": {"enabeld": True}}, "Did you mean 'enabled'?"),
        ("policy", {"checkpoint": {}, "policy": {"polcy": True}}, "Did you mean 'policy'?"),
    ],
)
def test_the_launcher_s_config_is_refused_before_any_peer_is_awaited(gym, name, changes, said):
    assert said in gym("serve", env=launching(name, **changes), status=1, timeout=30).stderr


@pytest.mark.parametrize(("name", "words"), [("helper", []), ("policy", ["model", "--checkpoint-root", "."])])
def test_a_flag_gives_the_root_and_a_model_that_takes_no_part_needs_none(gym, name, words):
    assert gym.start("serve", *words, env=launching(name)).stderr.readline().startswith("Ready")


def options_with(monkeypatch, checkpoint):
    for variable, value in launching("policy", checkpoint=checkpoint).items():
        monkeypatch.setenv(variable, value)
    return Configured.read().options()


def test_a_switch_that_is_written_as_text_means_what_it_says(monkeypatch):
    assert [options_with(monkeypatch, ON | {"enabled": text})["policy"] for text in ("true", "false")] == [True, False]


@pytest.mark.parametrize(
    ("checkpoint", "said"),
    [
        (True, "block is wrong"),
        (ON | {"lease_grace_seconds": 0}, "lease_grace_seconds"),
        (ON | {"control_auth_token": "${oc.env:NOT_SET_ANYWHERE}"}, "not set"),
    ],
)
def test_a_wrong_value_is_refused(monkeypatch, checkpoint, said):
    with pytest.raises(InputError, match=said):
        options_with(monkeypatch, checkpoint)
