"""A TextArena game. With several players, the model plays every seat."""

from collections.abc import Mapping
from typing import Any, ClassVar

import textarena
from textarena.envs.registration import ENV_REGISTRY

from gym_adapters.environments.resources import Resources
from gym_adapters.foreign.seeded import OwnGenerators, Seeded, code_of, subclass, whole_option
from gym_adapters.tracebacks import USER_ERRORS
from gym_core import InputError
from gym_core.errors import did_you_mean
from gym_core.strict_json import JsonObject

# A game refuses a number only by failing. Some that are for two do not refuse one.
_NUMBERS_OF_PLAYERS = (2, 1, *range(3, 16))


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
        self.generators = OwnGenerators(seed := self.choose_seed())
        self.seen: dict[int, str] = {}
        with self.generators.in_place(self.__gym_step__):
            self.game = textarena.make(self.game_id, **self.options)
            self.game.reset(num_players=self.players, seed=seed, **self.task.reset)
            return self._next_observation()

    def respond(self, message: str) -> tuple[str, bool]:
        with self.generators.in_place(self.__gym_step__):
            is_over, _ = self.game.step(message)
            self.count_step(None)
            self.is_terminated = bool(is_over)
            return "" if is_over else self._next_observation(), self.is_terminated

    def verify(self, response: object) -> JsonObject:
        with self.generators.in_place(self.__gym_step__):
            rewards, about = self.game.close()
        seats = range(self.players)
        if not self.is_terminated:  # It was cut short, and a game gives no rewards before its end.
            rewards = dict.fromkeys(seats, 0.0)
        verdict = self.verdict() | {"reward": (rewards or {}).get(0), "game_info": {str(n): about[n] for n in seats}}
        verdict["gave_up"] = any(about[seat].get("invalid_move") for seat in seats)
        if self.players > 1:
            verdict["seat_rewards"] = {str(seat): reward for seat, reward in (rewards or {}).items()}
        return verdict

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
