"""The settings that a journal is bound to. Mixing two sets of them in one run would give wrong results."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

from attrs import asdict, evolve, frozen

from gym_core import strict_json
from gym_core.errors import RunChangedError
from gym_core.records import Put
from gym_core.strict_json import JsonObject

OWNER, SLOT = "run", "binding"
MODEL_ROOT = "model root"
"""Ends the name of a setting that says what a server has loaded. Not every server tells, or always did."""


class Digests(NamedTuple):
    """A setting that is a digest, which an older journal may hold in its former spelling."""

    today: str
    former: str


@frozen
class Binding:
    run_id: str
    """Random. It keeps the idempotency keys of two runs apart."""
    settings: JsonObject
    allowed_changes: list[JsonObject]

    @classmethod
    def bind(cls, stored: bytes | None, settings: Mapping[str, Any], *, run_id: str, allow_changes: bool) -> Self:
        """The binding to go on with: a new one under `run_id`, or the stored one if `settings` agree with it."""
        digests = {name: value for name, value in settings.items() if isinstance(value, Digests)}
        now = strict_json.loads(strict_json.dumps({**settings, **{name: each.today for name, each in digests.items()}}))
        if stored is None:
            return cls(run_id, now, [])
        old = cls(**strict_json.loads(stored))
        now |= {name: each.former for name, each in digests.items() if old.settings.get(name) == each.former}
        known_before = {name: value for name, value in old.settings.items() if name.endswith(MODEL_ROOT)}
        now = known_before | now
        changes = [
            {"setting": name, "was": old.settings.get(name), "now": now.get(name)}
            for name in old.settings | now
            if old.settings.get(name) != now.get(name) and (name in old.settings or not name.endswith(MODEL_ROOT))
        ]
        if changes and not allow_changes:
            named = "; ".join(f"{c['setting']} (was {_shown(c['was'])}, now {_shown(c['now'])})" for c in changes)
            raise RunChangedError(f"This run began with other settings. Changed: {named}.")
        return evolve(old, settings=now, allowed_changes=old.allowed_changes + changes)

    def record(self) -> Put:
        return Put(OWNER, SLOT, strict_json.dumps(asdict(self)))


def _shown(value: object) -> str:
    return "unset" if value is None else f"{value!r:.100}"
