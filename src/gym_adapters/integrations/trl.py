"""Multi-turn environments for TRL's GRPO trainers."""

import logging
import math
from collections.abc import AsyncGenerator, Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, ClassVar

from gym_adapters.engines import Chunk, Sampling, TokenEngine, TransformersEngine
from gym_adapters.runtime.blocking import BlockingRollouts
from gym_adapters.runtime.rollouts import Rollouts
from gym_core import Group, InputError, Outcome, RunChangedError, SetupError, TrainingRow, chat, strict_json
from gym_core.identity import digest
from gym_core.rollout.rewards import levelled

try:
    from datasets import Dataset
    from transformers import TrainerCallback
    from trl.trainer.async_grpo_trainer import AsyncRolloutLoop, Rollout, TurnRecord
except ImportError as error:
    raise SetupError(
        f'This needs {error.name}. Install gym-core with its `trl` extra (in a clone: pip install ".[trl]").'
    ) from None

__all__ = ["EnvironmentLoop", "GRPORollouts", "dataset_of"]

_log = logging.getLogger(__name__)

_SWITCHES = ("top_k", "min_p", "chat_template_kwargs")  # TRL's config has them under our names.


def dataset_of(rows: Iterable[Mapping[str, Any]]) -> Any:
    """TRL hands its hooks nothing but the prompt, so each prompt is a whole row."""
    return Dataset.from_list(
        [{"prompt": [{"role": "user", "content": strict_json.dumps(row).decode()}]} for row in rows]
    )


