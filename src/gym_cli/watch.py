"""Runs a collection in the foreground: progress, signals and the closing summary."""

import asyncio
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from types import FrameType
from typing import Any

import anyio
from attrs import asdict

from gym_adapters import EpisodeServer, fast, processes
from gym_adapters.environments.local import LocalEnvironment
from gym_adapters.evaluation.collection import Collection
from gym_adapters.evaluation.eval_rollouts import EvalRollouts
from gym_adapters.tasks import background_tasks
from gym_cli import output
from gym_cli.process import allow_many_connections
from gym_cli.summary import saved_text, summary_text
from gym_core import GymError

_STOP_SECONDS = 1.7  # After a signal the process ends by then, whatever hangs. The journal is safe at any instant.
_BAR_SECONDS = 0.2
_LINE_SECONDS = 2.0


def run_and_report(collection: Collection) -> int:
    """Returns the exit status."""
    allow_many_connections()
    if isinstance(collection.environment, type) and (local := LocalEnvironment(collection.environment)).marks_children:
        # Here every child is the run's, however it was started.
        os.environ[processes.MARK] = processes.mark_for(local.name, os.getpid())
    foreground = _Foreground(collection)
    try:
        anyio.run(foreground.run, backend_options=fast.loop_options())
    finally:
        if collection.series and foreground.rollouts:
            collection.series.close()
    if foreground.signal:
        return _report_stop(foreground.signal, collection)
    assert foreground.rollouts
    summary = collection.outputs.tally.summary()
    progress = foreground.rollouts.progress
    recovery = {
        "rollouts_kept": collection.ended_earlier,
        "turns_saved": progress.reused_turns,
        "tokens_saved": progress.reused_tokens,
    }
    if collection.series and collection.series.restored:
        recovery["rollouts_restored"] = len(collection.series.restored[1].continued)
    paths = {name: str(path) for name, path in collection.outputs.paths.items()}
    changes = foreground.rollouts.allowed_changes
    document = {"rollouts": collection.total, **asdict(summary), "recovery": recovery, "allowed_changes": changes}
    document |= {"mismatches": collection.outputs.mismatches, "paths": paths}
    for mismatch in collection.outputs.mismatches:
        output.note(f"warning: It ran although {mismatch}.")
    of_server = collection.outputs.server_metrics
    output.result(summary_text(summary, recovery, changes, paths, of_server), document | of_server.in_a_summary())
    return 1 if summary.failed else 0


