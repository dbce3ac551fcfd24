"""Rows in, files of results out: what `gym eval run` does with `Rollouts`."""

import logging
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

import anyio
from attrs import asdict, define, field

from gym_adapters import peer
from gym_adapters.control import commands
from gym_adapters.control.client import takes_checkpoints
from gym_adapters.engines.base import GIVES_NO_IDS, Engine
from gym_adapters.engines.refusals import cards_in
from gym_adapters.environments.episode_server import EpisodeServer
from gym_adapters.environments.parts import Given, environment_of
from gym_adapters.environments.remote import ResourcesServer
from gym_adapters.evaluation.eval_rollouts import Collector, EvalRollouts
from gym_adapters.evaluation.run_input import RunInput
from gym_adapters.evaluation.series import Series
from gym_adapters.evaluation.server_metrics import metrics_from
from gym_adapters.http import Server, Unreachable, server_root
from gym_adapters.rows import RowSource
from gym_adapters.rows.choose import choose_rows
from gym_adapters.storage.outputs import Outputs
from gym_adapters.tasks import background_tasks
from gym_adapters.threads import in_thread
from gym_adapters.tracebacks import USER_ERRORS, describe
from gym_core import GymError, InputError, OutageError, SetupError
from gym_core.checkpoint.settings import Switches
from gym_core.model_call import without_nulls
from gym_core.rollout.binding import MODEL_ROOT
from gym_core.rollout.forks import Fork
from gym_core.seeing.timeline import Note, seconds_to_next_note
from gym_core.strict_json import JsonObject

_log = logging.getLogger(__name__)


