"""A journal as JSON: what a checkpoint's records hold of a running rollout."""

import base64
from collections.abc import Mapping
from typing import Any

from gym_core.errors import InputError
from gym_core.records import FORMAT_VERSION, Change, Delete, Put
from gym_core.rollout.journal import CUT, OUTCOME, Journal
from gym_core.strict_json import JsonObject

_NAMED_STEPS = ("seed", "invoke_agent", "close_agent", "verify")


def boundary_of(records: Mapping[str, bytes], last_step: str) -> JsonObject:
    """`next` is for people and their tools. A restore goes by the journal alone."""
    upcoming = "return" if OUTCOME in records else last_step if last_step in _NAMED_STEPS else "loop"
    return {"next": upcoming, "journal": _packed(records)}


def ledger_of(records: Mapping[str, bytes], *, with_cuts: bool) -> JsonObject:
    """The fields of a policy model's record."""
    cuts: dict[str, dict[str, bytes]] = {}
    for slot, body in records.items():
        if with_cuts and slot.startswith(CUT):
            cuts.setdefault(slot.removeprefix(CUT).rpartition("/")[0], {})[slot] = body
    return {
        "rows": [_packed({slot: body for slot, body in records.items() if not slot.startswith(CUT)})],
        "generation_cuts": [
            {"model_call_id": step, "request_digest": step.split("/")[1], "continuation": _packed(saved)}
            for step, saved in cuts.items()
        ],
    }


def records_in(*packed: Any) -> dict[str, bytes]:
    """The inverse, checked by loading the journal."""
    records: dict[str, bytes] = {}
    for part in packed:
        if not isinstance(part, dict) or part.get("version") != FORMAT_VERSION:
            raise InputError("Another kind of server or a newer gym-core wrote this record. Restore it with that one.")
        records |= {slot: base64.b64decode(text, validate=True) for slot, text in part["records"].items()}
    Journal("restored", records)
    return records


def replacing(owner: str, records: Mapping[str, bytes]) -> list[Change]:
    return [Delete(owner), *(Put(owner, slot, body) for slot, body in records.items())]


def _packed(records: Mapping[str, bytes]) -> JsonObject:
    return {"version": FORMAT_VERSION, "records": {s: base64.b64encode(body).decode() for s, body in records.items()}}
