"""Digests of tokens. Other programs compute the same ones, so every byte of each layout is fixed."""

import math
import struct
from collections.abc import Mapping, Sequence
from typing import Any

from gym_core.errors import InputError
from gym_core.identity import sha256


def entry_digest(token_ids: Sequence[int]) -> str:
    """Of a complete record's prompt and generation."""
    return sha256(b"nemo-gym-tokens", b"\1" + _array("Q", token_ids) if token_ids else b"")


def cumulative_hash(token_ids: Sequence[int]) -> str:
    """Of all the ids from the root to the end of a staged call."""
    return sha256(b"nemo-gym-staging-prefix-v2", _array("Q", token_ids))


def chain_hash(parent: str | None, token_ids_delta: Sequence[int]) -> str:
    """Of a staged call's own ids, after its parent's chain hash. A root has no parent."""
    return sha256(
        b"nemo-gym-staging-chain-v1", b"\0" if parent is None else b"\1" + _raw(parent), _array("Q", token_ids_delta)
    )


def extras_digest(extras: Mapping[str, Any] | None) -> str:
    """The digest of a record's extras, such as MoE routes."""
    return sha256(b"nemo-gym-staging-extras-v1\1", _tagged(extras))


def staged_digest(record: Mapping[str, Any]) -> str:
    """Of a staged call, given under its wire names. Its own `digest` is not read."""
    try:
        parent = record.get("parent_call_id")
        return sha256(
            b"nemo-gym-staging-call-v2\2\2\1",
            text(record["rollout_id"]) + text(record["model_call_id"]),
            b"\0" if parent is None else b"\1" + text(parent),
            text(record["mode"]),
            *(_packed("Q", [record[name]]) for name in ("prev_len", "delta_len", "cum_len", "weight_version")),
            _sized(_array("Q", record["token_ids_delta"])),
            _sized(_array("f", record["token_mask_delta"])),
            _sized(_array("f", record["generation_log_probs_delta"])),
            _raw(record["extras_digest"]),
            *(b"\1" + _raw(record[name]) for name in ("chain_hash", "cumulative_hash")),
        )
    except KeyError as error:
        raise InputError(f"The staged record lacks {error}. Give all its fields.") from None


def text(value: str) -> bytes:
    return _sized(value.encode(errors="surrogatepass"))


def _count(sized: Sequence[Any] | Mapping[str, Any]) -> bytes:
    return len(sized).to_bytes(8)


def _sized(content: bytes) -> bytes:
    return _count(content) + content


def _array(code: str, numbers: Sequence[Any]) -> bytes:
    return _count(numbers) + _packed(code, numbers)


def _packed(code: str, numbers: Sequence[Any]) -> bytes:
    try:
        packed = struct.pack(f">{len(numbers)}{code}", *numbers)
        if code in "Qq" or all(map(math.isfinite, numbers)):
            return packed
    except (struct.error, OverflowError):
        pass
    wanted = {"Q": "whole numbers from 0", "q": "whole numbers of 64 bits"}.get(code, "finite numbers")
    raise InputError(f"Only {wanted} can be hashed here, not {numbers!r:.60}.")


def _raw(digest: str) -> bytes:
    try:
        if len(raw := bytes.fromhex(digest)) == 32:
            return raw
    except (TypeError, ValueError):
        pass
    raise InputError(f"{digest!r:.80} is not a digest. Give 64 hexadecimal digits.")


def _tagged(value: object) -> bytes:
    match value:
        case None:
            return b"N"
        case bool():
            return b"B" + bytes([value])
        case int():
            return b"I" + _packed("q", [value])
        case float():
            return b"F" + _packed("d", [value])
        case str():
            return b"S" + text(value)
        case list() | tuple():
            return b"".join([b"L", _count(value), *map(_tagged, value)])
        case Mapping() if all(isinstance(key, str) for key in value):
            # Code points sort as their UTF-8 bytes do.
            return b"".join([b"D", _count(value), *(text(key) + _tagged(value[key]) for key in sorted(value))])
    raise InputError(f"Extras hold only JSON values, not {value!r:.60}.")
