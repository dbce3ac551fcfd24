"""Multi-turn environments for TRL's GRPO trainers."""

import math
from collections.abc import AsyncGenerator, Iterable, Mapping
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Literal

from attrs import evolve

from gym_adapters.engines import Chunk, Sampling, TokenEngine, TransformersEngine
from gym_adapters.environments.remote import ResourcesServer
from gym_adapters.integrations.client_engine import engine_error_of
from gym_adapters.integrations.trainer_groups import EngineFailures, check_engine_works, members_of
from gym_adapters.integrations.trainer_options import RevisitedServer
from gym_adapters.scheduling.blocking import BlockingRollouts
from gym_adapters.scheduling.rollouts import Rollouts
from gym_adapters.storage.files import reporting
from gym_core import Group, InputError, RunChangedError, SetupError, TrainingRow, chat, strict_json
from gym_core.backoff import OUTAGE_TIMEOUT
from gym_core.identity import digest
from gym_core.model_call import ModelReply, ModelRequest
from gym_core.rollout import extras
from gym_core.rollout.rewards import levelled
from gym_core.rollout.task import PARAMS, Task
from gym_core.server_errors import ServerError
from gym_core.strict_json import JsonObject

try:
    import torch
    from datasets import Dataset
    from transformers import TrainerCallback
    from trl.trainer.async_grpo_trainer import AsyncRolloutLoop, Rollout, TurnRecord

    from gym_adapters.integrations.trl_trainer import EnvironmentTrainer, fields_of
except ImportError as error:
    raise SetupError(
        f'This needs {error.name}. Install gym-core with its `trl` extra (in a clone: pip install ".[trl]").'
    ) from None

__all__ = ["EnvironmentLoop", "EnvironmentTrainer", "GRPORollouts", "dataset_of"]

_SWITCHES = ("top_k", "min_p", extras.TEMPLATE_KWARGS)  # TRL's config has them under our names.
_SET_BY_TRL = ("temperature", "top_p", "top_k", "min_p")
_LIMITS = ("max_new_tokens", "max_tokens")  # In `generation_kwargs`, as transformers and vLLM name it.


def dataset_of(rows: Iterable[Mapping[str, Any]]) -> Any:
    """TRL hands its hooks nothing but the prompt, so each prompt is a whole row."""
    return Dataset.from_list(
        [{"prompt": [{"role": "user", "content": strict_json.dumps(row).decode()}]} for row in rows]
    )


