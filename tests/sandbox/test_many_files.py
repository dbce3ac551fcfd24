"""Among many files only those with an event are compared, yet no reply is saved that was made from a harmed one."""

import errno
import mmap
import multiprocessing
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import anyio
import pytest

from gym_adapters import Rollouts, Sandbox
from gym_adapters.engines import ScriptedEngine
from gym_adapters.sandboxes import inotify, suspects
from support.command import wait_for
from support.harness import row
from support.sandboxed import commands, turn_of

pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("scratch")]

FILES = 1100
FILL = f"mkdir -p many/inner; for name in $(seq {FILES}); do echo 42 > many/inner/$name; done"
READ = "cat many/inner/2; true"


class Many(Sandbox):
    async def seed(self):
        await self.run(self.task.get("seed", FILL))

    async def verify(self, response):
        return 1


class Reader:
    """A model that reads a file in its last command, just after the host has harmed it once."""

    def __init__(self, scratch, harm, *earlier, victim="0-0"):
        self.scratch, self.harm, self.victim = scratch, harm, victim
        self.scripts = [*earlier, READ]
        self.turn_of_harm = len(earlier)
        self.harmed, self.seen = [], set()
        self._harming = threading.Lock()

    def __call__(self, request):
        turn = turn_of(request)
        if turn == len(self.scripts):
            self.seen.add(request.messages[-1]["content"])
        with self._harming:  # Members ask at the same time.
            if turn == self.turn_of_harm and request.rollout_id.startswith(self.victim) and not self.harmed:
                self.harmed += self.scratch.glob("*/*/*/*/sandbox/many/inner/2")
                self.harm(*self.harmed)
        return commands(*self.scripts)(request)

    @property
    def saw_no_harm(self):
        return self.harmed and self.seen == {"42\n[exit code 0]"}


@pytest.fixture
def looks(monkeypatch):
    """Each look at one file that no command touches."""
    paths, lstat = [], os.lstat

    def noted(path, **options):
        if os.fsencode(path).endswith(b"many/inner/7"):
            paths.append(path)
        return lstat(path, **options)

    monkeypatch.setattr(os, "lstat", noted)
    return paths


def opened(model, **options):
    options = {"journal": None, "max_attempts": 1} | options
    return Rollouts(Many, ScriptedEngine(model), **options)


async def reward_of(model, **task):
    async with opened(model) as rollouts:
        [outcome] = (await rollouts.run(row() | task)).outcomes
    return outcome.reward


def watches():
    """Those of this process, as the kernel lists them."""
    count = 0
    for descriptor in Path("/proc/self/fdinfo").iterdir():
        try:
            count += descriptor.read_text().count("inotify wd:")
        except OSError:  # It has been closed since.
            continue
    return count


def truncate(file):
    os.truncate(file, 0)


def replace(file):
    other = file.parents[4] / "other"
    other.touch()
    other.rename(file)


def swap_its_folder(file):
    file.parent.rename(file.parents[4] / "moved")
    file.parent.mkdir()


def swap_the_layer(file):
    layer = file.parents[3]
    layer.rename(layer.with_name("moved"))
    file.parent.mkdir(parents=True)


def write_through_a_map(file):
    written = file.stat().st_mtime_ns
    while file.stat().st_mtime_ns == written:  # A file's time moves in steps.
        with file.open("r+b") as opened_file, mmap.mmap(opened_file.fileno(), 0) as content:
            content[:2] = b"no"


def truncate_after_an_overflow(file):
    neighbours = [file.with_name("3"), file.with_name("4")]  # Equal events in a row would be merged.
    for count in range(int(Path("/proc/sys/fs/inotify/max_queued_events").read_text()) + 1):
        neighbours[count % 2].chmod(0o644)
    truncate(file)