@define(kw_only=True)
class Collection:
    environment: Given
    engine: Engine | None
    input: Path | RowSource
    prompt_field: str | None = None
    """The field that holds each row's prompt. `render` is then not used."""
    render: Callable[[Any], Any] | None = None
    """Applies a prompt to a row."""
    driver: Callable[[Collector], Any] | None = None
    fork: Fork | None = None
    """Then the input is its parent's row alone."""
    outputs: Outputs
    shuffle: bool = False
    limit: int | None = None
    repeats: int = 1
    overwrite: bool = False
    bind: Mapping[str, Any] = field(factory=dict)
    options: Mapping[str, Any] = field(factory=dict)
    """Further arguments of `Rollouts`."""
    series: Series | None = None
    participants: Sequence[str] = ()
    may_take_part: str | None = None
    """A server that is a participant only if it has control routes. A relay or an older server has none."""
    own_policy: str | None = None
    """A model server whose store is the other half of the journal."""

    total: int = field(default=0, init=False)
    ended_earlier: int = field(default=0, init=False)
    _tasks: RunInput = field(init=False)
    _has_ended: bool = field(default=False, init=False)

    async def run(self, on_start: Callable[[EvalRollouts], None]) -> None:
        """Run to the end. Nothing is ever acknowledged, so the outputs can always be rebuilt."""
        self._tasks = RunInput(
            source=choose_rows(self.input, prompt_field=self.prompt_field),
            render=self.render,
            prompt_field=self.prompt_field,
            limit=self.limit,
            shuffle_seed=self.options.get("seed", 0) if self.shuffle else None,
        )
        await self._check_paths(self._tasks.source)
        tasks, input_digest = await in_thread(lambda: self._tasks.check(environment_of(self.environment)))
        self.total = tasks * self.repeats
        of_the_input = without_nulls(
            {"input": input_digest, "prompt field": self.prompt_field, "shuffle": self.shuffle or None}
        )
        rollouts = EvalRollouts(
            self.environment,
            self.engine,
            journal=self.outputs.journal,
            bind={**of_the_input, **self.bind, **await self._policy_settings()},
            overwrite=self.overwrite,
            on_outcome=self.outputs.append,
            participants=await self._participants(),
            settings=Switches(
                capability_discovery=self.own_policy is not None,  # So that its ledgers are freed.
                token_capture=bool(self.options.get("capture_tokens")),
                participant_checkpointing=self.series is not None,
            ),
            **self.options,
        )
        is_new = False
        try:
            async with rollouts, background_tasks() as background:
                if self.series:
                    await self.series.resume(rollouts, may_adopt=not self.overwrite)
                    background.start_soon(self.series.save_regularly, rollouts)
                is_new = not rollouts.position
                self.outputs.mismatches += rollouts.mismatches
                if is_new and self.own_policy:
                    await commands.reset([self.own_policy])
                await self._catch_up(rollouts)
                figures = self.outputs.tally.figures
                await rollouts.apply_budget(figures.input_tokens + figures.output_tokens, background)
                on_start(rollouts)
                self._note("start", rollouts, is_first=is_new)
                background.start_soon(self._note_progress, rollouts)
                ending: Literal["stop", "end"] = "stop"
                try:
                    await self._collect(rollouts)
                    ending = "end"
                except GymError as error:
                    if self.series and not _is_empty(rollouts, is_new):
                        await self.series.stop(rollouts, error)
                    raise
                finally:
                    self._has_ended = True
                    self._note(ending, rollouts)
                if self.series:
                    await self.series.finish(rollouts)
        except SetupError as error:
            # Some wrong names show only at the first call. An empty journal must not hold the user to them.
            if _is_empty(rollouts, is_new) and not isinstance(error, OutageError):
                self.outputs.journal.unlink(missing_ok=True)
            raise

    async def _collect(self, rollouts: EvalRollouts) -> None:
        may_replace = bool(self.driver and rollouts.allowed_changes)
        collector = Collector(rollouts, self._tasks.rows, self.repeats, may_replace)
        try:
            if self.fork:
                await rollouts.submit_fork(next(self._tasks.rows())[1], self.repeats, self.fork)
            else:
                await (self.driver or Collector.run_all)(collector)
        except USER_ERRORS as error:
            if isinstance(error, GymError) or not self.driver:
                raise
            raise InputError(f"The rollout driver raised {describe(error)}") from None
        await rollouts.wait_until_idle()
        if may_replace:
            await self.outputs.rebuild(rollouts.outcomes(), keep_foreign_rows=False)
        self.total = rollouts.progress.finished + rollouts.progress.failed
        seconds = self.options.get("step_timeout")
        self.outputs.server_metrics = await metrics_from(self.environment, self.outputs.results, seconds)
        self.outputs.write_metrics(rollouts.allowed_changes)

    def _note(self, event: Any, rollouts: EvalRollouts, *, is_first: bool = False) -> None:
        counts = asdict(rollouts.progress) | asdict(rollouts.counts)  # A stop's note says how many it cut short.
        note = Note(event=event, time=time.time(), total=self.total, **counts)
        self.outputs.note(note, is_first=is_first)

    async def _note_progress(self, rollouts: EvalRollouts) -> None:
        began = time.monotonic()
        while not self._has_ended:
            self._note("progress", rollouts)
            await anyio.sleep(seconds_to_next_note(time.monotonic() - began))

    async def _policy_settings(self) -> JsonObject:
        about = self.own_policy and await peer.about(Server(self.own_policy, use_proxy=False), "model", patient=False)
        if about and self.options.get("capture_tokens") and not about["keeps_tokens"]:
            raise SetupError(GIVES_NO_IDS)
        bound = dict(about["settings"]) if about else {}
        if isinstance(self.environment, EpisodeServer):
            for url in self.participants:
                bound |= await self._follow_policy(self.environment, Server(server_root(url), use_proxy=False))
        return bound

    async def _follow_policy(self, environment: EpisodeServer, server: Server) -> JsonObject:
        """If it is one of our model servers: hear of its outages, and bind what its engine has loaded now."""
        with suppress(Unreachable):
            for card in cards_in(await server.probe("/v1/models")).values():
                if card.get("owned_by") == "gym-core":
                    environment.ours.append(server)
                    return {MODEL_ROOT: card["root"]} if card.get("root") else {}
        return {}

    async def _participants(self) -> list[str]:
        if self.series and self.may_take_part:
            if await takes_checkpoints(self.may_take_part):
                return [self.may_take_part, *self.participants]
            if isinstance(self.environment, ResourcesServer):
                address = self.environment.server.address
                _log.warning("%s takes no checkpoints, so a recovery runs its tools again.", address)
        return list(self.participants)

    async def _catch_up(self, rollouts: EvalRollouts) -> None:
        """Bring the journal in line with the input, and the outputs in line with the journal."""
        if not (self.driver or self.fork):  # A driver chooses its own rows and sizes.
            self._check_not_shrunk(rollouts)
            if rollouts.allowed_changes and (stale := rollouts.changed_or_gone(self._tasks.rows())):
                _log.warning("%d rows were changed or removed, so their rollouts are dropped.", len(stale))
                await rollouts.cancel(*stale)
        if self.overwrite and not self.options.get("capture_tokens"):
            self.outputs.discard_training_rows()
        await self.outputs.rebuild(rollouts.outcomes(), keep_foreign_rows=not self.overwrite)
        self.ended_earlier = rollouts.progress.finished + rollouts.progress.failed

    async def _check_paths(self, source: RowSource) -> None:
        results = self.outputs.results
        if results.exists() and not results.is_file():
            raise InputError(f"{results} is not a regular file. Name a file for the results, such as out.jsonl.")
        written = (*self.outputs.paths.values(), self.outputs.timeline, self.outputs.policy_store)
        for read in filter(Path.exists, source.paths):
            if any(path.exists() and path.samefile(read) for path in written):
                raise InputError(f"The run would write over its input {read}. Choose another output.")
        if source.folder and results.resolve().is_relative_to(source.folder.resolve()):
            raise InputError(f"{results} is in the dataset {source.folder}, which it would change. Write elsewhere.")
        is_orphan = results.exists() and results.stat().st_size and not self.outputs.journal.exists()
        if is_orphan and not self.overwrite and not (self.series and await self.series.published()):
            raise InputError(
                f"{results} exists, but its journal {self.outputs.journal} does not, so the run cannot continue. "
                "Choose another output, or start again with --overwrite."
            )

    def _check_not_shrunk(self, rollouts: EvalRollouts) -> None:
        tasks, repeats = rollouts.reached()
        for flag, now, was in (("--limit", self.limit or tasks, tasks), ("--num-repeats", self.repeats, repeats)):
            if now < was:
                raise InputError(
                    f"{flag} is {now}, but this run has already reached {was}. It can grow but not shrink: "
                    "raise it, or start again with --overwrite."
                )


def _is_empty(rollouts: EvalRollouts, is_new: bool) -> bool:
    return is_new and not (rollouts.progress.new_turns or rollouts.progress.finished)
