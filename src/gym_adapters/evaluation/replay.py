"""Recorded rollouts against today's environment: what has changed, and what they score now."""

from collections.abc import AsyncGenerator, AsyncIterator, Iterator, Mapping
from contextlib import aclosing, asynccontextmanager
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import anyio
from attrs import define, evolve, field

from gym_adapters.engines.base import Engine
from gym_adapters.environments.local import LocalEnvironment
from gym_adapters.environments.remote import ResourcesServer
from gym_adapters.evaluation.player import play_again
from gym_adapters.rows import check_rows, read_results, read_rows
from gym_adapters.runtime.agent import Agent
from gym_adapters.runtime.services import Services, Settings
from gym_adapters.runtime.shard import Shard
from gym_adapters.storage.files import reporting
from gym_adapters.storage.outputs import Outputs
from gym_adapters.tasks import background_tasks
from gym_adapters.tracebacks import USER_ERRORS, describe
from gym_adapters.workspace.workloads import Workload
from gym_core import Failure, FailureKind, InputError, Outcome, SetupError
from gym_core.manifest.prompts import Prompt, has_input
from gym_core.rollout.outcome import rollout_id_of
from gym_core.rollout.recording import Change, Recording, rescored, summary_of
from gym_core.rollout.results import Tasks, indices_in, seed_of
from gym_core.rollout.rewards import are_same
from gym_core.rollout.task import Task
from gym_core.strict_json import JsonObject

_BATCHES_AHEAD = 8
_ATTEMPTS = 3


class Replayed(NamedTuple):
    line: int
    rollout_id: str
    result: JsonObject
    played: Recording | Failure
    changes: list[Change]


