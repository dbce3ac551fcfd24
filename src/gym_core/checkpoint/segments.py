"""What newer versions of NeMo Gym add to the prefix of a path. Each segment is optional, and their order is fixed:

/ng-rollout/KEY/ng-agent-instance/NAME/training-token-capture/ng-sampling/VALUES/ng-trace/TRACEPARENT/v1/...
"""

import re

from attrs import frozen

from gym_core.checkpoint.call_sampling import ROW_KEY, UNTRAINED, CallSampling
from gym_core.strict_json import JsonObject

_PREFIX = re.compile(
    r"(?=/ng-(?:rollout|sampling|trace)/)"
    r"(?:(?P<rollout>/ng-rollout/[^/]*)"
    r"(?:/ng-agent-instance/(?P<agent>[a-z][a-z0-9_-]*(?:\.[a-z0-9_-]+)?))?"
    r"(?P<captured>/training-token-capture)?)?"
    r"(?:/ng-sampling/(?P<sampling>[^/]+))?"
    r"(?:/ng-trace/[^/]+)?"
    r"(?=/|\Z)"
)
_VERIFIER = "verify"


@frozen
class Segments:
    agent_instance: str | None = None
    encoded_sampling: str | None = None

    @property
    def sampling(self) -> CallSampling | None:
        return CallSampling.in_segment(self.encoded_sampling)

    @property
    def is_trained(self) -> bool:
        """A verifier or a judge may call the policy under a rollout's key."""
        return self.encoded_sampling != UNTRAINED and kind_of_agent(self.agent_instance) != _VERIFIER

    def put_in(self, row: JsonObject) -> JsonObject:
        """The row with the path's sampling values, since a rollout reads them from there."""
        sampling = self.sampling
        return row | {ROW_KEY: sampling.values} if sampling else row


NO_SEGMENTS = Segments()


def split_segments(path: str) -> tuple[Segments, str]:
    """The segments in a path or a URL, and that with only the prefix which NeMo Gym 0.7.0 has."""
    found = _PREFIX.search(path)
    if found is None:
        return NO_SEGMENTS, path
    kept = (found["rollout"] or "") + (found["captured"] or "")
    return Segments(found["agent"], found["sampling"]), path[: found.start()] + kept + path[found.end() :]


def kind_of_agent(instance: str | None) -> str | None:
    """`debater` for `debater.1`."""
    return instance and instance.partition(".")[0]
