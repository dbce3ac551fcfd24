"""HumanEval in a sandbox: the model completes solution.py, and tests that it has not seen grade the file."""

import secrets
from pathlib import Path

from pydantic import BaseModel

from gym_adapters import Sandbox, VerifierFixture
from gym_core import Response

# A solution can end the program with any exit code, so passing means getting to the last line.
CHECK = """\
import os, sys
passed = sys.stdin.read()
names = {{"__name__": "solution"}}
exec(compile(open("solution.py", "rb").read(), "solution.py", "exec"), names)
helpers = {{}}
exec({stub!r}, helpers)
exec({tests!r}, helpers)
helpers[{function!r}] = names[{function!r}]
helpers["check"](names[{function!r}])
os.write(1, passed.encode())
os._exit(0)
"""


class Task(BaseModel):
    stub: str
    function: str
    tests: str


class HumanEval(Sandbox):
    task: Task
    command_timeout = 30.0

    async def seed(self) -> None:
        await self.write("solution.py", self.task.stub)

    async def verify(self, response: Response) -> float:
        passed = secrets.token_hex()
        await self.write("/check.py", CHECK.format(**self.task.model_dump()))
        done = await self.run('printf %s "$PASSED" | env -u PASSED python -I /check.py', env={"PASSED": passed})
        return float(done.code == 0 and done.output.endswith(passed))


VERIFIER_FIXTURE = VerifierFixture(HumanEval, Path(__file__).parent / "tests" / "verifier_cases.jsonl")
