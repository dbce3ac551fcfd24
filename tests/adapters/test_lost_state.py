"""State that was lost, or that a signal may have falsified, is never scored."""

import asyncio
import signal
import subprocess
import sys
import threading
import uuid
from collections import defaultdict
from contextlib import AsyncExitStack
from functools import cached_property
from typing import ClassVar

import anyio
import numpy
import pytest
from pydantic import BaseModel, ConfigDict

from gym_adapters import Resources, ResourcesServer, Rollouts, tool
from gym_adapters.engines import ScriptedEngine
from gym_adapters.environments.driver import wait_for_signal
from gym_adapters.environments.local import LocalEnvironment, LocalSession
from gym_core import EngineError
from gym_core.rollout.outcome import StepFailed
from gym_core.rollout.task import Task
from support.clock import LIMIT
from support.command import has_ended, wait_for
from support.harness import in_turn, row, run_one
from support.http_server import JsonServer
from support.world import tool_call

pytestmark = pytest.mark.anyio

ADD = tool_call("add")


def failing_once_after_the_tool():
    script, failures = in_turn(ADD, "Done."), [EngineError("down")]

    async def flaky(request):
        if len(request.conversation) > 1 and failures:
            raise failures.pop()
        return await script(request)

    return flaky


class State(BaseModel):
    items: list[str] = []


class Basket(Resources):
    checkpoint_mode = "exported"
    state: State

    def basket(self):
        return self.state.items

    @tool
    def add(self) -> str:
        self.basket().append("pear")
        return uuid.uuid4().hex

    def verify(self, response):
        return len(self.basket())


class MadeInInit(Basket):
    def __init__(self):
        self.shelves = {"top": []}

    def basket(self):
        return self.shelves["top"]


class MadeInSeed(MadeInInit):
    def seed(self):
        self.shelves = {"top": []}


class Cached(Basket):
    @cached_property
    def items(self):
        return []

    def basket(self):
        return self.items


class InTheTask(Basket):
    def basket(self):
        return self.task.setdefault("items", [])


class InASlot(Basket):
    __slots__ = ("items",)

    def __init__(self):
        self.items = []

    def basket(self):
        return self.items


class BehindALock(Basket):
    def __init__(self):
        self.guarded = threading.Lock(), []

    def basket(self):
        return self.guarded[1]


class Stateless(Resources):
    checkpoint_mode = "stateless"
    count = 0

    @tool
    def add(self) -> str:
        self.count += 1
        return "Added."

    def verify(self, response):
        return self.count


class Drawn(Basket):
    """Nothing changes, but each instance has its own secret."""

    def __init__(self):
        self.secret = uuid.uuid4().hex

    def seed(self):
        self.state.items = [self.secret]

    def verify(self, response):
        return float(self.state.items[0] == self.secret)


@pytest.mark.parametrize(
    "environment", [MadeInInit, MadeInSeed, Cached, InTheTask, InASlot, BehindALock, Stateless, Drawn]
)
async def test_what_is_kept_beside_state_is_rebuilt_from_the_seed(environment):
    assert (await run_one(environment, failing_once_after_the_tool())).reward == 1


class Shelves(BaseModel):
    model_config = ConfigDict(arbitrary_types_allowed=True)

    rows: list[list[str]] = [[]]
    current: list[str] = []
    counts: dict[str, int] = {}
    grid: numpy.ndarray | None = None
    line: numpy.ndarray | None = None


class SharingAList(Basket):
    state: Shelves

    def seed(self):
        self.state.current = self.state.rows[0]

    def verify(self, response):
        self.state.current.append("fig")
        return len(self.state.rows[0])

    def basket(self):
        return []


class SharingAnArray(SharingAList):
    def seed(self):
        self.state.grid = numpy.zeros((2, 2))
        self.state.line = self.state.grid[0]

    def verify(self, response):
        self.state.line[0] = 1
        return self.state.grid.sum()


class Counting(SharingAList):
    def seed(self):
        self.state.counts = defaultdict(lambda: 1)

    def verify(self, response):
        return self.state.counts["fig"]


