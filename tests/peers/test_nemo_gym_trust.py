"""Replay of nemo-gym 0.7.0's recorded rollouts on its own servers, and backfill of its catalog."""

import json
import os
import shutil
import subprocess

import pytest

from gym_adapters import load_manifest
from support.command import read_jsonl
from support.nemo import INSTALLED, THEIRS, WHEEL

SAME = [
    pytest.param("example_session_state_mgmt", marks=pytest.mark.smoke),
    *("reasoning_gym", "example_tool_call_multireward", "example_multi_step"),
    *("example_multi_turn_gymnasium", "hotpotqa_qa", "gpqa_diamond", "xlam_fc"),
]


def recorded(name):
    return WHEEL / f"resources_servers/{name}/data/example_rollouts.jsonl"


def replayed(gym, name):
    process = gym.start("env", "test", name, "--replay", recorded(name), "--search-dir", WHEEL, "--json", env=INSTALLED)
    return json.loads(process.communicate(timeout=200)[0])


@pytest.mark.parametrize("name", SAME)
def test_recorded_rollouts_are_reproduced(gym, name):
    report = replayed(gym, name)
    assert report["rollouts"] >= 5 and report["different"] == []


def test_their_mcqa_now_finds_an_answer_that_it_missed(gym):
    [different] = replayed(gym, "mcqa")["different"]
    assert different["summary"] == "verify: reward was 0.0 and is 1.0"
    assert read_jsonl(recorded("mcqa"))[different["line"] - 1]["extracted_answer"] is None


def test_their_workplace_rollouts_are_of_tasks_that_they_do_not_ship(gym):
    assert all(
        "No task of the workload" in each["summary"] for each in replayed(gym, "workplace_assistant")["different"]
    )


def test_their_blackjack_deals_other_cards(gym):
    assert "seed" in {each["changes"][0]["step"] for each in replayed(gym, "blackjack")["different"]}


def test_their_verifier_with_state_is_not_scored_on_none(gym):
    name = "example_session_state_mgmt"
    command = ["eval", "reverify", "--environment", name, "--rollouts", recorded(name), "--search-dir", WHEEL]
    report = gym.json(*command, "--output", "out.jsonl", env=INSTALLED)
    assert (report["reverify_mode"], report["rewards_changed"]) == ("unknown", 0) and report["mean_reward"] > 0


def test_backfill_of_the_whole_catalog(gym):
    shutil.copytree(WHEEL, gym.folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("__pycache__"))
    reports = gym.json("env", "backfill", "--all", status=1)
    manifests = [each["files"][-1] for each in reports if not each["reason"]]
    assert (len(reports), len(manifests)) == (211, 183)
    assert all(map(load_manifest, manifests))
    check = (
        "import sys\nfrom nemo_gym.environment.manifest import load_manifest\nlist(map(load_manifest, sys.argv[1:]))"
    )
    subprocess.run(
        [THEIRS / "bin/python", "-c", check, *manifests], env=os.environ | {"HOME": str(gym.folder)}, check=True
    )
