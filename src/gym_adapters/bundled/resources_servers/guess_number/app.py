"""A text game: find a secret number from hints."""

import re
from pathlib import Path

from pydantic import BaseModel, PositiveInt

from gym_adapters import Resources, VerifierFixture
from gym_core import Response


class Task(BaseModel):
    highest: PositiveInt = 10
    guesses: PositiveInt = 5


class State(BaseModel):
    secret: int = 0
    guesses_used: int = 0
    won: bool = False


class GuessNumber(Resources):
    checkpoint_mode = "exported"
    checkpoint_verify = "replay"
    task: Task
    state: State

    def seed(self) -> None:
        self.state.secret = self.rng.randint(1, self.task.highest)

    def respond(self, message: str) -> tuple[str, bool]:
        self.state.guesses_used += 1
        out_of_guesses = self.state.guesses_used >= self.task.guesses
        number = re.search(r"[0-9]{1,9}", message)
        if number is None:
            return f"Say a number from 1 to {self.task.highest}.", out_of_guesses
        guess = int(number[0])
        self.state.won = guess == self.state.secret
        if self.state.won:
            return "Correct!", True
        return f"Too {'low' if guess < self.state.secret else 'high'}. Guess again.", out_of_guesses

    def verify(self, response: Response) -> float:
        return float(self.state.won)


VERIFIER_FIXTURE = VerifierFixture(GuessNumber, Path(__file__).parent / "tests" / "verifier_cases.jsonl")
