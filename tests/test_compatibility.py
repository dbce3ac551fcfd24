"""Programs and files of an earlier release keep working."""

import shutil
from pathlib import Path

import pytest

from gym_adapters import Rollouts
from support.cluster import OurController, reward_of
from support.command import WORLD, read_jsonl, write_jsonl
from support.formats import rollouts_on
from support.surface import broken_promises, guides, is_kept, unlisted_in

each_format = pytest.mark.parametrize(
    "stored", sorted(Path(__file__).parent.glob("data/format_*")), ids=lambda p: p.name
)


def test_no_public_name_flag_or_route_goes():
    assert not broken_promises()


def test_all_that_the_guides_show_is_listed():
    assert not unlisted_in(guides()), "add these to scripts/public_api.txt"


def test_a_new_member_is_internal_until_a_guide_shows_it(monkeypatch):
    monkeypatch.setattr(Rollouts, "novel", lambda self: None, raising=False)
    assert not broken_promises()
    assert unlisted_in("Call `rollouts.novel()` or `rollouts.take()`.") == {"Rollouts.novel"}
    monkeypatch.delattr(Rollouts, "take")
    assert broken_promises() == ["gym_adapters.Rollouts.take(count=)"]


@pytest.mark.parametrize(
    ("text", "unlisted"),
    [
        ("```python\nfrom gym_core.records import Batch\n```", "gym_core.records.Batch"),
        ("Call `gym_core.identity.digest`.", "gym_core.identity.digest"),
        ("Give `--title`.", "--title"),
        ("Ask `GET /livez`.", "/livez"),
    ],
)
def test_a_guide_that_shows_something_unlisted_is_noticed(text, unlisted):
    assert unlisted_in(text) == {unlisted}


@pytest.mark.parametrize(
    ("function", "kept"),
    [
        (lambda a, b=1, *, c=1: None, True),
        (lambda a, b=1, c=1, *, more=1: None, True),
        (lambda b=1, a=1, *, c=1: None, False),
        (lambda a, b, *, c=1: None, False),
        (lambda a, b=1: None, False),
        (lambda a, *, b=1, c=1: None, False),
        (lambda a, b=1, *, c=1, more: None, False),
    ],
)
def test_a_signature_may_only_grow(function, kept):
    assert is_kept("f(a, b=, *, c=)", function) == kept


@each_format
@pytest.mark.anyio
@pytest.mark.parametrize("is_restored", [False, True])
async def test_a_stored_journal_and_its_checkpoint_go_on_in_mid_sentence(tmp_path, monkeypatch, stored, is_restored):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("EVENTS", "events.log")
    async with rollouts_on(None if is_restored else shutil.copy(stored / "journal.sqlite", tmp_path)) as rollouts:
        if is_restored:
            await rollouts.restore(stored / "of_rollouts")
        outcomes = [group.outcomes[0] for group in await rollouts.take(2)]
    assert [(outcome.rollout_id, outcome.reward) for outcome in outcomes] == [("done-0", 1), ("cut-0", 1)]
    assert [len(row.calls) for outcome in outcomes for row in outcome.training_rows()] == [3, 3]
    assert read_jsonl("events.log") == [
        ["model", "cut", 2, 3],
        ["tool", "cut", 2],
        ["model", "cut", 3, 0],
        ["verify", "cut"],
    ]


@each_format
def test_a_stored_checkpoint_of_four_servers_goes_on(cluster, stored):
    shutil.copytree(stored / "of_servers", cluster.folder / "of_servers")
    OurController(cluster.lay_out(flow="typed").start()).restore("of_servers")
    assert reward_of(cluster.run("served-a1")) == 1
    assert (cluster.logged("model", "served"), cluster.logged("tool", "served")) == ([[2, 3], [3, 0]], [[2]])
    assert [len(row["calls"]) for row in cluster.rows("served-a1").json()["rows"]] == [3]


def test_a_journal_with_the_digests_of_an_older_orjson_goes_on(gym):
    """Up to 3.11.6 it wrote 6.02e23, where digests now have 6.02e+23."""
    (gym.folder / "formerly.py").write_text(
        "from gym_cli import main\nfrom gym_core.identity import formerly\nformerly(main)\n"
    )
    (gym.folder / "break-verify").touch()
    tool = {"type": "function", "name": "move", "parameters": {"properties": {"size": {"maximum": 6.02e23}}}}
    write_jsonl(
        gym.folder / "rows.jsonl", [{"responses_create_params": {"input": "Go.", "tools": [tool]}, "name": "task-1"}]
    )
    run = ["eval", "run", "--environment", f"{WORLD}:Walk", "--input", "rows.jsonl", "--output", "out.jsonl"]
    run += ["--engine", "scripted", "--model", f"{WORLD}:walk_script"]
    gym(*run, script="formerly.py", status=1)
    calls = gym.logged("model")
    (gym.folder / "break-verify").unlink()
    assert gym.json(*run, "--retry-failed", "resume")["scored"] == 1
    assert gym.logged("model") == calls
