"""A TextArena game. With several players, the model plays every seat."""

from collections.abc import Mapping
from typing import Any, ClassVar

import textarena
from textarena.envs.registration import ENV_REGISTRY

from gym_adapters.environments.resources import Resources
from gym_adapters.foreign.generators import OwnGenerators
from gym_adapters.foreign.seeded import Seeded, code_of, subclass, whole_option
from gym_adapters.tracebacks import USER_ERRORS
from gym_core import InputError, Response
from gym_core.errors import did_you_mean
from gym_core.strict_json import JsonObject, finite

# A game refuses a number only by failing. Some that are for two do not refuse one.
_NUMBERS_OF_PLAYERS = (2, 1, *range(3, 16))
_MOVES_TO_FORFEIT = 5


def environment(name: str, options: Mapping[str, Any]) -> type[Resources]:
    """The options are `players`, and those of `textarena.make`."""
    if name not in ENV_REGISTRY:
        raise InputError(f"TextArena has no game {name!r}.{did_you_mean(name, ENV_REGISTRY)}")
    asked = whole_option(options, "players")
    own = {key: value for key, value in options.items() if key != "players"}
    refusals = []
    for players in (asked,) if asked else _NUMBERS_OF_PLAYERS:
        try:
            with OwnGenerators(0).in_place():
                game = textarena.make(name, **own)
                game.reset(num_players=players, seed=0)
        except (AssertionError, ValueError) as refusal:
            refusals.append(str(refusal))
        except USER_ERRORS as error:
            raise InputError(f"TextArena cannot start {name}: {type(error).__name__}: {error}") from None
        else:
            source = code_of(_unwrapped(game)), players
            return subclass(TextArenaGame, f"textarena:{name}", source, game_id=name, players=players, options=own)
    raise InputError(f"TextArena cannot start {name}: {' Or: '.join(dict.fromkeys(refusals[:2]))}")


class TextArenaGame(Seeded):
    game_id: ClassVar[str]
    players: ClassVar[int]

    def seed(self) -> str:
        seed = self.choose_seed()
        self.seen: dict[int, str] = {}
        with self.playing():
            self.game = textarena.make(self.game_id, **self.options)
            self.game.reset(num_players=self.players, seed=seed, **self.task.reset)
            return self._next_observation()

    def respond(self, message: str) -> tuple[str, bool]:
        with self.playing():
            is_over, _ = self.game.step(message)
            self.count_step(None)
            self.is_terminated = self.is_over = bool(is_over)
            return "" if is_over else self._next_observation(), self.is_terminated

    def verify(self, response: Response) -> JsonObject:
        verdict, seats = self.verdict(response, 0.0), range(self.players)
        with self.playing():
            if verdict["gave_up"] and self.players == 1:
                self._forfeit()
            rewards, about = self.game.close()
        rewards = rewards or {}
        verdict["game_info"] = {str(seat): about[seat] for seat in seats}
        verdict["gave_up"] |= any(about[seat].get("invalid_move") for seat in seats)
        if not self.is_over:
            # A draw would reward the seat that was losing, and a loss the one whose context did not fill up first.
            return verdict | {"reward": min(finite(rewards.get(0)) or 0.0, 0.0), "mask_sample": self.players > 1}
        if self.players > 1:
            verdict["seat_rewards"] = {str(seat): reward for seat, reward in rewards.items()}
        return verdict | {"reward": rewards.get(0)}

    def _forfeit(self) -> None:
        """So that leaving costs at least what the game takes for invalid moves."""
        for _ in range(_MOVES_TO_FORFEIT):
            if self.game.step("")[0]:
                return

    def _next_observation(self) -> str:
        """Most games repeat the whole history, of which the conversation has all but the end."""
        player, observation = self.game.get_observation()
        if self.players > 1:
            self._gym_current().notes.seat = str(player)
        if not isinstance(observation, str):  # A "-raw" game gives only its new messages.
            return "\n".join(f"[{self._name_of(sender)}] {text}" for sender, text, *_ in observation)
        before, self.seen[player] = self.seen.get(player, ""), observation
        return observation.removeprefix(before).strip("\n") or observation.strip("\n")

    def _name_of(self, sender: int) -> str:
        return str(self.game.state.role_mapping.get(sender, f"Player {sender}"))


def _unwrapped(game: Any) -> object:
    while isinstance(game, textarena.Wrapper):
        game = game.env
    return game
