"""A game of chance. Cards come from `self.rng`, so a recovered hand draws the cards that it would have drawn."""

import re
from pathlib import Path

from pydantic import BaseModel

from gym_adapters import Resources, VerifierFixture
from gym_core import Response

RANKS = {"A": 1, **{str(pips): pips for pips in range(2, 11)}, "J": 10, "Q": 10, "K": 10}


def total(hand: list[str]) -> int:
    low = sum(RANKS[card] for card in hand)
    return low + 10 if "A" in hand and low <= 11 else low


class Task(BaseModel):
    dealer_stands_on: int = 17


class State(BaseModel):
    player: list[str] = []
    dealer: list[str] = []
    reward: float = -1.0  # A hand that is never played out is lost.


class Blackjack(Resources):
    checkpoint_mode = "exported"
    checkpoint_verify = "replay"
    task: Task
    state: State

    def seed(self) -> str:
        self.state.player = [self.draw(), self.draw()]
        self.state.dealer = [self.draw()]
        return self.prompt()

    def respond(self, message: str) -> tuple[str, bool]:
        move = re.search(r"\b(hit|stand)\b", message.lower())
        if move is None:
            return "That is neither hit nor stand. You lose the hand.", True
        if move[1] == "hit":
            self.state.player.append(self.draw())
            if total(self.state.player) > 21:
                return f"You draw {self.state.player[-1]} and go bust.", True
            return self.prompt(), False
        while total(self.state.dealer) < self.task.dealer_stands_on:
            self.state.dealer.append(self.draw())
        player, dealer = total(self.state.player), total(self.state.dealer)
        self.state.reward = 1.0 if dealer > 21 or player > dealer else 0.0 if player == dealer else -1.0
        return f"You have {player} and the dealer has {dealer}.", True

    def verify(self, response: Response) -> float:
        return self.state.reward

    def draw(self) -> str:
        return self.rng.choice(list(RANKS))

    def prompt(self) -> str:
        hand = self.state.player
        return f"You hold {' '.join(hand)} ({total(hand)}). The dealer shows {self.state.dealer[0]}. Hit or stand?"


VERIFIER_FIXTURE = VerifierFixture(Blackjack, Path(__file__).parent / "tests" / "verifier_cases.jsonl")
