"""A generator for SkyRL. Return it from `get_generator`, as docs/skyrl.md shows."""

import asyncio
import uuid
from collections import defaultdict
from collections.abc import Mapping
from itertools import pairwise
from json import JSONDecodeError
from pathlib import Path
from typing import Any

from attrs import evolve, frozen

from gym_adapters.engines import Sampling
from gym_adapters.integrations.client_engine import ClientEngine, ClientReply
from gym_adapters.integrations.saved_weights import SavedWeights
from gym_adapters.integrations.trainer_groups import (
    GroupPlayer,
    Played,
    check_engine_works,
    filler_row,
    main_branch,
    neutral_reward,
    task_row,
)
from gym_adapters.integrations.trainer_options import TrainerOptions
from gym_core import InputError, SetupError, TrainingRow
from gym_core.capture.experts import RoutedExperts
from gym_core.rollout.extras import RETURN_EXPERTS, RETURN_MASK
from gym_core.rollout.outcome import used_calls
from gym_core.rollout.task import PARAMS
from gym_core.strict_json import JsonObject

try:
    import numpy as np
    from skyrl.backends.skyrl_train.inference_servers.engine_utils import get_sampling_params_for_backend
    from skyrl.backends.skyrl_train.inference_servers.utils import resolve_policy_model_name
    from skyrl.backends.skyrl_train.utils.sample_support import CompactSampleSupport
    from skyrl.train.generators.base import GeneratorInterface
    from skyrl.train.generators.utils import build_vllm_cache_salt, get_rollout_metrics
except ImportError as error:
    raise SetupError(f"This needs {error.name}. Install gym-core in the environment that SkyRL runs in.") from None

__all__ = ["EnvironmentGenerator"]


@frozen
class _Trajectory:
    rows: list[TrainingRow]
    stop_reason: str


