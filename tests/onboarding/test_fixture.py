"""`gym env test` and `gym env publish`."""

from pathlib import Path

import pytest

from gym_adapters import Resources, VerifierFixture
from gym_adapters.engines import ScriptedEngine
from gym_core import ManifestError
from support.cases import thorough_except
from support.command import read_jsonl, write_jsonl
from support.files import METADATA, edit, snapshot

MANIFEST, APP = Path("environments/demo/manifest.yaml"), Path("resources_servers/demo/app.py")
CASES = Path("resources_servers/demo/tests/verifier_cases.jsonl")
SCORING = "float(self.state.total == self.task.expected_total)"


@pytest.fixture
def demo(quick):
    quick("env", "init", "--environment", "demo", "--stateful", *METADATA)
    return quick


def add_case(kind, total, **more):
    first, calls = read_jsonl(CASES)[0], [{"name": "add", "arguments": {"amount": total}}]
    write_jsonl(CASES, [*read_jsonl(CASES), first | {"name": kind, "kind": kind, "tool_calls": calls, **more}])


@pytest.mark.parametrize("name", thorough_except(["counter"], ["blackjack", "counter", "gsm8k", "guess_number"]))
def test_bundled_workloads_go_through_all_four_commands(quick, name):
    assert quick.json("env", "validate", name)["inferred_profile"] == "custom-gym-verifier"
    assert len(quick.json("env", "test", name)["cases"]) == 4
    assert quick.json("env", "publish", name)["status"] == "validated"
    assert "part of gym-core" in quick("env", "test", name, "--update-expected", status=1).stderr
    contract = ["--reward-range", -1 if name == "blackjack" else 0, 1, "--higher-is-better"]
    quick("env", "init", "--environment", "mine", "--reuse-verifier", name, *contract, *METADATA)
    assert quick.json("env", "publish", "mine")["verifier_cases"] == 4


@pytest.mark.parametrize(
    ("file", "old", "new", "said"),
    [
        (
            APP,
            SCORING,
            "0.5",
            [":1: 'right': The reward is 0.5, but the best end", ":2: 'wrong': The reward is 0.5, but the worst"],
        ),
        (APP, SCORING, "2.0", ["outside the range [0.0, 1.0]"]),
        (APP, SCORING, "float('nan')", ["Return a finite number"]),
        (APP, SCORING, "1 / 0", ["raised ZeroDivisionError: division by zero (app.py, line"]),
        (
            APP,
            SCORING,
            "__import__('os')._exit(3)",
            ["It crashed, or took over 120 s (--timeout), during the case 'right'"],
        ),
        (APP, "expected_total: int", "expected_total: int = 0", ["was expected, but it gave the reward 1.0"]),
        (APP, "import Path", "import Path\nimport absent", ["app.py:4:", "list it in requirements.txt"]),
        (APP, "VERIFIER_FIXTURE", "FIXTURE", ["exports no VERIFIER_FIXTURE"]),
        (MANIFEST, "higher_is_better: true", "higher_is_better: false", ["the best end of the range is 0.0"]),
        (MANIFEST, "determinism: unknown", "determinism: seeded", ["no case of the kind determinism"]),
        (CASES, '"expected_reward": 1.0', '"expected_reward": "1"', [":1: expected_reward:"]),
        (CASES, '"tool_calls"', '"toolcalls"', ["Did you mean 'tool_calls'?"]),
        (CASES, '"expected_error"', '"expected_reward": 0, "expected_error"', ["and no expected_reward"]),
    ],
)
def test_each_failure_is_named(demo, file, old, new, said):
    edit(file, old, new)
    detail = demo.json("env", "test", "demo", status=1)["error"]["detail"]
    assert all(each in detail for each in said), detail


