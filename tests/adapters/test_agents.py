"""Custom agents under recovery. An engine error part-way stands in for a kill: the same rule handles both."""

import asyncio
import itertools

import anyio
import httpx
import pytest
from pydantic import BaseModel

from gym_adapters import Agent, Engine, Resources, tool
from gym_adapters.asgi import agent_app
from gym_adapters.engines import ScriptedEngine
from gym_adapters.runtime.agent import StockAgent
from gym_core import EngineError, ModelReply, StaleAttemptError
from gym_core.rollout.step import Step
from support.clock import LIMIT
from support.harness import in_turn, row, run_one

pytestmark = pytest.mark.anyio


class State(BaseModel):
    notes: list[str] = []


class Notes(Resources):
    checkpoint_mode = "exported"
    state: State

    @tool
    async def note(self, text: str):
        await anyio.lowlevel.checkpoint()
        self.state.notes.append(text)
        return len(self.state.notes)

    def verify(self, response):
        return {"reward": 1, "notes": self.state.notes}


class Echo:
    """Answers with the prompt and its seed, and fails the first time that it is asked to."""

    def __init__(self):
        self.asked = []

    async def __call__(self, request):
        prompt = request.messages[-1]["content"]
        self.asked.append(prompt)
        if prompt == "fail once" and self.asked.count(prompt) == 1:
            raise EngineError("down")
        return f"{prompt} {request.seed}"


def agent(run, base=Agent):
    return type("Custom", (base,), {"checkpoint_mode": "exported", "run": run})


async def test_identical_requests_get_their_own_replies_in_every_attempt():
    seen = []

    async def run(self, episode):
        replies = await asyncio.gather(*(episode.model("same") for _ in range(3)))
        seen.append([reply.output_text for reply in replies])
        return (await episode.model("fail once")).output_text

    echo = Echo()
    await run_one(Notes, echo, agent=agent(run))
    assert seen[0] == seen[1]
    assert len(set(seen[0])) == echo.asked.count("same") == 3


@pytest.mark.parametrize("order", list(itertools.permutations("abc")))
async def test_saved_replies_are_released_in_the_order_in_which_they_first_came(order):
    seen, turn = [], {name: anyio.Event() for name in "abc"}
    turn[order[0]].set()
    echo = Echo()

    async def script(request):
        if event := turn.get(request.messages[-1]["content"]):
            await event.wait()
        return await echo(request)

    async def run(self, episode):
        finished = []

        async def branch(name, depth):
            if depth:  # Branches take different numbers of turns of the event loop to ask and to hear back.
                return await asyncio.gather(branch(name, depth - 1))
            await episode.model(name)
            finished.append(name)
            if len(finished) < 3:
                turn[order[len(finished)]].set()
            return None

        await asyncio.gather(branch("a", 0), branch("b", 3), branch("c", 1))
        seen.append(tuple(finished))
        return (await episode.model("fail once")).output_text

    await run_one(Notes, script, agent=agent(run))
    assert seen == [order, order]


@pytest.mark.parametrize("second_plan", [["x", "z"], ["x"]])
async def test_diverged_loop_is_never_scored_on_the_installed_state(second_plan):
    plans = itertools.chain([["x", "y"]], itertools.repeat(second_plan))

    async def run(self, episode):
        await episode.model("kept")
        plan = next(plans)
        for text in plan:
            await episode.call_tool("note", {"text": text})
        return (await episode.model("fail once")).output_text if plan != second_plan else "done"

    echo = Echo()
    outcome = await run_one(Notes, echo, agent=agent(run), max_attempts=2, catch_up_timeout=0.5)
    assert outcome.result["notes"] == second_plan
    assert echo.asked.count("kept") == 1
    assert outcome.response["usage"]["output_tokens"] == 2  # Only the call that the finishing attempt used.


async def test_loop_that_asks_for_its_saved_steps_in_another_order_has_diverged():
    plans = itertools.chain([["x", "y"]], itertools.repeat(["y", "x"]))

    async def run(self, episode):
        for text in next(plans):
            await episode.call_tool("note", {"text": text})
        return (await episode.model("fail once")).output_text

    assert (await run_one(Notes, Echo(), agent=agent(run), catch_up_timeout=0.5)).result["notes"] == ["y", "x"]


async def test_own_steps_run_once():
    draws, seen = itertools.count(), []

    async def run(self, episode):
        seen.append([await episode.step("draw", lambda base: (base, next(draws)), 10) for _ in range(2)])
        return (await episode.model("fail once")).output_text

    await run_one(Notes, Echo(), agent=agent(run))
    assert seen == [[[10, 0], [10, 1]]] * 2


async def test_agent_cannot_swallow_an_engine_failure_and_be_scored():
    async def down(request):
        raise EngineError("down")

    async def run(self, episode):
        try:
            await episode.model("hello")
        except BaseException:
            return "made up"

    assert (await run_one(Notes, down, agent=agent(run))).failure.kind == "model_error"


