"""The examples of the README and of the architecture's page run as they are written."""

import inspect

import pytest

from gym_adapters.storage.database import Database
from gym_core import EngineError, items
from support.docs import example, python, readme_command, shell
from support.harness import run_one


def test_readme(gym):
    assert gym.json(*readme_command(gym))["scored"] == 1
    assert python(example("README.md", "rollouts.acknowledge"), gym.folder).count(",") == 7


def test_scaffold(gym):
    assert "totals" in shell(gym, example("README.md", "gym env init"))


def test_mounting(gym):
    readme_command(gym)
    client = "from starlette.testclient import TestClient\nwith TestClient(app) as client:\n"
    client += "    client.post('/counter/seed_session', json={'expected_count': 3})\n"
    client += "    print(client.post('/counter/add', json={'count': 3}).text)"
    assert python(example("README.md", "app.mount") + client, gym.folder) == "3\n"


@pytest.mark.anyio
async def test_a_new_kind_of_session_and_a_new_engine():
    names = {}
    exec(example("docs/architecture.md", "class CountingSession"), names)
    exec(example("docs/architecture.md", "class Parrot"), names)
    assert (await run_one(names["Counting"](), names["Parrot"]())).response.output_text == "Hello."

    failures = [EngineError("once")]

    def count_twice(request):
        turn = sum(message["role"] == "assistant" for message in request.messages)
        if turn == 1 and failures:
            raise failures.pop()
        return "Done." if turn == 2 else [items.function_call("count", {})]

    assert (await run_one(names["Counting"](), count_twice)).reward == 2
    assert not failures


def test_the_sketch_of_a_store_has_the_real_methods():
    exec(example("docs/architecture.md", "class OtherDatabase"), names := {})
    sketched = dict(inspect.getmembers(names["OtherDatabase"], inspect.isfunction))
    assert sketched
    for name, method in sketched.items():
        assert list(inspect.signature(method).parameters) == list(inspect.signature(getattr(Database, name)).parameters)
