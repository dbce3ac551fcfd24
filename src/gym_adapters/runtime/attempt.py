"""The steps of one attempt: what each is called in the journal, and how it runs."""

import logging
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any

import anyio

from gym_adapters.engines.outages import Outages
from gym_adapters.engines.policy import policy_server_of
from gym_adapters.environments.gymnasium import GymnasiumSession
from gym_adapters.environments.judging import Judging
from gym_adapters.environments.session import Session, SessionStep
from gym_adapters.environments.spawned import Spawned, check_no_signal_since
from gym_adapters.runtime.settings import Settings
from gym_adapters.runtime.steps import Performed, Steps
from gym_adapters.threads import call
from gym_adapters.tracebacks import USER_ERRORS
from gym_core import Conversation, Failure, FailureKind, ModelRequest, Response, StepType
from gym_core.identity import digest, is_former_spelling
from gym_core.items import Item
from gym_core.rollout import extras
from gym_core.rollout.job import Job
from gym_core.rollout.seeds import Seeds
from gym_core.rollout.step import Step, StepKind
from gym_core.rollout.task import Task
from gym_core.rollout.transcript import NEVER_FITTED, Transcript
from gym_core.strict_json import JsonObject
from gym_core.wire_ids import own_id

_log = logging.getLogger(__name__)

MODEL_CALL = "The model call"

_SUSPICIOUSLY_MANY_TURNS = 1000


