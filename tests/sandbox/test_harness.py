"""A harness that takes only a base URL. tests/peers has the real ones."""

import os
import shlex
import signal
import subprocess
import uuid
from pathlib import Path

import anyio
import pytest

from gym_adapters import ProcessExecutor, Rollouts
from gym_adapters.engines import ScriptedEngine
from gym_adapters.integrations.harness import Harness
from gym_core import EngineError
from support.command import wait_for
from support.harness import row, run_one, tool_outputs
from support.sandboxed import Described, bash, commands, processes_marked_under, turn_of

pytestmark = pytest.mark.anyio

STALL = 4
"""A step timeout in which a harness still starts on a busy machine."""
LOOP = """
import json, os, subprocess, urllib.request
messages = [{"role": "user", "content": os.environ["TASK"]}]
tools = [{"type": "function", "function": {"name": "bash", "parameters": {"type": "object"}}}]
while True:
    body = json.dumps({"messages": messages, "tools": tools, "temperature": 0, **SETTINGS}).encode()
    message = json.load(urllib.request.urlopen(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body))["choices"][0]["message"]
    messages.append(message)
    if not message.get("tool_calls"):
        break
    for call in message["tool_calls"]:
        output = subprocess.getoutput(json.loads(call["function"]["arguments"])["command"])
        messages.append({"role": "tool", "tool_call_id": call["id"], "content": output})
"""  # noqa: E501


def harness(after="", **settings):
    return type("Loop", (Harness,), {"command": f"python -c {shlex.quote(f'SETTINGS = {settings}{LOOP}')} {after}"})


class Hasty(Described):
    """Its harness's commands get little time, and its own get enough."""

    transient = ("command_timeout",)

    async def seed(self):
        await super().seed()
        self.command_timeout = 0.5

    async def verify(self, response):
        self.command_timeout = 60
        return await super().verify(response)


async def test_its_calls_are_steps_that_a_new_attempt_reuses():
    asked, script = [], commands("echo x >> log; cat log", "echo y >> log")

    def model(request):
        asked.append(request)
        if len(asked) == 3:
            raise EngineError("once")
        return script(request)

    task = row("Mind $(this) 'text'.")
    outcome = await run_one(Described, model, task, agent=harness(), sampling={"temperature": 0.5}, capture_tokens=True)

    assert outcome.result["files"].endswith("seeded\nx\ny\n")
    assert [turn_of(each) for each in asked] == [0, 1, 2, 2]
    assert asked[0].messages[0]["content"] == "Mind $(this) 'text'."
    assert asked[0].params["temperature"] == 0.5 and len(asked[0].params["tools"]) == 1
    [trained] = outcome.training_rows()
    assert trained.untrainable is None and any(trained.token_mask)


async def test_max_steps_ends_it_and_its_files_are_scored():
    outcome = await run_one(Described, commands(*["echo x >> log"] * 9), agent=harness(), max_steps=2)
    assert outcome.result["files"].endswith("seeded\nx\nx\n") and outcome.response.truncated == "max_steps"


@pytest.mark.parametrize(
    ("agent", "said"),
    [
        (type("Idle", (Harness,), {"command": "echo no key"}), "made no model call. Its output ends: no key"),
        (harness("; exit 3"), "ended with code 3"),
        (harness("; exit 134"), "ended with code 134"),
        (harness("; true", logprobs=True), "was refused: logprobs"),
    ],
)
async def test_a_harness_that_breaks_down_is_not_scored(agent, said):
    outcome = await run_one(Described, commands(), agent=agent)
    assert outcome.reward is None and said in outcome.failure.message


async def test_a_command_that_hangs_is_stopped_and_the_episode_goes_on():
    outcome = await run_one(Hasty, commands(bash("exec sleep 600") * 2), agent=harness(), max_attempts=1)
    assert outcome.reward is not None and tool_outputs(outcome) == [""] * 2
    assert outcome.response.output_text == "Done."


