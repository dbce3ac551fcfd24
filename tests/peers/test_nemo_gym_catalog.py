"""The catalog that nemo-gym 0.7.0 ships, under our commands; and our scaffolds, under its validator."""

import itertools
import json
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from gym_adapters import load_manifest
from gym_adapters.rows import read_rows
from gym_adapters.workspace.roots import BUNDLED
from gym_core import InputError
from gym_core.manifest.rows import checked_task

PEERS = Path(__file__).parents[2] / ".peers"
WHEEL = PEERS / "nemo-gym-wheel"
VERDICTS = Path(os.environ.get("CATALOG_VERDICTS_FILE", PEERS.parents[1] / "shared/data/catalog_verdicts.json"))
PROFILES = ["custom-gym-verifier", "custom-gym-agent-loop", "external-agent-loop", "external-rollout-driver"]


def reports_on_the_wheel(gym):
    reports = gym.json("env", "validate", "--all", "--search-dir", WHEEL, status=1)
    paths = {Path(report["manifest_path"]): report for report in reports}
    return {str(path.relative_to(WHEEL)): report for path, report in paths.items() if path.is_relative_to(WHEEL)}


@pytest.mark.smoke
def test_its_manifests_load_and_validate_and_its_entries_are_listed(gym):
    reports = reports_on_the_wheel(gym)
    assert len([load_manifest(WHEEL / path) for path in reports]) == 174
    [refused] = [report for report in reports.values() if not report["ok"]]
    assert all("still ???" in error for error in refused["errors"])
    listed = [
        each
        for each in gym.json("list", "--search-dir", WHEEL)
        if each["name"] not in ("counter", "guess_number", "humaneval")
    ]
    assert Counter(each.get("status") for each in listed) == {"experimental": 173, "no-manifest": 211, None: 1}
    assert Counter(each["kind"] for each in listed) == {"benchmark": 184, "environment": 201}


def test_components_profiles_and_entries_agree_with_its_own_verdicts(gym):
    verdicts, reports = json.loads(VERDICTS.read_text()), reports_on_the_wheel(gym)
    assert (
        Counter(each["inferred_profile"] or "unresolved" for each in reports.values())
        == verdicts["counts"]["inferred_profile"]
    )
    for expected in verdicts["manifests"]:
        report = reports[expected["path"]]
        components = {each["role"]: [each["name"], each["implementation"]] for each in report["components"]}
        found = report["ok"], report["inferred_profile"], components or None
        assert found == (expected["ok_ignoring_absent_data"], expected["inferred_profile"], expected["components"])
    listed = {(each["name"], each["kind"], each.get("status")) for each in gym.json("list", "--search-dir", WHEEL)}
    assert listed >= {(each["name"], each["kind"], each["status"]) for each in verdicts["catalog"]}


def test_its_example_files_are_read_or_refused_for_a_true_reason():
    paths, refused = [*WHEEL.rglob("example.jsonl"), *WHEEL.rglob("example_rollouts.jsonl")], Counter()
    for path in paths:
        try:
            for _, row in read_rows(path):
                checked_task(row)
        except InputError as error:
            first = path.read_text().partition("\n")[0]
            if first == "<PLACEHOLDER ROW>":
                reason = "not valid JSON"
            else:
                request = json.loads(first).get("responses_create_params")
                reason = "extra_body.seed" if request else "responses_create_params: missing"
                assert not request or "seed" in request["metadata"]["extra_body"]
            assert reason in str(error)
            refused[reason] += 1
    assert (len(paths), sorted(refused.values())) == (400, [2, 3, 4])


THEIR_CHECK = """
import sys
from pathlib import Path
from nemo_gym.environment.manifest import load_manifest
from nemo_gym.environment.validation import validate_environment
for path in map(Path, sys.argv[1:]):
    load_manifest(path)
    if path.is_relative_to(Path.cwd()):
        print(validate_environment(path).name)
"""


def test_it_loads_and_validates_all_that_we_generate(gym):
    gym("env", "init", "--resources-server", "shared")
    variants = [[], ["--stateful"], ["--reuse-verifier", "shared", "--reward-range", 0, 1, "--lower-is-better"]]
    for index, (kind, profile, more) in enumerate(itertools.product(["environment", "benchmark"], PROFILES, variants)):
        gym("env", "init", f"--{kind}", f"demo_{index}", "--profile", profile, *more)
    manifests = [*gym.folder.rglob("manifest.yaml"), *BUNDLED.rglob("manifest.yaml")]
    command, env = (
        [PEERS / "nemo-gym/bin/python", "-c", THEIR_CHECK, *manifests],
        os.environ | {"HOME": str(gym.folder)},
    )
    done = subprocess.run(command, cwd=gym.folder, env=env, capture_output=True, text=True)
    assert (done.returncode, done.stdout.count("demo_")) == (0, 24), done.stderr


@pytest.mark.parametrize("profile", PROFILES)
def test_its_own_fixture_is_reused_and_runs_in_its_own_python(gym, profile):
    options = ["--reuse-verifier", "example_single_tool_call", "--reward-range", 0, 1, "--higher-is-better"]
    gym("env", "init", "--environment", "weather", "--profile", profile, *options, "--search-dir", WHEEL)
    env = {"UV_PYTHON": str(PEERS / "python/bin/python"), "UV_OFFLINE": "1", "XDG_CACHE_HOME": str(PEERS / "cache")}
    env["UV_CACHE_DIR"] = subprocess.check_output([sys.executable, "-m", "uv", "cache", "dir"], text=True).strip()
    report = gym.json("env", "test", "weather", "--search-dir", WHEEL, env=env | {"HOME": str(gym.folder)}, timeout=280)
    assert [case["observed_rewards"] for case in report["cases"]] == [[1], [0], []]
