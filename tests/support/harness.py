"""Shortcuts for tests of the library in one process."""

from gym_adapters import Rollouts
from gym_adapters.engines import ScriptedEngine
from gym_adapters.workspace.roots import Workspace
from gym_adapters.workspace.workloads import Workload


def row(prompt="Go.", **fields):
    return {"responses_create_params": {"input": prompt}, **fields}


def in_turn(*replies):
    """A script that gives these replies, one per turn."""

    async def script(request):
        script.requests.append(request)
        return replies[sum(message["role"] == "assistant" for message in request.messages)]

    script.requests = []
    return script


async def run_one(environment, script, task=None, *, journal=None, **options):
    """The outcome of one rollout. On an existing journal it is the same rollout, continued."""
    engine = script if hasattr(script, "generate") else ScriptedEngine(script)
    async with Rollouts(environment, engine, journal=journal, **options) as rollouts:
        await rollouts.submit(task or row(), group_id="g")
        [group] = await rollouts.take()
        return group.outcomes[0]


def tool_outputs(outcome):
    return [item["output"] for item in outcome.response.output if item["type"] == "function_call_output"]


def bundled(name):
    """A bundled workload's class and its rows' path."""
    workload = Workload.named(Workspace(), name, None)
    return workload.resources(), workload.workspace.find(workload.dataset().jsonl_fpath)