class EnvironmentGenerator(GeneratorInterface):  # type: ignore[misc]
    """Plays environments through SkyRL's inference client. Without `environment`, each row's `env_class` names one."""

    def __init__(self, cfg: Any, tokenizer: Any, inference_engine_client: Any, **options: Any) -> None:
        self.cfg, self.tokenizer, self.client = cfg, tokenizer, inference_engine_client
        self._options = options
        TrainerOptions.checked({"environment": "", **options})  # A misspelt option should not wait for the first batch.
        if cfg.trainer.algorithm.enable_score_centering:
            raise SetupError(
                "The candidates' logprobs are not passed on. Set trainer.algorithm.enable_score_centering=false."
            )
        trainer = cfg.trainer
        resumed_from = Path(trainer.resume_path) if trainer.resume_mode == "from_path" else None
        self._weights = SavedWeights(trainer.policy.model.path, Path(trainer.ckpt_path), resumed_from)

    async def generate(self, input_batch: Mapping[str, Any]) -> dict[str, Any]:
        ids = input_batch.get("trajectory_ids")
        if not ids or not input_batch.get("batch_metadata"):
            raise InputError("The batch needs trajectory_ids and batch_metadata. Make it with prepare_generator_input.")
        generator = self.cfg.generator
        params = input_batch.get("sampling_params") or get_sampling_params_for_backend(
            generator.inference_engine.backend, generator.sampling_params
        )
        groups: defaultdict[str, list[int]] = defaultdict(list)
        for place, each in enumerate(ids):
            groups[each.instance_id].append(place)
        try:
            async with asyncio.TaskGroup() as tasks:
                playing = [tasks.create_task(self._play_group(input_batch, each, params)) for each in groups.values()]
        except ExceptionGroup as errors:  # The groups mostly meet the same fault.
            raise errors.exceptions[0] from None
        check_engine_works([member for task in playing for member in task.result()])
        by_place: dict[int, _Trajectory] = {}
        for places, task in zip(groups.values(), playing, strict=True):
            by_place.update(zip(places, self._trajectories_of(task.result()), strict=True))
        trajectories = [by_place[place] for place in range(len(ids))]
        output = self._output(trajectories, ids, params)
        if input_batch["batch_metadata"].training_phase == "train":
            output |= await self._replayed([row for each in trajectories for row in each.rows], params)
        return output

    async def _play_group(self, batch: Mapping[str, Any], places: list[int], params: JsonObject) -> list[Played]:
        first, metadata = places[0], batch["batch_metadata"]
        row = task_row(batch["prompts"][first], batch["env_extras"][first] if batch.get("env_extras") else {})
        # As a setting of the row, a reply that reaches the limit is still a move in a game.
        row[PARAMS]["max_output_tokens"] = min(row[PARAMS].get("max_output_tokens") or 2**31, params["max_tokens"])
        # A step samples from the weights of the step before it, and an evaluation from its own.
        version = max(metadata.global_step - (metadata.training_phase == "train"), 0)
        engine = _SkyRLEngine(self, params, version, is_training=metadata.training_phase == "train")
        player, index = self._player(batch["env_classes"][first]), str(batch["trajectory_ids"][first].instance_id)
        try:
            return await player.play(engine, row, size=len(places), index=index, version=version)
        finally:
            await asyncio.gather(*map(self.client.finish_session, engine.session_ids.values()))

    def _trajectories_of(self, members: list[Played]) -> list[_Trajectory]:
        trajectories = [self._trajectory_of(member) for member in members]
        reward = neutral_reward([each.rows[0].reward or 0.0 for each in trajectories if each])
        filler = [filler_row(self.tokenizer.eos_token_id, reward)]
        return [each or _Trajectory(filler, "error") for each in trajectories]

    def _player(self, env_class: str) -> GroupPlayer:
        trainer, generator = self.cfg.trainer, self.cfg.generator
        options = TrainerOptions.checked({"environment": env_class, **self._options})
        # A fully asynchronous trainer's step does not say which weights the engines have.
        can_tell_weights = not trainer.fully_async.enabled and "://" not in trainer.ckpt_path
        return GroupPlayer(
            options=options,
            weights=self._weights,
            journal_folder=options.journal_folder(Path(trainer.ckpt_path)) if can_tell_weights else None,
            most_turns=generator.max_turns,
            template_kwargs=generator.chat_template_kwargs,
            fixed={"max_input_length": generator.max_input_length},
        )

    def _trajectory_of(self, member: Played) -> _Trajectory | None:
        """SkyRL leaves its two switches for truncated rollouts to the generator."""
        generator, response = self.cfg.generator, member.outcome.response
        if not (member.rows and response):
            return None
        rows = member.rows if generator.step_wise_trajectories else [main_branch(member.rows)]
        # SkyRL's own generator goes by the last reply, at max_turns and at the end of a game too.
        *_, last = used_calls(member.outcome)
        if response.truncated in (None, "max_steps") and last.finish != "length":
            return _Trajectory(rows, "stop")
        if generator.zero_reward_on_non_stop:
            rows = [evolve(row, reward=0.0) for row in rows]
        if generator.apply_overlong_filtering:
            rows = [evolve(row, token_mask=[0] * len(row.token_mask)) for row in rows]
        return _Trajectory(rows, "length")

    def _output(self, trajectories: list[_Trajectory], ids: list[Any], params: JsonObject) -> dict[str, Any]:
        columns: defaultdict[str, list[Any]] = defaultdict(list)
        for trajectory, trajectory_id in zip(trajectories, ids, strict=True):
            for row in trajectory.rows:
                start, is_last = row.prompt_len, row is trajectory.rows[-1]
                columns["prompt_token_ids"].append(row.token_ids[:start])
                columns["response_ids"].append(row.token_ids[start:])
                columns["loss_masks"].append(row.token_mask[start:])
                columns["rollout_logprobs"].append(row.logprobs[start:])
                columns["rewards"].append(row.reward)  # Advantages read the last row's, but the filters read all.
                columns["stop_reasons"].append(trajectory.stop_reason)
                columns["trajectory_ids"].append(trajectory_id)
                columns["is_last_step"].append(is_last)
        metrics = get_rollout_metrics(columns["response_ids"], columns["rewards"], loss_masks=columns["loss_masks"])
        metrics["generate/num_failed_rollouts"] = sum(each.stop_reason == "error" for each in trajectories)
        output: dict[str, Any] = {**columns, "rollout_metrics": metrics, "rollout_expert_indices": None}
        if params.get("logprobs") is None:
            output["rollout_logprobs"] = None
        if not self.cfg.generator.step_wise_trajectories:
            output["is_last_step"] = None
        return output

    async def _replayed(self, rows: list[TrainingRow], params: JsonObject) -> dict[str, Any]:
        """For fillers too, even in a batch of nothing else: SkyRL joins batches only if all have these or none."""
        engines, fields = self.cfg.generator.inference_engine, {}
        if engines.enable_return_routed_experts:
            known = next((row.routed_experts for row in rows if row.routed_experts), None)
            filler = (known or await self._any_experts(params))[:0].filled_to(1)
            fields["rollout_expert_indices"] = [np.array(row.routed_experts or filler) for row in rows]
        if engines.enable_return_sample_support_set:
            fields["rollout_sample_support"] = [_support_of(row, params["top_k"]) for row in rows]
        return fields

    async def _any_experts(self, params: JsonObject) -> RoutedExperts:
        """Only a reply tells their shape."""
        engine, session_id = _SkyRLEngine(self, params, 0, is_training=True), uuid.uuid4().hex
        try:
            reply = await engine.ask(session_id, [self.tokenizer.eos_token_id], params | {"max_tokens": 1})
        finally:
            await self.client.finish_session(session_id)
        return RoutedExperts.of(reply.routed_experts)


