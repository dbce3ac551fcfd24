"""A receipt: a rollout's manifest, with the call that was scored.

With the staged calls that it names it makes one training row, once every digest is checked.
"""

from collections.abc import Iterable, Mapping, Sequence
from itertools import takewhile
from typing import Any, NamedTuple

from gym_core.errors import GymError, InputError
from gym_core.staging.digests import chain_hash, cumulative_hash, staged_digest
from gym_core.staging.lineage import FINGERPRINT_VERSION, fingerprint, is_by_the_model
from gym_core.staging.records import UNFINISHED, CallRecord, Placed, Receipt, RolloutManifest, StagedSnapshot, read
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


class ReceiptError(GymError, ValueError):
    """The rollout cannot be trained on. `reason` is NeMo Gym's code for the first fault."""

    code = "receipt_refused"

    def __init__(self, reason: str, detail: str) -> None:
        super().__init__(reason, detail)
        self.reason = reason

    def __str__(self) -> str:
        return f"{self.reason}: {self.args[1]}. Leave this rollout out of the loss."


def verify_and_linearize(receipt: Any, snapshots: Sequence[Any]) -> JsonObject:
    """The row from the root to the scored call. `snapshots` has the staged call of each manifest row, in order."""
    given = read(Receipt, receipt)
    if not isinstance(snapshots, Sequence):
        raise InputError(f"`snapshots` is of type {type(snapshots).__name__}. Give a list, in the manifest's order.")
    records = given.manifest
    if given.failure_reason is not None:
        raise ReceiptError("rollout_failed", given.failure_reason)
    if given.capture_poisoned:
        raise ReceiptError("capture_poisoned", "a call's tokens are missing")
    if not records:
        raise ReceiptError("empty_manifest", "no call was staged")
    for name, reason in (("model_call_id", "duplicate_manifest_row"), ("staging_key", "duplicate_staging_key")):
        if len({getattr(record, name) for record in records}) < len(records):
            raise ReceiptError(reason, f"two rows have the same {name}")
    if len(snapshots) != len(records):
        raise ReceiptError("row_count_mismatch", f"the manifest has {len(records)} rows, and {len(snapshots)} came")
    staged = {
        record.model_call_id: _matching(record, snapshot, given.rollout_id)
        for record, snapshot in zip(records, snapshots, strict=True)
    }
    _check_links(staged)
    if given.terminal_model_call_id not in staged:
        raise ReceiptError("missing_terminal", "the receipt names none of its calls as the scored one")
    chain = [staged[given.terminal_model_call_id or ""]]
    while chain[-1].parent_call_id:
        chain.append(staged[chain[-1].parent_call_id])
    return _row(given.rollout_id, chain[::-1])


def _matching(record: CallRecord, given: Any, key: str) -> StagedSnapshot:
    call = record.model_call_id
    try:
        snapshot = read(StagedSnapshot, given)
        digest = staged_digest(vars(snapshot))
    except InputError as error:
        raise ReceiptError("invalid_snapshot", f"call {call}: {str(error).rstrip('.')}") from None
    if snapshot.model_call_id != call:
        raise ReceiptError("snapshot_order_mismatch", f"call {snapshot.model_call_id} came in the place of {call}")
    if snapshot.rollout_id != (record.capture_key or key):
        raise ReceiptError("wrong_rollout", f"call {call} was staged for {snapshot.rollout_id}")
    for name in Placed.model_fields:
        if getattr(snapshot, name) != getattr(record, name):
            raise ReceiptError(f"wrong_{name}", f"call {call} was staged with another {name} than the manifest's")
    if digest != snapshot.digest:
        raise ReceiptError("corrupt_digest", f"the tokens of call {call} have changed since it was staged")
    return snapshot


def _check_links(staged: dict[str, StagedSnapshot]) -> None:
    """Each call ends later than its parent, so there can be no cycle."""
    for name, call in staged.items():
        if call.parent_call_id is None:
            continue
        if call.parent_call_id not in staged:
            raise ReceiptError("missing_parent", f"call {name} continues {call.parent_call_id}, which is not listed")
        if staged[call.parent_call_id].cum_len != call.prev_len:
            raise ReceiptError("parent_length_mismatch", f"call {name} does not begin where its parent ends")


def _row(key: str, chain: list[StagedSnapshot]) -> JsonObject:
    link, prompts = None, []
    for call in chain:
        link = chain_hash(link, call.token_ids_delta)
        mask = call.token_mask_delta
        if link != call.chain_hash:
            raise ReceiptError("chain_hash_mismatch", f"call {call.model_call_id} continues other tokens")
        if mask != sorted(mask):
            raise ReceiptError("invalid_mask_order", f"call {call.model_call_id} has prompt after its generation")
        if not mask[-1]:
            raise ReceiptError("empty_generation", f"call {call.model_call_id} generated nothing")
        prompts.append(mask.count(0))
    token_ids = [each for call in chain for each in call.token_ids_delta]
    if cumulative_hash(token_ids) != chain[-1].cumulative_hash:
        raise ReceiptError("cumulative_hash_mismatch", "the scored call saw other tokens than its chain holds")
    return {
        "rollout_id": key,
        "token_ids": token_ids,
        "token_mask": [each for call in chain for each in call.token_mask_delta],
        "logprobs": [each for call in chain for each in call.generation_log_probs_delta],
        "model_call_ids": [call.model_call_id for call in chain],
        "prompt_len": prompts[0],
        "weight_versions": [call.weight_version for call in chain],
        "weight_version_spans": [
            call.model_dump(include={"model_call_id", "weight_version"}) | {"start": call.prev_len, "end": call.cum_len}
            for call in chain
        ],
        "link_spans": [
            [call.model_call_id, prompt, call.delta_len - prompt] for call, prompt in zip(chain, prompts, strict=True)
        ],
        "extras_commitments": [
            call.model_dump(include={"model_call_id", "extras_digest_version", "extras_digest"}) for call in chain
        ],
    }
