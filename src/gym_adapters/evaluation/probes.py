"""Readiness: what only running parts can show. Each probe goes on whether or not the others pass."""

import tempfile
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any, NamedTuple

import anyio
from attrs import define, field

from gym_adapters.engines.base import GIVES_NO_IDS, Engine
from gym_adapters.environments.parts import open_parts
from gym_adapters.environments.session import Environment
from gym_adapters.evaluation.player import play_again
from gym_adapters.rows import check_rows, read_rows
from gym_adapters.runtime.agent import Agent, StockAgent, unmet_needs
from gym_adapters.runtime.services import Services, Settings
from gym_adapters.storage.files import reporting
from gym_adapters.storage.outputs import Outputs
from gym_adapters.storage.store import Store
from gym_adapters.tracebacks import USER_ERRORS, describe
from gym_core import Conversation, Failure, GymError, ModelRequest, Put, SetupError
from gym_core.capabilities import TOKEN_IDS, refuse_mismatches
from gym_core.rollout.outcome import StepFailed
from gym_core.rollout.recording import RecordedStep, Recording
from gym_core.rollout.task import Task

_TOKENS = 16  # The least that every API takes.


class Probed(NamedTuple):
    probe: str
    verdict: str
    detail: str


@define(kw_only=True)
class Probes:
    environment: Environment
    agent: type[Agent]
    engine: Engine
    judges: Mapping[str, Engine]
    rows: Path
    render: Callable[[Any], Any]
    outputs: Outputs | None
    needs_token_ids: bool
    timeout: float
    _found: list[Probed] = field(factory=list, init=False)
    _stack: AsyncExitStack = field(factory=AsyncExitStack, init=False)
    _request: ModelRequest = field(init=False)
    _model: Any = field(default=None, init=False)

    async def run(self) -> list[Probed]:
        async with self._stack:
            for name, judge in self.judges.items():
                await self._probe(f"judge {name}", self._ask, judge)
            has_model = await self._probe("model", self._ask, self.engine)
            no_model = not has_model and "the model does not answer"
            needs_ids = self.needs_token_ids or TOKEN_IDS in (*self.environment.component.needs, *self.agent.needs)
            await self._probe("token ids", self._ids, unless=no_model or (not needs_ids and "not needed"))
            no_resources = not await self._probe("resources", self._open) and "the resources do not answer"
            await self._probe("capabilities", self._needs, unless=no_model or no_resources)
            no_rows = not await self._probe("rows", self._check_rows) and "the rows are faulty"
            await self._probe("seed and close", self._seed, unless=no_resources or no_rows)
            await self._probe("output", self._write, self.outputs, unless=not self.outputs and "no --output was given")
        return self._found

    async def _probe(self, name: str, check: Callable[..., Awaitable[str]], *args: Any, unless: object = None) -> bool:
        try:
            found = ("skipped", str(unless)) if unless else ("passed", await check(*args))
        except (GymError, StepFailed) as error:
            found = "failed", str(error)
        except USER_ERRORS as error:
            found = "failed", f"It raised {describe(error)}"
        self._found.append(Probed(name, *found))
        return found[0] == "passed"

    async def _ask(self, engine: Engine) -> str:
        self._model = (await open_parts(self._stack, [("", engine)])).get("model")
        self._request = ModelRequest(Conversation("Say hello."), {"max_output_tokens": _TOKENS}, rollout_id="probe-0")
        with anyio.move_on_after(self.timeout):
            await engine.generate(self._request)
            return f"{self._model or 'it'} answers"
        raise SetupError(f"It gave no answer within {self.timeout:g} s. Check its load, or raise --timeout.")

    async def _ids(self) -> str:
        if not (ids := self._request.draft.generated) or self._request.draft.untrainable:
            raise SetupError(self._request.draft.untrainable or GIVES_NO_IDS)
        return f"its answer came with {len(ids)} ids and logprobs"

    async def _open(self) -> str:
        await open_parts(self._stack, [("", self.environment)])
        return f"{self.environment.component.name} is up"

    async def _needs(self) -> str:
        unmet = unmet_needs(self.environment.component, self.agent, self.engine, self._model)
        refuse_mismatches(unmet, is_allowed=False)
        return "every need is met"

    async def _check_rows(self) -> str:
        return f"all {check_rows(self.rows, lambda row: self.environment.check(Task.from_row(self.render(row))))} fit"

    async def _seed(self) -> str:
        row = self.render(next(read_rows(self.rows))[1])
        recording = Recording(row, [RecordedStep("seed", [], [])], {}, {})
        # The stock agent has its state saved, which shows that it can be.
        settings = Settings(agent=StockAgent, judges=self.judges, seed=0, max_attempts=1, step_timeout=self.timeout)
        played = await play_again(
            Services(settings), self.environment, recording, extent="seed", must_close=True, rollout_id="probe-0"
        )
        if isinstance(played, Failure):
            raise StepFailed(played.kind, played.message)
        return "with the first task"

    async def _write(self, outputs: Outputs) -> str:
        """With a journal of its own, in the nearest folder that is there."""
        folder = next(each for each in outputs.results.absolute().parents if each.exists())
        with reporting(outputs.results), tempfile.TemporaryDirectory(prefix=".probe-", dir=folder) as scratch:
            for path in filter(Path.exists, outputs.paths.values()):
                path.open("ab").close()
            async with Store.open(Path(scratch, "journal.sqlite")) as store:
                await store.write([Put("probe", "probe", b"")])
        return f"{folder} takes a journal"
