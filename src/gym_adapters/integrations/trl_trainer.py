"""A `GRPOTrainer` that trains every branch of a rollout.

TRL makes one row for each prompt, and takes a group's baseline over those rows. So a rollout's first row goes the
usual way, and gives the rollout its advantage. The further rows then go through the same code as a second batch, for
their padding and their old and reference logprobs. Each gets its rollout's advantage, and the two batches are joined.
"""

import copy
import math
from collections.abc import Sequence
from typing import Any

import torch
from trl import GRPOTrainer

from gym_adapters.integrations.trainer_groups import filler_row
from gym_core import TrainingRow

_PADDED_ON_THE_LEFT = ("prompt_ids", "prompt_mask")


class EnvironmentTrainer(GRPOTrainer):  # type: ignore[misc]
    """A `GRPOTrainer` that trains every branch. Give it `rollouts=GRPORollouts(...)` beside its usual arguments."""

    def __init__(
        self, model: Any, *, rollouts: Any, reward_funcs: Any = (), callbacks: Sequence[Any] = (), **options: Any
    ) -> None:
        further_rewards = reward_funcs if isinstance(reward_funcs, list | tuple) else [reward_funcs]
        super().__init__(
            model,
            rollout_func=self._rows_for,
            reward_funcs=[rollouts.reward, *further_rewards],
            callbacks=[rollouts, *callbacks],
            **options,
        )
        self._rollouts = rollouts
        self._played: list[list[TrainingRow]] = []
        self._second_batch: list[TrainingRow | None] | None = None

    def _rows_for(self, prompts: list[Any], trainer: Any) -> dict[str, list[Any]]:
        rows = self._second_batch
        if rows is None:
            self._played = self._rollouts.play(prompts, trainer)
            rows = [next(iter(each), None) for each in self._played]
        return fields_of(rows, self.processing_class.eos_token_id)

    def _generate_and_score_completions(self, inputs: list[Any]) -> dict[str, Any]:
        first: dict[str, Any] = super()._generate_and_score_completions(inputs)
        further = [(place, row) for place, rows in enumerate(self._played) for row in rows[1:]]
        self._played = []
        # All processes must have equally many rows.
        most = int(self.accelerator.gather(torch.tensor([len(further)], device=self.accelerator.device)).max())
        if not most:
            return first

        is_training = self.model.training
        kept = _rounded_up(most, self.args.steps_per_generation if is_training else 1)
        size = _rounded_up(kept, self.num_generations if is_training else self.num_generations_eval)
        fillers = size - len(further)
        second = self._batch_of([row for _, row in further] + [None] * fillers, inputs[0])
        advantages = first["advantages"][[place for place, _ in further]]
        second["advantages"] = torch.cat([advantages, advantages.new_zeros(fillers)])

        tokens = first.pop("num_items_in_batch") + second["num_items_in_batch"]
        joined = {name: self._joined(name, first[name], second[name][:kept]) for name in first}
        return joined | {"num_items_in_batch": tokens}

    def _calculate_rewards(self, inputs: list[Any], *rest: Any) -> Any:
        if self._second_batch is None:
            rewards = super()._calculate_rewards(inputs, *rest)
            # TRL sums the rewards that a row has, so a further one would score a failure as if it had earned 0.
            return rewards.masked_fill(rewards[:, :1].isnan(), math.nan)
        count = len(inputs) * self.accelerator.num_processes
        return torch.zeros(count, len(self.reward_funcs), device=self.accelerator.device)

    def _batch_of(self, rows: list[TrainingRow | None], any_input: dict[str, Any]) -> dict[str, Any]:
        """These rows are no rollouts, so they leave no trace in the logs."""
        metrics, logs = copy.deepcopy((self._metrics, self._logs))  # type: ignore[has-type]
        self._second_batch = rows
        try:
            batch: dict[str, Any] = super()._generate_and_score_completions([dict(any_input) for _ in rows])
        finally:
            self._metrics, self._logs, self._second_batch = metrics, logs, None
        return batch

    def _joined(self, name: str, *tensors: Any) -> Any:
        if tensors[0].dim() == 1:
            return torch.cat(tensors)
        width = max(each.size(1) for each in tensors)
        filler = self.processing_class.pad_token_id if name.endswith("_ids") else 0
        padded = []
        for each in tensors:
            lacking = width - each.size(1)
            sides = (lacking, 0) if name in _PADDED_ON_THE_LEFT else (0, lacking)
            padded.append(torch.nn.functional.pad(each, sides, value=filler))
        return torch.cat(padded)


def fields_of(rows: Sequence[TrainingRow | None], filler_token: int) -> dict[str, list[Any]]:
    """What a `rollout_func` returns. None stands for a rollout with nothing to train on, since no row may be empty."""
    filled = [row or filler_row(filler_token, None) for row in rows]
    return {
        "prompt_ids": [row.token_ids[: row.prompt_len] for row in filled],
        "completion_ids": [row.token_ids[row.prompt_len :] for row in filled],
        "logprobs": [row.logprobs[row.prompt_len :] for row in filled],
        "env_mask": [row.token_mask[row.prompt_len :] for row in filled],
        "environment_reward": [row.reward for row in filled],
    }


def _rounded_up(count: int, multiple: int) -> int:
    return math.ceil(count / multiple) * multiple