class GRPORollouts(TrainerCallback):  # type: ignore[misc]
    """Plays the batches of an `EnvironmentTrainer`. `options` go to `Rollouts`.

    A plain `GRPOTrainer` takes its `rollout_func`, its `reward` and itself as a callback, and one row for each rollout.
    """

    def __init__(self, environment: Any, engine: Any = None, **options: Any) -> None:
        self._environment, self._engine, self._options = environment, engine, options
        self._stack = ExitStack()
        self._rollouts: BlockingRollouts | None = None
        self._batches = 0
        self._ended: dict[str, Group] = {}
        """After a kill, the groups of a step's later batches end together with those of its first."""

    def rollout_func(self, prompts: list[Any], trainer: Any) -> dict[str, list[Any]]:
        if trainer.reward_funcs != [self.reward]:
            raise InputError(
                "GRPOTrainer would let another reward function score a failed rollout. Give it only rollouts.reward, "
                "or use gym_adapters.integrations.trl.EnvironmentTrainer in its place, which takes further ones."
            )
        played = self.play(prompts, trainer)
        for rows in played:
            if len(rows) > 1:
                self.close()
                raise InputError(
                    f"Rollout {rows[0].rollout_id} has {len(rows)} branches, and GRPOTrainer takes one row for each "
                    "rollout. Use gym_adapters.integrations.trl.EnvironmentTrainer in its place, which trains them all."
                )
        return fields_of([next(iter(rows), None) for rows in played], trainer.processing_class.eos_token_id)

    def play(self, prompts: list[Any], trainer: Any) -> list[list[TrainingRow]]:
        """The rows of each prompt's rollout, the one with most sampled tokens first."""
        is_training = trainer.model.training
        size = trainer.num_generations if is_training else trainer.num_generations_eval
        if len(prompts) % size:
            raise InputError(f"A process has {len(prompts)} rollouts. Make that a multiple of num_generations, {size}.")
        self._batches += 1
        batch = f"{trainer.state.global_step}.{self._batches}.{trainer.args.process_index}"
        trainer.model.eval()
        try:
            rows = [_with_limit(_row_in(prompt), trainer.args) for prompt in prompts[::size]]
            by_id = {f"{batch}.{at}.{digest(row)[:8]}": row for at, row in enumerate(rows)}
            rollouts = self._submit(trainer, by_id, size)
            rollouts.resume()
            rollouts.wait_until_idle()
            self._ended |= {group.id: group for group in rollouts.take(len(rollouts.submitted()))}
            rollouts.pause()
            groups = [self._ended.pop(each) for each in by_id]
            # A group from before a kill has more members if the job came back with fewer generations.
            return _rows_of([evolve(group, outcomes=group.outcomes[:size]) for group in groups])
        except BaseException as error:
            if not isinstance(error, Exception):
                rollouts.interrupt()
            self.close()
            raise
        finally:
            trainer.model.train(is_training)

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

    def _submit(self, trainer: Any, rows: Mapping[str, Any], size: int) -> BlockingRollouts:
        if self not in trainer.callback_handler.callbacks:
            raise InputError("Weight versions would not advance. Give this object to the trainer in callbacks= too.")
        if self._rollouts:
            if self._batches == 1:
                self._note_weights(trainer)
            return _with_groups(self._rollouts, rows, size)
        try:
            return _with_groups(self._open(trainer), rows, size)
        except RunChangedError:  # It is ahead of the checkpoint or has other settings, so its turns are of no use.
            self._stack.close()
            return _with_groups(self._open(trainer, overwrite=True), rows, size)

    def _open(self, trainer: Any, **further: Any) -> BlockingRollouts:
        args, model = trainer.args, trainer.accelerator.unwrap_model(trainer.model)
        engine = self._engine or TransformersEngine(model, trainer.processing_class)
        options: dict[str, Any] = {"journal": self._journal_of(args), "seed": args.seed}
        options |= self._options | {"version": trainer.state.global_step, "capture_tokens": True} | further
        options["sampling"] = _overlaid(_sampling_of(args), self._options.get("sampling") or {})
        _check_temperature(options["sampling"], args)
        rollouts = self._rollouts = self._stack.enter_context(Rollouts(self._environment, engine, **options))
        rollouts.pause()
        this_step, is_same = f"{trainer.state.global_step}.", self._has_noted_weights(trainer)
        rollouts.cancel(*(each for each in rollouts.submitted() if not (is_same and each.startswith(this_step))))
        self._note_weights(trainer)
        return rollouts

    def _journal_of(self, args: Any) -> Any:
        return self._options.get("journal", Path(args.output_dir, f"rollouts-{args.process_index}.journal"))

    def _note_weights(self, trainer: Any) -> None:
        """A step's number does not say which weights it has: a job may come back with another model or checkpoint."""
        if journal := self._journal_of(trainer.args):
            with reporting(note := Path(f"{journal}.weights")):
                note.write_bytes(_name_of_weights(trainer.model))

    def _has_noted_weights(self, trainer: Any) -> bool:
        journal = self._journal_of(trainer.args)
        try:
            return bool(journal) and Path(f"{journal}.weights").read_bytes() == _name_of_weights(trainer.model)
        except OSError:
            return False