@pytest.mark.parametrize(
    "harm",
    [truncate, Path.unlink, replace, swap_its_folder, swap_the_layer, write_through_a_map, truncate_after_an_overflow],
)
async def test_harm_is_found_after_the_very_next_command(scratch, harm):
    model = Reader(scratch, harm, "true")
    assert await reward_of(model) == 1 and model.saw_no_harm


@pytest.mark.parametrize("seed", [FILL, "mkdir -p many/inner; echo 42 > many/inner/2"], ids=["many", "few"])
@pytest.mark.parametrize("of_folder", [False, True], ids=["file", "folder"])
async def test_a_mode_that_the_host_has_changed_is_harm(scratch, seed, of_folder):
    model = Reader(scratch, lambda file: (file.parent if of_folder else file).chmod(0o700), "true")
    model.scripts[-1] = "stat -c %a many/inner many/inner/2"
    assert await reward_of(model, seed=seed) == 1 and model.harmed and model.seen == {"755\n644\n[exit code 0]"}


@pytest.mark.parametrize(
    ("seed", "script"),
    [
        (FILL.replace("many", "first"), FILL),
        (FILL, f"rm -r many; {FILL}"),
        ("true", FILL),
    ],
    ids=["a later folder", "one that is made anew", "a layer that was small"],
)
async def test_harm_is_found_in_what_a_later_command_has_made(scratch, seed, script):
    model = Reader(scratch, truncate, script)
    assert await reward_of(model, seed=seed) == 1 and model.saw_no_harm


@pytest.mark.parametrize("restarts", [False, True], ids=["kept", "laid out after a restart"])
async def test_no_member_passes_on_a_harmed_file_that_they_share(tmp_path, scratch, restarts):
    model = Reader(scratch, truncate, "true", victim="fork")
    options = {"journal": tmp_path / "journal", "keep_steps": True}

    async def fork(rollouts):
        return await rollouts.wait_for(await rollouts.fork("0-0", turn=0, size=4, group_id="fork"))

    async with opened(model, **options) as rollouts:
        await rollouts.run(row())
        if not restarts:
            members = await fork(rollouts)
    if restarts:
        async with opened(model, **options) as rollouts:
            members = await fork(rollouts)
    assert [each.reward for each in members.outcomes] == [1] * 4 and model.saw_no_harm


async def test_harm_is_found_in_files_that_a_restart_has_restored(tmp_path, scratch):
    model, reached = Reader(scratch, truncate, "true", "true"), anyio.Event()

    async def stop_once_after_a_command(request):
        if turn_of(request) and not reached.is_set():
            reached.set()
            await anyio.sleep_forever()
        return model(request)

    async with opened(stop_once_after_a_command, journal=tmp_path / "journal") as rollouts:
        await rollouts.submit(row())
        await reached.wait()
    async with opened(stop_once_after_a_command, journal=tmp_path / "journal") as rollouts:
        [outcome] = (await rollouts.wait_for("0")).outcomes
    assert outcome.reward == 1 and model.saw_no_harm


def refuse_with(code):
    def refuse(*args):
        raise OSError(code, os.strerror(code))

    return refuse


@pytest.mark.parametrize("lack", ["share", "watches", "permission", "file system", "inotify"])
async def test_files_that_cannot_be_watched_are_checked_in_full(scratch, monkeypatch, caplog, lack):
    suspects._warn_of_limit.cache_clear()
    before, held, add = watches(), [], inotify.Inotify.add

    def add_all_but_the_last(instance, folder):
        if folder.endswith(b"inner"):
            refuse_with(errno.ENOSPC if lack == "watches" else errno.EACCES)()
        return add(instance, folder)

    def harm(file):
        held.append(watches())
        truncate(file)

    match lack:
        case "share":
            monkeypatch.setattr(inotify, "most_watches", lambda: 20)
        case "watches" | "permission":
            monkeypatch.setattr(inotify.Inotify, "add", add_all_but_the_last)
        case "file system":
            monkeypatch.setattr(inotify, "reports_all_changes", lambda folder: False)
        case "inotify":
            monkeypatch.setattr(inotify, "most_watches", refuse_with(errno.ENOENT))
    model = Reader(scratch, harm, "true")
    assert await reward_of(model) == 1 and model.saw_no_harm and held == [before]
    assert caplog.text.count("Raise fs.inotify.max_user_watches") == (lack in ("share", "watches"))


