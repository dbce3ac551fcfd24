"""The rollouts whose loops run in this process, as one participant."""

from collections.abc import Iterable, Sequence

from gym_adapters.control.host import ParticipantHost
from gym_adapters.environments.session import Environment
from gym_adapters.runtime.runner import Runner
from gym_adapters.runtime.settings import Settings
from gym_adapters.storage import checkpoints
from gym_adapters.threads import call
from gym_core import Entry
from gym_core.strict_json import JsonObject


class OwnRollouts(ParticipantHost):
    """Their journals are copied whole, so a record only says from which checkpoint a session is continued."""

    def __init__(self, settings: Settings, environments: Iterable[Environment]) -> None:
        super().__init__("agent", "rollouts")
        self._settings = settings
        classes = dict.fromkeys(getattr(each, "resources", None) for each in environments)
        self._releases = list(filter(None, (getattr(each, "release_snapshots", None) for each in classes)))
        self.keeps_external_state = bool(self._releases)

    async def export(self, entry: Entry, checkpoint_id: str) -> JsonObject:
        continues = await entry.value.snapshot(checkpoint_id) if isinstance(entry.value, Runner) else entry.value
        return {"session": {"continues": continues}, "episode": {"journal": checkpoints.JOURNAL}}

    async def install(self, entry: Entry, record: JsonObject) -> None:
        entry.value = record["session"]["continues"]

    async def release(self, kept: Sequence[str]) -> None:
        for release in self._releases:
            await call(release, kept)

    def on_admission(self, is_open: bool) -> None:
        self._settings.timeouts.hold(not is_open)
