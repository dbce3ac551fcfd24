"""Tools that change a saved state: the model must bring a counter to a given value."""

from pathlib import Path

from pydantic import BaseModel

from gym_adapters import Resources, VerifierFixture, tool
from gym_core import Response


class Task(BaseModel):
    initial_count: int
    expected_count: int


class State(BaseModel):
    count: int = 0


class Counter(Resources):
    checkpoint_mode = "exported"
    checkpoint_verify = "replay"
    task: Task
    state: State

    def seed(self) -> None:
        self.state.count = self.task.initial_count

    @tool
    def increment_counter(self, count: int) -> dict[str, bool]:
        """Add to the counter."""
        self.state.count += count
        return {"success": True}

    @tool
    def get_counter_value(self) -> dict[str, int]:
        """Read the counter."""
        return {"count": self.state.count}

    def verify(self, response: Response) -> float:
        return float(self.state.count == self.task.expected_count)


VERIFIER_FIXTURE = VerifierFixture(Counter, Path(__file__).parent / "tests" / "verifier_cases.jsonl")