def test_lower_is_better_partial_credit_tolerance_and_update(demo):
    edit(MANIFEST, "higher_is_better: true", "higher_is_better: false")
    edit(
        APP, SCORING, "print('chatter') or min(abs(self.state.total - 42) * (1 if self.state.total > 40 else 0.01), 1)"
    )
    right, wrong, malformed = read_jsonl(CASES)
    write_jsonl(CASES, [right | {"expected_reward": 0}, wrong | {"expected_reward": 1}, malformed])
    add_case("partial_credit", 9, expected_reward=0.3, tolerance=0.05)
    add_case("partial_credit", 2, expected_reward=0.3)
    before = CASES.read_bytes()
    assert "The reward is 0.4, not 0.3" in demo("env", "test", "demo", status=1).stderr

    edit(APP, ", 1)", ", 0.9)")
    demo("env", "test", "demo", "--update-expected", status=1)
    assert CASES.read_bytes() == before
    edit(APP, ", 0.9)", ", 1)")
    assert "(updated from 0.3)" in demo("env", "test", "demo", "--update-expected").stdout
    assert [case.get("expected_reward") for case in read_jsonl(CASES)] == [0, 1, None, 0.3, 0.4]
    assert len(demo.json("env", "test", "--resources-server", "demo")["cases"]) == 5


@pytest.mark.parametrize(("source", "status"), [("self.rng", 0), ("__import__('random')", 1)])
def test_seeded_determinism(demo, source, status):
    edit(APP, SCORING, f"{SCORING} if self.state.total else {source}.random()")
    add_case("determinism", 0, expected_reward=0.5)
    edit(MANIFEST, "determinism: unknown", "determinism: stochastic")
    assert demo.json("env", "test", "demo")["cases"][-1]["observed_rewards"] == []
    edit(MANIFEST, "determinism: stochastic", "determinism: seeded")
    assert (
        "Two runs with one seed" in demo("env", "test", "demo", "--update-expected", status=status).stderr
    ) == status


@pytest.mark.parametrize("first", ["", "__import__('os').fork() * 0 + "], ids=["alone", "with_a_child"])
def test_a_verifier_that_hangs_is_stopped(demo, hang, first):
    edit(APP, SCORING, first + hang.code)
    said = demo("env", "test", "demo", "--timeout", 3, status=1).stderr
    assert "took over 3 s (--timeout), during the case 'right'" in said
    assert hang.waited == 3


@pytest.mark.anyio
async def test_in_process_with_a_stand_in_judge(tmp_path):
    class Judged(Resources):
        async def verify(self, response):
            return await self.judge("grader", response.output_text) == "GOOD"

    request = {"responses_create_params": {"input": "Hi"}}
    cases = [
        {"name": "a", "kind": "full_reward", "request": request | {"response": "good"}, "expected_reward": 1},
        {"name": "b", "kind": "zero_reward", "request": request | {"response": "bad"}, "expected_reward": 0},
        {"name": "c", "kind": "malformed", "request": request, "expected_error": "response"},
    ]
    judge = ScriptedEngine(lambda asked: asked.messages[0]["content"].upper())
    fixture = VerifierFixture(Judged, write_jsonl(tmp_path / "cases.jsonl", cases), judges={"grader": judge})
    assert [case["observed_rewards"] for case in fixture.check()] == [[1], [0], []]
    with pytest.raises(ManifestError, match="best end of the range is 5"):
        fixture.check((0, 5))


def test_publish_refuses_placeholders_and_writes_nothing(quick):
    quick("env", "init", "--benchmark", "demo")
    said = quick("env", "publish", "demo", status=1).stderr
    assert all(
        f" {each}" in said
        for each in ("description:", "authors.0:", "canonical_split:", "licensing:", "placeholder task")
    )

    manifest = Path("benchmarks/demo/manifest.yaml")
    for old, new in {"'TODO: say what demo tests.'": "Todo list sums.", "- TODO": "- Ada", ": TODO": ": test"}.items():
        edit(manifest, old, new)
    edit(manifest, "licensing: unknown", "licensing: LicenseRef-Mine")
    assert "placeholder task" in quick("env", "publish", "demo", status=1).stderr
    write_jsonl("benchmarks/demo/data/example.jsonl", [{"question": "What is 2 + 2?", "expected_answer": "4"}])
    before = {name: content for name, content in snapshot().items() if "__pycache__" not in name}
    assert quick.json("env", "publish", "demo") == {
        "name": "demo",
        "version": "0.1.0",
        "kind": "benchmark",
        "status": "experimental",
        "manifest_path": str(manifest.absolute()),
        "verifier_cases": 3,
    }
    assert snapshot() == before
