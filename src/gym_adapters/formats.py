"""Training rows in the shapes that trainers take. A row that cannot be trained on is refused, never given reward 0."""

import copy
import importlib
from collections.abc import Iterable, Iterator
from itertools import accumulate, groupby, pairwise
from typing import Any, Literal

from gym_core import InputError, SetupError, TrainingRow, items
from gym_core.capture.experts import RoutedExperts
from gym_core.items import Item
from gym_core.rollout.results import flattened, verifier_fields_in
from gym_core.rollout.turns import seat_rewards_in
from gym_core.strict_json import JsonObject

__all__ = ["nemo_rl_result", "padded", "verl_fields"]

Arrays = Literal["numpy", "torch"]

# What NeMo RL looks for unless its config names others.
_TOOL_CALL_TAGS = ("<tool_call>", "</tool_call>", "<function_call>", "</function_call>")
_THINKING_TAGS = ("<think>", "</think>")


def padded(rows: Iterable[TrainingRow], *, pad_id: int, arrays: Arrays = "torch") -> dict[str, Any]:
    """Arrays padded on the right, and the rows' ids as lists."""
    rows = list(map(_trainable, rows))
    width = max((len(row.token_ids) for row in rows), default=0)

    def table(lines: Iterable[list[Any]], filler: float, dtype: str) -> Any:
        filled = [line + [filler] * (width - len(line)) for line in lines]
        return _array(filled, dtype, arrays).reshape(len(rows), width)

    batch = {
        "input_ids": table((row.token_ids for row in rows), pad_id, "int64"),
        "attention_mask": table(([1] * len(row.token_ids) for row in rows), 0, "int64"),
        "token_mask": table((row.token_mask for row in rows), 0, "int64"),
        "logprobs": table((row.logprobs for row in rows), 0.0, "float32"),
        "rewards": _array([row.reward for row in rows], "float32", arrays),
        "rollout_ids": [row.rollout_id for row in rows],
        "group_ids": [row.group_id for row in rows],
    }
    if any(row.seat for row in rows):  # Opponents in one group must not share a baseline.
        batch["seats"] = [row.seat for row in rows]
    if any(map(_rewarded_calls, rows)):
        batch["turn_rewards"] = table(map(_turn_rewards_by_token, rows), 0.0, "float32")
    if any(row.routed_experts for row in rows):
        batch["routed_experts"] = _padded_experts(rows, width, arrays)
    if any(row.sampling_mask for row in rows):
        batch["sampling_mask"] = _padded_candidates(rows, width, arrays)
    return batch


def _rewarded_calls(row: TrainingRow) -> list[JsonObject]:
    return [call for call in row.calls if "reward" in call]


def _turn_rewards_by_token(row: TrainingRow) -> list[float]:
    """Each on the last token of its turn."""
    rewards = [0.0] * len(row.token_ids)
    for call in _rewarded_calls(row):
        rewards[call["end"] - 1] = call["reward"]
    return rewards


def _padded_experts(rows: list[TrainingRow], width: int, arrays: Arrays) -> Any:
    filled = []
    for row in rows:
        if row.routed_experts is None:
            raise InputError(
                f"{row.rollout_id} has no routed experts, and other rows do. Set return_routed_experts for all."
            )
        filled.append(row.routed_experts.filled_to(width))
    experts = RoutedExperts.joined(filled)
    return _expert_array(experts, arrays).reshape(len(rows), width, *experts.shape[1:])


def _padded_candidates(rows: list[TrainingRow], width: int, arrays: Arrays) -> Any:
    masks = [row.sampling_mask or [] for row in rows]
    most = max(len(ids) for mask in masks for ids in mask)
    none = [-1] * most
    filled = [[ids + none[len(ids) :] for ids in mask] + [none] * (width - len(mask)) for mask in masks]
    return _array(filled, "int64", arrays)


def nemo_rl_result(row: TrainingRow, *, arrays: Arrays = "torch", result: JsonObject | None = None) -> dict[str, Any]:
    """NeMo RL's message log and the rollout's whole result. Give `result` only for a row that came from no outcome."""
    _trainable(row)
    result = result or row.result or {}
    output = (result.get("response") or {}).get("output")
    if not isinstance(output, list):
        raise InputError(
            f"{row.rollout_id} has no result with a response, and NeMo RL's penalties would zero its reward. "
            "Take the row from group.training_rows(), or give result= with the rollout's line of the results."
        )
    log = []
    experts = row.routed_experts and row.routed_experts.filled_to(len(row.token_ids))
    for start, end, call in _stretches(row):
        message = {"role": "user", "content": "", "token_ids": _array(row.token_ids[start:end], "int64", arrays)}
        if call:
            message |= {"role": "assistant", **_flags_of(_last_item_of(call, output))}
        if row.token_mask[start]:  # NeMo RL trains on exactly the assistant messages that have logprobs.
            message |= {"role": "assistant", "generation_logprobs": _array(row.logprobs[start:end], "float32", arrays)}
        if experts:
            message["routed_experts"] = _expert_array(experts[start:end], arrays)
        log.append(message)
    # A copy, because NeMo RL writes its penalties into it.
    whole = copy.deepcopy({**result, "reward": row.reward})
    if row.seat in seat_rewards_in(result):
        whole.pop("reward_components", None)  # They are the rollout's, and NeMo RL needs them to add up to the reward.
    return {"message_log": log, "input_message_log": log[:1], "full_result": whole}


