"""Takes the sentinel's steps in this process, and sees what each changes.

The sentinel tests what a runner relies on. It interleaves sessions and restores them at steps of its own choosing, so
it has a driver for each and no runner.
"""

import json
import math
import random
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

from gym_adapters.environments.driver import SessionDriver
from gym_adapters.environments.local import LocalEnvironment, LocalSession
from gym_adapters.environments.resources import Resources
from gym_adapters.runtime.services import Services
from gym_adapters.timeouts import Clock
from gym_adapters.tracebacks import USER_ERRORS, describe
from gym_core import parts
from gym_core.identity import digest
from gym_core.parts import Parts
from gym_core.rollout.actions import StepContext
from gym_core.rollout.recording import Recording
from gym_core.rollout.seeds import Seeds
from gym_core.rollout.sentinel import GLOBAL_RANDOM, Act, Seen
from gym_core.rollout.task import Task

_PARTS = "_gym_parts"


async def act(
    acts: Sequence[Act], recordings: Sequence[Recording], environment: LocalEnvironment, services: Services, watch: bool
) -> list[Seen]:
    """A session that is saved for a later step stays open, as after a kill. The others are closed at the end."""
    subjects: dict[str, _Subject] = {}
    to_close: dict[_Subject, None] = {}
    seen: list[Seen] = []
    for each in acts:
        try:
            if each.is_fresh or each.session not in subjects:
                seeds = Seeds(each.seed, each.session, "0-0")
                subjects[each.session] = _Subject(environment, recordings[each.recording], seeds, services)
            subject = subjects[each.session]
            to_close[subject] = None
            seen.append(await subject.take(each, watch))
            if each.save and each.number < len(subject.recording.actions):
                del to_close[subject]
        except USER_ERRORS as error:
            seen.append(Seen(error=describe(error)))
    for subject in to_close:
        with suppress(*USER_ERRORS):
            await subject.session.close()
    return seen


class _Subject:
    """One session. `recording` takes on each answer that it gives."""

    def __init__(self, environment: LocalEnvironment, recording: Recording, seeds: Seeds, services: Services) -> None:
        self.recording = recording
        self.session = LocalSession(environment, Task.from_row(recording.row))
        self._seeds = seeds
        self._driver = SessionDriver(self.session, services.judges)
        self._no_limit = Clock(services.timeouts, math.inf, lambda: None)
        self._state: bytes | None = None
        self._parts: dict[str, bytes] = {}
        self._is_over = False

    async def take(self, act: Act, watch: bool) -> Seen:
        if act.restore is not None:
            saved, self._parts = _unpacked(act.restore)
            await self.session.restore(saved, self._parts)
        before = _fingerprints(self.session.instance, watch)
        answer = await self._answer(act)
        self.recording = self.recording.with_answer(act.number, answer)
        said = json.dumps(answer)
        for number in range(act.number + 1):  # They differ from play to play by design.
            said = said.replace(self._idempotency_key(number), f"(the idempotency key of step {number})")
        after = _fingerprints(self.session.instance, watch)
        changed = [name for name, value in after.items() if before.get(name) != value]
        state = None
        if act.save:
            snapshot = await self.session.save(f"sentinel-{act.number}", None)
            state = snapshot.state if snapshot else self._state
        return Seen(json.loads(said), None, None if state is None else _packed(state, self._parts), changed)

    async def _answer(self, act: Act) -> Any:
        """A game that has ended early gives none to the moves that are left."""
        actions = self.recording.actions
        is_verify = act.number == len(actions)
        if self._is_over and not is_verify:
            return None
        so_far = sum(each.answer is not None for each in actions[: act.number])
        context = StepContext(self._seeds, so_far, self._idempotency_key(act.number), act.save)
        result = await self._driver.step(self.recording.action(act.number), context, self._no_limit)
        self._state = result.state
        parts.update(self._parts, result.parts)
        answer, self._is_over = (result.reply, True) if is_verify else actions[act.number].read(result.reply)
        return answer

    def _idempotency_key(self, number: int) -> str:
        return digest(self._seeds.session_name, number)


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
