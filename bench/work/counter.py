"""NeMo Gym's example_session_state_mgmt, as it is written here. Its methods are async there too."""

from pydantic import BaseModel

from gym_adapters import Engine, Resources, tool
from gym_core import ModelReply

TEXT = "word " * 400


class Task(BaseModel):
    expected_count: int


class State(BaseModel):
    count: int = 0


class Counter(Resources):
    checkpoint_mode = "exported"
    task: Task
    state: State

    @tool
    async def increment_counter(self, count: int) -> dict[str, bool]:
        """Add to the counter."""
        self.state.count += count
        return {"success": True}

    async def verify(self, response) -> float:
        return float(self.state.count == self.task.expected_count)


class InProcess(Engine):
    def __init__(self, turns):
        self._turns = turns

    async def generate(self, request):
        call = {"id": None, "function": {"name": "increment_counter", "arguments": '{"count":1}'}}
        is_last = len(request.conversation) // 3 == self._turns - 1
        return ModelReply.from_message({"content": TEXT, "tool_calls": [] if is_last else [call]})


def row_of(turns):
    parameters = {"type": "object", "properties": {"count": {"type": "integer"}}, "required": ["count"]}
    tools = [{"type": "function", "name": "increment_counter", "parameters": parameters, "strict": False}]
    params = {"input": [{"role": "user", "content": "Count."}], "tools": tools}
    return {"responses_create_params": params, "initial_count": 0, "expected_count": turns - 1}


async def answer(request):
    return "Done."
