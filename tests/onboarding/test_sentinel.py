"""Each kind of fault is planted in an environment that passes its cases, and the sentinel names it."""

from pathlib import Path

import pytest

from support.cases import thorough_except
from support.command import write_jsonl
from support.files import METADATA, edit

APP, MANIFEST = Path("resources_servers/demo/app.py"), Path("environments/demo/manifest.yaml")
SOURCE = """
import os, random, tempfile
from pathlib import Path
from pydantic import BaseModel
from gym_adapters import Resources, VerifierFixture, tool

SHARED = {}

class Task(BaseModel):
    expected_total: int

class State(BaseModel):
    total: int = 0

class Sound(Resources):
    task: Task
    def store(self): return self.state.__dict__
    def extra(self): return 0
    def seed(self): self.store()["total"] = 0
    @tool
    def add(self, amount: int):
        self.store()["total"] = self.store().get("total", 0) + amount
        return {"total": self.store()["total"], "extra": self.extra()}
    def verify(self, response):
        return float(self.store().get("total") == self.task.expected_total)

class Demo(Sound):
    %s

VERIFIER_FIXTURE = VerifierFixture(Demo, Path(__file__).parent / "tests" / "verifier_cases.jsonl")
"""
EXPORTED = 'checkpoint_mode = "exported"; state: State'
REPLAYS = EXPORTED + '; checkpoint_verify = "replay"'
ON_SELF = "def store(self): return vars(self).setdefault('kept', {})"
TIMED = "def verify(self, response): return {'reward': super().verify(response), 'seconds': os.times().elapsed}"
CLEARS = "def verify(self, response): return [super().verify(response), self.seed()][0]"
ONCE = """def verify(self, response):
        is_fresh = (path := Path(self.state.ticket)).exists(); path.unlink(missing_ok=True)
        return super().verify(response) * is_fresh"""
TICKET = """class State(BaseModel):
        total: int = 0
        ticket: str = ""
    checkpoint_mode = "exported"; checkpoint_verify = "replay"; state: State
    def seed(self): self.state.ticket = tempfile.mkstemp(dir=".")[1]"""

FAULTS = {
    "an attribute": ([EXPORTED, ON_SELF], ["State is kept outside", "step 1 (add)", "self.kept was not saved"]),
    "a global": (
        [EXPORTED, "def store(self): return SHARED"],
        ["Sessions share", "step 1 (add): output.total", "app.SHARED"],
    ),
    "a class attribute": (
        [EXPORTED, "kept = {}", "def store(self): return self.kept"],
        ["Sessions share", "Demo.kept"],
    ),
    "a shared secret": (
        [EXPORTED, "def seed(self): Demo.secret = self.rng.random()", "def extra(self): return self.secret"],
        ["Sessions share", "output.extra", "Demo.secret"],
    ),
    "the random module": (
        [EXPORTED, "def extra(self): return random.random()"],
        ["Unseeded", "output.extra", "random module"],
    ),
    "the system's chance": ([EXPORTED, "def extra(self): return os.urandom(8).hex()"], ["Unseeded", "step 1 (add)"]),
    "the order of a set": ([EXPORTED, "def extra(self): return ''.join(set('abcdefghijkl'))"], ["Unseeded"]),
    "a file of its own": (
        [TICKET, "def extra(self): return (file := open(self.state.ticket, 'a')).write('x') + file.tell()"],
        ["State is kept outside", "step 1 (add): output.extra", "a file or a service"],
    ),
    "stateless": (['checkpoint_mode = "stateless"', ON_SELF], ['False "stateless"', "step 1 (add)", "self.kept"]),
    "a verify that clears the state": (
        [REPLAYS, CLEARS],
        ['False "replay"', "verify: state.total was 42"],
    ),
    "a verify that uses a file up": ([TICKET, ONCE], ['False "replay"', "verify: reward was 1.0 and is 0.0"]),
}
USUAL_FAULTS = ["an attribute", "a shared secret", "the random module", "a verify that clears the state"]


@pytest.fixture
def plant(quick):
    def planted(*lines):
        APP.write_text(SOURCE % "\n    ".join(lines))
        return quick

    quick("env", "init", "--environment", "demo", "--stateful", *METADATA)
    return planted


@pytest.mark.parametrize("fault", thorough_except(USUAL_FAULTS, FAULTS))
def test_a_fault_is_named_with_its_step_and_field(plant, fault, request):
    if fault == "the order of a set":
        request.getfixturevalue("new_interpreters")  # Forks share a hash seed.
    lines, words = FAULTS[fault]
    said = plant(*lines)("env", "test", "demo", status=1).stderr
    assert [word for word in ["verifier_cases.jsonl:", *words] if word not in said] == [], said


def test_a_false_state_none(plant):
    edit(MANIFEST, "state: per_session", "state: none")
    said = plant(EXPORTED)("env", "test", "demo", status=1).stderr
    assert "False `state: none`" in said and "step 2 (add): output.total" in said and "state.total" in said


def test_sessions_that_share_only_their_task(plant):
    write_jsonl(
        "environments/demo/data/example.jsonl", [{"responses_create_params": {"input": "Go."}, "expected_total": 7}]
    )
    shares = ["def seed(self): SHARED['goal'] = self.task.expected_total", "def extra(self): return SHARED['goal']"]
    assert "Sessions share" in plant(EXPORTED, *shares)("env", "test", "demo", status=1).stderr
    by_a_tool = "def extra(self): SHARED['goal'] = self.task.expected_total"
    reads = "def verify(self, response): return self.store()['total'] == SHARED['goal']"
    assert "Sessions share" in plant(ON_SELF, by_a_tool, reads)("env", "test", "demo", status=1).stderr


@pytest.mark.parametrize(
    ("lines", "detail"),
    [
        ([REPLAYS, "def extra(self): random.random(); return self.rng.random()"], "6 restores"),
        ([EXPORTED, "def extra(self): return self.idempotency_key", TIMED], "6 restores"),
        (['checkpoint_verify = "replay"', ON_SELF], "restart_only"),
        (
            [
                'checkpoint_mode = "exported"',
                ON_SELF,
                "def export_snapshot(self, checkpoint_id): return self.store()",
                "def restore_state(self, saved): self.kept = saved",
            ],
            "6 restores",
        ),
    ],
)
def test_what_is_sound_passes(plant, lines, detail):
    sentinel = plant(*lines).json("env", "test", "demo")["sentinel"]
    assert sentinel["verdict"] == "passed" and detail in sentinel["detail"]


def test_declared_chance_is_no_fault_and_no_proof(plant):
    edit(MANIFEST, "determinism: unknown", "determinism: stochastic")
    assert plant(*FAULTS["the random module"][0]).json("env", "test", "demo")["sentinel"]["verdict"] == "skipped"
    unused = "def extra(self): random.random()"
    assert "kept outside" in plant(EXPORTED, ON_SELF, unused)("env", "test", "demo", status=1).stderr


def test_a_case_that_passes_only_once(plant):
    first = "Path('pid').exists() or Path('pid').write_text(str(os.getpid()))"
    later = "def extra(self): assert os.getpid() == int(Path('pid').read_text())"
    assert "Unsteady answers" in plant(EXPORTED, first, later)("env", "test", "demo", status=1).stderr