async def test_a_killed_harness_is_scored_only_if_it_is_killed_again():
    failures, script = [EngineError("once")], commands("kill -9 -1")

    def model(request):
        if failures:
            raise failures.pop()
        return script(request)

    async with Rollouts(Described, ScriptedEngine(model), journal=None, agent=harness()) as rollouts:
        assert (await rollouts.run(row())).outcomes[0].reward is not None
        assert (rollouts.progress.new_turns, rollouts.progress.reused_turns) == (1, 1)


@pytest.mark.parametrize(
    ("command", "after"),
    [("kill -STOP $PPID", ""), ("mkfifo /tmp/pipe", "; read line < /tmp/pipe")],
    ids=["by SIGSTOP", "in its own shell, after the last reply"],
)
async def test_a_model_that_stalls_its_harness_is_scored(command, after):
    model = commands(f"echo x >> log; {command}")
    outcome = await run_one(Hasty, model, agent=harness(after), step_timeout=STALL, max_attempts=1)
    assert outcome.failure is None and outcome.result["files"].endswith("seeded\nx\n")


async def test_a_harness_that_stalls_before_any_command_is_not_scored():
    agent = harness("; mkfifo /tmp/pipe; read line < /tmp/pipe")
    outcome = await run_one(Hasty, commands(), agent=agent, step_timeout=STALL, max_attempts=1)
    assert "took no step" in outcome.failure.message


@pytest.mark.parametrize("max_steps", [None, 2])
async def test_a_harness_whose_new_files_a_cleaner_takes_runs_again(tmp_path, monkeypatch, max_steps):
    monkeypatch.setenv("GYM_SANDBOX_DIR", str(tmp_path))
    script, cleaned = commands("echo work > new; touch -d 2001-01-01 new", "true"), []

    def model(request):
        if turn_of(request) == 1 and not cleaned:
            find = ["find", tmp_path, "-type", "f", "-mtime", "+3650", "-print", "-delete"]
            cleaned.append(subprocess.run(find, capture_output=True).stdout)  # Only root can enter an overlay's work.
        return script(request)

    outcome = await run_one(Described, model, agent=harness(), max_attempts=1, max_steps=max_steps)
    assert b"sandbox/new" in cleaned[0] and outcome.result["files"].endswith("work\n")


async def test_a_harness_that_an_oom_killer_strikes_runs_again(tmp_path, monkeypatch):
    """The stand-in chooses as the kernel and earlyoom do, but only among this sandbox's processes."""
    monkeypatch.setenv("GYM_SANDBOX_DIR", str(tmp_path))
    name = f"hog-{uuid.uuid4().hex}"
    hog = (
        "import signal as s; s.pthread_sigmask(0, {10}); held = b'x' * 2**26; open('/tmp/ready', 'w'); s.sigwait({10})"
    )
    script = commands(f'GYM_NAME={name} python -c "{hog}" && echo done >> log')

    def hog_once_ready():
        wait_for(lambda: list(tmp_path.glob("*/*/*/fresh/tmp/ready")))
        marked = processes_marked_under(f"GYM_NAME={name}\0")
        return next(int(pid) for pid in marked if Path("/proc", pid, "comm").read_text() == "python\n")

    def strike_the_first_and_wake_the_second():
        first = hog_once_ready()
        [ready] = tmp_path.glob("*/*/*/fresh/tmp/ready")
        candidates = [first, *map(int, processes_marked_under(f"--overlay\0{tmp_path}"))]
        victim = max(candidates, key=lambda pid: int(Path(f"/proc/{pid}/oom_score").read_text()))
        os.kill(victim, signal.SIGKILL)
        wait_for(lambda: not ready.exists())
        os.kill(hog_once_ready(), signal.SIGUSR1)

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(anyio.to_thread.run_sync, strike_the_first_and_wake_the_second)
        outcome = await run_one(Described, script, agent=harness(), max_attempts=1)
    assert outcome.result["files"].endswith("seeded\ndone\n")


async def test_it_needs_the_session_in_this_process():
    outcome = await run_one(Described, commands(), agent=harness(), executor=ProcessExecutor())
    assert "leave out --isolate" in outcome.failure.message


async def test_it_runs_in_a_worker():
    here, there = [await run_one(Described, commands(), agent=harness(), workers=each) for each in (None, 1)]
    assert there.reward == here.reward is not None
