"""A taskset as verifiers' users write them. It knows nothing of gym-core."""

import asyncio
import itertools
from pathlib import Path

import verifiers.v1 as vf

__all__ = ["SumsEnv", "SumsTaskset"]


class SumsData(vf.TaskData):
    total: int


class SumsTask(vf.Task[SumsData]):
    @vf.reward(weight=0.75)
    async def correct(self, trace: vf.Trace) -> float:
        if Path("scorer_is_down").exists():
            raise ConnectionError("the scorer is down")
        if Path("scorer_hangs").exists():
            await asyncio.Event().wait()
        return float(trace.last_reply == str(self.data.total))

    @vf.reward(weight=0.25)
    async def brief(self, trace: vf.Trace) -> float:
        return float(len(trace.last_reply) < 5)


class SumsTaskset(vf.Taskset[SumsTask, vf.TasksetConfig]):
    INFINITE = True

    def load(self):
        for number in itertools.count(1):
            yield SumsTask(SumsData(prompt=f"Remember {number}.", total=number + 10), self.config.task)


class SumsEnvConfig(vf.EnvConfig):
    agent: vf.AgentConfig = vf.AgentConfig()


class SumsEnv(vf.Env[SumsEnvConfig]):
    async def run(self, task, agents):
        async with agents.agent.interaction(task) as interaction:
            if not (await interaction.turn()).terminated:
                await interaction.turn("Add 10.")
