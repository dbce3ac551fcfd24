"""What a resources server exports so that its verifier can be tested."""

import logging
import math
import os
from collections.abc import AsyncIterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

import anyio

from gym_adapters.engines.base import Engine
from gym_adapters.environments.local import LocalEnvironment
from gym_adapters.environments.parts import judge_parts, open_parts
from gym_adapters.environments.resources import Resources, with_settings
from gym_adapters.evaluation.acting import act
from gym_adapters.evaluation.player import play_again
from gym_adapters.runtime.agent import Agent
from gym_adapters.runtime.services import Services, Settings
from gym_adapters.tracebacks import USER_ERRORS, describe
from gym_adapters.user_code import only_class
from gym_adapters.workspace.fixtures import run_cases
from gym_core import Failure, InputError
from gym_core.manifest.fixture import Case, Contract
from gym_core.rollout.recording import Recording
from gym_core.rollout.sentinel import Act, Seen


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
        return run_cases(self.cases_path, contract, lambda case: self.observe_case(case.model_dump()))

    def test_as_run(self, module: ModuleType, settings: Mapping[str, Any]) -> None:
        if (running := only_class(module, Resources)) is not self.resources:
            raise InputError(f"it tests {self.resources.__name__}, but a run uses {running.__name__}")
        self._environment = LocalEnvironment(with_settings(running, settings))

    def observe_case(self, case: Mapping[str, Any]) -> float | str:
        with ThreadPoolExecutor(1) as thread:  # The caller may be in an event loop.
            try:
                return thread.submit(anyio.run, self._play, Case.model_validate(case)).result()
            except USER_ERRORS as error:
                return describe(error)

    def run_acts(self, recordings: Sequence[Any], acts: Sequence[Any], watch: bool) -> list[Seen]:
        """For the sentinel. The arguments have been through JSON."""

        async def run() -> list[Seen]:
            async with self._services() as services:
                known = list(map(Recording.from_json, recordings))
                return await act([Act(*each) for each in acts], known, self._environment, services, watch)

        logging.getLogger("gym_adapters").setLevel(logging.ERROR)  # The cases have shown each warning already.
        return anyio.run(run)

    async def _play(self, case: Case) -> float | str:
        if unknown := {call.name for call in case.tool_calls} - (tools := self.resources.__gym_tools__).keys():
            raise InputError(f"There is no tool {min(unknown)!r}. The tools are: {', '.join(tools) or 'none'}.")
        for call in case.tool_calls:  # A slip here would pass for the model's, and earn the expected zero.
            tools[call.name].keywords(call.arguments)
        async with self._services() as services:
            played = await play_again(services, self._environment, case.recording(), must_close=True)
        return played.message if isinstance(played, Failure) else float(played.verdict["reward"])

    @asynccontextmanager
    async def _services(self) -> AsyncIterator[Services]:
        async with AsyncExitStack() as stack:
            await open_parts(stack, judge_parts(self._judges))
            yield Services(Settings(agent=Agent, judges=self._judges, seed=0, max_attempts=1, step_timeout=math.inf))
