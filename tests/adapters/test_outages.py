"""An outage delays tasks, and costs neither a task nor an attempt."""

import itertools
import threading

import anyio
import pytest

from gym_adapters import Resources, ResourcesServer, Rollouts, tool
from gym_adapters.engines import OpenAIEngine, ScriptedEngine, VLLMEngine
from gym_core import OutageError, SetupError, UnavailableError
from support.chat_server import completion
from support.clock import LIMIT
from support.command import wait_for
from support.harness import in_turn, row, run_one
from support.http_server import JsonServer
from support.world import tool_call

pytestmark = pytest.mark.anyio


class Looking(Resources):
    @tool
    async def look(self) -> str:
        return "Nothing."

    async def verify(self, response):
        return 1


class Judged(Resources):
    async def verify(self, response):
        return float(await self.judge("grader", "Is it right?") == "YES")


def two_turns(body):
    return completion("Done." if body["messages"][1:] else tool_call("look"))


async def until(condition):
    with anyio.fail_after(60):
        while not condition():
            await anyio.sleep(0.005)


async def rewards_of(rollouts, count):
    return [outcome.reward for group in await rollouts.take(count) for outcome in group.outcomes]


@pytest.mark.parametrize("outage", [(429, {}), (503, {}), (500, {}), (502, b"Bad Gateway"), None, "refused"])
async def test_rollouts_wait_and_nothing_is_admitted_or_repeated(chat_server, outage):
    answered, is_over = [], threading.Event()

    def reply(body):
        if len(answered) >= 2 and not is_over.is_set():
            return chat_server.stop() if outage == "refused" else outage
        answered.append(body["messages"])
        return two_turns(body)

    chat_server.reply = reply
    async with Rollouts(
        Looking, OpenAIEngine(chat_server.url), journal=None, concurrency=4, max_attempts=1
    ) as rollouts:
        for number in range(12):
            await rollouts.submit(row(f"Task {number}."))
        await until(lambda: chat_server.url in (rollouts.progress.waiting_for or ""))
        assert rollouts.progress.waiting >= 6
        is_over.set()
        if outage == "refused":
            chat_server.start()
        assert await rewards_of(rollouts, 12) == [1] * 12
        assert rollouts.progress.waiting_for is None
    assert len([messages for messages in answered if messages[0]["content"].startswith("Task")]) == 24


async def test_no_deadline_runs_while_a_judge_is_away(clock):
    async def judge(request):
        calls.append(request)
        if len(calls) == 1:
            raise UnavailableError("It is loading.", retry_after=2 * LIMIT)
        return "YES"

    calls, options = [], {"judges": {"grader": ScriptedEngine(judge)}, "step_timeout": LIMIT, "max_attempts": 1}
    async with Rollouts(Judged, ScriptedEngine(in_turn("4")), journal=None, **options) as rollouts:
        await rollouts.submit(row(), timeout=LIMIT)
        await until(lambda: rollouts.progress.waiting_for)
        clock.skip(3 * LIMIT)
        assert await rewards_of(rollouts, 1) == [1]


async def test_a_long_outage_stops_the_run_with_its_queue_intact(chat_server, tmp_path):
    def opened():
        engine = OpenAIEngine(chat_server.url)
        return Rollouts(Looking, engine, journal=tmp_path / "journal", concurrency=2, outage_timeout=0.5)

    def reply(body):
        if next(calls) < 2:
            return two_turns(body)
        wait_for(lambda: rollouts.progress.new_turns == 2)  # The outage begins once both are saved.
        return 503, {"error": "Loading."}

    calls, chat_server.reply = itertools.count(), reply
    async with opened() as rollouts:
        await rollouts.submit(row(), size=5)
        with pytest.raises(OutageError, match=r"Waited 0.5 s for the model: .* answered 503.*--outage-timeout"):
            await rollouts.take()
        assert rollouts.progress.failed == 0
    chat_server.reply = two_turns
    async with opened() as rollouts:
        assert await rewards_of(rollouts, 1) == [1] * 5
        assert rollouts.progress.reused_turns == 2