class EnvironmentLoop(AsyncRolloutLoop):  # type: ignore[misc]
    """For `AsyncGRPOTrainer`. Subclass it at module level, and set `environment` and perhaps `options`."""

    environment: ClassVar[Any]
    options: ClassVar[Mapping[str, Any]] = {}

    async def generate_one(self, prompt: Any, tools: Any, group_id: int = 0) -> Any:
        engine, template = _LoopEngine(self), {extras.TEMPLATE_KWARGS: self.chat_template_kwargs}
        sampling = self.options.get("sampling") or {}
        if ignored := [name for name in _SET_BY_TRL if name in sampling]:
            raise InputError(f"TRL samples each reply itself. Move {ignored[0]} from options to its AsyncGRPOConfig.")
        options = {**self.options, "sampling": _overlaid(template, sampling)}
        async with Rollouts(self._own(self.environment), engine, journal=None, **options) as rollouts:
            group = await rollouts.run(_row_in(prompt), group_id=str(group_id))
        [member] = members_of(group)
        self._engine_failures.note([member], group_size=self.config.num_generations)
        outcome, rows = member.outcome, member.rows
        if not rows:
            return Rollout(completion=[], completion_ids=[], turns=[], reward=None)
        turns = [engine.record_of(row, call["start"], call["end"]) for row in rows for call in row.calls]
        assert outcome.response
        return Rollout(
            completion=chat.messages_as_written(outcome.response.output),
            completion_ids=[each for turn in turns for each in turn.output_ids],
            turns=turns,
            reward=rows[0].reward,
        )

    @cached_property
    def _engine_failures(self) -> EngineFailures:
        return EngineFailures()

    def _own(self, environment: Any) -> Any:
        """Each rollout opens and closes its servers."""
        if isinstance(environment, Mapping):
            return {name: self._own(each) for name, each in environment.items()}
        if isinstance(environment, ResourcesServer):
            return RevisitedServer.like(environment, self.options.get("outage_timeout", OUTAGE_TIMEOUT))
        return environment

    async def _calculate_rewards(self, group: Any) -> Any:
        """TRL sums the rewards that a rollout has, so a further one would score a failure as if it had earned 0."""
        rewards = await super()._calculate_rewards(group)
        rewards[:, [reward is None for reward in group.rollout_rewards]] = math.nan
        return rewards

    def compute_advantages(self, group: Any) -> Any:
        """Levels the rewards in place, since TRL then drops a group whose rewards are all equal."""
        scored = [at for at, reward in enumerate(group.rewards) if not math.isnan(reward)]
        group.rewards[scored] = levelled(float(group.rewards[at]) for at in scored)
        return super().compute_advantages(group)


class _LoopEngine(TokenEngine):
    """TRL samples with its own config's settings, which stand above a row's."""

    extra_settings = ("top_k", "min_p")

    def __init__(self, loop: Any) -> None:
        super().__init__(loop.tokenizer)
        self._loop = loop
        self._with_top_logprobs: list[Any] = []

    async def generate(self, request: ModelRequest) -> ModelReply:
        """A cut at TRL's limit would otherwise count as a full context, which ends the rollout."""
        reply = await super().generate(request)
        if reply.incomplete == "context_length" and reply.output_tokens == self._loop.config.max_completion_length:
            return evolve(reply, incomplete="max_output_tokens")
        return reply

    async def sample(self, sampling: Sampling) -> AsyncGenerator[Chunk, None]:
        try:
            turn = await self._loop.generate_one_turn(sampling.prompt_ids)
        except Exception as error:
            if not _is_context_full(error):
                raise engine_error_of(error) from error
            yield Chunk([], [], finish="length")  # TRL takes no lower limit to ask again with.
            return
        has_stopped = bool(turn.output_ids) and turn.output_ids[-1] in self._loop.eos_token_ids
        if turn.output_sampler_logprobs is not None:
            self._with_top_logprobs.append(turn)
        finish: Literal["stop", "length"] = "stop" if has_stopped else "length"
        yield Chunk(turn.output_ids, turn.output_log_probs, finish=finish, sampling_mask=turn.output_sampling_mask)

    def record_of(self, row: TrainingRow, start: int, end: int) -> Any:
        """One call of a row. Score centering needs the sampler's top logprobs too, which rows do not hold."""
        prompt, ids = row.token_ids[:start], row.token_ids[start:end]
        same = (turn for turn in self._with_top_logprobs if turn.prompt_ids == prompt)
        sampled = next((turn for turn in same if turn.output_ids[: len(ids)] == ids), None)
        return TurnRecord(
            prompt,
            ids,
            row.logprobs[start:end],
            output_sampling_mask=row.sampling_mask[start:end] if row.sampling_mask else None,
            output_sampler_logprobs=sampled.output_sampler_logprobs[: len(ids)] if sampled else None,
        )


