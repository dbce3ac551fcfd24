"""What forks save in tokens, and what one costs in a large sandbox beside a small one.

It exits with 1 if forking at mid-episode does not generate 1.5 times fewer tokens for the same number of leaves, or if
a fork's time, its bytes in the journal, or the first or a further member's time to its first model call double with a
hundred times the files.
"""

import sqlite3
import statistics
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

import anyio
from pydantic import BaseModel

from gym_adapters import Resources, Rollouts, Sandbox
from gym_adapters.engines import ScriptedEngine
from gym_core import items

TURNS, LEAVES, TASKS = 16, 8, 16
FEW, MANY, FORKS, PARENTS = 100, 10_000, 20, 5
LEAST_SAVING, MOST_GROWTH = 1.5, 2.0
COSTS = (
    "Bytes that a member adds by its model call",
    "The call to fork, in ms",
    "From there to the first member's model call, in ms",
    "The same for further members, in ms",
    "The first member's first command, in ms",
    "The same for further members, in ms",
)
ROW = {"responses_create_params": {"input": "Go."}}


class Count(BaseModel):
    turn: int = 0


class Talk(Resources):
    checkpoint_mode = "exported"
    state: Count

    async def respond(self, message):
        self.state.turn += 1
        return "Go on.", self.state.turn == TURNS

    async def verify(self, response):
        return 1.0


async def tokens_generated(*, forks):
    """As the engine counts them. With forks, the parent is one of the leaves."""
    generated = []

    async def script(request):
        reply = "word " * (20 + request.seed % 60)
        generated.append(len(reply))  # A byte is a token.
        return reply

    async with Rollouts(Talk, ScriptedEngine(script), journal=None, keep_steps=forks) as rollouts:
        for _ in range(TASKS):
            group = await rollouts.run(ROW, size=1 if forks else LEAVES)
            if forks:
                await rollouts.fork(group.outcomes[0].rollout_id, turn=TURNS // 2, size=LEAVES - 1)
        await rollouts.wait_until_idle()
        assert rollouts.progress.finished == TASKS * LEAVES
    return sum(generated)


class Repository(Sandbox):
    async def seed(self):
        script = f"import os; [open(str(n), 'wb').write(os.urandom(2048)) for n in range({self.task['files']})]"
        assert not (await self.run(f'python -c "{script}"')).code

    async def verify(self, response):
        return int((await self.run("ls | wc -l")).output)


def turn_of(request):
    return sum(message["role"] == "assistant" for message in request.messages)


async def append_to_a_file(request):
    turn = turn_of(request)
    return [items.function_call("bash", {"command": f"echo {request.seed} >> 0"})] if turn < 4 else "Done."


async def cost_of_a_fork(files, folder):
    """By the names in `COSTS`. The first member lays out for all what the parent has not left."""

    async def journal_bytes(name):
        await rollouts.checkpoint(folder / name)
        with closing(sqlite3.connect(folder / name / "journal.sqlite")) as copy:
            return copy.execute("SELECT sum(length(owner) + length(slot) + length(body)) FROM records").fetchone()[0]

    async def script(request):
        if request.rollout_id != "0-0" and turn_of(request) == 2:
            await asked.send(None)
            await may_act.acquire()
        elif request.rollout_id != "0-0" and turn_of(request) == 3:
            await asked.send(None)
            await released.wait()
        return await append_to_a_file(request)

    async def seconds_to_start_a_member():
        began = time.perf_counter()
        await rollouts.fork("0-0", turn=2)
        await heard.receive()
        return time.perf_counter() - began

    async def seconds_of_its_command():
        began = time.perf_counter()
        may_act.release()
        await heard.receive()
        return time.perf_counter() - began

    (asked, heard), may_act, released = anyio.create_memory_object_stream(), anyio.Semaphore(0), anyio.Event()
    calls, further, commands = [], [], []
    async with Rollouts(Repository, ScriptedEngine(script), journal=folder / "journal", keep_steps=True) as rollouts:
        await rollouts.run(ROW | {"files": files})
        before = await journal_bytes("before")
        await rollouts.pause()
        for _ in range(FORKS):
            began = time.perf_counter()
            group_id = await rollouts.fork("0-0", turn=2)
            calls.append(time.perf_counter() - began)
            await rollouts.cancel(group_id)
        await rollouts.resume()
        first = await seconds_to_start_a_member()
        added = await journal_bytes("after") - before
        first_command = await seconds_of_its_command()
        for _ in range(FORKS):
            further.append(await seconds_to_start_a_member())
            commands.append(await seconds_of_its_command())
        released.set()
        await rollouts.wait_until_idle()
        groups = await rollouts.take(FORKS + 1)
    assert [group.outcomes[0].reward for group in groups] == [files] * (FORKS + 1), "files were lost"
    seconds = [statistics.median(calls), first, statistics.median(further), first_command, statistics.median(commands)]
    return [added, *(1e3 * each for each in seconds)]


async def main():
    saving = await tokens_generated(forks=False) / await tokens_generated(forks=True)
    print(f"{LEAVES} leaves of {TURNS} turns: forks generate {saving:.2f} times fewer tokens")
    # A parent has only one first member. The sizes take turns, so that both meet the same load.
    measured = {FEW: [], MANY: []}
    for files in [FEW, MANY] * PARENTS:
        with tempfile.TemporaryDirectory() as folder:
            measured[files].append(await cost_of_a_fork(files, Path(folder)))
    costs = [[statistics.median(each) for each in zip(*parents, strict=True)] for parents in measured.values()]
    growths = [large / small for small, large in zip(*costs, strict=True)]
    for name, small, large, growth in zip(COSTS, *costs, growths, strict=True):
        print(f"{name}: {small:.1f} with {FEW} files, {large:.1f} with {MANY}, or {growth:.2f} times as much")
    print(f"The target is below {MOST_GROWTH}")
    return saving < LEAST_SAVING or max(growths) >= MOST_GROWTH


if __name__ == "__main__":
    sys.exit(anyio.run(main))
