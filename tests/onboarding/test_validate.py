import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from jsonschema import Draft202012Validator

from support.command import write_jsonl
from support.files import METADATA, edit, snapshot

FOLDER = Path("benchmarks/demo")
MANIFEST, CONFIG, PROMPT, ROWS = (
    FOLDER / name for name in ("manifest.yaml", "config.yaml", "prompt.yaml", "data/example.jsonl")
)
APP = Path("resources_servers/demo/app.py")


@pytest.fixture
def demo(quick):
    quick("env", "init", "--benchmark", "demo", "--profile", "external-rollout-driver", *METADATA)
    return quick


def test_report(demo):
    report = demo.json("env", "validate", "demo", "--strict")
    assert (
        report
        == demo.json("env", "validate", "--manifest", MANIFEST)
        == demo.json("env", "validate", "--manifest", FOLDER)
    )
    assert [(each["role"], each["implementation"]) for each in report["components"]] == [
        ("resources_server", "demo"),
        ("agent_server", "simple_agent"),
        ("model_server", "runtime-selected"),
    ]
    assert report["datasets"] == [
        {
            "name": "demo",
            "type": "benchmark",
            "path": str(ROWS.absolute()),
            "rows": 1,
            "prompt_config": str(PROMPT.absolute()),
        }
    ]
    assert demo.json("env", "validate", "--config", CONFIG)["ok"]
    assert "no Gym config" in demo("env", "validate", "--config", MANIFEST, status=1).stderr
    assert "say what to check" in demo("env", "validate", status=2).stderr
    demo("env", "validate", "demo", "--manifest", MANIFEST, status=1)
    Draft202012Validator.check_schema(json.loads(demo("env", "schema").stdout))


@pytest.mark.parametrize(
    ("file", "old", "new", "said"),
    [
        (
            MANIFEST,
            "name: demo\nversion",
            "name: copy\nversion",
            "manifest.yaml:1: name: It is 'copy', but its folder is 'demo'",
        ),
        (MANIFEST, "kind: benchmark", "kind: environment", "manifest.yaml:4: kind: It is environment, but"),
        (MANIFEST, "lifecycle", "config_path: ../../x.yaml\nlifecycle", "config_path: ../../x.yaml leads out of"),
        (MANIFEST, "agent_server: simple_agent\n", "", "`gym env validate --sync` copies it"),
        (
            MANIFEST,
            "num_repeats: 1",
            "num_repeats: 2",
            "datasets.0.num_repeats: The manifest has 2, but the config has 1",
        ),
        (MANIFEST, "standard_prompt_config: benchmarks/demo/", "standard_prompt_config: ", "Make them the same"),
        (CONFIG, "simple_agent:", "simpel_agent:", "Did you mean 'simple_agent'?"),
        (CONFIG, "benchmarks/demo/prepare.py", "prepare.py", "not at this file: write benchmarks/demo/prepare.py"),
        (
            CONFIG,
            "benchmarks/demo/prepare.py",
            "benchmarks\\demo\\prepare.py",
            "Write it as benchmarks/demo/prepare.py",
        ),
        (CONFIG, "demo.rollout_driver", "demo.rollout_drivr", "Did you mean 'rollout_driver.py'?"),
        (FOLDER / "rollout_driver.py", "def run_", "def walk_", "no top-level `def run_rollout_collection`"),
        (FOLDER / "prepare.py", "def prepare", "async def prepare", "prepare.py:9: prepare is async"),
        (APP, "class Task(BaseModel):", "class Task(", "app.py:"),
        (
            PROMPT,
            "user:",
            "sytem: Be brief.\nuser:",
            "prompt.yaml:2: sytem: It would be ignored. Did you mean 'system'?",
        ),
        (PROMPT, "  {question}", "  {question} \\boxed{}", "write \\boxed{{}}"),
        (
            PROMPT,
            "  {question}",
            "  {questoin}",
            "needs the field 'questoin', which the row lacks. Did you mean 'question'?",
        ),
        (ROWS, "expected_answer", "expected", "example.jsonl:1: expected_answer: the verifier needs this field"),
        (ROWS, "{", '{"responses_create_params": {"input": "Hi"}, ', "would replace"),
        (ROWS, "{", '{"responses_create_params": {"stream": true}, ', "not streamed"),
    ],
)
def test_each_fault_names_its_file_line_and_cause(demo, file, old, new, said):
    edit(file, old, new)
    assert said in "\n".join(demo.json("env", "validate", "demo", status=1)["errors"])