class GRPORollouts(TrainerCallback):  # type: ignore[misc]
    """Give `GRPOTrainer` its `rollout_func`, its `reward` and itself as a callback. `options` go to `Rollouts`."""

    def __init__(self, environment: Any, engine: Any = None, **options: Any) -> None:
        self._environment, self._engine, self._options = environment, engine, options
        self._stack = ExitStack()
        self._rollouts: BlockingRollouts | None = None
        self._batches = 0
        self._ended: dict[str, Group] = {}
        """After a kill, the groups of a step's later batches end together with those of its first."""

    def rollout_func(self, prompts: list[Any], trainer: Any) -> dict[str, list[Any]]:
        is_training = trainer.model.training
        size = trainer.num_generations if is_training else trainer.num_generations_eval
        if len(prompts) % size:
            raise InputError(f"A process has {len(prompts)} rollouts. Make that a multiple of num_generations, {size}.")
        rollouts = self._rollouts = self._rollouts or self._open(trainer)
        self._batches += 1
        batch = f"{trainer.state.global_step}.{self._batches}.{trainer.args.process_index}"
        trainer.model.eval()
        try:
            rows = [_row_in(prompt) for prompt in prompts[::size]]
            ids = [
                rollouts.submit(row, size=size, group_id=f"{batch}.{at}.{digest(row)[:8]}")
                for at, row in enumerate(rows)
            ]
            rollouts.resume()
            rollouts.wait_until_idle()
            self._ended |= {group.id: group for group in rollouts.take(len(rollouts.submitted()))}
            rollouts.pause()
        except BaseException as error:
            if not isinstance(error, Exception):
                rollouts.interrupt()
            self.close()
            raise
        finally:
            trainer.model.train(is_training)
        fields = []
        for group in map(self._ended.pop, ids):
            trained = group.training_rows()  # The group's, since their rewards are levelled.
            fields += [_fields_of(each, trained, trainer.processing_class.eos_token_id) for each in group.outcomes]
        return {name: [each[name] for each in fields] for name in fields[0]}

    @staticmethod
    def reward(environment_reward: list[float | None], **_: Any) -> list[float | None]:
        """None takes a failed rollout out of its group's baseline."""
        return environment_reward

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.close()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._rollouts:
            self._rollouts.cancel(*self._rollouts.submitted())
            self._rollouts.set_version(state.global_step)
        self._batches = 0

    def on_evaluate(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.on_step_end(args, state, control)  # Then a step's ids do not depend on whether it follows an evaluation.

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.close()

    def close(self) -> None:
        """Let go of the journal. The end of training does so too."""
        self._stack.close()
        self._rollouts, self._batches, self._ended = None, 0, {}

    def _open(self, trainer: Any) -> BlockingRollouts:
        if self not in trainer.callback_handler.callbacks:
            raise InputError("Weight versions would not advance. Give this object to the trainer in callbacks= too.")
        args, model = trainer.args, trainer.accelerator.unwrap_model(trainer.model)
        engine = self._engine or TransformersEngine(model, trainer.processing_class)
        journal = Path(args.output_dir, f"rollouts-{args.process_index}.journal")
        options: dict[str, Any] = {"journal": journal, "seed": args.seed}
        options |= self._options | {"version": trainer.state.global_step, "capture_tokens": True}
        options["sampling"] = {
            "temperature": args.temperature,
            "top_p": args.top_p,
            **{name: getattr(args, name) for name in _SWITCHES if getattr(args, name, None)},
            **self._options.get("sampling", {}),
        }
        rollouts = self._stack.enter_context(Rollouts(self._environment, engine, **options))
        try:
            rollouts.pause()
        except RunChangedError:  # It is ahead of the checkpoint, at which no rollout was in flight.
            self._stack.close()
            options["overwrite"] = True
            rollouts = self._stack.enter_context(Rollouts(self._environment, engine, **options))
            rollouts.pause()
        this_step = f"{trainer.state.global_step}."
        rollouts.cancel(*(each for each in rollouts.submitted() if not each.startswith(this_step)))
        return rollouts


class EnvironmentLoop(AsyncRolloutLoop):  # type: ignore[misc]
    """For `AsyncGRPOTrainer`. Subclass it at module level, and set `environment` and perhaps `options`."""

    environment: ClassVar[Any]
    options: ClassVar[Mapping[str, Any]] = {}

    async def generate_one(self, prompt: Any, tools: Any, group_id: int = 0) -> Any:
        async with Rollouts(self.environment, _LoopEngine(self), journal=None, **self.options) as rollouts:
            await rollouts.submit(_row_in(prompt), group_id=str(group_id))
            [group] = await rollouts.take()
        [outcome] = group.outcomes
        rows = group.training_rows()
        if not rows:
            _warn_of(outcome)
            return Rollout(completion=[], completion_ids=[], turns=[], reward=None)
        turns = [
            TurnRecord(row.token_ids[:start], row.token_ids[start:end], row.logprobs[start:end])
            for row in rows
            for start, end in ((call["start"], call["end"]) for call in row.calls)
        ]
        assert outcome.response
        return Rollout(
            completion=chat.messages_as_written(outcome.response.output),
            completion_ids=[each for turn in turns for each in turn.output_ids],
            turns=turns,
            reward=outcome.reward,
        )

    def compute_advantages(self, group: Any) -> Any:
        """Levels the rewards in place, since TRL then drops a group whose rewards are all equal."""
        scored = [at for at, reward in enumerate(group.rewards) if not math.isnan(reward)]
        group.rewards[scored] = levelled(float(group.rewards[at]) for at in scored)
        return super().compute_advantages(group)


class _LoopEngine(TokenEngine):
    def __init__(self, loop: Any) -> None:
        super().__init__(loop.tokenizer)
        self._loop = loop

    async def sample(self, sampling: Sampling) -> AsyncGenerator[Chunk, None]:
        turn = await self._loop.generate_one_turn(sampling.prompt_ids)
        has_stopped = bool(turn.output_ids) and turn.output_ids[-1] in self._loop.eos_token_ids
        yield Chunk(turn.output_ids, turn.output_log_probs, finish="stop" if has_stopped else "length")


def _row_in(prompt: Any) -> Any:
    try:
        return strict_json.loads(prompt[0]["content"])
    except (ValueError, TypeError, LookupError, InputError):
        raise InputError(f"The prompt {prompt!r:.80} is not a task. Make the dataset with dataset_of(rows).") from None


def _fields_of(outcome: Outcome, of_its_group: list[TrainingRow], filler: int) -> dict[str, Any]:
    """TRL takes one row a rollout, and none may be empty."""
    rows = [row for row in of_its_group if row.rollout_id == outcome.rollout_id]
    if not rows:
        _warn_of(outcome)
    blank = TrainingRow(
        rollout_id="", branch=0, reward=None, prompt_len=1, token_ids=[filler] * 2, token_mask=[0, 0], logprobs=[0, 0]
    )
    row = max(rows, key=lambda row: sum(row.token_mask), default=blank)
    start = row.prompt_len
    return {
        "prompt_ids": row.token_ids[:start],
        "completion_ids": row.token_ids[start:],
        "logprobs": row.logprobs[start:],
        "env_mask": row.token_mask[start:],
        "environment_reward": row.reward,
    }


def _warn_of(outcome: Outcome) -> None:
    cause = outcome.failure.message if outcome.failure else outcome.training_rows()[0].untrainable
    _log.warning("Rollout %s is left out of training: %s", outcome.rollout_id, cause)
