"""The program of a rollout that an agent or environment server runs. Each attempt here is one `/run` there."""

from typing import cast

import anyio

from gym_adapters import peer
from gym_adapters.connections import Reply
from gym_adapters.environments.episode_server import EpisodeServer
from gym_adapters.http import Unreachable
from gym_adapters.runtime.checkpointer import Checkpointer
from gym_adapters.runtime.owner import IssuedPermit, Owner
from gym_adapters.runtime.steps import Steps
from gym_adapters.timeouts import Clock
from gym_core import AdmissionClosedError, Call, CheckpointError, EpisodeId, FailureKind, SetupError, StepType, chat
from gym_core.rollout import extras
from gym_core.rollout.actions import SERVED_RUN
from gym_core.rollout.outcome import StepFailed, split_rollout_id
from gym_core.rollout.served import attempt_to_send
from gym_core.rollout.step import Step, StepKind
from gym_core.rollout.task import PARAMS
from gym_core.strict_json import JsonObject

_CLOSED_PAUSE_SECONDS = 0.2
_OF_THE_ATTEMPT = ("_ng_rollout_id", "_ng_attempt_index", "_ng_task_index", "_ng_rollout_index")


class RemotePermit(IssuedPermit):
    """The owner's side of it. Its checkpointer controls the servers, so it must know each attempt that they run."""

    def __init__(self, owner: Owner, checkpointer: Checkpointer) -> None:
        super().__init__(owner)
        self._checkpointer = checkpointer

    async def next_episode(
        self, attempt: int, has_failed: bool, was_restored: bool
    ) -> tuple[EpisodeId, EpisodeId | None]:
        """The attempt to send, and the one to retire first."""
        assert self.entry.episode
        sent = attempt_to_send(self.entry.episode, attempt, has_failed=has_failed, was_restored=was_restored)
        self.entry.episode = sent[0]
        return sent

    async def retire(self, episode: EpisodeId) -> None:
        await self._checkpointer.retire(episode)

    def note_on_the_wire(self, episode: EpisodeId, is_there: bool) -> None:
        self._checkpointer.note_on_the_wire(episode, is_there)

    async def captured(self, episode: EpisodeId) -> tuple[list[Call], list[str]] | None:
        return await self._checkpointer.captured(episode)


async def remote_run(target: EpisodeServer, steps: Steps) -> None:
    permit = cast(RemotePermit, steps.permit)

    async def perform(step: Step, clock: Clock) -> None:
        clock.stop()  # It holds many steps, so it has the target's timeout.
        try:
            episode = await _next_episode(permit, target, steps)
            try:
                permit.note_on_the_wire(episode, True)
                result = await _result_of(permit, target, steps, episode)
                steps.spend(result.get("response"))
                steps.finish(result, await permit.captured(episode))
            finally:
                permit.note_on_the_wire(episode, False)
        except (Unreachable, CheckpointError) as error:
            raise StepFailed(FailureKind.SERVER_ERROR, str(error)) from None

    await steps.take_unsaved(StepKind.RUN, SERVED_RUN, StepType.REPLAY, perform)


async def _next_episode(permit: RemotePermit, target: EpisodeServer, steps: Steps) -> EpisodeId:
    """The attempt to send. The one that it replaces is retired first."""
    has_failed = bool(steps.journal.failures or steps.journal.excuses)
    episode, replaced = await permit.next_episode(steps.attempt.id.attempt, has_failed, bool(steps.job.continues))
    if replaced:
        await target.server.call("GET", "/health", resend=False)  # Waits for one that is down.
        await permit.retire(replaced)
    return episode


async def _result_of(permit: RemotePermit, target: EpisodeServer, steps: Steps, episode: EpisodeId) -> JsonObject:
    with steps.services.timeouts.pausable(target.timeout):
        attached = await target.watches.attach()
        reply = await _send(permit, target, steps, episode)
        await target.watches.confirm(attached)  # A server that it calls may have gone down meanwhile.
        return _without_stamps(target.result_in(reply))
    raise StepFailed(FailureKind.SERVER_ERROR, f"/run took more than {target.timeout:g} s.")


async def _send(permit: RemotePermit, target: EpisodeServer, steps: Steps, episode: EpisodeId) -> Reply:
    job = steps.job
    group_id, index = split_rollout_id(job.rollout_id)
    row = _without_stamps(_row_of(target, steps))
    row["_ng_task_index"] = int(group_id) if group_id.isdigit() else job.submission
    row["_ng_rollout_index"] = index
    if episode.attempt:  # A policy server tells by it that the calls are made again.
        row["_ng_attempt_index"] = episode.attempt
    # Always, since servers would otherwise name it by its indices, which every run has.
    row["_ng_rollout_id"] = episode.rollout_id
    body = steps.settings.switches.stamp(row, episode)
    while True:
        reply = await target.server.call("POST", "/run", body, headers=job.caller.headers, resend=False)
        if peer.error_in(reply).get("code") != AdmissionClosedError.code:
            return reply
        permit.note_on_the_wire(episode, False)
        await anyio.sleep(_CLOSED_PAUSE_SECONDS)
        permit.note_on_the_wire(episode, True)


def _row_of(target: EpisodeServer, steps: Steps) -> JsonObject:
    """As it was given, unless it has or gets settings that are not yet in NeMo Gym's form."""
    task, sampling = steps.task, steps.settings.sampling
    params = task.as_sampled(extras.merged(task.params, sampling))  # NeMo Gym 0.7.0 reads only the request.
    if extras.keeps_reasoning(params) and not (target.ours or steps.settings.has_participants):
        raise SetupError(
            f"{target.server.address} is not a gym-core server, and only our model server can honour "
            "keep_reasoning. If the agent calls one, name it with --model-url (participants= in Python)."
        )
    has_own_names = not task.row[PARAMS].keys().isdisjoint(extras.NAMES)
    is_changed = sampling or task.call_sampling or has_own_names or chat.EXTRA in params
    return task.row_with(params) if is_changed else task.row


def _without_stamps(row: JsonObject) -> JsonObject:
    return {key: value for key, value in row.items() if key not in _OF_THE_ATTEMPT}
