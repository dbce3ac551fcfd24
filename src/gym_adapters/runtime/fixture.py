"""What a resources server exports so that its verifier can be tested."""

import os
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack
from itertools import count
from pathlib import Path
from types import ModuleType
from typing import Any

import anyio

from gym_adapters.engines.base import Engine
from gym_adapters.runtime.judging import Judging
from gym_adapters.runtime.local import LocalEnvironment, LocalSession
from gym_adapters.runtime.resources import Resources, with_settings
from gym_adapters.runtime.session import SessionStep
from gym_adapters.tracebacks import USER_ERRORS, describe
from gym_adapters.workspace.cases import run_cases
from gym_adapters.workspace.code import only_class
from gym_core import InputError, ModelReply, Response, items
from gym_core.manifest.fixture import Case, Contract
from gym_core.rollout.seeds import Seeds
from gym_core.rollout.task import Task


class VerifierFixture:
    """Export one as `VERIFIER_FIXTURE`. `judges` stand in for the models that the verifier asks."""

    def __init__(
        self,
        resources: type[Resources],
        cases_path: str | os.PathLike[str],
        *,
        judges: Mapping[str, Engine] | None = None,
    ) -> None:
        self.resources = resources
        self.cases_path = Path(cases_path)
        self._environment = LocalEnvironment(resources)
        self._judges = dict(judges or {})

    def check(
        self, reward_range: Sequence[float] | None = None, *, higher_is_better: bool = True, seeded: bool = False
    ) -> list[dict[str, Any]]:
        """Run the cases in this process, and raise `ManifestError` if any fails.

        Without a `reward_range`, the expected rewards of the full and zero cases are its ends.
        """
        contract = Contract.of(reward_range, higher_is_better, seeded) if reward_range else None
        return run_cases(self.cases_path, contract, lambda case: self._observe(case.model_dump()))

    def _test_as_run(self, module: ModuleType, settings: Mapping[str, Any]) -> None:
        if (running := only_class(module, Resources)) is not self.resources:
            raise InputError(f"it tests {self.resources.__name__}, but a run uses {running.__name__}")
        self._environment = LocalEnvironment(with_settings(running, settings))

    def _observe(self, case: Mapping[str, Any]) -> float | str:
        with ThreadPoolExecutor(1) as thread:  # The caller may be in an event loop.
            try:
                return thread.submit(anyio.run, self._play, Case.model_validate(case)).result()
            except USER_ERRORS as error:
                return describe(error)

    async def _play(self, case: Case) -> float:
        response = _response_in(case.request)
        task = Task.from_row({key: value for key, value in case.request.items() if key != "response"})
        self._environment.check(task)
        if unknown := {call.name for call in case.tool_calls} - (tools := self.resources._gym_tools).keys():
            raise InputError(f"There is no tool {min(unknown)!r}. The tools are: {', '.join(tools) or 'none'}.")
        for call in case.tool_calls:  # A slip here would pass for the model's, and earn the zero that was expected.
            tools[call.name].keywords(call.arguments)
        session, numbers, played = LocalSession(self._environment, task), count(), list[items.Item]()
        judging, seeds = Judging(self._judges, case.name, lambda: 0), Seeds(0, "", "0-0")

        def step() -> SessionStep:
            return SessionStep(seeds.for_session(number := next(numbers)), f"{case.name}/{number}", judging.ask)

        async with AsyncExitStack() as stack:
            for judge in self._judges.values():
                stack.push_async_callback(judge.aclose)
                await judge.open()
            stack.push_async_callback(session.close)
            stack.enter_context(judging.watched())
            played += map(items.user_message, filter(None, [await session.seed(step())]))
            for index, call in enumerate(case.tool_calls):
                played.append(items.function_call(call.name, call.arguments) | {"call_id": f"call_{index}"})
                output = await session.call_tool(step(), call.name, call.arguments)
                played.append(items.function_call_output(f"call_{index}", output))
            for move in case.moves:
                observation, is_over = await session.respond(step(), move)
                played += (items.assistant_message(move), items.user_message(observation))
                if is_over:
                    break
            verdict = await session.verify(step(), Response(response | {"output": played + response.output}))
        return float(verdict["reward"])


def _response_in(request: Mapping[str, Any]) -> Response:
    given = request.get("response")
    if isinstance(given, str):
        return Response.of(ModelReply(output=[items.assistant_message(given)]), "fixture")
    if not (isinstance(given, dict) and isinstance(given.get("output"), list)):
        raise InputError("response: give the model's answer as text, or a response with an 'output' list.")
    return Response(given)
