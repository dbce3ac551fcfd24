"""Plays one group for a trainer that keeps the loop to itself, and tells nobody of its checkpoints or restarts."""

import logging
import statistics
from collections.abc import Mapping, Sequence
from contextlib import AsyncExitStack
from datetime import date
from functools import cache, partial
from pathlib import Path
from typing import Any

from attrs import define, frozen

from gym_adapters.integrations.client_engine import ClientEngine, ClientReply
from gym_adapters.integrations.group_journals import GroupJournal, journals_in
from gym_adapters.integrations.saved_weights import SavedWeights
from gym_adapters.integrations.trainer_options import TrainerOptions
from gym_adapters.scheduling.rollouts import Rollouts
from gym_adapters.threads import in_thread
from gym_core import FailureKind, Group, InputError, Outcome, RunChangedError, SetupError, TrainingRow, strict_json
from gym_core.identity import digest
from gym_core.rollout.task import PARAMS
from gym_core.rollout.turns import seat_rewards_in
from gym_core.strict_json import JsonObject

_log = logging.getLogger(__name__)

_ALL_AT_ONCE = 2**20  # The trainer decides how many rollouts are in flight.
_MAY_BE_NULL = ("default", "const")  # In a tool's schema.
_OF_THE_ENGINE = (FailureKind.MODEL_ERROR, FailureKind.MODEL_TIMEOUT, FailureKind.MODEL_REJECTED)
_FEWEST_GROUPS = 8  # Fewer may be at fault themselves.


@frozen
class Played:
    """One rollout. It has no rows if it cannot be trained on."""

    outcome: Outcome
    rows: list[TrainingRow]


@frozen(kw_only=True)
class GroupPlayer:
    options: TrainerOptions
    weights: SavedWeights
    journal_folder: Path | None
    most_turns: int | None
    template_kwargs: Mapping[str, Any]
    fixed: Mapping[str, Any]
    """The trainer's other settings, such as its lengths. Turns that were sampled under others are not reused."""

    async def play(self, engine: ClientEngine, row: JsonObject, *, size: int, index: str, version: int) -> list[Played]:
        """`index` is the task's place in the dataset, and `version` how many steps the weights are trained for."""
        # The id seeds the environment: the same problem after a restart, and another in the next epoch.
        group_id = f"{version}.{digest(row, index)[:16]}"
        async with AsyncExitStack() as stack:
            journal = None
            if self.journal_folder and (weights := await in_thread(self.weights.name_of, version)):
                # A saved group keeps the deadline that it began with, so one that hung would ignore a new one.
                task = digest(group_id, self.options.environment, engine.params, self.options.timeout)
                claim = journals_in(self.journal_folder).claim(version, weights, task)
                journal = await stack.enter_async_context(claim)
                engine.before_saving = partial(_mark_if_mixed, journal, version)
            rollouts = await self._open(stack, engine, journal)
            group = await rollouts.run(row, size=size, group_id=group_id, timeout=self.options.timeout)
        return members_of(group)[:size]

    async def _open(self, stack: AsyncExitStack, engine: ClientEngine, journal: GroupJournal | None) -> Rollouts:
        if journal is None:
            return await stack.enter_async_context(self._rollouts(engine, None))
        if not await in_thread(lambda: journal.is_mixed):
            try:
                return await stack.enter_async_context(self._rollouts(engine, journal.path))
            except RunChangedError as error:
                _log.warning("The saved turns in %s are not reused. %s", journal.path, error)
        rollouts = await stack.enter_async_context(self._rollouts(engine, journal.path, overwrite=True))
        await in_thread(journal.clear_mark)
        return rollouts

    def _rollouts(self, engine: ClientEngine, path: Path | None, *, overwrite: bool = False) -> Rollouts:
        arguments = self.options.for_rollouts(self.most_turns)
        arguments["bind"] = {**arguments["bind"], **self.fixed}
        # The engine applies the trainer's settings. Naming them here too keeps the results' requests true.
        sampling = {**self.options.sampling, **{name: engine.params[name] for name in ("temperature", "top_p")}}
        sampling |= {name: True for name, is_on in engine.switches.items() if is_on}
        if self.template_kwargs:
            sampling["chat_template_kwargs"] = {**sampling.get("chat_template_kwargs", {}), **self.template_kwargs}
        # A failure that was saved may have come from the dying job's servers, so it is tried again.
        return Rollouts(
            engine=engine,
            journal=path,
            sampling=sampling,
            concurrency=_ALL_AT_ONCE,
            overwrite=overwrite,
            retry_failed="resume",
            **arguments,
        )