def test_one_run_reports_every_fault(quick):
    quick("env", "init", "--environment", "demo")
    edit("environments/demo/manifest.yaml", "modality: text", "modality: text\nlicense: MIT")
    edit("environments/demo/manifest.yaml", "model_server: policy_model", "model_server: other")
    APP.unlink()
    inputs = [[{"role": "usr", "content": "Hi"}], [{"content": "Hi"}], [{"type": "mesage"}], "Fine."]
    rows = write_jsonl(
        Path("environments/demo/data/example.jsonl"), ({"responses_create_params": {"input": each}} for each in inputs)
    )
    rows.write_text("{broken\n" + rows.read_text() + "\n")

    errors = quick.json("env", "validate", "demo", status=1)["errors"]
    places = [Path(error.partition(": ")[0]).name for error in errors]
    assert places == [
        "manifest.yaml:9",
        "manifest.yaml:26",
        "demo.yaml:4",
        *(f"example.jsonl:{n}" for n in (1, 2, 3, 4)),
    ]


def test_warnings_fail_only_under_strict(demo):
    ROWS.unlink()
    edit(MANIFEST, "domain: math", "domain: games")
    assert [each.split(": ")[1] for each in demo.json("env", "validate", "demo")["warnings"]] == [
        "domain",
        "demo_resources_server.datasets.0.jsonl_fpath",
    ]
    assert "`gym eval prepare --benchmark demo`" in demo("env", "validate", "demo", "--strict", status=1).stderr


def test_sync_fills_and_mends_mirrors_keeps_comments_and_writes_only_a_valid_result(demo):
    edit(MANIFEST, "agent_server: simple_agent\n", "")
    edit(MANIFEST, "  num_repeats: 1\n", "  num_repeats: 1  # why not\n")
    edit(CONFIG, "type: benchmark\n", "type: benchmark\n        num_repeats: 4\n")
    MANIFEST.write_bytes(b"\xef\xbb\xbf# Mine.\n" + MANIFEST.read_bytes())
    MANIFEST.chmod(0o640)
    before = MANIFEST.read_bytes()
    edit(CONFIG, "simple_agent:", "simpel_agent:")
    demo("env", "validate", "demo", "--sync", status=1)
    assert MANIFEST.read_bytes() == before

    edit(CONFIG, "simpel_agent:", "simple_agent:")
    assert demo.json("env", "validate", "demo", "--sync")["synchronized_fields"] == ["agent_server", "datasets"]
    assert MANIFEST.read_bytes() == before.replace(b": 1  #", b": 4  #") + b"agent_server: simple_agent\n"
    written = MANIFEST.stat()
    assert demo.json("env", "validate", "demo", "--sync")["synchronized_fields"] == []
    assert (written.st_mode & 0o777, MANIFEST.stat().st_ino) == (0o640, written.st_ino)


WATCHED = """
import sys
def refuse(event, arguments):
    is_workload = event == "exec" and arguments[0].co_filename.startswith(sys.argv[-1])
    assert not (is_workload or event.startswith(("socket.", "subprocess.", "os.fork", "os.exec"))), event
sys.addaudithook(refuse)
from gym_cli import main
main()
"""


def test_it_runs_no_workload_code_starts_nothing_opens_no_socket_and_writes_nothing(demo):
    edit(CONFIG, "config_paths:", "filled: ${oc.env:HOME}\nconfig_paths:")
    before, command = (
        snapshot(),
        [sys.executable, "-c", WATCHED, "env", "validate", "--all", "--search-dir", Path.cwd()],
    )
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stdout, snapshot()) == (0, "6 of 6 manifests are valid.\n", before), done.stderr


def test_a_broken_manifest_is_shown_as_broken_and_hides_nothing(demo):
    shutil.copytree(FOLDER, "benchmarks/nested/copy")
    for name, text in {"typo": "name: [", "date": "adopted_from: {reconciled: 2026-02-30}", ".": "name: x"}.items():
        Path("environments", name).mkdir(parents=True, exist_ok=True)
        Path("environments", name, "manifest.yaml").write_text(text)
        Path("environments", name, "config.yaml").touch()
    Path("benchmarks/loop").symlink_to("..")

    statuses = {each["name"]: each["status"] for each in demo.json("list")}
    assert {name for name in statuses if statuses[name] == "broken"} == {"nested/copy", "typo", "date", "."}
    assert (statuses["demo"], statuses["counter"]) == ("experimental", "validated")
    assert "manifest.yaml:2: This is not valid YAML" in demo("env", "validate", "typo", status=1).stderr
    reports = demo.json("env", "validate", "--all", status=1)
    assert sorted(report["ok"] for report in reports) == [False] * 4 + [True] * 6
    assert len({frozenset(report) for report in reports}) == 1