@pytest.mark.parametrize(
    "reply",
    [
        (429, {"error": {"code": "insufficient_quota", "message": "Pay."}}),
        (402, {}),
        (400, {"error": {"type": "budget_exceeded", "message": "Pay."}}),
        (400, {"error": {"message": "You have reached your specified API usage limits."}}),
        (400, {"error": {"message": "Your credit balance is too low to access the API."}}),
        (200, {"error": {"code": 402, "message": "Pay."}}),
    ],
)
async def test_an_exhausted_quota_stops_the_run_at_once(chat_server, reply):
    chat_server.reply = lambda body: reply
    with pytest.raises(SetupError, match="quota is used up"):
        await run_one(Looking, OpenAIEngine(chat_server.url))
    assert len(chat_server.requests) == 1


async def test_a_request_that_alone_breaks_the_server_fails_alone(chat_server):
    chat_server.reply = lambda body: (500, {}) if body["messages"][0]["content"] == "Poison." else completion("Done.")
    async with Rollouts(Looking, OpenAIEngine(chat_server.url), journal=None, max_attempts=1) as rollouts:
        await rollouts.submit(row("Poison."))
        await rollouts.submit(row())
        outcomes = {group.id: group.outcomes[0] for group in await rollouts.take(2)}
    assert (outcomes["0"].failure.kind, outcomes["1"].reward) == ("model_error", 1)


async def test_a_server_that_insists_on_its_temperature_is_not_taken_for_down(chat_server):
    def reply(body):
        is_broken = body["messages"][0]["content"] == "Poison." or body.get("temperature") != 0.7
        return (500, {}) if is_broken else completion("Done.")

    chat_server.reply, options = reply, {"sampling": {"temperature": 0.7}, "max_attempts": 1, "outage_timeout": 1}
    async with Rollouts(Looking, OpenAIEngine(chat_server.url), journal=None, **options) as rollouts:
        groups = [await rollouts.run(each) for each in (row(), row("Poison."))]
    assert (groups[0].outcomes[0].reward, groups[1].outcomes[0].failure.kind) == (1, "model_error")


async def test_a_request_that_alone_is_rate_limited_fails_alone(chat_server):
    chat_server.reply = lambda body: (429, {}) if body["messages"][0]["content"] == "Go." else completion("Hello.")
    failure = (await run_one(Looking, OpenAIEngine(chat_server.url), outage_timeout=0.5, max_attempts=1)).failure
    assert "This request alone" in failure.message


async def test_a_proxy_with_nothing_behind_it_yet_is_waited_for(chat_server):
    chat_server.reply = lambda body: completion("Done.") if chat_server.requests[7:] else (502, b"Bad Gateway")
    assert (await run_one(Looking, OpenAIEngine(chat_server.url), max_attempts=1)).reward == 1


@pytest.fixture
def hung(chat_server):
    """A second server, which is silent until its `is_over` is set."""

    def hang(body):
        server.is_over.wait()
        return two_turns(body)

    with type(chat_server)() as server:
        chat_server.reply, server.reply, server.is_over = two_turns, hang, threading.Event()
        yield server
        server.is_over.set()


def on_both(first, second, **options):
    engine = OpenAIEngine([first.url, second.url])
    return Rollouts(Looking, engine, journal=None, step_timeout=LIMIT, max_attempts=1, **options)


async def test_rollouts_leave_a_replica_that_hangs_and_it_gets_one_call_at_a_time(chat_server, hung, clock):
    async def submit_until_held(count):
        hung.requests.clear()
        await rollouts.submit(row(), size=6)
        await until(lambda: rollouts.progress.running == len(hung.requests) == count)

    async with on_both(chat_server, hung) as rollouts:
        await submit_until_held(3)
        clock.skip()
        await until(lambda: len(hung.requests) == 6)  # The probes.
        clock.skip(31)
        assert await rewards_of(rollouts, 1) == [1] * 6
        clock.skip(6)
        await submit_until_held(1)
        hung.is_over.set()
        assert await rewards_of(rollouts, 1) == [1] * 6
        hung.is_over.clear()
        await submit_until_held(3)
        hung.is_over.set()


