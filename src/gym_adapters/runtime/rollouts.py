"""The entry point for trainers: submit groups of rollouts, take them when they end, acknowledge them."""

import inspect
import os
import uuid
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from types import TracebackType
from typing import Any, Self, get_args

import anyio
from attrs import asdict, frozen

from gym_adapters.control.deployment import Deployment
from gym_adapters.engines.base import Engine, NoEngine, checked_engine
from gym_adapters.runtime.agent import Agent, StockAgent, checked_agent
from gym_adapters.runtime.dispatch import DispatchRunner, EpisodeServer
from gym_adapters.runtime.job import Job
from gym_adapters.runtime.local import LocalEnvironment
from gym_adapters.runtime.remote import ResourcesServer
from gym_adapters.runtime.resources import Resources
from gym_adapters.runtime.runner import Runner
from gym_adapters.runtime.seat import Seat
from gym_adapters.runtime.session import Environment
from gym_adapters.runtime.settings import Settings, check_positive
from gym_adapters.storage import checkpoints
from gym_adapters.storage.database import read_from_copy
from gym_adapters.storage.store import Store
from gym_adapters.tasks import Signal, background_tasks
from gym_adapters.threads import in_thread
from gym_core import (
    Checkpoint,
    Group,
    GymError,
    InputError,
    InvalidStateError,
    Outcome,
    RestoreResult,
    SetupError,
    strict_json,
)
from gym_core.checkpoint.settings import Switches
from gym_core.rollout import binding, groups, journal
from gym_core.rollout.groups import Groups
from gym_core.rollout.journal import Journal, RetryFailed
from gym_core.rollout.task import Task, checked_settings
from gym_core.strict_json import JsonObject

_STATUS_SECONDS = 1.0


@frozen
class Progress:
    """Unacknowledged rollouts by where they stand, and the model calls that this process made or was spared."""

    waiting: int
    running: int
    finished: int
    failed: int
    new_turns: int
    reused_turns: int
    reused_tokens: int


