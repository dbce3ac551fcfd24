"""A journal as JSON: what a checkpoint's records hold of a running rollout."""

import base64
from collections.abc import Mapping
from typing import Any

from gym_core.errors import InputError
from gym_core.migrations import BOUNDARY, version_in
from gym_core.parts import SHARED
from gym_core.records import Change, Delete, Put
from gym_core.rollout.cuts import CUT
from gym_core.rollout.journal import OUTCOME, Journal
from gym_core.strict_json import JsonObject

_NAMED_STEPS = ("seed", "invoke_agent", "close_agent", "verify")
_NAME = "This record"
_OWNER = "rollout/restored"  # As in a journal, so that one migration can serve both.


def boundary_of(records: Mapping[str, bytes], last_step: str) -> JsonObject:
    """`next` is for people and their tools. A restore goes by the journal alone."""
    upcoming = last_step if last_step in _NAMED_STEPS else "loop"
    if OUTCOME in records:
        upcoming = "return"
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
    try:
        [version] = {version_in(part, "version") for part in packed} or {BOUNDARY.version}
    except ValueError:
        raise InputError("Another kind of server wrote this record. Restore it with that one.") from None
    BOUNDARY.check(version, _NAME, InputError)  # First, since a newer one may be packed in another way.
    stored = [
        Put(_OWNER, slot, base64.b64decode(text, validate=True))
        for part in packed
        for slot, text in part["records"].items()
    ]
    records = {each.slot: each.body for each in BOUNDARY.upgraded(stored, version, _NAME, InputError)}
    if any(slot.startswith(SHARED) for slot in records):  # Nothing has checked it, and others would get it too.
        raise InputError("A shared part belongs in the index, and not in a record.")
    Journal("restored", records)
    return records


def replacing(owner: str, records: Mapping[str, bytes]) -> list[Change]:
    return [Delete(owner), *(Put(owner, slot, body) for slot, body in records.items())]


def _packed(records: Mapping[str, bytes]) -> JsonObject:
    encoded = {slot: base64.b64encode(body).decode() for slot, body in records.items()}
    return {"version": BOUNDARY.version, "records": encoded}