@define
class EngineFailures:
    """Counts them for a trainer that does not show us its batches."""

    _in_a_row: int = 0

    def note(self, members: Sequence[Played], *, group_size: int, groups_in_a_batch: int = 0) -> None:
        """Raises once the engine has failed a batch's worth of rollouts in a row."""
        self._in_a_row = self._in_a_row + len(members) if all(map(_is_engine_failure, members)) else 0
        if self._in_a_row >= max(groups_in_a_batch, _FEWEST_GROUPS) * group_size:
            check_engine_works(members)


def check_engine_works(batch: Sequence[Played]) -> None:
    """Training would go on with nothing to learn from, and an evaluation would report 0."""
    if all(map(_is_engine_failure, batch)) and (failure := batch[0].outcome.failure):
        raise SetupError(f"The engine failed every rollout of a batch. {failure.message}")


def _is_engine_failure(member: Played) -> bool:
    failure = member.outcome.failure
    return failure is not None and failure.kind in _OF_THE_ENGINE


def task_row(messages: Any, fields: Mapping[str, Any]) -> JsonObject:
    """A row of ours from a trainer's prompt and the other fields of its dataset's row."""
    # The trainers load rows as a table, which gives each a null for every field that only the others have.
    own = {name: value for name, value in fields.items() if value is not None}
    _check_no_dates(own, "")
    try:
        row: JsonObject = strict_json.loads(strict_json.dumps({**own, PARAMS: own.get(PARAMS) or {}}))
        row[PARAMS] = _without_nulls({**row[PARAMS], "input": strict_json.loads(strict_json.dumps(messages))})
    except (TypeError, ValueError) as error:
        raise InputError(f"A task must hold only JSON values, and {PARAMS} must be an object: {error}.") from None
    return row


def _without_nulls(value: Any) -> Any:
    """From Parquet, a tool has the arguments of all the other rows' tools too, and the prompt would show them."""
    if isinstance(value, list):
        return [_without_nulls(each) for each in value]
    if not isinstance(value, dict):
        return value
    return {name: _without_nulls(each) for name, each in value.items() if each is not None or name in _MAY_BE_NULL}


def _check_no_dates(value: Any, path: str) -> None:
    """The text that a date was read from is lost, and a verifier would compare answers with another."""
    if isinstance(value, date):
        raise InputError(
            f"The task's {path} is a date, {value}: the trainer's loader makes one of any such text in a JSON file. "
            "Store it as a string in a Parquet file, or remove the field."
        )
    if isinstance(value, Mapping):
        for name, each in value.items():
            _check_no_dates(each, f"{path}.{name}" if path else name)
    elif isinstance(value, list):
        for each in value:
            _check_no_dates(each, path)


def main_branch(rows: Sequence[TrainingRow]) -> TrainingRow:
    """For a trainer that takes one row for each rollout."""
    if len(rows) > 1:
        _warn_of_branches()
    return max(rows, key=lambda row: sum(row.token_mask))


def filler_row(token: int, reward: float | None) -> TrainingRow:
    """Stands in a failed rollout's place, for a trainer that needs a row there. It has no token to train on."""
    return TrainingRow(
        rollout_id="",
        branch=0,
        reward=reward,
        prompt_len=1,
        token_ids=[token] * 2,
        token_mask=[0, 0],
        logprobs=[0.0] * 2,
    )


def neutral_reward(rewards: Sequence[float]) -> float:
    """A filler's, from the other rewards of its group. Their mean leaves their baseline where it is."""
    return statistics.mean(rewards) if rewards else 0.0


def members_of(group: Group) -> list[Played]:
    """For a trainer that takes one reward for each rollout."""
    trained = group.training_rows()  # The group's, since their rewards are levelled.
    members = []
    for outcome in group.outcomes:
        rows = [row for row in trained if row.rollout_id == outcome.rollout_id]
        if not rows:
            cause = outcome.failure.message if outcome.failure else outcome.training_rows()[0].untrainable
            _log.warning("Rollout %s is left out of training: %s", outcome.rollout_id, cause)
        # Also where the rewards happen to be equal, or the run would stop only at its first game that is no draw.
        if seat_rewards_in(outcome.result or {}) and len({row.seat for row in rows}) > 1:
            raise InputError(
                f"The seats of rollout {outcome.rollout_id} have rewards of their own, and this trainer takes one for "
                "each rollout. Train one seat, by giving the others None in seat_rewards, or write a loop on "
                "group.training_rows()."
            )
        members.append(Played(outcome, rows))
    return members


async def _mark_if_mixed(journal: GroupJournal, version: int, reply: ClientReply) -> None:
    """An asynchronous trainer changes the weights under a running group, to some that may never be saved."""
    if reply.ids and (reply.oldest, reply.newest) != (version, version):
        await in_thread(journal.mark_mixed)


@cache
def _warn_of_branches() -> None:
    _log.warning(
        "A rollout has several branches, and only the one with most sampled tokens is trained on. To train on all, "
        "set trainer.use_v1=true in verl or generator.step_wise_trajectories=true in SkyRL."
    )
