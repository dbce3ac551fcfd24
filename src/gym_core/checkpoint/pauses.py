"""A trainer's pause and weight version, where its rollouts run on servers.

The trainer sends the whole state each time, so a repeat changes nothing. A model server cuts its generations and labels
new tokens with the version. A server that runs loops stops its timeouts, since its model calls are being held.
"""

from collections.abc import Mapping
from typing import Annotated, Self

from pydantic import Field

from gym_core.checkpoint.declarations import Kind
from gym_core.checkpoint.messages import Strict
from gym_core.checkpoint.replies import EXTENSION, Status
from gym_core.records import Put

PAUSE_PATH = "/gym-core/pause"
OWNER, SLOT = "pause", "pause"

NEEDS_OUR_MODEL_SERVER = (
    "An EpisodeServer calls the model itself, so only a gym-core model server can pause it or give its tokens a "
    "version. Start that with checkpoint.policy on (--policy) and with a --store, so that a restart forgets neither, "
    "and name it in participants=."
)


class Pause(Strict):
    paused: bool = False
    version: Annotated[int, Field(ge=0, lt=2**63)] | None = None

    @classmethod
    def from_record(cls, record: bytes | None) -> Self:
        return cls.model_validate_json(record or b"{}")

    def record(self) -> Put:
        return Put(OWNER, SLOT, self.model_dump_json().encode())


def servers_to_tell(statuses: Mapping[str, Status]) -> list[str]:
    """The model servers come last, so that no call of theirs is held while its caller's timeout runs."""
    ours = [url for url, each in statuses.items() if EXTENSION in each.features and each.kind is not Kind.RESOURCES]
    return sorted(ours, key=lambda url: statuses[url].kind is Kind.MODEL)


def can_pause(statuses: Mapping[str, Status]) -> bool:
    """One policy that went on sampling would be enough to spoil a row."""
    models = [each for each in statuses.values() if each.kind is Kind.MODEL]
    return bool(models) and all(each.stores_pauses for each in models)
