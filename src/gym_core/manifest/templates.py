"""The Python and prose of a new workload. `$name`, `$Class` and the like are filled in."""

PLACEHOLDER_MARK = "TODO: replace this example"

_FIXTURE = """

VERIFIER_FIXTURE = VerifierFixture(
    $Class,
    Path(__file__).parent / "tests" / "verifier_cases.jsonl",
)
"""

SCORER = f'''"""Scores the model's answer."""

from pathlib import Path

from gym_adapters import Resources, VerifierFixture
from gym_core import Response
from pydantic import BaseModel


class Task(BaseModel):
    """A dataset row's own fields."""

    expected_answer: str


class $Class(Resources):
    checkpoint_mode = "stateless"
    checkpoint_verify = "replay"
    task: Task

    def verify(self, response: Response) -> float:
        # {PLACEHOLDER_MARK} with your own scoring.
        return float(response.output_text.strip() == self.task.expected_answer)
{_FIXTURE}'''

STATEFUL_SCORER = f'''"""Tools that change a saved state, and the score of that state."""

from pathlib import Path

from gym_adapters import Resources, VerifierFixture, tool
from gym_core import Response
from pydantic import BaseModel


class Task(BaseModel):
    """A dataset row's own fields."""

    expected_total: int


class State(BaseModel):
    """All that a tool may change. It is saved with each step."""

    total: int = 0


class $Class(Resources):
    checkpoint_mode = "exported"
    checkpoint_verify = "replay"
    task: Task
    state: State

    @tool
    def add(self, amount: int) -> int:
        """Add to the total, and return the new total."""
        self.state.total += amount
        return self.state.total

    def verify(self, response: Response) -> float:
        # {PLACEHOLDER_MARK} with your own tools and scoring.
        return float(self.state.total == self.task.expected_total)
{_FIXTURE}'''

SCORER_TEST = """from ..app import VERIFIER_FIXTURE


def test_verifier() -> None:
    VERIFIER_FIXTURE.check()
"""

AGENT = '''"""$purpose"""

from typing import Any

from gym_adapters import Agent, Episode


class ${Class}Agent(Agent):
    checkpoint_mode = "exported"

    async def run(self, episode: Episode) -> Any:
        # TODO: $todo
        return await super().run(episode)
'''

DRIVER = '''"""Decides which rollouts run, and when."""

from typing import Any

from gym_adapters import Collector


async def run_rollout_collection(collector: Collector, config: dict[str, Any]) -> None:
    # TODO: coordinate with collector.rows() and `await collector.run(index, row)`.
    await collector.run_all()
'''

PREPARE = '''"""Writes the benchmark's rows."""

import json
from pathlib import Path

DATA = Path(__file__).parent / "data"


def prepare(
    source: Path = DATA / "source.jsonl",
    output: Path = DATA / "example.jsonl",
) -> Path:
    lines = Path(source).read_text(encoding="utf-8-sig").split("\\n")
    rows = [json.loads(line) for line in lines if line.strip()]
    output.write_text("".join(json.dumps(row) + "\\n" for row in rows), encoding="utf-8")
    return output
'''

PROMPT = """# {question} is the row's field of that name. Write {{ and }} for literal braces.
user: |-
  {question}
"""

WORKLOAD_README = """# $name

`manifest.yaml` says what this $kind is. `config.yaml` says how it runs.

```sh
gym env validate $name --kind $kind
gym env test $name --kind $kind
gym eval run --$kind $name --engine scripted --output results/$name.jsonl
gym env publish $name --kind $kind
```
"""

SERVER_README = """# $name

`app.py` has the tools and the verifier, and `tests/verifier_cases.jsonl` what they must do.
List the packages that it needs in `requirements.txt`.

```sh
gym env test --resources-server $name
```
"""

AGENT_README = """# ${name}_agent

The agent of the $kind `$name`. $purpose
"""

REQUIREMENTS = "# The packages that app.py needs besides gym-core, one on each line.\n"
