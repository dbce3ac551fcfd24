"""The part of a manifest that a trainer asks for, where several agents share one rollout."""

from collections.abc import Mapping

from gym_core.checkpoint.segments import kind_of_agent
from gym_core.errors import InputError, did_you_mean
from gym_core.strict_json import JsonObject

_FILTERS = ("agent_instance", "agent_kind", "model_ref")


def filtered(manifest: JsonObject, filters: Mapping[str, str], server_name: str) -> JsonObject:
    """Failures name no agent, so each stays under every filter."""
    for name in filters:
        if name not in _FILTERS:
            raise InputError(f"{name!r:.60} is no filter. Use {', '.join(_FILTERS)}.{did_you_mean(name, _FILTERS)}")

    def is_wanted(record: JsonObject) -> bool:
        agent = record.get("agent_instance")
        own = {"agent_instance": agent, "agent_kind": kind_of_agent(agent), "model_ref": server_name}
        return all(own[name] == wanted for name, wanted in filters.items())

    return manifest | {"records": list(filter(is_wanted, manifest["records"]))}