@pytest.mark.parametrize("environment", [SharingAList, SharingAnArray, Counting])
async def test_a_state_that_a_copy_would_change_is_rebuilt_from_the_seed(environment, caplog):
    assert (await run_one(environment, failing_once_after_the_tool())).reward == 1
    assert "in self.state, so a recovery runs the seed" in caplog.text


@pytest.mark.parametrize("leaving", [SystemExit(0), KeyboardInterrupt()])
async def test_an_exit_in_a_task_that_a_step_starts_fails_only_that_rollout(leaving):
    async def graded_code():
        raise leaving

    class Grading(Basket):
        async def verify(self, response):
            return await asyncio.create_task(graded_code())

    assert (await run_one(Grading, in_turn("."), max_attempts=1)).failure.kind == "environment_error"


async def test_a_state_with_no_record_of_attributes_is_not_given_to_a_class_that_sets_one():
    await LocalSession(LocalEnvironment(Basket), Task.from_row(row())).restore(b'{"items":[]}', {})
    with pytest.raises(StepFailed, match=r"self\.count was not saved"):
        await LocalSession(LocalEnvironment(Stateless), Task.from_row(row())).restore(b"null", {})


async def test_a_list_on_the_class_is_rebuilt_too(tmp_path):
    def defined():
        class OnTheClass(Basket):
            items: ClassVar = []

            def basket(self):
                return self.items

        return OnTheClass

    script, journal = failing_once_after_the_tool(), tmp_path / "journal"
    assert (await run_one(defined(), script, journal=journal, max_attempts=1)).failure
    assert (await run_one(defined(), script, journal=journal)).reward == 1


async def test_constants_and_transient_attributes_cost_no_step(caplog):
    class Tidy(Basket):
        transient = ("lock", "cache")

        def __init__(self):
            self.lock, self.cache, self.limits = threading.Lock(), {}, {"fruit": {"pear", "fig"}}

        @tool
        def add(self) -> str:
            calls.append(self.cache.setdefault("fruit", "pear"))
            return super().add()

    calls = []
    assert (await run_one(Tidy, failing_once_after_the_tool())).reward == 1
    assert (calls, caplog.text) == (["pear"], "")


class Proxied(JsonServer):
    """One session. Like NeMo Gym's servers, it answers a lost one from empty state."""

    def __init__(self):
        super().__init__()
        self.count, self.faults = 0, {}

    def handle(self, path, body, headers):
        if self.faults.get(path):
            return self.faults[path].pop(), b"It went wrong."
        self.count = 0 if path == "/seed_session" else self.count + (path == "/add")
        return 200, {"reward": self.count}


@pytest.mark.parametrize("status", [301, 401, 403, 500, 501, 507, 524])
async def test_a_remote_tools_failure_is_not_its_answer(status):
    with Proxied() as server:
        server.faults["/add"] = [status]
        failure = (await run_one(ResourcesServer(server.root), in_turn(ADD, "."), max_attempts=1)).failure
    assert (failure.kind, failure.terminal) == ("resources_error", False)
    assert ("--show-tool-errors" in failure.message) == (status == 500)


@pytest.mark.parametrize(("status", "options"), [(404, {}), (422, {}), (500, {"show_tool_errors": True})])
async def test_a_remote_tools_complaint_goes_to_the_model(status, options):
    with Proxied() as server:
        server.faults["/add"] = [status]
        outcome = await run_one(ResourcesServer(server.root, **options), in_turn(ADD, "."))
    assert (outcome.reward, outcome.response.output[1]["output"]) == (0, "It went wrong.")


@pytest.mark.parametrize("status", [502, 503])
async def test_a_restart_behind_a_proxy_is_recovered_at_no_cost(status):
    def script(request):
        if len(request.conversation) == 1:
            return ADD
        if restarts:
            server.faults["/health"], server.count = [restarts.pop()], 0
            wait_for(lambda: not server.faults["/health"])
        return "Done."

    with Proxied() as server:
        restarts = [status]
        assert (await run_one(ResourcesServer(server.root), script, max_attempts=1)).reward == 1
        assert not restarts


