"""Takes the sentinel's steps in this process, and sees what each changes."""

import json
import random
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

from gym_adapters.environments.local import LocalSession
from gym_adapters.environments.resources import Resources
from gym_adapters.evaluation.player import Player
from gym_adapters.tracebacks import USER_ERRORS, describe
from gym_core import parts
from gym_core.parts import Parts
from gym_core.rollout.recording import Recording
from gym_core.rollout.sentinel import GLOBAL_RANDOM, Act, Seen

_PARTS = "_gym_parts"


async def act(
    acts: Sequence[Act],
    recordings: Sequence[Recording],
    player_of: Callable[[Recording, int, str], Player],
    watch: bool,
) -> list[Seen]:
    """A session that is saved for a later step stays open, as after a kill. The others are closed at the end."""
    players: dict[str, Player] = {}
    to_close: dict[Player, None] = {}
    seen: list[Seen] = []
    for each in acts:
        try:
            if each.is_fresh or each.session not in players:
                players[each.session] = player_of(recordings[each.recording], each.seed, each.session)
            player = players[each.session]
            to_close[player] = None
            seen.append(await _take(player, each, watch))
            if each.save and each.number < len(player.recording.actions):
                del to_close[player]
        except USER_ERRORS as error:
            seen.append(Seen(error=describe(error)))
    for player in to_close:
        with suppress(*USER_ERRORS):
            await player.session.close()
    return seen


async def _take(player: Player, act: Act, watch: bool) -> Seen:
    session = player.session
    assert isinstance(session, LocalSession)
    if act.restore is not None:
        saved, player.parts = _unpacked(act.restore)
        await session.restore(saved, player.parts)
    before = _fingerprints(session.instance, watch)
    said = json.dumps(await player.take(act.number, saves_state=act.save))
    for number in range(act.number + 1):  # They differ from play to play by design.
        said = said.replace(player.idempotency_key(number), f"(the idempotency key of step {number})")
    changed = [name for name, value in _fingerprints(session.instance, watch).items() if before.get(name) != value]
    state = None
    if act.save:
        snapshot = await session.save(f"sentinel-{act.number}", None)
        state = snapshot.state if snapshot else player.state
    return Seen(json.loads(said), None, None if state is None else _packed(state, player.parts), changed)


def _packed(state: bytes, its_parts: Parts) -> str:
    return json.dumps({_PARTS: parts.to_json(its_parts), "state": state.decode()}) if its_parts else state.decode()


def _unpacked(text: str) -> tuple[bytes, dict[str, bytes]]:
    if not text.startswith(f'{{"{_PARTS}"'):
        return text.encode(), {}
    packed = json.loads(text)
    return packed["state"].encode(), parts.whole_from_json(packed[_PARTS])


def _fingerprints(instance: Resources, watch: bool) -> dict[str, int]:
    found = {GLOBAL_RANDOM: hash(random.getstate())}
    for name, value in _variables(instance) if watch else ():
        with suppress(Exception):
            own = value.getstate() if isinstance(value, random.Random) else getattr(value, "__dict__", None)
            found[name] = hash(repr((value, own)))
    return found


def _variables(instance: Resources) -> Iterator[tuple[str, Any]]:
    """Of the instance, its classes, and the modules in their folders."""
    classes = [each for each in type(instance).__mro__ if each not in Resources.__mro__]
    folders = {folder for each in classes if (folder := _folder_of(sys.modules.get(each.__module__)))}
    modules = [each for each in list(sys.modules.values()) if _folder_of(each) in folders]
    scopes = {"self": vars(instance)} | {each.__name__: vars(each) for each in classes}
    scopes |= {Path(str(each.__file__)).stem: vars(each) for each in modules}
    for name in ("state", "task"):
        value = getattr(instance, name, None)
        scopes[name] = value if isinstance(value, dict) else getattr(value, "__dict__", {})
    for scope, variables in scopes.items():
        for name, value in list(variables.items()):
            is_ours = name.startswith(("__", "_gym_", "VERIFIER_FIXTURE")) or f"{scope}.{name}" in (
                "self.state",
                "self.task",
            )
            if not (is_ours or callable(value) or isinstance(value, ModuleType)):
                yield f"{scope}.{name}", value


def _folder_of(module: ModuleType | None) -> Path | None:
    return Path(file).parent if isinstance(file := getattr(module, "__dict__", {}).get("__file__"), str) else None
