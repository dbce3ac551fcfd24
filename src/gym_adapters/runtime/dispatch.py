"""Rollouts whose loop runs in an agent or environment server. Here each attempt is one `/run`."""

from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import Any

import anyio

from gym_adapters import peer
from gym_adapters.connections import Reply
from gym_adapters.environments.http_session import checked_verdict
from gym_adapters.environments.session import Session
from gym_adapters.environments.watch import WatchedServer
from gym_adapters.http import Server, Unreachable, json_of
from gym_adapters.runtime.checkpointer import Checkpointer
from gym_adapters.runtime.runner import Runner
from gym_adapters.runtime.seat import Seat
from gym_adapters.runtime.settings import Settings
from gym_adapters.runtime.steps import Interruption
from gym_core import (
    AdmissionClosedError,
    CheckpointError,
    EpisodeId,
    Failure,
    FailureKind,
    InputError,
    SetupError,
    chat,
)
from gym_core.capabilities import Component
from gym_core.model_call import is_blank_at_limit, usage
from gym_core.rollout import extras
from gym_core.rollout.attempt import Attempt
from gym_core.rollout.deaths import may_have_killed_its_worker
from gym_core.rollout.excuses import Disturbed, Excused
from gym_core.rollout.job import Job
from gym_core.rollout.journal import Journal
from gym_core.rollout.outcome import StepFailed, split_rollout_id
from gym_core.rollout.seeds import Seeds
from gym_core.rollout.served import attempt_to_send
from gym_core.rollout.task import PARAMS, Task
from gym_core.rollout.transcript import NEVER_FITTED
from gym_core.strict_json import JsonObject

_CLOSED_PAUSE_SECONDS = 0.2
_OF_THE_ATTEMPT = ("_ng_rollout_id", "_ng_attempt_index", "_ng_task_index", "_ng_rollout_index")


class EpisodeServer(WatchedServer):
    """The agent or environment server at `url`, which runs whole rollouts. `timeout` bounds one, in seconds.

    Behind one of NeMo Gym's agents, name the `resources_url` too, so that a session which it loses is not scored.
    """

    name = "episode_server"
    is_game = False
    timeout_kind = FailureKind.SERVER_ERROR
    component = Component("resources", name)

    def __init__(self, url: str, *, timeout: float = 21600.0, resources_url: str | None = None) -> None:
        self.tools: list[JsonObject] = []
        self.timeout = timeout
        super().__init__(url, [] if resources_url is None else [resources_url])

    def session(self, job: Job, task: Task, seeds: Seeds) -> Session:
        raise InputError("An EpisodeServer runs its own sessions. Give it to Rollouts.")

    async def open(self) -> Mapping[str, Any]:
        about = await peer.about(self.server, "agent or environment", patient=False)
        self.ours += [self.server] if about else []
        for server in () if about and about.get("settings") else self._called:  # Our own loops watch for themselves.
            await self._watch(server)
        return {"environment": self.name, **(about or {}).get("settings", {})}

    @asynccontextmanager
    async def watched(self) -> AsyncIterator[None]:
        """Fails if a server that it calls went down meanwhile, whatever the block has got."""
        attached = await self.watches.attach()
        yield
        await self.watches.confirm(attached)


