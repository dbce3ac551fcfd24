"""A receipt: a rollout's manifest, with the call that was scored."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import takewhile
from typing import Any, NamedTuple

from gym_core.errors import InputError
from gym_core.staging.lineage import FINGERPRINT_VERSION, fingerprint, is_by_the_model
from gym_core.staging.records import UNFINISHED, CallRecord, Receipt, RolloutManifest, read
from gym_core.strict_json import JsonObject


class _Terminal(NamedTuple):
    selection: str
    call: CallRecord | None
    failure: str | None = None


def build_receipt(manifest: Any, result: Mapping[str, Any]) -> JsonObject:
    """`manifest` is the policy server's reply, and `result` the rollout's, with its `response` and `reward`.

    A rollout that cannot be trained on gets a poisoned receipt that says why.
    """
    ledger = read(RolloutManifest, manifest)
    if not isinstance(result, Mapping):
        raise InputError(f"A result is a JSON object with a response and a reward, not {result!r:.60}.")
    terminal = _terminal_of(ledger.records, result)
    failure = next((each.reason for each in ledger.failures if each.reason != UNFINISHED), terminal.failure)
    fields: JsonObject = {
        "rollout_id": ledger.rollout_id,
        "reward": result.get("reward"),
        "terminal_model_call_id": terminal.call and terminal.call.model_call_id,
        "manifest": [],
        "capture_poisoned": failure is not None,
        "failure_reason": failure,
        "terminal_selection": terminal.selection,
    }
    return read(Receipt, fields).model_dump() | {"manifest": [record.to_json() for record in ledger.records]}


def _terminal_of(calls: Sequence[CallRecord], result: Mapping[str, Any]) -> _Terminal:
    """Witnesses name it. Only where none speaks is it inferred from the tree's shape."""
    response = result["response"] if isinstance(result.get("response"), Mapping) else {}
    declared = result.get("terminal_response_id")
    witnesses = {
        "declared": _one_of(call for call in calls if call.response_id == declared),
        "response_id": _one_of(call for call in calls if call.response_id == response.get("id")),
        "content": _one_of(_saying(calls, response.get("output"))),
    }
    if declared and witnesses["declared"] is None:
        return _Terminal("declared", None, "missing_terminal_row")
    named = {selection: call for selection, call in witnesses.items() if call}
    if not named:
        return _deepest(calls)
    selection = next(iter(named))
    if _one_of(named.values()) is None:
        return _Terminal(selection, None, "ambiguous_terminal")
    return _Terminal(selection, named[selection])


def _one_of(calls: Iterable[CallRecord]) -> CallRecord | None:
    """Calls with the same tokens count as one."""
    calls = list(calls)
    is_one = len({(call.chain_hash, call.cumulative_hash) for call in calls}) == 1
    return min(calls, key=lambda call: call.model_call_id) if is_one else None


def _saying(calls: Sequence[CallRecord], output: Any) -> list[CallRecord]:
    try:
        whole = fingerprint(output)
        last_turn = fingerprint(list(takewhile(is_by_the_model, reversed(output)))[::-1])
    except InputError:
        return []
    return [
        call
        for call in calls
        if call.fingerprint_version == FINGERPRINT_VERSION
        if call.continuation_fingerprint == whole or call.output_fingerprint in (whole, last_turn)
    ]


def _deepest(calls: Sequence[CallRecord]) -> _Terminal:
    children: dict[str | None, list[CallRecord]] = {}
    for call in calls:
        children.setdefault(call.parent_call_id, []).append(call)
    ids = {call.model_call_id for call in calls}
    faults = {
        "no_records": not calls,
        "duplicate_call_id": len(ids) < len(calls),
        "orphaned_row": bool(children.keys() - ids - {None}),
        "no_root": None not in children,
    }
    if fault := next((name for name, holds in faults.items() if holds), None):
        return _Terminal("heuristic", None, fault)

    def continued_first(parent: str | None) -> list[CallRecord]:
        return [call for call in children[parent] if call.model_call_id in children] or children[parent]

    call = min(continued_first(None), key=lambda root: (root.admitted_at is None, root.admitted_at))
    while call.model_call_id in children:
        call, *rivals = continued_first(call.model_call_id)
        if rivals:
            return _Terminal("heuristic", None, "ambiguous_terminal")
    return _Terminal("heuristic", call)
