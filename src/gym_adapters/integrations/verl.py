"""An agent loop for verl. Its config names this class and an environment, as docs/verl.md shows.

verl makes an instance for each rollout, and starts those of one prompt together. The first of them opens a group that
the others join, and each returns its own member.
"""

import asyncio
import logging
import re
import uuid
from collections.abc import Mapping
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from attrs import define, evolve
from omegaconf import OmegaConf

from gym_adapters.engines import Sampling
from gym_adapters.formats import verl_fields
from gym_adapters.integrations.client_engine import ClientEngine, ClientReply
from gym_adapters.integrations.saved_weights import SavedWeights
from gym_adapters.integrations.trainer_groups import (
    EngineFailures,
    GroupPlayer,
    filler_row,
    main_branch,
    neutral_reward,
    task_row,
)
from gym_adapters.integrations.trainer_options import TrainerOptions
from gym_adapters.integrations.verl_queue import is_validation, stop_trainer
from gym_adapters.tracebacks import describe
from gym_core import GymError, SetupError, TrainingRow
from gym_core.identity import digest
from gym_core.rollout.extras import RETURN_EXPERTS
from gym_core.rollout.prompt_rows import VERL_FIELDS, extra_fields_in
from gym_core.strict_json import JsonObject

try:
    from verl.experimental.agent_loop.agent_loop import AgentLoopBase, AgentLoopOutput
except ImportError as error:
    raise SetupError(f"This needs {error.name}. Install gym-core in the environment that verl runs in.") from None

__all__ = ["EnvironmentLoop"]

_log = logging.getLogger(__name__)

_FROM_VERL = ("trainer_config", "server_manager", "tokenizer", "processor", "dataset_cls", "data_config")
_ALSO_FROM_VERL = ("name", "tools", "hf_model_type")
_NO_ROOM = re.compile(r"Prompt length \(\d+\) (leaves no room|exceeds)")  # From verl's servers for vLLM and SGLang.
_WITHOUT_GROUPS = ("gae", "reinforce_plus_plus", "remax")  # The other estimators compare a prompt's rollouts.


@define
class _Group:
    outputs: asyncio.Task[list[Any]]
    size: int = 0


_forming: dict[str, _Group] = {}
_version_requests: dict[int, asyncio.Task[int | None]] = {}
_engine_failures = EngineFailures()