@define(kw_only=True)
class Replay:
    environment: LocalEnvironment | ResourcesServer
    rollouts: Path
    tasks: Tasks | None = None
    judges: Mapping[str, Engine] = field(factory=dict)
    seed: int = 0
    concurrency: int = 16
    timeout: float = 600.0
    has_own_agent: bool = False
    """Then a transcript may lack steps that the agent took."""
    _mode: str = field(init=False, default="unknown")
    _services: Services = field(init=False)

    async def compare(self) -> JsonObject:
        """A report of each rollout that differs."""
        count, different = 0, []
        async with self._opened(), aclosing(self._played(only_verify=False)) as played:
            async for line, _, _, recording, changes in played:
                count += 1
                said = f"It failed: {recording.message}" if isinstance(recording, Failure) else summary_of(changes)
                if said:
                    different.append({"line": line, "summary": said, "changes": [each._asdict() for each in changes]})
        return {"rollouts_path": str(self.rollouts), "rollouts": count, "different": different}

    async def reverify(self, outputs: Outputs, *, force: bool) -> JsonObject:
        """A verifier that is not stateless scores only a session that has given the recorded answers."""
        counts = {"rewards_changed": 0, "forced": 0}

        async def outcomes() -> AsyncIterator[Outcome]:
            async for _, rollout_id, result, recording, changes in played:
                if isinstance(recording, Failure):
                    yield Outcome(rollout_id, failure=recording)
                else:
                    yield (outcome := rescored(rollout_id, result, recording, changes, force=force))
                    was, now = result.get("reward"), outcome.reward
                    if now is not None and not (isinstance(was, int | float) and are_same(was, now)):
                        counts["rewards_changed"] += 1
                    counts["forced"] += "_gym_changes" in (outcome.result or {})

        async with self._opened():
            is_stateless = self._mode == "stateless"
            if self.has_own_agent and not (is_stateless or force):
                raise InputError(
                    "The verifier has state, and the workload's own agent may take steps that no transcript shows. "
                    "If it takes none, add --force."
                )
            with reporting(outputs.results):
                outputs.results.parent.mkdir(parents=True, exist_ok=True)
            async with aclosing(self._played(only_verify=is_stateless)) as played:
                await outputs.rebuild(outcomes(), keep_foreign_rows=False)
        outputs.write_metrics([])
        return counts | {"reverify_mode": self._mode}

    @asynccontextmanager
    async def _opened(self) -> AsyncIterator[None]:
        settings = Settings(
            agent=Agent, judges=self.judges, seed=self.seed, max_attempts=_ATTEMPTS, step_timeout=self.timeout
        )
        shard = Shard(settings, {"": self.environment})
        self._services = shard.services
        async with shard.opened():
            self._mode = await self.environment.reverify_mode()
            check_rows(
                self.rollouts, lambda result: self.environment.check(Task.from_row(self._recording_of(result).row))
            )
            yield

    async def _played(self, *, only_verify: bool) -> AsyncGenerator[Replayed]:
        """In the order of the file, of which only a part is in memory."""
        slots = anyio.Semaphore(self.concurrency)

        async def play(position: int, line: int, result: JsonObject) -> None:
            async with slots:
                try:
                    done[position] = await self._play(position, line, result, only_verify)
                except SetupError as error:  # Every play would raise it, and the user needs it once.
                    done[position] = error
                    tasks.cancel_scope.cancel()

        rows = enumerate(read_results(self.rollouts))
        while batch := list(islice(rows, self.concurrency * _BATCHES_AHEAD)):
            done: dict[int, Replayed | SetupError] = {}
            async with background_tasks(wait=True) as tasks:
                for position, (line, result) in batch:
                    tasks.start_soon(play, position, line, result)
            for position in sorted(done):
                if isinstance(replayed := done[position], SetupError):
                    raise replayed
                yield replayed

    async def _play(self, position: int, line: int, result: JsonObject, only_verify: bool) -> Replayed:
        recording, (task, index) = self._recording_of(result), indices_in(result, position)
        known = line, rollout_id_of(task, index), result
        try:
            played = await play_again(
                self._services,
                self.environment,
                recording,
                extent="seed and verify" if only_verify else "all",
                rollout_id=rollout_id_of(task, index),  # So the session and its judges get the seeds that they had.
                seed=seed_of(result, self.seed),
            )
        except SetupError:
            raise
        except USER_ERRORS as error:  # A recording may come from anywhere.
            played = Failure(FailureKind.ENVIRONMENT_ERROR, describe(error))
        if isinstance(played, Recording):
            return Replayed(*known, played, recording.changes_to(played))
        if self.tasks and self.tasks.row_of(result) is None:
            hint = "No task of the workload has its prompt, so give its own as --input."
            played = evolve(played, message=f"{hint} {played.message}")
        return Replayed(*known, played, [])

    def _recording_of(self, result: Any) -> Recording:
        return Recording.of(result, self.tasks.row_of(result) if self.tasks else None, self.environment.style)


def tasks_for(rollouts: Path, given: Path | None, workload: Workload | None) -> Tasks | None:
    """Our results hold their whole task. NeMo Gym's need its file of inputs, or else the workload's own rows."""
    beside = rollouts.parent / f"{rollouts.stem}_materialized_inputs.jsonl"
    prompt = workload.prompt(workload.dataset()) if workload else None
    if named := given or (beside if beside.is_file() else None):
        return Tasks([_rows(named, prompt)], are_all=True)
    if not (workload and workload.is_foreign(workload.resources_file)):
        return None
    paths = ((workload.workspace.find(each.jsonl_fpath), each) for each in workload.composition.owner.datasets)
    return Tasks(_rows(path, workload.prompt(each)) for path, each in paths if path.is_file())


def _rows(path: Path, prompt: Prompt | None) -> Iterator[Any]:
    def rendered(row: Any) -> Any:
        return prompt.applied_to(row) if prompt and not has_input(row) else row

    check_rows(path, lambda row: Task.from_row(rendered(row)))
    return (rendered(row) for _, row in read_rows(path))
