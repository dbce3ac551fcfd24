"""A scripted model, an environment and worker processes, for the tests with verl and SkyRL."""

import asyncio
import json
import os
import re
import signal
import subprocess
import sys
import traceback
from collections import Counter
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel

from gym_adapters import Agent, Resources, Rollouts, tool
from gym_adapters.engines import Chunk, TokenEngine
from support.command import read_jsonl, wait_for
from support.families import BY_NAME, tokenizer_of
from support.tokens import logprob_at
from support.world import log

ROOT = Path(__file__).parents[2]
TALLY, TWICE = f"{__file__}:Tally", f"{__file__}:Twice"
PROMPT = [{"role": "user", "content": "Add 2, then 3."}]
_SETTINGS = {"TOKENIZERS_PARALLELISM": "false", "HF_DATASETS_CACHE": "datasets-cache"}
_STARTED = "started worker "


class State(BaseModel):
    count: int = 0


class Tally(Resources):
    checkpoint_mode = "exported"
    state: State

    @tool
    def increment_counter(self, count: int):
        log(count, path="tools.log")
        self.state.count += count
        return self.rng.randrange(10**6, 10**7)

    def verify(self, response):
        if "fatal" in json.dumps(response.output):
            raise RuntimeError("the grader is down")
        return {"reward": float(self.state.count == 5), "count": self.state.count}


class Twice(Agent):
    """Its two conversations are two branches. The second is the longer."""

    async def run(self, episode):
        await episode.model("Begin.", max_output_tokens=5)
        return await super().run(episode)


class Model:
    """Makes two tool calls and stops. A task's rollouts take the `moods` in turn, and each reply names the `job`."""

    def __init__(self, tokenizer, job="a", moods=("right",), hold_turn=None):
        self._tokenizer, self._job, self._moods, self._hold_turn = tokenizer, job, moods, hold_turn
        self._begun = Counter()

    def turn_of(self, prompt_ids):
        return self._tokenizer.decode(prompt_ids).count("</tool_response>")

    async def reply(self, prompt_ids, params, **noted):
        """The ids, their logprobs, and whether it stopped by itself."""
        prompt = self._tokenizer.decode(prompt_ids)
        turn = self.turn_of(prompt_ids)
        log({"job": self._job, "turn": turn, "params": params, **noted}, path="model.log")
        if turn == self._hold_turn:
            await asyncio.Event().wait()
        if turn:
            mood = re.search(r"mood (\w+)", prompt)[1]
        else:
            mood = self._moods[self._begun[prompt] % len(self._moods)]
            self._begun[prompt] += 1
        call = {"name": "increment_counter", "arguments": {"count": turn + (2 if mood == "right" else 7)}}
        text = f"job {self._job}, mood {mood}" + (f"\n<tool_call>\n{json.dumps(call)}\n</tool_call>" * (turn < 2))
        whole = self._tokenizer.encode(text + "<|im_end|>", add_special_tokens=False)
        ids = whole[: params["max_tokens"]]
        return ids, [logprob_at(len(prompt_ids) + at) for at in range(len(ids))], ids == whole


def experts_of(token_ids):
    """For each token but the last: one layer, with an expert for its id and another for its position."""
    return [[[token, 300 + at]] for at, token in enumerate(token_ids[:-1])]


def save_model(folder):
    """All of a model but its weights: Qwen2.5's chat template, with a token for each byte."""
    tokenizer = tokenizer_of(BY_NAME["Qwen2.5"])
    tokenizer.pad_token = "<s>"
    tokenizer.save_pretrained(folder)
    # Not Qwen's own type, for which transformers would put another tokenizer in this one's place.
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", "architectures": ["LlamaForCausalLM"]}))
    return tokenizer


def our_rows(tokenizer, environment, fields, moods):
    """What plain `Rollouts` gives for the same model."""
    model = Model(tokenizer, moods=moods)

    class Engine(TokenEngine):
        async def sample(self, sampling):
            ids, logprobs, _ = await model.reply(sampling.prompt_ids, {"max_tokens": sampling.max_tokens})
            yield Chunk(ids, logprobs, finish="stop")

    with Rollouts(environment, Engine(tokenizer), journal=None) as rollouts:
        return rollouts.run({"responses_create_params": {"input": PROMPT}, **fields}, size=len(moods)).training_rows()


def model_calls(job):
    return [call for [call] in read_jsonl("model.log") if call["job"] == job]


def save_checkpoint(folder, step):
    path = Path(folder, f"global_step_{step}", "data.pt")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("x" * (len(path.read_text()) + 1 if path.exists() else 1))


class Workers:
    """Processes with a trainer's packages. Importing those takes long, so one process does it and forks the others."""

    def __init__(self, trainer):
        paths = [ROOT / ".peers" / trainer, ROOT / "src", ROOT / "tests"]
        assert paths[0].is_dir(), "run scripts/install-trainers"
        self._process = subprocess.Popen(
            [sys.executable, ROOT / f"tests/peers/in_{trainer}/worker.py"],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths))} | _SETTINGS,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.communicate()

    def start(self, **request):
        """Returns the worker's process id. It runs in the test's folder, and lives until it is killed."""
        print(json.dumps([str(Path.cwd()), request]), file=self._process.stdin, flush=True)
        return next(int(line.removeprefix(_STARTED)) for line in self._process.stdout if line.startswith(_STARTED))

    def result_of(self, pid):
        [[result]] = wait_for(lambda: read_jsonl(f"{pid}.result"), 540)
        assert "error" not in result, result["error"]
        return result

    def kill(self, *pids):
        for pid in pids:
            os.kill(pid, signal.SIGKILL)
        wait_for(lambda: not any(Path(f"/proc/{pid}").exists() for pid in pids))

    def run(self, **request):
        pid = self.start(**request)
        try:
            return self.result_of(pid)
        finally:
            self.kill(pid)


def fork_for_each_request(work):
    """The other side of `Workers`."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    for line in sys.stdin:
        folder, request = json.loads(line)
        if pid := os.fork():
            print(f"{_STARTED}{pid}", flush=True)
            continue
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
        os.chdir(folder)
        try:
            result = work(**request)
        except BaseException:
            result = {"error": traceback.format_exc()}
        log(result, path=f"{os.getpid()}.result")
        while True:
            signal.pause()
