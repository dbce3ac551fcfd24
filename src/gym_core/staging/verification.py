"""From a receipt and the staged calls that it names to one training row, with every digest checked."""

from collections.abc import Sequence
from typing import Any

from gym_core.errors import GymError, InputError
from gym_core.staging.digests import chain_hash, cumulative_hash, staged_digest
from gym_core.staging.records import CallRecord, Placed, Receipt, StagedSnapshot, read
from gym_core.strict_json import JsonObject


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
