"""A random tree of forks, grown over several lives of one journal, and what must hold of it."""

import random
from typing import ClassVar

import anyio
from pydantic import BaseModel

from gym_adapters import Resources, Rollouts, Sandbox, tool
from gym_adapters.engines import ScriptedEngine
from gym_core import items
from support.harness import row, tool_outputs

TURNS = 4


class Words(BaseModel):
    words: list[str] = []


class Notes(Resources):
    """Each output shows a random number and the whole state."""

    checkpoint_mode = "exported"
    state: Words
    calls: ClassVar = []
    transient = ("calls",)

    @tool
    async def note(self, word: str) -> str:
        self.calls.append(word)
        self.state.words.append(word)
        return " ".join([str(self.rng.randrange(10**6)), *self.state.words])

    async def verify(self, response):
        return {"reward": 1, "words": self.state.words}


class Files(Sandbox):
    """The same, with the words in a file, beside one that each step replaces."""

    @tool
    async def note(self, word: str) -> str:
        done = await self.run(f"echo {word} >> words; rm -f last-*; echo {word} > last-{word}; cat words")
        return " ".join([str(self.rng.randrange(10**6)), *done.output.split()])

    async def verify(self, response):
        *words, last = (await self.run("cat words last-*")).output.split()
        return {"reward": 1, "words": words if last == words[-1] else None}


class WithTable(Notes):
    def seed(self):
        self.table = {"a": 1}


class Writer(ScriptedEngine):
    """It notes a new word in each turn."""

    def __init__(self):
        super().__init__(self.script)
        self.samplings = []

    async def script(self, request):
        self.samplings.append(request)
        if sum(message["role"] == "assistant" for message in request.messages) == TURNS:
            return "Done."
        return [items.function_call("note", {"word": f"w{request.seed % 10**9}"})]


class Trial:
    def __init__(self, environment, folder, rng: random.Random):
        self._environment, self._folder, self._rng = environment, folder, rng
        self._journal = folder / "0" / "journal"
        self._prompts, self._tokens = {}, {}  # The prompt's ids: by rollout and turn, and by the group forked there.
        self._prefixes = {}  # By group: its parent's words and outputs, as the model had seen them at the fork.
        self._seen = {}  # By rollout and turn: the messages of that model call.
        self._saved = None
        self._checked = 0

    async def run(self, lives):
        """Returns how many members of forks it has checked."""
        for life in range(1, lives + 1):
            async with self._opened() as rollouts:
                if self._saved and self._rng.random() < 0.4:
                    await rollouts.restore(self._saved[0])
                    self._prefixes, self._seen = dict(self._saved[1]), dict(self._saved[2])
                await rollouts.pause()
                for action in range(6):
                    await self._act(rollouts, f"{life}.{action}")
                await self._kill(life)
        async with self._opened() as rollouts:
            await rollouts.wait_until_idle()
            for group in await rollouts.take(1000):
                self._check(group)
        return self._checked

    def _opened(self):
        self._engine = Writer()
        return Rollouts(self._environment, self._engine, journal=self._journal, keep_steps=True)

    async def _act(self, rollouts, name):
        choice = self._rng.random()
        if not rollouts.submitted():
            await rollouts.submit(row(), group_id=name)
        elif choice < 0.45:
            await self._fork(rollouts, name)
        elif choice < 0.55:
            await rollouts.checkpoint(self._folder / name)
            self._saved = self._folder / name, dict(self._prefixes), dict(self._seen)
        for _ in range(self._rng.randint(0, 2)):
            await rollouts.advance()
        for request in self._engine.samplings:
            self._seen[request.rollout_id, _turn_of(request)] = request.messages
            self._prompts[request.rollout_id, _turn_of(request)] = list(request.draft.prompt_ids())
        for group in await rollouts.take(1000):
            self._check(group)
            if self._rng.random() < 0.5:
                await rollouts.acknowledge(group)

    async def _fork(self, rollouts, name):
        groups = rollouts.submitted()
        known = [(parent, turn) for parent, turn in self._seen if parent.rpartition("-")[0] in groups]
        if known:
            parent, turn = self._rng.choice(sorted(known))
            # A member of a fork can also be forked within the prefix that it has inherited.
            earlier = self._rng.choice([turn, self._rng.randint(0, turn)])
            await rollouts.fork(parent, turn=earlier, size=self._rng.randint(1, 2), group_id=name)
            self._prefixes[name] = _outputs_in(self._seen[parent, turn])[:earlier]
            self._tokens[name] = self._prompts.get((parent, earlier))

    async def _kill(self, life):
        """What is on the disk now is all that the next life gets. Rollouts are in the middle of their steps."""
        (copy := self._folder / str(life)).mkdir()
        await anyio.run_process(["cp", self._journal, f"{self._journal}-wal", copy])
        self._journal = copy / "journal"

    def _check(self, group):
        prefix = self._prefixes.get(group.id, [])
        for outcome in group.outcomes:
            assert outcome.failure is None
            outputs = tool_outputs(outcome)
            assert outputs[: len(prefix)] == prefix
            # Its state is what its own conversation has made: its parent's words up to the fork, and nobody else's.
            said = [items.parsed_arguments(each["arguments"])["word"] for each in outcome.response.tool_calls]
            assert outcome.result["words"] == said and len(said) == TURNS
            assert [output.split()[1:] for output in outputs] == [said[: turn + 1] for turn in range(TURNS)]
            [trained] = outcome.training_rows()
            assert len(trained.calls) == TURNS + 1 - len(prefix)
            assert self._tokens.get(group.id) in (None, trained.token_ids[: trained.prompt_len])
            self._checked += bool(prefix)


def _turn_of(request):
    return sum(message["role"] == "assistant" for message in request.messages)


def _outputs_in(messages):
    return [message["content"] for message in messages if message["role"] == "tool"]