class DispatchRunner(Runner):
    def __init__(self, settings: Settings, seat: Seat, deployment: Checkpointer) -> None:
        super().__init__(settings, seat)
        assert isinstance(settings.environment, EpisodeServer)
        self._target, self._seat, self._deployment = settings.environment, seat, deployment

    async def _run_attempt(
        self, job: Job, journal: Journal, attempt: Attempt, task: Task, seeds: Seeds
    ) -> Interruption | None:
        if not journal.deaths.are_counted(in_this_process=False):
            return await self._run_there(job, journal, attempt, task)
        ended: Interruption | None = None
        try:
            async with self._settings.suspects.running(
                journal.deaths,
                self._write,
                "/run",
                "It",
                FailureKind.SESSION_LOST,
                lambda: may_have_killed_its_worker(ended),
            ):
                ended = await self._run_there(job, journal, attempt, task)
        except StepFailed as failed:
            return Failure(failed.kind, str(failed), step="/run", terminal=failed.terminal)
        return ended

    async def _run_there(self, job: Job, journal: Journal, attempt: Attempt, task: Task) -> Interruption | None:
        entry = self._seat.entry
        assert entry.episode
        entry.episode, replaced = attempt_to_send(
            entry.episode,
            attempt.id.attempt,
            has_failed=bool(journal.failures or journal.excuses),
            was_restored=bool(job.continues),
        )
        try:
            if replaced:
                await self._target.server.call("GET", "/health", resend=False)  # Waits for one that is down.
                await self._deployment.retire(replaced)
            with self._deployment.on_the_wire(entry.episode):
                with self._settings.timeouts.pausable(self._target.timeout) as scope:
                    async with self._target.watched():
                        response = await self._send(job, task, entry.episode)
                    result = self._result_in(response)
                if scope.cancelled_caught:
                    return Failure(FailureKind.SERVER_ERROR, f"/run took more than {self._target.timeout:g} s.")
                self._finish(journal, attempt, result, await self._deployment.captured(entry.episode))
        except Disturbed as lost:
            return Excused(Failure(lost.kind, str(lost), step="/run"), lost.lost_worker)
        except StepFailed as failed:
            return Failure(failed.kind, str(failed), step="/run", terminal=failed.terminal)
        except (Unreachable, CheckpointError) as error:
            self._write(())  # A stop of this process is no failure.
            return Failure(FailureKind.SERVER_ERROR, str(error))
        return None

    async def _send(self, job: Job, task: Task, episode: EpisodeId) -> Reply:
        group_id, index = split_rollout_id(job.rollout_id)
        row = {key: value for key, value in self._row_of(task).items() if key not in _OF_THE_ATTEMPT}
        row |= {"_ng_task_index": int(group_id) if group_id.isdigit() else job.submission, "_ng_rollout_index": index}
        if episode.attempt:  # A policy server tells by it that the calls are made again.
            row["_ng_attempt_index"] = episode.attempt
        # Always, since servers would otherwise name it by its indices, which every run has.
        row["_ng_rollout_id"] = episode.rollout_id
        body, headers = self._deployment.switches.stamp(row, episode), job.caller.headers
        while True:
            response = await self._target.server.call("POST", "/run", body, headers=headers, resend=False)
            if peer.error_in(response).get("code") != AdmissionClosedError.code:
                return response
            with self._deployment.on_the_wire(episode, False):
                await anyio.sleep(_CLOSED_PAUSE_SECONDS)

    def _row_of(self, task: Task) -> JsonObject:
        """As it was given, unless it has or gets settings that are not yet in NeMo Gym's form."""
        sampling = self._settings.sampling
        params = extras.merged(task.params, sampling)
        if extras.keeps_reasoning(params) and not (self._target.ours or self._deployment.has_participants):
            raise SetupError(
                f"{self._target.server.address} is not a gym-core server, and only our model server can honour "
                "keep_reasoning. If the agent calls one, name it with --model-url (participants= in Python)."
            )
        has_own_names = not task.row[PARAMS].keys().isdisjoint(extras.NAMES)
        return task.row_with(params) if sampling or has_own_names or chat.EXTRA in params else task.row

    def _result_in(self, response: Reply) -> JsonObject:
        server = self._target.server
        if response.status_code in (401, 403, 404, 405):
            raise SetupError(f"{server.quote(response)}. Check that this server takes /run, and how it was started.")
        if not response.is_success:
            failed = peer.failure_in(server, response, FailureKind.SERVER_ERROR, FailureKind.SERVER_ERROR)
            failed.terminal &= response.status_code != 409
            raise failed
        result = json_of(response)
        if isinstance(result, dict) and "_ng_failure_message" in result:
            kind = next((each for each in FailureKind if each == result.get("failure_kind")), FailureKind.SERVER_ERROR)
            raise StepFailed(kind, str(result["_ng_failure_message"]), result.get("_ng_failure_terminal") is True)
        if not (isinstance(result, dict) and isinstance(result.get("response"), dict)):
            raise StepFailed(FailureKind.SERVER_ERROR, f"The reply is no result. {server.quote(response)}")
        _check_is_an_answer(server, result["response"])
        result["response"]["usage"] = result["response"].get("usage") or usage(0, 0)
        return {key: value for key, value in checked_verdict(server, result).items() if key not in _OF_THE_ATTEMPT}


def _check_is_an_answer(server: Server, response: JsonObject) -> None:
    """Someone else's agent scores whatever its model server gave it."""
    if response.get("error") or response.get("status") == "failed":
        raise StepFailed(FailureKind.MODEL_ERROR, f"{server.address} gave up: {response.get('error')}")
    if is_blank_at_limit(response):
        raise StepFailed(FailureKind.PROMPT_TOO_LONG, NEVER_FITTED)