class EnvironmentLoop(AgentLoopBase):  # type: ignore[misc]
    """Plays an environment through verl's inference servers. Its options are the other keys of its config entry."""

    def __init__(self, **given: Any) -> None:
        theirs = {name: given.pop(name) for name in (*_FROM_VERL, *_ALSO_FROM_VERL) if name in given}
        super().__init__(**theirs)
        self._name = theirs.get("name")
        self._given = given

    @cached_property
    def _options(self) -> TrainerOptions:
        """Not checked in `__init__`, from where a fault could not stop the default trainer."""
        return TrainerOptions.checked({name: _plain(value) for name, value in self._given.items()})

    @property
    def _compares_rollouts(self) -> bool:
        return self.config.algorithm.adv_estimator not in _WITHOUT_GROUPS

    async def run(self, sampling_params: dict[str, Any], **sample: Any) -> Any:
        key = digest(self._name, str(sample.get("uid") or uuid.uuid4()), sampling_params)
        if key not in _forming:
            # The task starts after the sibling loops that verl has already scheduled, so they all join first.
            _forming[key] = _Group(asyncio.create_task(self._play_group(key, sampling_params, sample)))
        group = _forming[key]
        place = group.size
        group.size += 1
        return (await asyncio.shield(group.outputs))[place]

    async def _play_group(self, key: str, params: dict[str, Any], sample: dict[str, Any]) -> list[Any]:
        size = _forming.pop(key).size
        if "session_id" not in sample:  # Only the default trainer passes it. That one takes any number of rows.
            self._check_older_trainer()
            return self._one_output_each(*await self._play(params, sample, size))
        try:
            members, engine, version = await self._play(params, sample, size)
        except Exception as error:
            await stop_trainer(error, sample["uid"], saves_queue=self.config.trainer.v1.trainer_mode != "sync")
            raise
        survivors = sum(map(bool, members))
        # verl gives a group of one no baseline, so a lone survivor's advantage would be its whole reward.
        is_alone = survivors == 1 < size and self._compares_rollouts and not await is_validation(sample["uid"])
        if is_alone or not survivors:  # verl replaces only a group that raised. DAPO's filter crashes on an empty one.
            raise GymError(f"Only {survivors} of a group's {size} rollouts can be trained on. The log has the causes.")
        return [[self._output(row, engine, version) for row in rows] for rows in members]

    async def _play(
        self, params: dict[str, Any], sample: dict[str, Any], size: int
    ) -> tuple[list[list[TrainingRow]], "_VerlEngine", int]:
        fields = {name: sample.get(name) for name in VERL_FIELDS} | extra_fields_in(sample)
        index = str((sample.get("extra_info") or {}).get("index", 0))
        row = task_row(sample["raw_prompt"], fields)
        served = await self._served_version(self._options.step_timeout)
        version = max(int(sample.get("global_steps", 0)) - 1, 0) if served is None else served
        engine = _VerlEngine(self, params)
        player = self._player(keeps_journal=served is not None)
        members = await player.play(engine, row, size=size, index=index, version=version)
        share = self.config.data.train_batch_size // self.rollout_config.agent.num_workers
        _engine_failures.note(members, group_size=size, groups_in_a_batch=share)
        return [self._within_lengths(member.rows) for member in members], engine, version

    def _check_older_trainer(self) -> None:
        """It needs a row for a failure, which must not pass for a real one."""
        data, rollout = self.config.data, self.rollout_config
        if rollout.enable_rollout_routing_replay:
            raise SetupError("The older trainer would need routed experts for a failure too. Set trainer.use_v1=true.")
        if self.config.algorithm.adv_estimator == "remax":
            raise SetupError(
                "ReMax would take a failed greedy rollout for a baseline of 0. Choose another algorithm.adv_estimator."
            )
        # The fully asynchronous trainer has a train_batch_size of 0, and gives each prompt to one worker.
        prompts = data.train_batch_size and (data.get("gen_batch_size") or data.train_batch_size)
        workers = rollout.agent.num_workers
        if prompts % workers and rollout.n > 1 and self._compares_rollouts:
            raise SetupError(
                f"The older trainer would split groups, since {workers} workers cannot share {prompts} prompts evenly, "
                "and a failure would then move its group's baseline. Set actor_rollout_ref.rollout.agent.num_workers "
                f"to a divisor of {prompts}, or trainer.use_v1=true."
            )

    def _one_output_each(self, members: list[list[TrainingRow]], engine: "_VerlEngine", version: int) -> list[Any]:
        """For the older trainer, in which a failure gets a row with no token to train on."""
        reward = neutral_reward([rows[0].reward or 0.0 for rows in members if rows])
        filler = filler_row(self.tokenizer.eos_token_id, reward)
        outputs = [self._output(main_branch(rows) if rows else filler, engine, version) for rows in members]
        for output in outputs:  # It crashes unless every row of a batch has the same names here.
            output.extra_fields["reward_extra_info"] = {}
        return outputs

    def _player(self, *, keeps_journal: bool) -> GroupPlayer:
        trainer, rollout = self.config.trainer, self.rollout_config
        resumed_from = trainer.resume_from_path if trainer.resume_mode == "resume_path" else None
        model = self.config.actor_rollout_ref.model
        return GroupPlayer(
            options=self._options,
            weights=_saved_weights(model.path, trainer.default_local_dir, resumed_from),
            journal_folder=self._options.journal_folder(Path(trainer.default_local_dir)) if keeps_journal else None,
            most_turns=rollout.multi_turn.max_assistant_turns,
            template_kwargs=_plain(self.apply_chat_template_kwargs) or {},
            fixed={
                "prompt_length": rollout.prompt_length,
                "response_length": rollout.response_length,
                "lora_adapter_path": model.get("lora_adapter_path"),
            },
        )

    async def _served_version(self, timeout: float) -> int | None:
        """verl does not tell a loop which weights it has, but its servers name them in each reply."""
        client = id(self.server_manager)
        if client not in _version_requests or _version_requests[client].done():
            _version_requests[client] = asyncio.create_task(self._ask_for_version(timeout))
        return await asyncio.shield(_version_requests[client])

    async def _ask_for_version(self, timeout: float) -> int | None:
        try:
            async with asyncio.timeout(timeout):
                reply = await self.server_manager.generate(
                    uuid.uuid4().hex, prompt_ids=[self.tokenizer.eos_token_id], sampling_params={"max_tokens": 1}
                )
        except Exception as error:
            _log.warning("These rollouts are not saved: asking for the weights' version raised %s", describe(error))
            return None
        version: int | None = reply.extra_fields.get("global_steps")
        return version

    def _within_lengths(self, rows: list[TrainingRow]) -> list[TrainingRow]:
        """The part of a prompt that is beyond `prompt_length` begins the response, with mask 0."""
        prompt_length, response_length = self.rollout_config.prompt_length, self.rollout_config.response_length
        moved = [evolve(row, prompt_len=min(row.prompt_len, prompt_length)) for row in rows]
        return [row for row in moved if 1 in row.token_mask[: row.prompt_len + response_length]]

    def _output(self, row: TrainingRow, engine: "_VerlEngine", version: int) -> Any:
        is_filler = 1 not in row.token_mask
        fields = verl_fields(row, response_length=None if is_filler else self.rollout_config.response_length)
        extra = fields["extra_fields"]
        extra.setdefault("min_global_steps", version)
        extra["max_global_steps"] = max(extra.get("max_global_steps", version), engine.newest.get(row.rollout_id, 0))
        if not engine.params.get("logprobs"):
            del fields["response_logprobs"]
        return AgentLoopOutput(**fields)


