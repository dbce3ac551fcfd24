"""Locks, releases and certificates, and the one digest that they share."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from jsonschema import Draft202012Validator

from gym_adapters.workspace.roots import BUNDLED
from gym_core import InputError
from gym_core.manifest.owners import owners_among, with_entry
from gym_core.manifest.provenance import file_digest
from support.files import METADATA, edit, snapshot

FOLDER, SERVER = Path("benchmarks/demo"), Path("resources_servers/demo")
SIDE = FOLDER / "provenance.json"
RUN = ["eval", "run", "--benchmark", "demo", "--engine", "scripted", "--output", "out.jsonl"]
SCHEMA = json.loads((Path(__file__).parents[2] / "schemas/provenance.schema.json").read_text())


@pytest.fixture
def demo(quick):
    quick("env", "init", "--benchmark", "demo", *METADATA)
    Path("helpers.py").write_text("LIMIT = 1\n")
    edit(SERVER / "app.py", "from pydantic", "import helpers\nfrom pydantic")
    (SERVER / "requirements.txt").write_text("attrs\n")
    return quick


def standing(quick, *where):
    """Whether the lock, the release and the certificate hold."""

    def passes(command):
        return "error" not in quick.json("env", command, "demo", "--check", *where, status=None)

    listed = {each["name"]: each for each in quick.json("list", *where)}
    return [passes("lock"), passes("release"), listed["demo"]["status"] == "validated"]


def test_one_byte_breaks_all_three_and_a_checkout_s_accidents_break_none(demo, tmp_path, monkeypatch):
    assert standing(demo) == [False] * 3
    digests = {demo.json("env", command, "demo")["digest"] for command in ("lock", "release", "certify")}
    assert len(digests) == 1 and standing(demo) == [True] * 3
    Draft202012Validator(SCHEMA).validate(json.loads(SIDE.read_text()))
    assert "sentinel passed" in demo("list", "benchmarks", "demo").stdout

    parts = {
        SERVER / "app.py": "code",
        Path("helpers.py"): "code",
        FOLDER / "prepare.py": "code",
        FOLDER / "data/example.jsonl": "data",
        SERVER / "tests/verifier_cases.jsonl": "data",
        FOLDER / "prompt.yaml": "prompts",
        SERVER / "configs/demo.yaml": "config",
        FOLDER / "manifest.yaml": "config",
    }
    for path, part in parts.items():
        path.write_bytes((before := path.read_bytes()) + b"\n")
        assert standing(demo) == [False] * 3
        assert f"{path} ({part}) has changed" in demo("env", "lock", "demo", "--check", status=1).stderr
        path.write_bytes(before)

    for path in filter(Path.is_file, Path().rglob("*")):
        path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    for name in ("__pycache__/app.pyc", ".venv/lib/x.py", ".DS_Store", "app.py~", "x.egg-info/PKG-INFO", "README.md"):
        (SERVER / name).parent.mkdir(parents=True, exist_ok=True)
        (SERVER / name).write_text("left over")
    (FOLDER / "data/example.jsonl").unlink()  # It is prepared, so a checkout need not have it.
    moved = shutil.copytree(".", tmp_path.parent / f"{tmp_path.name} moved")
    monkeypatch.chdir(moved / "resources_servers")
    assert standing(demo, "--search-dir", moved) == [True] * 3


def test_a_run_refuses_what_differs_from_the_lock_and_records_an_override(demo, gym):
    demo("env", "lock", "demo")
    assert gym.json(*RUN)["mismatches"] == [] and "_gym_mismatches" not in gym.rows()[0]
    assert "is locked" in gym(*RUN[:-1], FOLDER / "out.jsonl", status=1).stderr
    Path("mine.py").write_text("from gym_adapters import Agent\nclass Mine(Agent): pass")
    assert "--agent replaces its agent" in gym(*RUN, "--overwrite", "--agent", "mine.py:Mine", status=1).stderr

    Path("env.yaml").write_text("demo_agent: {responses_api_agents: {simple_agent: {max_steps: 2}}}")
    (SERVER / "extra.csv").write_text("1")
    edit(SIDE, '"attrs": "', '"attrs": "0.')
    refused = gym.json(*RUN, "--overwrite", status=1)["error"]
    found = [
        "package attrs of the resources was 0.",
        "setting max_steps of the agent is new",
        "extra.csv (data) is new",
    ]
    assert refused["code"] == "mismatch" and all(each in refused["detail"] for each in found)
    assert "differs from its lock" in gym("env", "start", "demo", "--engine", "scripted", status=1).stderr

    mismatches = gym.json(*RUN, "--overwrite", "--allow-mismatch")["mismatches"]
    assert len(mismatches) == 3 and gym.rows()[0]["_gym_mismatches"] == mismatches
    assert json.loads(Path("out_aggregate_metrics.json").read_text())[0]["mismatches"] == mismatches


def test_a_link_and_files_outside_the_root_count(demo, tmp_path_factory):
    outside = [tmp_path_factory.mktemp("outside") / "rows.jsonl" for _ in range(2)]
    listed = "".join(f"      - {{name: d{n}, type: example, jsonl_fpath: {path}}}\n" for n, path in enumerate(outside))
    edit(FOLDER / "config.yaml", "      datasets:\n", f"      datasets:\n{listed}")
    for path in outside:
        shutil.copy(SERVER / "example.jsonl", path)
    (link := SERVER / "current").symlink_to("tests")
    demo("env", "validate", "demo", "--sync")
    demo("env", "lock", "demo")
    outside[0].write_text(outside[0].read_text() * 2)
    link.unlink()
    link.symlink_to("configs")
    said = demo("env", "lock", "demo", "--check", status=1).stderr
    assert "(the dataset d0) (data) has changed" in said and "current (data) has changed" in said


def test_a_swapped_server_is_named(demo):
    demo("env", "lock", "demo")
    shutil.copytree(SERVER, "resources_servers/other")
    for path in (SERVER / "configs/demo.yaml", FOLDER / "config.yaml"):
        edit(path, "    demo:", "    other:")
    assert "the resources was demo and is other" in demo("env", "lock", "demo", "--check", status=1).stderr


def test_only_servers_that_were_started_on_the_locked_files_may_stand_in(demo, gym):
    demo("env", "lock", "demo")
    urls = json.loads(gym.start("env", "start", "demo", "--engine", "scripted", "--json").stdout.readline())["urls"]
    gym(*RUN, "--resources-url", urls["resources"])
    Path("helpers.py").write_text("LIMIT = 2\n")
    demo("env", "lock", "demo")
    assert "is not `gym env start` on the locked" in gym(*RUN, "--resources-url", urls["resources"], status=1).stderr


def test_a_version_keeps_its_content(demo):
    first = demo.json("env", "release", "demo", "--owner", "@ada")
    assert demo.json("env", "release", "demo")["is_new"] is False
    Path("helpers.py").write_text("LIMIT = 2\n")
    before = snapshot()
    assert "raise the version" in demo("env", "release", "demo", "--owner", "@eve", status=1).stderr
    edit(FOLDER / "manifest.yaml", "0.1.0", "0.1.1")
    assert "cannot be an owner" in demo("env", "release", "demo", "--owner", "@a\n* @eve", status=1).stderr
    assert "no git repository" in demo("env", "release", "demo", "--commit", status=1).stderr
    assert [name for name, content in snapshot().items() if content != before[name]] == [str(FOLDER / "manifest.yaml")]
    demo("env", "release", "demo", "--owner", "@bob")
    assert [each["version"] for each in json.loads(SIDE.read_text())["releases"]] == ["0.1.0", "0.1.1"]
    assert Path(first["codeowners_path"]).read_text() == "/benchmarks/demo/ @bob\n"


def test_a_release_commits_only_its_own_files_on_a_local_branch(demo):
    def git(*words):
        return subprocess.run(["git", *words], check=True, capture_output=True, text=True).stdout.split()

    Path(".gitignore").write_text("source.jsonl\n__pycache__\nremote\n")
    Path("CODEOWNERS").write_text("* @all\n")
    Path("notes.txt").write_text("mine")
    for words in (
        "init -b main",
        "config user.name Ada",
        "config user.email ada@example.com",
        "add .gitignore",
        "commit -m Start",
        "add notes.txt",
        "init --bare remote",
        "remote add origin ./remote",
    ):
        git(*words.split())
    edit(FOLDER / "manifest.yaml", "- Ada", "- Ada <ada@example.com>")
    assert "git ignores" in demo("env", "release", "demo", "--commit", status=1).stderr
    git("add", "--force", FOLDER / "data/source.jsonl")
    (hook := Path(".git/hooks/pre-commit")).write_text("#!/bin/sh\nexit 1")
    hook.chmod(0o755)
    assert "`git commit` failed" in demo("env", "release", "demo", "--commit", status=1).stderr
    hook.unlink()
    assert [demo.json("env", "release", "demo", "--commit")["branch"]] == git("branch", "--show-current")
    committed = git("show", "--name-only", "--format=")
    assert {"CODEOWNERS", "helpers.py", str(SIDE), str(SERVER / "README.md")} <= set(committed)
    assert git("diff", "--cached", "--name-only") == ["notes.txt"] and git("ls-remote", "origin") == []
    assert Path("CODEOWNERS").read_text() == "* @all\n/benchmarks/demo/ ada@example.com\n"
    assert "exists already" in demo("env", "release", "demo", "--commit", status=1).stderr


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("* @all", "* @all\n/a\\ b/ @new\n"),
        ("a\\ b/** @old @older # why\r\n/a\\ b/c/ @kept\r\n", "/a\\ b/ @new # why\r\n/a\\ b/c/ @kept\r\n"),
        ("/a\\ bc/ @kept\r\n", "/a\\ bc/ @kept\r\n/a\\ b/ @new\r\n"),
    ],
)
def test_other_lines_of_codeowners_stay(before, after):
    assert with_entry(before, "a b", owners_among(["Ada (@new)", "Bob"])) == after
    with pytest.raises(InputError, match="Rename the folder"):
        with_entry(before, "a\n*", ["@new"])


@given(st.lists(st.sampled_from([b"\r", b"\n", b"a"])), st.booleans())
def test_a_file_s_digest_does_not_depend_on_how_it_is_read(chunks, is_binary):
    chunks = [b"\0" if is_binary else b"a", *chunks]
    assert file_digest(chunks) == file_digest([b"".join(chunks)])
    assert (file_digest([*chunks, b"a\r\n"]) != file_digest([*chunks, b"a\n"])) == is_binary


def test_a_certificate_covers_recorded_rollouts_and_goes_when_a_check_fails(demo, gym):
    edit(SERVER / "app.py", "import helpers", "import helpers, os\nassert 'BREAK' not in os.environ")
    gym(*RUN)
    recorded = Path(shutil.copy("out.jsonl", FOLDER / "data/example_rollouts.jsonl"))
    assert gym.json("env", "certify", "demo")["checks"]["replay"]["verdict"] == "passed"
    gym("env", "certify", "demo", env={"BREAK": "1"}, status=1)
    assert "certificate" not in SIDE.read_text()
    edit(recorded, '"reward":0.0', '"reward":0.5')
    assert "example_rollouts.jsonl:1: verify: reward was 0.5" in gym("env", "certify", "demo", status=1).stderr


@pytest.mark.parametrize(("text", "said"), [("<<<<<<< HEAD", "version control"), ('{"format_version": 2}', "Upgrade")])
def test_a_side_file_that_cannot_be_read_stops_a_run_and_is_kept(demo, gym, text, said):
    SIDE.write_text(text)
    for refused in (
        demo("env", "validate", "demo", status=1),
        demo("env", "lock", "demo", status=1),
        gym(*RUN, status=1),
    ):
        assert said in refused.stderr
    assert SIDE.read_text() == text and "demo" in demo("list").stdout


def test_all_bundled_workloads_are_validated(quick):
    assert {each["status"] for each in quick.json("list")} == {"validated"}
    assert "part of gym-core" in quick("env", "lock", "counter", status=1).stderr


@pytest.mark.parametrize("name", ["counter", "blackjack", "guess_number", "gsm8k"])
def test_a_bundled_certificate_can_be_earned_again(gym, name):
    shutil.copytree(BUNDLED, gym.folder, dirs_exist_ok=True)
    stored = json.loads(next(gym.folder.glob(f"*/{name}/provenance.json")).read_text())["certificate"]
    earned = gym.json("env", "certify", name)
    assert (earned["digest"], earned["checks"]["sentinel"]) == (stored["digest"], stored["checks"]["sentinel"])