async def test_a_replica_that_hangs_beside_one_that_is_down_is_an_outage(chat_server, hung, clock):
    def hang_and_let_time_pass(body):
        clock.skip()
        return hang(body)

    hang, hung.reply = hung.reply, hang_and_let_time_pass
    with pytest.raises(OutageError):
        async with on_both(hung, chat_server, outage_timeout=1) as rollouts:
            chat_server.stop()
            await rollouts.run(row())
    chat_server.start()


async def test_a_request_that_alone_hangs_is_not_passed_from_replica_to_replica(chat_server, hung, clock):
    hang = hung.reply
    hung.reply = lambda body: completion("Hello.") if body["messages"][0]["content"] == "Hi." else hang(body)
    async with on_both(hung, chat_server) as rollouts:
        await rollouts.submit(row())
        await until(lambda: hung.requests)
        clock.skip()
        assert (await rollouts.take())[0].outcomes[0].failure.kind == "model_timeout"
    assert sum("tools" in body for body in hung.requests + chat_server.requests) == 1


async def test_a_server_that_hangs_for_everyone_costs_no_attempt(chat_server, clock):
    is_over = threading.Event()

    def reply(body):
        if len(chat_server.requests) in (2, 3):  # The second turn, and then the probe.
            clock.skip()
            is_over.wait()
        return two_turns(body)

    chat_server.reply = reply
    outcome = await run_one(Looking, OpenAIEngine(chat_server.url), step_timeout=LIMIT, max_attempts=1)
    is_over.set()
    assert outcome.reward == 1


@pytest.mark.parametrize(("hangs_for_everyone", "failure"), [(True, None), (False, "group_timeout")])
async def test_a_groups_deadline_does_not_count_a_server_that_hangs(chat_server, hangs_for_everyone, failure, clock):
    is_over = threading.Event()

    def reply(body):
        if len(chat_server.requests) == 4:  # The patient probe, after the quick one.
            is_over.set()
        if len(chat_server.requests) in ((2, 3) if hangs_for_everyone else (2,)):
            clock.skip(LIMIT + 1 if len(chat_server.requests) == 2 else 6)
            is_over.wait()
        return two_turns(body)

    chat_server.reply = reply
    async with Rollouts(Looking, OpenAIEngine(chat_server.url), journal=None) as rollouts:
        await rollouts.submit(row(), timeout=LIMIT)
        [outcome] = (await rollouts.take())[0].outcomes
    is_over.set()
    assert (outcome.failure and outcome.failure.kind) == failure


async def test_a_server_that_comes_back_with_another_model_stops_the_run(chat_server):
    def reply(body):
        chat_server.model_root = "/models/other"
        return 503, {}

    chat_server.reply, chat_server.model_root = reply, "/models/base"
    with pytest.raises(SetupError, match="came back with /models/other in place of /models/base"):
        await run_one(Looking, OpenAIEngine(chat_server.url))


async def test_a_resources_server_that_is_away_is_waited_for():
    class Verifier(JsonServer):
        def handle(self, path, body, headers):
            return 200, {"reward": 1}

    with Verifier() as server:
        environment, engine = ResourcesServer(server.root), ScriptedEngine(in_turn("4"))
        async with Rollouts(environment, engine, journal=None, max_attempts=1) as rollouts:
            server.stop()
            await rollouts.submit(row())
            await until(lambda: server.root in (rollouts.progress.waiting_for or ""))
            server.start()
            assert await rewards_of(rollouts, 1) == [1]


@pytest.mark.parametrize("windows", [(150, 4096), (4096, 150)])
async def test_the_smallest_window_holds_on_every_replica(windows):
    class Listing(JsonServer):
        def handle(self, path, body, headers):
            return 200, {"data": [{"id": "tiny", "max_model_len": self.window}]}

    with Listing() as first, Listing() as second:
        first.window, second.window = windows
        engine = VLLMEngine([f"{each.root}/v1" for each in (first, second)])
        await engine.open_for_chat()
        await engine.aclose()
    assert engine.fleet.card["max_model_len"] == 150