class _VerlEngine(ClientEngine):
    def __init__(self, loop: EnvironmentLoop, params: Mapping[str, Any]) -> None:
        super().__init__(loop.tokenizer, params, context_length=loop.rollout_config.get("max_model_len"))
        self._client, self._rollout_config = loop.server_manager, loop.rollout_config
        self.switches = {RETURN_EXPERTS: loop.rollout_config.enable_rollout_routing_replay}

    async def ask(self, session_id: str, prompt_ids: list[int], params: JsonObject) -> ClientReply:
        output = await self._client.generate(
            session_id, prompt_ids=prompt_ids, sampling_params=params | {"logprobs": True}
        )
        version = output.extra_fields.get("global_steps")
        return ClientReply(
            ids=list(output.token_ids),
            logprobs=list(output.log_probs or ()),
            stop_reason=output.stop_reason,
            oldest=output.extra_fields.get("min_global_steps", version),
            newest=output.extra_fields.get("max_global_steps", version),
            routed_experts=output.routed_experts,
        )

    def context_refusal_in(self, error: Exception) -> str | None:
        cause = getattr(error, "cause", error)  # Ray wraps what the server raised.
        return str(cause) if _NO_ROOM.match(str(cause)) else super().context_refusal_in(cause)

    def room_for(self, sampling: Sampling) -> int:
        """`response_length` covers all that follows the first prompt, tool outputs too."""
        start = min(sampling.request.draft.first_prompt_length, self._rollout_config.prompt_length)
        room: int = start + self._rollout_config.response_length - len(sampling.packed_prompt)
        return room


@cache
def _saved_weights(model: str, checkpoints: str, resumed_from: str | None) -> SavedWeights:
    return SavedWeights(model, Path(checkpoints), Path(resumed_from) if resumed_from else None)


def _plain(value: Any) -> Any:
    return OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value
