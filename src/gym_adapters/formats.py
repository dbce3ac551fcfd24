"""Training rows in the shapes that trainers take. A row that cannot be trained on is refused, never given reward 0."""

import importlib
from collections.abc import Iterable
from itertools import groupby
from typing import Any, Literal

from gym_core import InputError, SetupError, TrainingRow

__all__ = ["nemo_rl_result", "padded", "verl_fields"]

Arrays = Literal["numpy", "torch"]


def padded(rows: Iterable[TrainingRow], *, pad_id: int, arrays: Arrays = "torch") -> dict[str, Any]:
    """Arrays padded on the right, and the rows' ids as lists."""
    rows = list(map(_trainable, rows))
    width = max((len(row.token_ids) for row in rows), default=0)

    def table(lines: Iterable[list[Any]], filler: float, dtype: str) -> Any:
        filled = [line + [filler] * (width - len(line)) for line in lines]
        return _array(filled, dtype, arrays).reshape(len(rows), width)

    return {
        "input_ids": table((row.token_ids for row in rows), pad_id, "int64"),
        "attention_mask": table(([1] * len(row.token_ids) for row in rows), 0, "int64"),
        "token_mask": table((row.token_mask for row in rows), 0, "int64"),
        "logprobs": table((row.logprobs for row in rows), 0.0, "float32"),
        "rewards": _array([row.reward for row in rows], "float32", arrays),
        "rollout_ids": [row.rollout_id for row in rows],
        "group_ids": [row.group_id for row in rows],
    }


def nemo_rl_result(row: TrainingRow, *, arrays: Arrays = "torch") -> dict[str, Any]:
    """NeMo RL's message log. All tokens that are not trained on are the user's."""
    log, start = list[dict[str, Any]](), 0
    for is_sampled, run in groupby(_trainable(row).token_mask):
        end = start + len(list(run))
        message = {"role": "user", "content": "", "token_ids": _array(row.token_ids[start:end], "int64", arrays)}
        if is_sampled:
            message |= {"role": "assistant", "generation_logprobs": _array(row.logprobs[start:end], "float32", arrays)}
        log.append(message)
        start = end
    return {"message_log": log, "input_message_log": log[:1], "full_result": {"reward": row.reward}}


def verl_fields(row: TrainingRow) -> dict[str, Any]:
    """The arguments of verl's `AgentLoopOutput`."""
    start = _trainable(row).prompt_len
    versions = [span.version for span in row.weight_version_spans if isinstance(span.version, int)]
    steps = {"min_global_steps": min(versions), "max_global_steps": max(versions)} if versions else {}
    return {
        "prompt_ids": row.token_ids[:start],
        "response_ids": row.token_ids[start:],
        "response_mask": row.token_mask[start:],
        "response_logprobs": row.logprobs[start:],
        "reward_score": row.reward,
        "num_turns": 2 * len(row.calls),
        "metrics": {},
        "extra_fields": {"rollout_id": row.rollout_id, "group_id": row.group_id, "reward_extra_info": {}, **steps},
    }


def _trainable(row: TrainingRow) -> TrainingRow:
    if not isinstance(row, TrainingRow):
        raise InputError(f"Expected a TrainingRow, not {row!r:.60}. Get them from group.training_rows().")
    if row.untrainable or row.reward is None:
        cause = row.untrainable or "it has no reward"
        raise InputError(f"{row.rollout_id} cannot be trained on: {cause}. group.training_rows() leaves such rows out.")
    return row


def _array(values: list[Any], dtype: str, arrays: Arrays) -> Any:
    if arrays not in ("numpy", "torch"):
        raise InputError(f"arrays is {arrays!r:.60}; it must be 'numpy' or 'torch'.")
    try:
        library = importlib.import_module(arrays)
    except ImportError:
        raise SetupError(f"{arrays} is not installed. Install it, or choose the other with arrays=.") from None
    return library.asarray(values, dtype=getattr(library, dtype))
