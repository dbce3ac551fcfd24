"""The one way to take a session's steps: for runners, the resources server, replays and probes.

The driver stays with whoever takes the steps, even where the session is in another process. So that is where judges
are called, and where a signal is looked for.
"""

import asyncio
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

from gym_adapters import signals
from gym_adapters.by_reference import ByReference
from gym_adapters.engines.base import Engine, checked_engine
from gym_adapters.engines.outages import Outages
from gym_adapters.environments.session import Session
from gym_adapters.environments.spawned import wait_for_signal
from gym_adapters.stages import next_stage
from gym_adapters.timeouts import Clock
from gym_adapters.tracebacks import describe
from gym_adapters.waits import Waits
from gym_core import Conversation, EngineError, FailureKind, ModelRequest, Response, SetupError
from gym_core.conversation import Addition
from gym_core.errors import did_you_mean
from gym_core.identity import derive_seed
from gym_core.model_call import check_verdict
from gym_core.rollout.actions import Action, StepContext, StepResult, Verify
from gym_core.rollout.excuses import Disturbed
from gym_core.rollout.outcome import StepFailed
from gym_core.rollout.task import changed_settings
from gym_core.wire_ids import own_id


class _Question(NamedTuple):
    judge: str
    prompt_digest: str


def patient_judges(judges: Mapping[str, Engine], waits: Waits) -> dict[str, Outages]:
    return {name: Outages(f"the judge {name}", checked_engine(engine), waits) for name, engine in judges.items()}


class SessionDriver(ByReference):
    def __init__(self, session: Session, judges: Mapping[str, Outages], *, pins_judges: bool = True) -> None:
        """With `pins_judges`, a judge that comes back from an outage as another model stops the run."""
        self.session = session
        self.signals_at_start = signals.begin_counting()
        self.awaited_judge: Outages | None = None
        self._judges, self._pins_judges = judges, pins_judges
        self._judge_failure: StepFailed | SetupError | None = None
        self._awaited: list[_Question] = []
        self._abandoned: set[_Question] = set()
        self._clock: Clock | None = None

    async def step(self, action: Action, context: StepContext, clock: Clock) -> StepResult:
        await next_stage()
        self._clock = clock
        try:
            result = await self.session.step(action, context, self)
            # Only after a verify can nobody await a call that is still under way.
            self._note_unanswered(action, self._awaited if isinstance(action, Verify) else ())
            return result
        except Disturbed:
            self._judge_failure = None  # The same signal may have stopped the judge.
            raise
        except StepFailed as failure:  # Its error may be that timeout, which is no fault of the environment's.
            self._note_unanswered(action, (), str(failure))
            raise
        finally:
            self._clock = None
            # Even if the author caught it: a judge that is down must not become a 0.
            if self._judge_failure:
                raise self._judge_failure

    async def wait_for_signal(self, seconds: float) -> None:
        """For a session whose child processes a signal to this run could reach. It calls this last in each step."""
        if seconds:
            self.allow(seconds)
        await wait_for_signal(seconds, self.signals_at_start)

    def allow(self, seconds: float) -> None:
        """Give the running step this much time on top of its timeout."""
        if self._clock:
            self._clock.allow(seconds)

    async def ask_judge(self, name: str, prompt: Addition, params: dict[str, Any], context: StepContext) -> str:
        try:
            conversation = Conversation(prompt)
            seed = derive_seed(context.judge_seed(), conversation.digest)
            request = ModelRequest(conversation, changed_settings({}, params), seed, own_id(context.seeds.rollout_id))
            with self._asking(_Question(name, conversation.digest)):
                return await self._verdict_of(name, request)
        except SetupError as error:
            self._judge_failure = error
        except Exception as error:
            self._judge_failure = StepFailed(FailureKind.JUDGE_FAILED, f"The judge {name} failed: {describe(error)}")
        raise self._judge_failure

    def refuse_judging(self, error: SetupError) -> None:
        """For a call that could not even be made."""
        self._judge_failure = error

    @contextmanager
    def _asking(self, question: _Question) -> Iterator[None]:
        is_retry = question in self._abandoned  # One that was sent beside the other is a further vote.
        self._awaited.append(question)
        try:
            yield
        except asyncio.CancelledError:
            self._abandoned.add(question)
            raise
        finally:
            self._awaited.remove(question)
        if is_retry:
            self._abandoned.discard(question)

    def _note_unanswered(self, action: Action, pending: Iterable[_Question], raised: str = "") -> None:
        """An author's own timeout may have ended the wait."""
        if (unanswered := self._abandoned.union(pending)) and not self._judge_failure:
            cause = f"{action.label} stopped waiting for the judge {min(unanswered).judge}, which may be down."
            remedy = "Await each verdict that you ask for, and leave the limit to the step timeout."
            self._judge_failure = StepFailed(FailureKind.JUDGE_FAILED, f"{cause} {remedy} {raised}".rstrip())

    async def _verdict_of(self, name: str, request: ModelRequest) -> str:
        if name not in self._judges:
            raise SetupError(
                f"The environment asks for a judge named {name!r}, and none was given "
                f"(judges= or --judge).{did_you_mean(name, self._judges)}"
            )
        judge = self.awaited_judge = self._judges[name]
        reply = await judge.call(lambda: judge.engine.generate(request), pins_model=self._pins_judges)
        self.awaited_judge = None
        response = Response.of(reply, "judge")
        check_verdict(response)
        if not response.output_text.strip():
            raise EngineError("It gave no verdict: its reply is only a tool call.")
        return response.output_text