def _is_context_full(error: Exception) -> bool:
    """TRL puts the body of vLLM's refusal in `message`. Failing would be a way out of a low reward."""
    try:
        return ServerError.in_body(strict_json.loads(getattr(error, "message", ""))).is_context_full
    except (ValueError, TypeError, InputError):
        return False


def _name_of_weights(model: Any) -> bytes:
    """Each tensor's sum tells them apart, and needs no copy from the accelerator as a hash would."""
    sums = [each.detach().sum(dtype=torch.float32) for each in model.parameters()]
    return digest([repr(each.item()) for each in sums]).encode()


def _with_groups(rollouts: BlockingRollouts, rows: Mapping[str, Any], size: int) -> BlockingRollouts:
    for group_id, row in rows.items():
        rollouts.submit(row, size=size, group_id=group_id)
    return rollouts


def _row_in(prompt: Any) -> Any:
    try:
        return strict_json.loads(prompt[0]["content"])
    except (ValueError, TypeError, LookupError, InputError):
        raise InputError(f"The prompt {prompt!r:.80} is not a task. Make the dataset with dataset_of(rows).") from None


def _sampling_of(args: Any) -> JsonObject:
    """As in TRL's own sampler, `generation_kwargs` win. An engine refuses one that it does not know."""
    settings = {"temperature": args.temperature, "top_p": args.top_p}
    settings |= {name: getattr(args, name) for name in _SWITCHES if getattr(args, name)}
    further = {} if args.repetition_penalty == 1 else {"repetition_penalty": args.repetition_penalty}
    for name, value in (args.generation_kwargs or {}).items():
        if name in ("temperature", "top_p", *extras.SWITCHES):
            settings[name] = value
        elif name not in _LIMITS:
            further[name] = value
    return settings | ({extras.EXTRA_BODY: further} if further else {})


def _overlaid(trainers: JsonObject, own: Mapping[str, Any]) -> JsonObject:
    """The settings given to our hook win over the trainer's. Template variables and extra fields merge by key."""
    settings = {**trainers, **own}
    for name in (extras.TEMPLATE_KWARGS, extras.EXTRA_BODY):
        if trainers.get(name) and own.get(name):
            settings[name] = trainers[name] | extras.object_in(own[name], name)
    return settings


def _check_temperature(sampling: JsonObject, args: Any) -> None:
    if sampling["temperature"] != args.temperature:
        raise InputError(
            f"Replies would be sampled at temperature {sampling['temperature']}, and TRL's loss assumes its config's, "
            f"{args.temperature}. Set it only as the GRPOConfig's temperature, not in sampling= or generation_kwargs."
        )


def _with_limit(row: Any, args: Any) -> Any:
    """The trainer's limit is for each reply of a row that has none."""
    given = args.generation_kwargs or {}
    limit = next((given[name] for name in _LIMITS if name in given), args.max_completion_length)
    task = Task.from_row(row)
    if limit is None or task.params.get("max_output_tokens") is not None:
        return row
    return task.row | {PARAMS: task.row[PARAMS] | {"max_output_tokens": limit}}


def _rows_of(groups: list[Group]) -> list[list[TrainingRow]]:
    members = [member for group in groups for member in members_of(group)]
    check_engine_works(members)
    return [sorted(member.rows, key=lambda row: sum(row.token_mask), reverse=True) for member in members]