class _Foreground:
    def __init__(self, collection: Collection) -> None:
        self.rollouts: EvalRollouts | None = None
        self.signal: signal.Signals | None = None
        self._collection = collection
        self._has_ended = False

    async def run(self) -> None:
        self._loop = asyncio.get_running_loop()
        async with background_tasks() as self._tasks:
            # Plain handlers, because they must work while user code blocks the event loop.
            for number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(number, self._on_stop)
            signal.signal(signal.SIGUSR1, lambda *_: self._soon(self._start, self._save))
            try:
                await self._collection.run(self._on_start)
            except GymError:
                if self.signal is None:
                    raise
            finally:
                self._has_ended = True

    def _on_start(self, rollouts: EvalRollouts) -> None:
        self.rollouts = rollouts
        series = self._collection.series
        if series and series.restored:
            name, result = series.restored
            in_flight = f": {output.counted(len(result.continued), 'rollout')} in flight"
            # A journal by itself also continues those that began during the checkpoint, which the count leaves out.
            output.note(f"Restored {name}{'' if rollouts.journal_is_all else in_flight}.")
        if rollouts.position:
            ended, total = self._collection.ended_earlier, self._collection.total
            output.note(f"Continuing from the journal: {ended} of {total} rollouts have ended.")
        self._tasks.start_soon(self._show_bar if sys.stderr.isatty() else self._show_lines, rollouts)

    def _on_stop(self, number: int, frame: FrameType | None) -> None:
        series = self._collection.series
        is_first = self.signal is None
        self.signal = self.signal or signal.Signals(number)
        if is_first and number == signal.SIGTERM and series and self.rollouts:
            self.rollouts.distrust_local_steps()
            self._soon(self._start, self._save_and_stop)
            self._leave_after(series.timeout + _STOP_SECONDS, self.signal)
        elif is_first or number == signal.SIGINT:
            self._stop()
            self._leave_after(_STOP_SECONDS, self.signal)

    def _leave_after(self, seconds: float, stopped_by: "signal.Signals") -> None:
        threading.Timer(seconds, lambda: output.leave(_report_stop(stopped_by, self._collection))).start()

    def _stop(self) -> None:
        if self.rollouts:
            self.rollouts.interrupt()
        self._soon(self._tasks.cancel_scope.cancel)

    def _soon(self, callback: Callable[..., object], *args: object) -> None:
        with suppress(RuntimeError):  # The run may just have ended.
            self._loop.call_soon_threadsafe(callback, *args)

    def _start(self, work: Callable[[], Coroutine[Any, Any, None]]) -> None:
        if not self._has_ended:
            self._tasks.start_soon(work)

    async def _save(self, is_last: bool = False) -> None:
        if self._collection.series is None:
            output.note("SIGUSR1 saves a checkpoint only with --checkpoint-dir. Every finished step is in the journal.")
        elif self.rollouts and (saved := await self._collection.series.save(self.rollouts, is_last=is_last)):
            restarts = f", and {len(saved.restarts)} would restart" if saved.restarts else ""
            in_flight = output.counted(len(saved.continued), "rollout")
            output.note(f"Saved {saved.checkpoint_id}: {in_flight} in flight{restarts}.")

    async def _save_and_stop(self) -> None:
        await self._save(is_last=True)
        self._stop()
        self._leave_after(_STOP_SECONDS, signal.SIGTERM)

    async def _show_lines(self, rollouts: EvalRollouts) -> None:
        started = time.monotonic()
        while True:
            await anyio.sleep(min(_LINE_SECONDS + (time.monotonic() - started) / 20, 60))  # Long runs keep short logs.
            ended, details = _progress_of(rollouts)
            output.note(f"[{time.monotonic() - started:4.0f} s] {ended}/{self._collection.total} rollouts, {details}")

    async def _show_bar(self, rollouts: EvalRollouts) -> None:
        from rich import progress
        from rich.console import Console

        columns = (
            progress.BarColumn(24),
            progress.MofNCompleteColumn(),
            progress.TimeElapsedColumn(),
            progress.TextColumn("{task.description}", markup=False),
        )
        with progress.Progress(*columns, console=Console(stderr=True), auto_refresh=False, transient=True) as bar:
            task = bar.add_task("", total=self._collection.total)
            while True:
                ended, details = _progress_of(rollouts)
                bar.update(task, completed=ended, description=details, refresh=True)
                await anyio.sleep(_BAR_SECONDS)


def _report_stop(number: signal.Signals, collection: Collection) -> int:
    unit = "rollout" if isinstance(collection.environment, EpisodeServer) else "step"
    detail = f"Stopped by {number.name}. {saved_text(unit, collection.outputs.journal, collection.series)}"
    return output.fail("stopped", detail, 128 + number)


def _progress_of(rollouts: EvalRollouts) -> tuple[int, str]:
    now = rollouts.progress
    failed = f", {now.failed} failed" if now.failed else ""
    reused = f" (+{now.reused_turns} recovered)" if now.reused_turns else ""
    # Servers count their own turns.
    turns = f", {output.counted(now.new_turns, 'turn')}{reused}" if now.new_turns or reused else ""
    waiting = f"; waiting for {output.as_text(now.waiting_for)}" if now.waiting_for else ""
    return now.finished + now.failed, f"{now.running} running{failed}{turns}{waiting}"