def test_only_a_known_file_system_is_trusted_to_report_changes():
    assert inotify.reports_all_changes(b"/dev/shm") and not inotify.reports_all_changes(b"/proc")


async def test_a_file_that_was_out_of_reach_is_compared_once_it_is_not(scratch, monkeypatch):
    """Root is never shut out, so the refusal is staged."""
    refusals, lstat = [], os.lstat

    def shut_out_once(path, **options):
        if refusals and os.fsencode(path) == refusals[0]:
            raise PermissionError(refusals.pop())
        return lstat(path, **options)

    def harm(file):
        truncate(file)
        refusals.append(os.fsencode(file))

    model = Reader(scratch, harm, "true")
    model.turn_of_harm = 0
    monkeypatch.setattr(os, "lstat", shut_out_once)
    assert await reward_of(model) == 1 and model.saw_no_harm and not refusals


async def test_a_forked_process_does_not_take_its_parents_events(scratch):
    def run_a_sandbox():
        assert anyio.run(reward_of, commands("true")) == 1

    def run_on_a_new_thread():
        with ThreadPoolExecutor() as pool:  # This one has the parent's event loop.
            pool.submit(run_a_sandbox).result()

    def harm(file):
        truncate(file)
        child.start()
        child.join()

    child, model = multiprocessing.get_context("fork").Process(target=run_on_a_new_thread), Reader(scratch, harm)
    assert await reward_of(model) == 1 and model.saw_no_harm and child.exitcode == 0


async def test_commands_that_succeed_do_not_look_at_untouched_files(looks):
    scripts = "echo x >> many/inner/1", "mkdir -p new/inner; rm many/inner/2", "rm -r new", "true"
    counts = {}

    def model(request):
        counts.setdefault(request.rollout_id, []).append(len(looks))
        return commands(*scripts)(request)

    for keep_steps in (False, True):
        counts.clear()
        async with opened(model, keep_steps=keep_steps) as rollouts:
            await rollouts.run(row())
            if keep_steps:
                await rollouts.wait_for(await rollouts.fork("0-0", turn=0))
        assert [len(set(each)) for each in counts.values()] == [1] * (1 + keep_steps) and looks


async def test_watches_go_with_their_folders_and_their_session():
    before, held = watches(), []

    def model(request):
        held.append(watches() - before)
        return commands("mkdir -p new/inner", "rm -r new", "rm -r many", FILL)(request)

    assert await reward_of(model) == 1
    assert held == [4, 6, 4, 0, 4] and watches() == before


async def test_the_watches_of_kept_files_go_with_the_steps():
    before = watches()
    async with opened(commands("true"), keep_steps=True) as rollouts:
        parent = await rollouts.run(row())
        fork = await rollouts.wait_for(await rollouts.fork("0-0", turn=0, size=2))
        assert watches() == before + 4
        await rollouts.acknowledge(parent, fork)
        await anyio.to_thread.run_sync(wait_for, lambda: watches() == before)


async def test_harm_that_gives_no_event_is_found_after_a_while(scratch, tmp_path, monkeypatch):
    def empty_through_a_link(file):
        os.link(file, tmp_path / "link")
        (tmp_path / "link").write_text("")

    monkeypatch.setattr("gym_adapters.sandboxes.inventory._TRUSTED_SECONDS", 0)
    model = Reader(scratch, empty_through_a_link)
    async with Rollouts(Many, ScriptedEngine(model), journal=None) as rollouts:
        await rollouts.run(row())
    assert model.saw_no_harm
