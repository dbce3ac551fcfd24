"""The metrics that someone else's server works out from a run's results, such as a benchmark's official score."""

from typing import Any, Self

from attrs import field, frozen

from gym_core.rollout.task import PARAMS
from gym_core.strict_json import JsonObject, finite

ROUTE = "/aggregate_metrics"

_BULKY = ("response", PARAMS, "ng_agent_observations", "ng_model_call_capture", "ng_trajectory")
_OF_THE_RESPONSE = ("usage", "incomplete_details")
_MERGED = ("agent_metrics", "key_metrics")


def as_sent(result: JsonObject) -> JsonObject:
    """Without its conversation, as NeMo Gym's collector sends it."""
    sent = {name: value for name, value in result.items() if name not in _BULKY and not name.startswith("_gym_")}
    response = result.get("response") or {}
    kept = {name: response[name] for name in _OF_THE_RESPONSE if response.get(name) is not None}
    return sent | {"response": kept} if kept else sent


@frozen
class ServerMetrics:
    reply: JsonObject = field(factory=dict)
    """Empty where there is no such server."""
    error: str | None = None

    @classmethod
    def in_reply(cls, reply: Any) -> Self | None:
        is_sound = isinstance(reply, dict) and any(name in reply for name in _MERGED)
        return cls(reply) if is_sound and all(isinstance(reply.get(name, {}), dict) for name in _MERGED) else None

    def added_to(self, ours: JsonObject) -> JsonObject:
        """NeMo Gym's readers find the server's names in the usual place. A name that both have keeps our meaning."""
        if self.error:
            return ours | {"server_metrics_error": self.error}
        if not self.reply:
            return ours
        merged = {name: self.reply.get(name, {}) | ours[name] for name in _MERGED}
        return ours | merged | {"server_metrics": self.reply}

    def headline(self) -> dict[str, float]:
        """Its key metrics, less the mean of each field, which every server gives."""
        numbers = {name: finite(value) for name, value in self.reply.get("key_metrics", {}).items()}
        return {name: value for name, value in numbers.items() if value is not None and not name.startswith("mean/")}

    def in_a_summary(self) -> JsonObject:
        if self.error:
            return {"server_metrics_error": self.error}
        return {"server_metrics": self.reply.get("key_metrics", {})} if self.reply else {}