class Rollouts:
    """Runs rollouts in this process and saves every step. Use it with `async with`.

    Opened on an existing journal, it continues what was unfinished and offers again what was not acknowledged.
    Nothing runs before the first `submit`, `take` or wait. docs/rollouts.md describes the arguments.
    """

    def __init__(
        self,
        environment: type[Resources] | ResourcesServer | EpisodeServer,
        engine: Engine | None = None,
        *,
        journal: str | os.PathLike[str] | None,
        agent: type[Agent] = StockAgent,
        judges: Mapping[str, Engine] | None = None,
        sampling: Mapping[str, Any] | None = None,
        capture_tokens: bool = False,
        seed: int = 0,
        concurrency: int = 64,
        max_steps: int | None = None,
        step_timeout: float = 600.0,
        stop_timeout: float = 15.0,
        catch_up_timeout: float = 10.0,
        max_attempts: int = 3,
        retry_failed: RetryFailed | None = None,
        bind: Mapping[str, Any] | None = None,
        allow_changes: bool = False,
        overwrite: bool = False,
        on_outcome: Callable[[Outcome], None] | None = None,
        participants: Sequence[str] = (),
        settings: Switches | None = None,
        control_token: str | None = None,
    ) -> None:
        check_positive(
            concurrency=concurrency, max_attempts=max_attempts, max_steps=1 if max_steps is None else max_steps
        )
        check_positive(step_timeout=step_timeout, stop_timeout=stop_timeout, catch_up_timeout=catch_up_timeout)
        if inspect.iscoroutinefunction(on_outcome):
            raise InputError("on_outcome is called, not awaited. Make it a plain function.")
        if retry_failed not in (None, *get_args(RetryFailed)):
            raise InputError(f"retry_failed is {retry_failed!r}; it must be 'resume', 'resample' or None.")
        is_served = isinstance(environment, EpisodeServer)
        if is_served and (engine or judges or max_steps or agent is not StockAgent):
            raise InputError("An EpisodeServer has its own engine, agent, judges and max_steps. Leave them out here.")
        if isinstance(participants, str):
            raise InputError(f"participants is a list of URLs. Write [{participants!r}].")
        self._settings = Settings(
            environment_of(environment),
            checked_agent(agent),
            NoEngine() if is_served else checked_engine(engine),
            {name: checked_engine(judge) for name, judge in (judges or {}).items()},
            checked_settings(sampling or {}),
            seed,
            max_steps,
            step_timeout,
            catch_up_timeout,
            max_attempts,
        )
        switches = settings or Switches(token_capture=capture_tokens, participant_checkpointing=bool(participants))
        self._deployment = Deployment(self._settings, participants, control_token, switches, owns_loops=not is_served)
        self._path = None if journal is None else Path(journal)
        self._concurrency, self._is_served = concurrency, is_served
        self.run_id = ""
        """Random, and kept by the journal and its checkpoints."""
        self._stop_timeout, self._retry_failed, self._on_outcome = stop_timeout, retry_failed, on_outcome
        self._bind, self._allow_changes, self._overwrite = dict(bind or {}), allow_changes, overwrite
        self._needs_token_ids = (capture_tokens or switches.token_capture) and not is_served
        self._groups = Groups()
        self._runners: dict[str, Runner] = {}
        self._busy = 0  # Runners, including cancelled ones that are still closing their sessions.
        self._changed = Signal()
        self._error: Exception | None = GymError(
            "Rollouts is not open. Use it as `async with Rollouts(...) as rollouts`."
        )
        self._error_seen = False
        self._context = self._opened()

    async def __aenter__(self) -> Self:
        if self.run_id:
            raise GymError("A Rollouts opens once. Make a new one on the same journal to continue.")
        await self._context.__aenter__()
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> bool | None:
        return await self._context.__aexit__(kind, error, traceback)

    async def submit(self, row: Mapping[str, Any], *, size: int = 1, group_id: str | None = None) -> str:
        """Queue `size` rollouts of one task, and return the group's id once that is durable.

        Submitting the same row under the same `group_id` again adds nothing, so it is safe after a crash.
        """
        self._check_usable()
        try:
            stored = strict_json.loads(strict_json.dumps(row))
        except (TypeError, ValueError) as error:
            raise InputError(f"A row must hold only JSON values: {error}.") from None
        self._settings.environment.check(Task.from_row(stored))
        group_id, changes = self._groups.submit(stored, size, group_id)
        commit = self._store.write(changes)
        self._dispatch()
        await commit.wait()
        return group_id

    async def take(self, count: int = 1) -> list[Group]:
        """Wait for `count` groups to end. Fewer come back, or none, only when nothing else is waiting or running."""
        check_positive(count=count)
        await self._wait_until(lambda: self._groups.ready >= count or self._groups.idle)
        group_ids = self._groups.take(count)
        try:
            taken = [await self._load(group_id) for group_id in group_ids]
        except BaseException:
            self._groups.offer_again(group_ids)
            self._changed.notify()
            raise
        return [group for group in taken if group]

    async def acknowledge(self, *taken: Group | str) -> None:
        """Discard groups that were used. Until then they are offered again each time the journal is opened."""
        for group in taken:
            self._groups.check_ended(_id_of(group))
        await self.cancel(*taken)

    async def cancel(self, *unwanted: Group | str) -> None:
        """Stop groups and discard what they saved. Their sessions are closed."""
        self._check_usable()
        changes = []
        for group_id in [_id_of(group) for group in unwanted]:
            for rollout_id in self._groups.members(group_id):
                if runner := self._runners.pop(rollout_id, None):
                    runner.fence()
                else:
                    self._deployment.dismiss(rollout_id, None, has_result=False, is_over=True)
            changes += self._groups.discard(group_id)
        self._changed.notify()
        await self._store.write(changes).wait()

    async def wait_for_room(self) -> None:
        """Wait until no rollout is queued. Call it before each `submit` to stream a long list of tasks."""
        await self._wait_until(lambda: not self._groups.counts.waiting)

    async def wait_until_idle(self) -> None:
        """Wait until every submitted rollout has ended."""
        await self._wait_until(lambda: self._groups.idle)

    async def outcomes(self) -> AsyncIterator[Outcome]:
        """Every ended rollout that was not acknowledged, whether or not its group has ended."""
        self._check_usable()
        async for owner, body in self._store.scan(journal.OUTCOME):
            yield Outcome.from_bytes(journal.rollout_of(owner), body)

    def submitted(self) -> dict[str, int]:
        """The id and size of each group that was neither acknowledged nor cancelled."""
        return self._groups.sizes()

    async def checkpoint(
        self, directory: str | os.PathLike[str], *, checkpoint_id: str | None = None, timeout: float = 60.0
    ) -> Checkpoint:
        """Copy all unacknowledged rollouts, and what the participants hold of them, into a new directory."""
        check_positive(timeout=timeout)
        self._check_usable()
        name = f"checkpoint-{uuid.uuid4().hex}" if checkpoint_id is None else checkpoint_id
        return await self._deployment.save(Path(directory).absolute(), name, timeout, self.run_id)

    async def restore(self, directory: str | os.PathLike[str], *, timeout: float = 60.0) -> RestoreResult:
        """Go back to a checkpoint, before anything runs. All that was journalled after it is discarded."""
        check_positive(timeout=timeout)
        return await self._restore(Path(directory).absolute(), timeout, keep_journal=False)

    async def release(self, kept: Sequence[str]) -> None:
        """Delete the outside snapshots of all checkpoints but those with these ids, of which the newest is last."""
        self._check_usable()
        await self._deployment.release(list(kept))

    def interrupt(self) -> None:
        """Save nothing that ends from now on, and fail the next call. It is safe in a signal handler.

        A signal to the process group also kills a verifier's children, and the score that follows is false.
        """
        self._settings.shutdown.interrupted = True
        self._error, self._error_seen = self._error or GymError("Rollouts was interrupted."), True

    def _distrust_local_steps(self) -> None:
        """The part of `interrupt` that still lets a last checkpoint be taken. No signal of ours reaches a server."""
        self._settings.shutdown.interrupted |= isinstance(self._settings.environment, LocalEnvironment)

    @property
    def progress(self) -> Progress:
        return Progress(**asdict(self._groups.counts), **asdict(self._settings.turns))

    @asynccontextmanager
    async def _opened(self) -> AsyncIterator[None]:
        async with AsyncExitStack() as stack:
            # The journal comes first, so that a second process is refused before it loads a model.
            self._store = await stack.enter_async_context(Store.open(self._path, replace_damaged=self._overwrite))
            await self._bind_journal(await self._open_parts(stack))
            await self._load_groups()
            await stack.enter_async_context(self._deployment.opened(self._store, is_new=not self._groups.sizes()))
            self._error, self._error_seen = None, False
            try:
                async with background_tasks() as self._tasks:
                    self._tasks.start_soon(self._publish_status)
                    self._tasks.start_soon(self._settings.generations.cut_regularly)
                    try:
                        yield
                    except BaseException as error:
                        if not isinstance(error, Exception):  # Ctrl-C arrives as a cancellation.
                            self.interrupt()
                        raise
                    finally:
                        await self._stop()
                if self._error and not self._error_seen:
                    raise self._error
            finally:
                self._error = GymError("Rollouts is closed. Open a new one on the same journal to continue.")
                self._changed.notify()

    async def _stop(self) -> None:
        try:
            await self._settings.shutdown.drain(self._stop_timeout)
        finally:
            self._stop_runners()

    def _stop_runners(self) -> None:
        for runner in self._runners.values():
            runner.stop()

    async def _open_parts(self, stack: AsyncExitStack) -> JsonObject:
        """Open the environment and the engines, and return all that the journal is bound to."""
        settings = self._settings
        bound = {"seed": settings.seed, "agent": settings.agent.__name__, "max_steps": settings.max_steps}
        parts: list[tuple[str, Environment | Engine]] = [("", settings.environment), ("", settings.engine)]
        for prefix, part in parts + [(f"judge {name} ", judge) for name, judge in settings.judges.items()]:
            stack.push_async_callback(part.aclose)
            bound |= {prefix + key: value for key, value in (await part.open() or {}).items()}
        if self._needs_token_ids and not getattr(settings.engine, "gives_token_ids", False):
            raise SetupError(
                "Tokens cannot be captured: this engine gives text, not token ids. "
                "Use transformers, vLLM, SGLang, llama.cpp or a TokenEngine of your own."
            )
        return bound | settings.sampling | self._bind

    async def _bind_journal(self, bound: JsonObject) -> None:
        # A journal to which nothing was ever submitted holds nobody to its settings.
        if self._overwrite or groups.COUNTER not in await self._store.read(groups.COUNTER_OWNER):
            await self._store.clear()
        self._binding = await self._store.bind(bound, allow_changes=self._allow_changes)
        self._bound, self.run_id = bound, self._binding.run_id

    async def _load_groups(self) -> None:
        self._groups, retried = Groups.load(
            (await self._store.read(groups.COUNTER_OWNER)).get(groups.COUNTER),
            [record async for record in self._store.scan(groups.GROUP)],
            [record async for record in self._store.scan(journal.HEAD)],
            self._retry_failed,
        )
        for rollout_id in retried:
            failed = Journal(rollout_id, await self._store.read(journal.owner_of(rollout_id)))
            self._store.write(failed.reopen(self._retry_failed))

    async def _restore(self, directory: Path, timeout: float, *, keep_journal: bool) -> RestoreResult:
        self._check_usable()
        if self._busy:
            raise InputError("Rollouts are running. Call restore before the first submit or take.")
        checkpoint = await in_thread(checkpoints.load_whole, directory)
        if checkpoints.JOURNAL not in checkpoint.own_files:
            raise InvalidStateError(f"{directory} holds servers but no journal. Use `gym checkpoint restore` for it.")
        await self._deployment.check_same_servers(checkpoint)
        if not keep_journal:
            stored = await in_thread(read_from_copy, directory / checkpoints.JOURNAL, binding.OWNER, binding.SLOT)
            binding.Binding.bind(stored, self._bound, run_id="", allow_changes=self._allow_changes)
            await self._store.replace_with(directory / checkpoints.JOURNAL)
            self._overwrite = False
            await self._bind_journal(self._bound)
            await self._load_groups()
        return await self._deployment.restore(directory, checkpoint, self._groups.waiting, timeout)

    async def _ended(self, group_id: str) -> Group:
        while True:
            await self._wait_until(lambda: self._groups.has_ended(group_id))
            if group := await self._load(group_id):
                return group

    async def _load(self, group_id: str) -> Group | None:
        """None if the group was cancelled meanwhile."""
        members = self._groups.members(group_id)
        row = (await self._store.read(groups.owner_of(group_id))).get(groups.ROW)
        outcomes = []
        for rollout_id in members:
            if body := (await self._store.read(journal.owner_of(rollout_id))).get(journal.OUTCOME):
                outcomes.append(Outcome.from_bytes(rollout_id, body))
        return (
            Group(group_id, strict_json.loads(row), tuple(outcomes)) if row and len(outcomes) == len(members) else None
        )

    def _dispatch(self) -> None:
        while self._groups.counts.waiting and self._busy < self._concurrency:
            if self._error or self._settings.shutdown.begun or self._settings.shutdown.interrupted:
                return
            rollout_id = self._groups.start_next()
            seat = Seat(self._deployment.host, self._store)
            settings = self._settings
            runner = DispatchRunner(settings, seat, self._deployment) if self._is_served else Runner(settings, seat)
            self._runners[rollout_id] = runner
            self._busy += 1
            self._tasks.start_soon(self._run, rollout_id, runner, seat)
            self._changed.notify()

    async def _run(self, rollout_id: str, runner: Runner, seat: Seat) -> None:
        try:
            try:
                await self._run_seated(rollout_id, runner, seat)
            finally:
                if not runner.fenced:
                    del self._runners[rollout_id]
                    if runner.outcome:
                        self._groups.end(runner.outcome)
                        if self._on_outcome:
                            self._on_outcome(runner.outcome)
        except Exception as error:
            self._error = self._error or error
            self._stop_runners()
        finally:
            self._busy -= 1
            self._dispatch()
            self._changed.notify()

    async def _run_seated(self, rollout_id: str, runner: Runner, seat: Seat) -> None:
        group = await self._store.read(groups.row_owner_of(rollout_id))
        records = await self._store.read(journal.owner_of(rollout_id))
        if runner.fenced:
            return
        attempts = journal.Head.from_bytes(records[journal.HEAD]).attempts if journal.HEAD in records else 0
        seat.entry, caller, continues = await self._deployment.admit(rollout_id, attempts)
        seat.entry.value, (row, submission) = runner, groups.read_group(group)
        try:
            await runner.run(
                Job(
                    rollout_id=rollout_id,
                    row=row,
                    submission=submission,
                    records=records,
                    run_id=self.run_id,
                    caller=caller,
                    continues=continues,
                )
            )
        finally:
            seat.vacate()
            has_result = bool(runner.outcome and runner.outcome.result)
            self._deployment.dismiss(rollout_id, seat.entry, has_result=has_result, is_over=has_result or runner.fenced)

    async def _wait_until(self, condition: Callable[[], object]) -> None:
        self._check_usable()
        self._dispatch()
        await self._changed.until(lambda: self._error or condition())
        self._check_usable()

    def _check_usable(self) -> None:
        if self._error:
            self._error_seen = True
            raise self._error

    async def _publish_status(self) -> None:
        while True:
            await anyio.sleep(_STATUS_SECONDS)
            await self._store.publish(asdict(self.progress))


def environment_of(given: type[Resources] | ResourcesServer | EpisodeServer) -> Environment:
    return given if isinstance(given, ResourcesServer | EpisodeServer) else LocalEnvironment(given)


def _id_of(group: Group | str) -> str:
    if not isinstance(group, Group | str):
        raise InputError(f"Expected a Group or its id, not {group!r:.60}. For a list of them, write *groups.")
    return group if isinstance(group, str) else group.id
