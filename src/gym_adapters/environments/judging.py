"""Calls to judge models from one session step."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from attrs import define

from gym_adapters.engines.base import Engine
from gym_adapters.engines.outages import Outages
from gym_adapters.tracebacks import describe
from gym_adapters.waits import Waits
from gym_core import Conversation, EngineError, FailureKind, ModelRequest, Response, SetupError
from gym_core.conversation import Addition
from gym_core.errors import did_you_mean
from gym_core.identity import derive_seed
from gym_core.model_call import check_verdict
from gym_core.rollout.outcome import StepFailed
from gym_core.rollout.task import changed_settings


def patient_judges(judges: Mapping[str, Engine], waits: Waits) -> dict[str, Outages]:
    return {name: Outages(f"the judge {name}", engine, waits) for name, engine in judges.items()}


@define
class Judging:
    judges: Mapping[str, Outages]
    rollout_id: str
    seed: Callable[[], int]
    on_waiting: Callable[[Outages | None], None] = lambda judge: None
    pins_model: bool = True
    _failure: StepFailed | SetupError | None = None

    @contextmanager
    def watched(self) -> Iterator[None]:
        """Fails if a judge did, even if the author caught that: a judge that is down must not become a 0."""
        try:
            yield
        finally:
            if self._failure:
                raise self._failure

    async def ask(self, name: str, prompt: Addition, **params: Any) -> str:
        conversation, settings = Conversation(prompt), changed_settings({}, params)
        request = ModelRequest(conversation, settings, derive_seed(self.seed(), conversation.digest), self.rollout_id)
        try:
            if name not in self.judges:
                raise SetupError(
                    f"The environment asks for a judge named {name!r}, and none was given "
                    f"(judges= or --judge).{did_you_mean(name, self.judges)}"
                )
            self.on_waiting(judge := self.judges[name])
            reply = await judge.call(lambda: judge.engine.generate(request), pins_model=self.pins_model)
            self.on_waiting(None)
            check_verdict(response := Response.of(reply, "judge"))
            if not response.output_text.strip():
                raise EngineError("It gave no verdict: its reply is only a tool call.")
        except SetupError as error:
            self._failure = error
        except Exception as error:
            self._failure = StepFailed(FailureKind.JUDGE_FAILED, f"The judge {name} failed: {describe(error)}")
        else:
            return response.output_text
        raise self._failure
