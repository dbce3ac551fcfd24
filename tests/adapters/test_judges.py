"""A step that lacks its judge's verdict gives no score, whatever its author's code makes of that."""

import asyncio

import anyio
import pytest

from gym_adapters import ProcessExecutor, Resources, ResourcesServer, tool
from gym_adapters.asgi import resources_app
from gym_adapters.engines import OpenAIEngine, ScriptedEngine
from gym_core import SetupError
from support.chat_server import completion
from support.harness import in_turn, run_one
from support.in_process import listening
from support.world import tool_call

pytestmark = pytest.mark.anyio


async def judging(request):
    if request.messages[0]["content"] == "slow":
        await anyio.sleep_forever()
    return "1"


async def never(request):
    await anyio.sleep_forever()


async def outcome_of(environment, *replies, judge=None, **options):
    judges = {"grader": judge or ScriptedEngine(judging), "stuck": ScriptedEngine(never)}
    return await run_one(environment, in_turn(*replies, "Done."), judges=judges, max_attempts=1, **options)


class Forgiving(Resources):
    async def grade(self, prompt, name="grader", seconds=None, **params):
        try:
            return float(await asyncio.wait_for(self.judge(name, prompt, **params), seconds))
        except Exception:
            return 0.0


class Impatient(Forgiving):
    async def verify(self, response):
        return sum(await asyncio.gather(self.grade("quick"), self.grade("slow", seconds=0.01)))


class ImpatientInATool(Forgiving):
    @tool
    async def ask(self) -> float:
        return await self.grade("slow", seconds=0.01)

    def verify(self, response):
        return 1


class LeavesItRunning(Forgiving):
    async def verify(self, response):
        self.asking = asyncio.create_task(self.grade("slow"))
        await asyncio.wait([self.asking], timeout=0.01)
        return 0

    async def close(self):
        self.asking.cancel()


class LetsItRaise(Resources):
    async def verify(self, response):
        return await asyncio.wait_for(self.judge("grader", "slow"), 0.01)


class Panel(Forgiving):
    async def verify(self, response):
        return await self.grade("?", "stuck", seconds=0.01) + await self.grade("?")


@pytest.mark.parametrize("options", [{}, {"executor": ProcessExecutor()}])
@pytest.mark.parametrize("environment", [Impatient, ImpatientInATool, LeavesItRunning, LetsItRaise, Panel])
async def test_an_author_s_own_timeout_on_a_judge_fails_the_attempt(environment, options):
    failure = (await outcome_of(environment, tool_call("ask"), **options)).failure
    assert (failure.kind, failure.terminal) == ("judge_failed", False)
    assert "stopped waiting for the judge" in failure.message


@pytest.mark.parametrize(("side_by_side", "reward"), [(False, 1), (True, None)])
async def test_a_retry_makes_up_for_a_timeout_and_another_vote_does_not(side_by_side, reward):
    async def slow_at_first(request):
        asked.append(request)
        return await (never if len(asked) == 1 else judging)(request)

    class Twice(Forgiving):
        async def verify(self, response):
            calls = [self.grade("?", seconds=0.05), self.grade("?", seconds=60)]
            return max(await asyncio.gather(*calls) if side_by_side else [await each for each in calls])

    asked = []
    assert (await outcome_of(Twice, judge=ScriptedEngine(slow_at_first))).reward == reward


async def test_a_verifier_may_await_what_a_tool_has_asked():
    async def once_verifying(request):
        await is_verifying.wait()
        return "1"

    class Early(Forgiving):
        @tool
        async def ask(self) -> None:
            self.asking = asyncio.create_task(self.grade("?"))
            await anyio.wait_all_tasks_blocked()

        async def verify(self, response):
            is_verifying.set()
            return await self.asking

    is_verifying = anyio.Event()
    assert (await outcome_of(Early, tool_call("ask"), judge=ScriptedEngine(once_verifying))).reward == 1


async def test_a_call_that_could_not_be_made_fails_the_attempt():
    class Mistyped(Forgiving):
        async def verify(self, response):
            return await self.grade("quick", max_tokens=5)

    failure = (await outcome_of(Mistyped)).failure
    assert failure.kind == "judge_failed" and "max_output_tokens" in failure.message


async def test_a_verdict_that_the_server_has_ended_for_repeating_itself_is_cut_off(chat_server):
    class Judged(Forgiving):
        async def verify(self, response):
            return await self.grade("quick")

    chat_server.reply = lambda body: completion("1", "repetition")
    assert "cut off" in (await outcome_of(Judged, judge=OpenAIEngine(chat_server.url))).failure.message


@pytest.mark.parametrize("options", [{}, {"executor": ProcessExecutor()}])
async def test_judge_sync_on_the_event_loop_stops_the_run_and_names_the_remedy(options):
    class Blocking(Resources):
        async def verify(self, response):
            try:
                return float(self.judge_sync("grader", "quick"))
            except Exception:
                return 0

    with pytest.raises(SetupError, match="Use `await self"):
        await outcome_of(Blocking, **options)


async def test_a_slow_judge_behind_a_server_is_not_the_environment_s_fault():
    class Judged(Forgiving):
        async def verify(self, response):
            return await self.grade("slow")

    async with listening(resources_app(Judged, judges={"grader": ScriptedEngine(judging)}, step_timeout=1)) as url:
        outcome = await run_one(ResourcesServer(url), in_turn("."), max_attempts=1)
    assert (outcome.failure.kind, outcome.failure.terminal) == ("judge_failed", False)