@pytest.fixture
def late_sigterm(monkeypatch):
    """This process survives one SIGTERM, which comes only when a step has ended and is waiting for one."""

    async def wait_and_be_signalled(seconds, signals_at_start):
        if seconds and unsent:
            asyncio.get_running_loop().call_soon(signal.raise_signal, unsent.pop())
        await wait_for_signal(seconds, signals_at_start)

    unsent = [signal.SIGTERM]
    monkeypatch.setattr("gym_adapters.environments.driver.wait_for_signal", wait_and_be_signalled)
    earlier = signal.signal(signal.SIGTERM, lambda *_: None)
    yield
    signal.signal(signal.SIGTERM, earlier)


def graded_by_a_child(first_command):
    """Its first grader is hit by a signal, and only then this process."""
    commands = ["true", first_command]

    class Graded(Resources):
        def verify(self, response):
            return float(subprocess.run(["sh", "-c", commands.pop()]).returncode == 0)

    return Graded


@pytest.mark.parametrize("command", ["kill -TERM $$", "exit 143"])
async def test_a_signal_just_after_a_childs_death_runs_the_step_again(late_sigterm, command):
    assert (await run_one(graded_by_a_child(command), in_turn("Done."), max_attempts=1)).reward == 1


@pytest.mark.parametrize("form", ["line", "list", "script"])
async def test_a_signal_that_a_pipeline_hides_runs_the_tool_again(late_sigterm, tmp_path, form):
    lines = ["echo whole | cat", "sh -c 'kill -TERM $$; echo whole' | cat"]

    class Piping(Resources):
        @tool
        def look(self) -> str:
            (tmp_path / "look").write_text(line := lines.pop())
            command = {"line": line, "list": ["bash", "-c", line], "script": ["sh", tmp_path / "look"]}[form]
            return subprocess.run(command, shell=form == "line", capture_output=True, text=True, check=True).stdout

        def verify(self, response):
            return 1

    outcome = await run_one(Piping, in_turn(tool_call("look"), "Done."), max_attempts=1)
    assert outcome.response.output[1]["output"] == "whole\n"


def test_a_signal_is_noticed_under_with_and_the_handlers_stay_the_trainers(late_sigterm):
    handler = signal.getsignal(signal.SIGTERM)
    with Rollouts(graded_by_a_child("kill -TERM $$"), ScriptedEngine(in_turn("Done.")), journal=None) as rollouts:
        rollouts.submit(row())
        assert rollouts.take()[0].outcomes[0].reward == 1
    assert signal.getsignal(signal.SIGTERM) is handler


async def test_a_child_that_ends_by_its_own_signal_is_scored_the_second_time(clock, monkeypatch):
    class Graded(Resources):
        def verify(self, response):
            codes.append(subprocess.run(["sh", "-c", "kill -TERM $$"]).returncode)
            clock.skip(LIMIT / 2)
            return 0

    async def outlast_the_timeout(seconds, signals_at_start):
        waits.append(seconds)
        if seconds:
            clock.skip(LIMIT / 2 + seconds)
            await anyio.wait_all_tasks_blocked()

    codes, waits = [], []
    monkeypatch.setattr("gym_adapters.environments.driver.wait_for_signal", outlast_the_timeout)
    assert (await run_one(Graded, in_turn("Done."), step_timeout=LIMIT)).reward == 0  # The wait is not the step's time.
    assert codes == [-signal.SIGTERM] * 2 and max(waits) == 2


def skip_once_waiting(clock, thread):
    """Lets the step time out once its thread waits for a child."""
    wait_for(lambda: sys._current_frames()[thread].f_code.co_name == "_try_wait")
    clock.skip()


async def test_what_a_step_that_timed_out_has_started_is_killed(tmp_path, clock):
    class Slow(Resources):
        def verify(self, response):
            script = f"setsid sleep 100 & echo $! >{tmp_path}/pid; echo begun; wait"
            with subprocess.Popen(["sh", "-c", script], stdout=subprocess.PIPE) as child:
                child.stdout.readline()
                threading.Thread(target=skip_once_waiting, args=(clock, threading.get_ident())).start()

    failure = (await run_one(Slow, in_turn("Done."), step_timeout=LIMIT, max_attempts=1)).failure
    assert failure.kind == "environment_timeout"
    assert has_ended((tmp_path / "pid").read_text().strip())