def verl_fields(
    row: TrainingRow, *, prompt_length: int | None = None, response_length: int | None = None
) -> dict[str, Any]:
    """The arguments of verl's `AgentLoopOutput`. The lengths are those of its `rollout` config."""
    start = _trainable(row).prompt_len
    if prompt_length is not None and start > prompt_length:
        raise InputError(
            f"The prompt of {row.rollout_id} has {start} tokens, and its replies were sampled after all of them. "
            f"Raise rollout.prompt_length from {prompt_length}, or leave this row out."
        )
    end = len(row.token_ids) if response_length is None else start + max(response_length, 0)
    if response_length is not None and 1 not in row.token_mask[start:end]:
        raise InputError(
            f"{row.rollout_id} has nothing to train on in the first {response_length} tokens of its response. "
            "Raise rollout.response_length, or leave this row out."
        )
    spans = [span for span in row.weight_version_spans if span.start < end]
    versions = [span.version for span in spans if isinstance(span.version, int)]
    steps = {"min_global_steps": min(versions), "max_global_steps": max(versions)} if versions else {}
    # verl puts each of these in an array and averages it, which it cannot do with a dict or a list.
    extra = dict(pair for field in verifier_fields_in(row.result or {}).items() for pair in flattened(*field))
    calls = sorted((*row.stale_calls, *row.calls), key=lambda call: call["start"])
    turns = [call for call in calls if call["start"] < end]
    has_scores = any("reward" in call for call in calls)
    scores = {"turn_scores": [call.get("reward", 0.0) for call in turns]} if has_scores else {}
    # verl takes the engine's own array, which lacks the last token.
    replay = {"routed_experts": _expert_array(row.routed_experts[:end], "numpy")} if row.routed_experts else {}
    return {
        **replay,
        "prompt_ids": row.token_ids[:start],
        "response_ids": row.token_ids[start:end],
        "response_mask": row.token_mask[start:end],
        "response_logprobs": row.logprobs[start:end],
        "reward_score": row.reward,
        "num_turns": 2 * len(turns),
        "metrics": {},
        "extra_fields": {
            "rollout_id": row.rollout_id,
            "group_id": row.group_id,
            "reward_extra_info": extra,
            **({"seat": row.seat} if row.seat else {}),
            **steps,
            **scores,
        },
    }


def _stretches(row: TrainingRow) -> Iterator[tuple[int, int, JsonObject | None]]:
    """The start and end of each message, and the call that it is the reply of, if any.

    A stale reply stays the assistant's: NeMo RL counts the think tags in a user's message to judge the next reply.
    """
    first_trained = row.token_mask.index(1) if 1 in row.token_mask else 0
    leading = [call for call in row.stale_calls if call["end"] <= first_trained]
    calls = {call["start"]: call for call in (*leading, *row.calls)}
    edges = {0, row.prompt_len, *calls, *(call["end"] for call in calls.values())}
    edges.update(accumulate(len(list(run)) for _, run in groupby(row.token_mask)))
    for start, end in pairwise(sorted(edges)):
        yield start, end, calls.get(start)


def _last_item_of(call: JsonObject, output: list[Item]) -> Item:
    """Empty if the agent kept that reply out of its response. An item's id repeats the start of its call's."""
    stem = call["id"].removeprefix("resp_")[:20]
    return next((item for item in reversed(output) if str(item.get("id")).partition("_")[2].startswith(stem)), {})


def _flags_of(last: Item) -> dict[str, bool]:
    """NeMo RL can penalise a reply that ends in text with an unparsed tool call, or with stray think tags."""
    is_reasoning = items.kind_of(last) == "reasoning"
    text = items.reasoning_text(last) if is_reasoning else items.text_of(last.get("content"))
    allowed = 1 if is_reasoning else 0
    return {
        "is_invalid_tool_call": any(tag in text for tag in _TOOL_CALL_TAGS),
        "has_malformed_thinking": any(text.count(tag) > allowed for tag in _THINKING_TAGS),
    }


def _trainable(row: TrainingRow) -> TrainingRow:
    if not isinstance(row, TrainingRow):
        raise InputError(f"Expected a TrainingRow, not {row!r:.60}. Get them from group.training_rows().")
    if row.untrainable or row.reward is None:
        cause = row.untrainable or "it has no reward"
        raise InputError(f"{row.rollout_id} cannot be trained on: {cause}. group.training_rows() leaves such rows out.")
    return row


def _array(values: list[Any], dtype: str, arrays: Arrays) -> Any:
    library = _library(arrays)
    return library.asarray(values, dtype=getattr(library, dtype))


def _expert_array(experts: RoutedExperts, arrays: Arrays) -> Any:
    library = _library(arrays)
    return library.frombuffer(bytearray(experts.data), dtype=library.int16).reshape(experts.shape)


def _library(arrays: Arrays) -> Any:
    if arrays not in ("numpy", "torch"):
        raise InputError(f"arrays is {arrays!r:.60}; it must be 'numpy' or 'torch'.")
    try:
        return importlib.import_module(arrays)
    except ImportError:
        raise SetupError(f"{arrays} is not installed. Install it, or choose the other with arrays=.") from None