class _SkyRLEngine(ClientEngine):
    def __init__(
        self, generator: EnvironmentGenerator, params: Mapping[str, Any], version: int, *, is_training: bool
    ) -> None:
        super().__init__(generator.tokenizer, params)
        self._client, self._cfg = generator.client, generator.cfg
        engines = generator.cfg.generator.inference_engine
        self.switches = {
            RETURN_EXPERTS: is_training and engines.enable_return_routed_experts,
            RETURN_MASK: is_training and engines.enable_return_sample_support_set,
        }
        # The client counts weight updates from the start of the job, and not from the start of training.
        self._steps_before_this_job = version - self._client.weight_version

    async def ask(self, session_id: str, prompt_ids: list[int], params: JsonObject) -> ClientReply:
        model, updates = resolve_policy_model_name(self._cfg), self._client.weight_version
        request = {
            "prompt_token_ids": [prompt_ids],
            "sampling_params": params | {"logprobs": params.get("logprobs") or 1},
            "session_ids": [session_id],
            "cache_salt": build_vllm_cache_salt(updates, model) if self._cfg.generator.use_cache_salt else None,
            "return_sample_support": self.switches[RETURN_MASK],
        }
        output = await self._client.generate(request, model=model)
        [logprobs] = output["response_logprobs"] or [None]
        [support] = output.get("rollout_sample_support") or [None]
        return ClientReply(
            ids=output["response_ids"][0],
            logprobs=logprobs or [],
            stop_reason=output["stop_reasons"][0],
            oldest=self._steps_before_this_job + updates,
            newest=self._steps_before_this_job + self._client.weight_version,
            routed_experts=output["rollout_expert_indices"][0] if self.switches[RETURN_EXPERTS] else None,
            sampling_mask=None if support is None else _mask_of(support),
        )

    def is_down(self, error: Exception) -> bool:
        """A router with no engine behind it answers in plain text, which the client tries again and then raises on."""
        return isinstance(error, JSONDecodeError)

    def room_for(self, sampling: Sampling) -> int:
        """`max_input_length` limits the conversation before each turn."""
        if len(sampling.packed_prompt) - sampling.position > self._cfg.generator.max_input_length:
            return 0
        room: int = self.params["max_tokens"] - sampling.position
        return room


def _mask_of(support: Any) -> list[list[int]]:
    candidates = support.token_ids.tolist()
    return [candidates[start:end] for start, end in pairwise(support.offsets.tolist())]


def _support_of(row: TrainingRow, top_k: int) -> Any:
    mask = (row.sampling_mask or [[] for _ in row.token_ids])[row.prompt_len :]
    candidates = np.array([token for ids in mask for token in ids], dtype=np.int32)
    return CompactSampleSupport.from_token_ids(candidates, list(map(len, mask)), top_k=top_k)