@pytest.mark.parametrize("base", [Agent, StockAgent])
async def test_tool_call_that_the_agent_gives_up_on_still_ends_before_the_next(base):
    async def run(self, episode):
        first = asyncio.ensure_future(episode.call_tool("note", {"text": "first"}))
        await anyio.lowlevel.checkpoint()
        first.cancel()
        return await episode.call_tool("note", {"text": "second"})

    outcome = await run_one(Notes, Echo(), agent=agent(run, base))
    assert (outcome.result["notes"], outcome.response.output_text) == (["first", "second"], "2")


async def test_replaced_attempt_can_change_nothing():
    episodes = []

    async def run(self, episode):
        episodes.append(episode)
        await episode.model("fail once")
        with pytest.raises(StaleAttemptError):
            await episodes[0].call_tool("note", {"text": "late"})
        return "done"

    assert (await run_one(Notes, Echo(), agent=agent(run))).result["notes"] == []


async def raises(self, episode):
    raise KeyError("oops")


async def forgets_to_return(self, episode):
    await episode.model(episode.input)


async def is_cancelled_by_mistake(self, episode):
    raise asyncio.CancelledError


@pytest.mark.parametrize(
    ("run", "kind", "said"),
    [
        (raises, "agent_error", "KeyError: 'oops' (test_agents.py"),
        ("hangs", "agent_timeout", "took no step"),
        (forgets_to_return, "agent_error", "returned None"),
        (is_cancelled_by_mistake, "agent_error", "CancelledError"),
    ],
)
async def test_faulty_agent_gives_a_typed_failure(run, kind, said, clock):
    async def timed(self, episode):
        return await (clock.hang() if run == "hangs" else run(self, episode))

    failure = (await run_one(Notes, in_turn("."), agent=agent(timed), step_timeout=LIMIT)).failure
    assert (failure.kind, failure.terminal) == (kind, True)
    assert said in failure.message


async def test_what_an_engine_returns_after_it_has_swallowed_its_timeout_is_not_scored(clock):
    class Swallowing(Engine):
        async def generate(self, request):
            try:
                await clock.hang()
            except asyncio.CancelledError:
                asyncio.current_task().uncancel()
            return ModelReply.from_message("Sorry.")

    assert (await run_one(Notes, Swallowing(), step_timeout=LIMIT)).failure.kind == "model_timeout"


async def test_a_step_behind_a_shield_still_times_out(clock):
    async def shielded(self, episode):
        with anyio.CancelScope(shield=True):
            await episode.step("hang", clock.hang)

    failure = (await run_one(Notes, in_turn("."), agent=agent(shielded), step_timeout=LIMIT)).failure
    assert failure.kind == "agent_timeout" and "The step hang did not finish" in failure.message


async def test_a_callers_own_cancel_during_a_step_is_not_blamed_on_the_environment(monkeypatch):
    class Slow(Resources):
        async def seed(self):
            began.set()
            await anyio.sleep_forever()

        def verify(self, response):
            return 1

    began, blamed = anyio.Event(), []
    monkeypatch.setattr(Step, "failure", lambda *args: blamed.append(args))  # Newer anyio would hide it.
    app = agent_app(ScriptedEngine(), Slow)
    async with app.router.lifespan_context(app), httpx.AsyncClient(transport=httpx.ASGITransport(app)) as client:
        asking = asyncio.create_task(client.post("http://127.0.0.1/run", json=row()))
        await began.wait()
        asking.cancel()
        await asyncio.wait([asking])
    assert asking.cancelled() and not blamed


class Odd(BaseException):
    """As pytest's `Failed` is."""


@pytest.mark.parametrize(
    "error", [Odd(), BaseExceptionGroup("g", [asyncio.CancelledError()]), GeneratorExit()], ids=repr
)
@pytest.mark.parametrize("where", ["def", "async def"])
async def test_no_kind_of_error_in_a_verifier_ends_the_run(error, where):
    def verify(self, response):
        raise error

    async def verify_in_the_loop(self, response):
        raise error

    environment = type("Raising", (Resources,), {"verify": verify if where == "def" else verify_in_the_loop})
    failure = (await run_one(environment, in_turn("Done."), max_attempts=1)).failure
    assert failure.kind == "environment_error" and type(error).__name__ in failure.message


async def test_nor_does_one_in_a_constructor_or_an_agent():
    class Unmade(Notes):
        def __init__(self):
            raise Odd

    class Raising(Agent):
        async def run(self, episode):
            raise Odd

    assert (await run_one(Unmade, in_turn("Done."), max_attempts=1)).failure.kind == "environment_error"
    assert (await run_one(Notes, in_turn("Done."), agent=Raising, max_attempts=1)).failure.kind == "agent_error"