async def test_a_helper_that_a_step_which_timed_out_has_started_is_left_to_the_others(clock):
    class Sharing(Resources):
        def verify(self, response):
            helpers.append(subprocess.Popen(["sleep", "100"]))
            threading.Thread(target=skip_once_waiting, args=(clock, threading.get_ident())).start()
            subprocess.run(["sleep", "100"])

    helpers = []
    assert (await run_one(Sharing, in_turn("Done."), step_timeout=LIMIT, max_attempts=1)).failure
    assert helpers[0].poll() is None
    helpers[0].kill()
    helpers[0].wait()


async def test_an_asyncio_task_group_that_fails_between_steps_is_not_scored():
    class Client(Resources):
        async def seed(self):
            self.group = await asyncio.TaskGroup().__aenter__()
            tasks.append(self.group.create_task(self.lose_connection()))

        async def lose_connection(self):
            await asked.wait()
            raise ConnectionError

        def verify(self, response):
            return 0

    async def script(request):
        asked.set()
        await asyncio.wait(tasks)
        return "Done."

    asked, tasks = asyncio.Event(), []
    assert (await run_one(Client, script, max_attempts=1)).failure.kind == "environment_error"


async def test_verify_has_one_idempotency_key_for_each_answer():
    class Keyed(Resources):
        @tool
        def add(self) -> str:
            return readings.pop()

        def verify(self, response):
            keys.append(self.idempotency_key)
            return float("nan") if len(keys) == 1 else 1

    for readings, distinct in ((["same", "same"], 1), (["one", "other"], 2)):  # noqa: B007
        keys = []
        assert (await run_one(Keyed, in_turn(ADD, "Done."))).reward == 1
        assert len(set(keys)) == distinct


class Holding(Resources):
    """As an MCP client does."""

    async def seed(self):
        self.stack, self.wanted, self.served = AsyncExitStack(), anyio.Event(), anyio.Event()
        tasks = await self.stack.enter_async_context(anyio.create_task_group())
        tasks.start_soon(self.serve)
        self.stack.callback(tasks.cancel_scope.cancel)

    async def serve(self):
        await self.wanted.wait()
        self.served.set()
        if self.task["fault"] == "dies":
            raise ConnectionError("The server has gone.")
        await anyio.sleep_forever()

    @tool
    async def add(self) -> str:
        self.wanted.set()
        await self.served.wait()
        return "Added."

    async def verify(self, response):
        return 1

    async def close(self):
        await self.stack.aclose()


async def test_a_task_group_held_from_seed_to_close_works_and_fails_alone(clock):
    class Timed(Holding):
        async def serve(self):
            await self.wanted.wait()
            while self.task["fault"] == "hangs" and rollouts.progress.ready < 2:
                await anyio.sleep(0.005)
            await (clock.hang() if self.task["fault"] == "hangs" else super().serve())

    engine = ScriptedEngine(in_turn(ADD, "Done."))
    async with Rollouts(Timed, engine, journal=None, step_timeout=LIMIT, max_attempts=1) as rollouts:
        for fault in ("none", "dies", "hangs"):
            await rollouts.submit(row(fault=fault), group_id=fault)
        outcomes = {group.id: group.outcomes[0] for group in await rollouts.take(3)}
    assert outcomes["none"].reward == 1
    assert [outcomes[fault].failure.kind for fault in ("dies", "hangs")] == ["environment_error", "environment_timeout"]


async def test_a_def_that_spins_is_stopped_after_its_timeout(clock):
    class Spinning(Resources):
        def verify(self, response):
            try:
                clock.skip()
                while True:
                    threading.Event().wait(0.01)
            finally:
                stopped.set()

    stopped = threading.Event()
    assert (
        await run_one(Spinning, in_turn("."), step_timeout=LIMIT, max_attempts=1)
    ).failure.kind == "environment_timeout"
    assert await anyio.to_thread.run_sync(stopped.wait, 60)
