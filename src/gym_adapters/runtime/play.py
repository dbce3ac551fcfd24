"""The usual program: seed a session, let the agent play, and verify."""

from gym_adapters.environments.session import Environment
from gym_adapters.runtime.episode import Episode, ModelTurns
from gym_adapters.runtime.steps import Steps
from gym_adapters.threads import call
from gym_adapters.timeouts import Clock
from gym_adapters.tracebacks import USER_ERRORS, describe
from gym_core import Failure, FailureKind, Response
from gym_core.rollout.actions import Seed, Verify
from gym_core.rollout.excuses import Disturbed, Excused
from gym_core.rollout.outcome import StepFailed
from gym_core.rollout.step import Step, StepKind
from gym_core.rollout.transcript import NEVER_FITTED, Transcript


async def play(environment: Environment, steps: Steps) -> None:
    await steps.open(environment.session(steps.task, steps.seeds, steps.job.caller), environment)
    turns = ModelTurns(steps, environment, await steps.act(Seed()))
    response = await run_agent(steps, turns)
    await verify(steps, turns.transcript, response)


async def run_agent(steps: Steps, turns: ModelTurns) -> Response:
    """Returns the response to score."""
    name = f"{steps.settings.agent.__name__}.run"
    try:
        with steps.agent_turn() as idle, turns.until_max_steps:
            ending = await call(steps.settings.agent().run, Episode(steps, turns))
            if ending is None:
                raise TypeError("it returned None; return the conversation or the final answer")
            response = turns.transcript.response(ending)
    except StepFailed as failed:  # From our own code, such as a harness's sandbox.
        failure = Failure(failed.kind, str(failed), step=name, terminal=failed.terminal)
        await steps.fail(Excused(failure) if isinstance(failed, Disturbed) else failure)
    except USER_ERRORS as error:
        await steps.fail(Failure(FailureKind.AGENT_ERROR, f"{name} raised {describe(error)}", step=name))
    if idle.cancelled_caught:
        message = f"{name} took no step for {steps.settings.step_timeout:g} s."
        await steps.fail(Failure(FailureKind.AGENT_TIMEOUT, message, step=name))
    if turns.until_max_steps.cancelled_caught:
        assert turns.over_limit is not None
        response = turns.transcript.response(turns.over_limit, "max_steps")
    if turns.transcript.never_fitted:
        await steps.fail(Failure(FailureKind.PROMPT_TOO_LONG, NEVER_FITTED))
    await turns.settle()
    return response


async def verify(steps: Steps, transcript: Transcript, response: Response) -> None:
    async def perform(step: Step, clock: Clock) -> None:
        steps.journal.check_follows_its_prefix(steps.attempt)
        verdict = await steps.drive(Verify(response), step, clock)
        steps.finish(transcript.result(response, verdict.reply))

    assert steps.session
    await steps.take_unsaved(StepKind.VERIFY, Verify.label, steps.session.verify_step_type, perform)
