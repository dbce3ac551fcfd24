"""Runs a collection in the foreground: progress, signals and the closing summary."""

import asyncio
import signal
import sys
import threading
import time
from contextlib import suppress
from types import FrameType

import anyio
from attrs import asdict

from gym_adapters import Rollouts
from gym_adapters.runtime.collection import Collection
from gym_adapters.tasks import background_tasks
from gym_cli import output
from gym_cli.process import allow_many_connections
from gym_cli.summary import summary_text
from gym_core import GymError

_STOP_SECONDS = 1.7  # After a signal the process ends by then, whatever hangs. The journal is safe at any instant.
_BAR_SECONDS = 0.2
_LINE_SECONDS = 2.0


def run_and_report(collection: Collection) -> int:
    """Returns the exit status."""
    allow_many_connections()
    foreground = _Foreground(collection)
    anyio.run(foreground.run)
    if foreground.signal:
        return _report_stop(foreground.signal)
    assert foreground.rollouts
    summary, progress = collection.outputs.tally.summary(), foreground.rollouts.progress
    recovery = {
        "rollouts_kept": collection.ended_earlier,
        "turns_saved": progress.reused_turns,
        "tokens_saved": progress.reused_tokens,
    }
    paths = {name: str(path) for name, path in collection.outputs.paths.items()}
    changes = collection.allowed_changes
    document = {"rollouts": collection.total, **asdict(summary), "recovery": recovery, "allowed_changes": changes}
    output.result(summary_text(summary, recovery, changes, paths), document | {"paths": paths})
    return 1 if summary.failed else 0


class _Foreground:
    def __init__(self, collection: Collection) -> None:
        self.rollouts: Rollouts | None = None
        self.signal: signal.Signals | None = None
        self._collection = collection

    async def run(self) -> None:
        loop = asyncio.get_running_loop()
        async with background_tasks() as tasks:

            def on_signal(number: int, frame: FrameType | None) -> None:
                # A plain handler, because it must work while user code blocks the event loop.
                if self.signal is None:
                    stopped_by = self.signal = signal.Signals(number)
                    if self.rollouts:
                        self.rollouts.interrupt()
                    threading.Timer(_STOP_SECONDS, lambda: output.leave(_report_stop(stopped_by))).start()
                    with suppress(RuntimeError):  # The run may just have ended.
                        loop.call_soon_threadsafe(tasks.cancel_scope.cancel)

            def on_start(rollouts: Rollouts) -> None:
                self.rollouts = rollouts
                if rollouts.submitted():
                    ended, total = self._collection.ended_earlier, self._collection.total
                    output.note(f"Continuing from the journal: {ended} of {total} rollouts have ended.")
                tasks.start_soon(self._show_bar if sys.stderr.isatty() else self._show_lines, rollouts)

            for number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(number, on_signal)
            try:
                await self._collection.run(on_start)
            except GymError:
                if self.signal is None:
                    raise

    async def _show_lines(self, rollouts: Rollouts) -> None:
        started = time.monotonic()
        while True:
            await anyio.sleep(min(_LINE_SECONDS + (time.monotonic() - started) / 20, 60))  # Long runs keep short logs.
            ended, details = _standing(rollouts)
            output.note(f"[{time.monotonic() - started:4.0f} s] {ended}/{self._collection.total} rollouts, {details}")

    async def _show_bar(self, rollouts: Rollouts) -> None:
        from rich import progress
        from rich.console import Console

        columns = (
            progress.BarColumn(24),
            progress.MofNCompleteColumn(),
            progress.TimeElapsedColumn(),
            "{task.description}",
        )
        with progress.Progress(*columns, console=Console(stderr=True), auto_refresh=False, transient=True) as bar:
            task = bar.add_task("", total=self._collection.total)
            while True:
                ended, details = _standing(rollouts)
                bar.update(task, completed=ended, description=details, refresh=True)
                await anyio.sleep(_BAR_SECONDS)


def _report_stop(number: signal.Signals) -> int:
    detail = f"Stopped by {number.name}. Every finished step is saved: run the same command to continue."
    return output.fail("stopped", detail, 128 + number)


def _standing(rollouts: Rollouts) -> tuple[int, str]:
    now = rollouts.progress
    failed = f", {now.failed} failed" if now.failed else ""
    reused = f" (+{now.reused_turns} recovered)" if now.reused_turns else ""
    return now.finished + now.failed, f"{now.running} running{failed}, {now.new_turns} turns{reused}"
