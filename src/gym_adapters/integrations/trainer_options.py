"""What a trainer's config says about the rollouts: the environment by its name, and a few of `Rollouts`' arguments."""

from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any, ClassVar, Self

from attrs import evolve, field, fields_dict, frozen

from gym_adapters.engines.choose import judges_from
from gym_adapters.environments.remote import ResourcesServer
from gym_adapters.environments.resources import Resources
from gym_adapters.foreign.loading import is_foreign, load_environment
from gym_adapters.http import Unreachable
from gym_adapters.limits import check_positive
from gym_adapters.runtime.agent import Agent, StockAgent
from gym_adapters.user_code import is_code, load, source_digest
from gym_adapters.waits import Waits
from gym_adapters.workspace.roots import Workspace
from gym_adapters.workspace.workloads import Workload
from gym_core import InputError, SetupError
from gym_core.backoff import OUTAGE_TIMEOUT
from gym_core.errors import did_you_mean
from gym_core.strict_json import JsonObject


@frozen(kw_only=True)
class TrainerOptions:
    """docs/verl.md describes them. They are plain data, since each group opens its own servers and judges."""

    environment: str
    agent: str | None = None
    judges: Mapping[str, Mapping[str, str]] = field(factory=dict)
    sampling: Mapping[str, Any] = field(factory=dict)
    journal: str | Path | bool = True
    max_steps: int | None = None
    seed: int = 0
    timeout: float | None = None
    step_timeout: float = 1800.0  # A reply comes whole, so a long one shows no progress meanwhile.
    outage_timeout: float = OUTAGE_TIMEOUT
    max_attempts: int = 3

    @classmethod
    def checked(cls, given: Mapping[str, Any]) -> Self:
        known = fields_dict(cls)
        for name in given:
            if name not in known:
                raise InputError(f"{name}: unknown option.{did_you_mean(name, known)} There are: {', '.join(known)}.")
        if not isinstance(given.get("environment"), str):
            raise InputError("Give environment as a string: a name from `gym list`, FILE.py:Class or a server's URL.")
        for name in ("judges", "sampling"):
            if not isinstance(given.get(name, {}), Mapping):
                raise InputError(f"{name} must map names to their settings, and is {given[name]!r:.60}.")
        for name, judge in given.get("judges", {}).items():
            if not isinstance(judge, Mapping) or judge.keys() - {"model"} != {"url"}:
                raise InputError(f"judges.{name}: give its url, and its model if the server has several.")
        options = cls(**given)
        if not isinstance(options.agent, str | None):
            raise InputError(f"Give agent as a string, FILE.py:Class. It is {options.agent!r:.60}.")
        if not isinstance(options.journal, str | Path | bool | None) or options.journal in ("false", "False"):
            raise InputError(f"Give journal as a folder, or as false without quotes. It is {options.journal!r:.60}.")
        limits = {name: given[name] for name in ("max_steps", "timeout") if given.get(name) is not None}
        check_positive(step_timeout=options.step_timeout, outage_timeout=options.outage_timeout)
        check_positive(max_attempts=options.max_attempts, **limits)
        return options

    def journal_folder(self, checkpoints: Path) -> Path | None:
        if isinstance(self.journal, str | Path):
            return Path(self.journal)
        return checkpoints / "rollouts" if self.journal else None

    def for_rollouts(self, most_turns: int | None) -> dict[str, Any]:
        """The arguments of one group's `Rollouts`. The lowest limit on turns holds, whoever has set it."""
        code = _code_of(self.environment, self.agent, tuple(self.judges))
        limits = [limit for limit in (most_turns, self.max_steps or code.max_steps) if limit]
        return {
            "environment": code.resources or RevisitedServer(self.environment, self.outage_timeout),
            "agent": code.agent,
            "bind": code.sources,
            "judges": judges_from({name: (each.get("model"), each["url"]) for name, each in self.judges.items()}),
            "max_steps": min(limits, default=None),
            "seed": self.seed,
            "step_timeout": self.step_timeout,
            "outage_timeout": self.outage_timeout,
            "max_attempts": self.max_attempts,
        }


class RevisitedServer(ResourcesServer):
    """A server that each group opens anew. Only at the process's first contact does silence suggest a wrong URL."""

    _reached: ClassVar[set[str]] = set()

    def __init__(self, url: str, outage_timeout: float) -> None:
        super().__init__(url)
        self._outage_timeout = outage_timeout

    @classmethod
    def like(cls, given: ResourcesServer, outage_timeout: float) -> Self:
        """`given` cannot serve several `Rollouts` at once: the first to end would close the others' connections."""
        own = cls(str(given.server.url), outage_timeout)
        own.state_key, own.show_tool_errors = given.state_key, given.show_tool_errors
        return own

    async def open(self, *, watched: bool = True) -> Mapping[str, Any]:
        tries = 0
        while True:
            try:
                settings = await super().open(watched=watched)
            except SetupError as error:
                cause = error.__context__
                if not (self.server.address in self._reached and isinstance(cause, Unreachable)):
                    raise
                tries += 1
                self.wait_out_outages(Waits(timeout=self._outage_timeout))
                await self.server.outlast_outage(tries, cause)
            else:
                self.server.note_reached()
                self._reached.add(self.server.address)
                return settings


@frozen
class _Code:
    resources: type[Resources] | None = None
    """None for a server."""
    agent: type[Agent] = StockAgent
    max_steps: int | None = None
    sources: JsonObject = field(factory=dict)


@cache
def _code_of(environment: str, agent: str | None, judges: tuple[str, ...]) -> _Code:
    if environment.startswith(("http://", "https://")):
        code = _Code()
    elif is_foreign(environment):
        code = _Code(load_environment(environment))
    elif is_code(environment):
        code = _Code(load(environment), sources={"environment source": _source_of(environment)})
    else:
        code = _code_of_workload(Workload.named(Workspace(), environment, None, judges))
    if agent is None:
        return code
    return evolve(code, agent=load(agent), sources=code.sources | {"agent source": _source_of(agent)})


def _code_of_workload(workload: Workload) -> _Code:
    agent_file = workload.agent_file
    if not all(workload.loads_here(file) for file in (workload.resources_file, agent_file) if file):
        raise SetupError(
            f"{workload.name} cannot run in the trainer's process. Start its resources server with `gym env start`, "
            "and give that server's URL as the environment."
        )
    sources = workload.sources() | ({"agent source": workload.digest_of(agent_file)} if agent_file else {})
    return _Code(workload.resources(), workload.agent(), workload.composition.max_steps(), sources)


def _source_of(spec: str) -> str:
    return source_digest(Path(spec.rpartition(":")[0]))