class AttemptRun:
    def __init__(
        self,
        settings: Settings,
        job: Job,
        task: Task,
        session: Session,
        steps: Steps,
        seeds: Seeds,
        *,
        saves_state: bool,
        signals_at_start: int,
    ) -> None:
        self.job, self.rollout_id = job, own_id(job.rollout_id)
        self.task = task
        self.environment = settings.environment
        self.params = extras.merged(task.params, settings.sampling)
        if settings.environment.tools and not self.params.get("tools"):
            self.params["tools"] = settings.environment.tools
        self.transcript = Transcript(task, self.params)
        self.loop_scope = anyio.CancelScope()
        self.over_limit: Conversation | None = None
        """The conversation of the model call that `max_steps` refused."""
        self._settings = settings
        self.session = session
        self._steps = steps
        self._seeds = seeds
        self._saves_state = saves_state
        self._params_digest = digest(self.params)
        self._model_calls = 0
        self._signals = signals_at_start
        self._sampled: list[str] = []
        """The ids of the responses that the loop was given, and that hold tokens."""

    async def seed(self) -> str | None:
        opening: str | None = await self.session_step(StepKind.SEED, "seed", self.session.seed)
        return opening

    async def call_tool(self, name: str, arguments: JsonObject) -> str:
        output: str = await self.session_step(
            StepKind.TOOL, f"The tool {name}", self.session.call_tool, name, arguments
        )
        return output

    async def respond(self, message: str) -> tuple[str, bool]:
        observation, done = await self.session_step(StepKind.RESPOND, "respond", self.session.respond, message)
        if done:
            self.transcript.note_game_over()
        return observation, done

    @property
    def takes_whole_turns(self) -> bool:
        return isinstance(self.session, GymnasiumSession)

    async def react(self, response: Response) -> tuple[list[Item], bool]:
        assert isinstance(self.session, GymnasiumSession)
        answer, done = await self.session_step(StepKind.RESPOND, "step", self.session.react, response)
        if done:
            self.transcript.note_game_over()
        return answer, done

    async def verify(self, response: Response, finish: Callable[[JsonObject], None]) -> None:
        async def perform(step: Step) -> None:
            finish(self.transcript.result(response, await self._in_session(step, self.session.verify, response)))

        if self.transcript.never_fitted:
            return self._steps.interrupt(Failure(FailureKind.PROMPT_TOO_LONG, NEVER_FITTED))
        if (policy := policy_server_of(self._settings.engine)) and self._sampled:
            # A `/run` is the whole rollout, so its calls replace those of any earlier one under the same key.
            loop = self.job.run_id if self.job.grant else "run"
            settle = partial(policy.settle, self.job.caller, loop, self._sampled)
            await self._steps.last("verify", StepType.REPLAY, lambda _: self._settings.generations.outages.call(settle))
        return await self._steps.last("verify", self.session.verify_step_type, perform)

    async def call_model(self, conversation: Conversation, params: JsonObject) -> Response:
        if self._model_calls == self._settings.max_steps:
            self.over_limit = self.over_limit or conversation
            self.loop_scope.cancel()
            await anyio.sleep_forever()
        self._model_calls += 1
        if self._model_calls == _SUSPICIOUSLY_MANY_TURNS and self._settings.max_steps is None:
            _log.warning(
                "Rollout %s is at turn %d. Set max steps if it may never end.", self.job.rollout_id, self._model_calls
            )

        turns = self._settings.turns

        async def perform(step: Step) -> Performed:
            seed, key = self._seeds.for_sampling(step), self._seeds.idempotency_key(step)
            draft = self._steps.draft(step, conversation, params)
            response, tokens = await self._settings.generations.generate(
                ModelRequest(conversation, params, seed, self.rollout_id, key, draft, self.job.caller),
                lambda: self._steps.save_cut(step, draft),
                self._steps.deadlines[step],
            )
            turns.reused_tokens += draft.inherited
            return Performed(response, call=tokens)

        def request_digest() -> str:
            if is_former_spelling():  # The digests at hand have today's.
                return digest(Conversation(list(conversation)).digest, digest(params))
            return digest(conversation.digest, self._params_digest if params is self.params else digest(params))

        stored, was_saved = await self._steps.take(StepKind.MODEL, request_digest, MODEL_CALL, perform)
        response = Response(stored)
        if was_saved:
            self._settings.generations.outages.note_has_answered()
            turns.reused_turns += 1
            turns.reused_tokens += response["usage"]["output_tokens"]
        else:
            turns.new_turns += 1
        if response.output or response["usage"]["output_tokens"]:
            self._sampled.append(response["id"])
        self.transcript.add(conversation, response)
        return response

    async def own_step(self, name: str, function: Callable[..., Any], args: Sequence[Any]) -> Any:
        async def perform(step: Step) -> Performed:
            spawned = Spawned(None)
            with spawned.step():
                result = await call(function, *args)
            await self._believe(step, spawned.doubt)
            return Performed(result)

        return (await self._steps.take(StepKind.AGENT, partial(digest, name, args), f"The step {name}", perform))[0]

    async def session_step(
        self,
        kind: StepKind,
        label: str,
        method: Callable[..., Awaitable[Any]],
        *args: Any,
        step_type: StepType | None = None,
    ) -> Any:
        async def perform(step: Step) -> Performed:
            reply = await self._in_session(step, method, *args)
            if self.session.is_restart:
                self._steps.owner.mark_restart()
            return Performed(reply, await self.session.export() if self._saves_state else None)

        return (await self._steps.take(kind, partial(digest, *args), label, perform, step_type))[0]

    async def _in_session(self, step: Step, method: Callable[..., Awaitable[Any]], *args: Any) -> Any:
        def note_waiting(judge: Outages | None) -> None:
            self._steps.awaited_judge = judge

        seeds = self._seeds
        judging = Judging(
            self._settings.patient_judges, self.rollout_id, lambda: seeds.for_sampling(step), note_waiting
        )
        graded = args if step.kind is StepKind.VERIFY else ()
        lent = SessionStep(
            partial(seeds.for_session, self._steps.session_steps),
            partial(seeds.idempotency_key, step, *graded),
            judging.ask,
        )
        try:
            with judging.watched():
                reply = await method(lent, *args)
        except USER_ERRORS:
            await self._believe(step, self.session.doubt)
            raise
        await self._believe(step, self.session.doubt)
        return reply

    async def _believe(self, step: Step, doubt: float | None) -> None:
        """Ends the attempt if a signal may have killed a child process that the step depends on."""
        if doubt:
            await self._steps.wait_untimed(step, doubt)
        if doubt is not None:
            check_no_signal_since(self._signals)
