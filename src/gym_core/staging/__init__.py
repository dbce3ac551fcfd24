"""NeMo Gym's token digests, and the receipts of worker-staged capture. docs/nemo-rl.md describes them."""

from gym_core.staging.digests import chain_hash, cumulative_hash, entry_digest, extras_digest, staged_digest
from gym_core.staging.lineage import context_digest, fingerprint
from gym_core.staging.receipts import ReceiptError, build_receipt, verify_and_linearize

__all__ = [
    "ReceiptError",
    "build_receipt",
    "chain_hash",
    "context_digest",
    "cumulative_hash",
    "entry_digest",
    "extras_digest",
    "fingerprint",
    "staged_digest",
    "verify_and_linearize",
]
