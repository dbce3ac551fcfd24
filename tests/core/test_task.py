import pytest
from pydantic import BaseModel

from gym_core import InputError
from gym_core.rollout.task import PARAMS, Task


class Fields(BaseModel):
    answer: int
    max_guesses: int = 5


@pytest.mark.parametrize(
    ("row", "said"),
    [
        ([], "must be a JSON object"),
        ({"response_create_params": {}}, "The row has 'response_create_params'"),
        ({PARAMS: {"messages": []}}, "messages: unknown field. Did you mean 'input'?"),
        ({PARAMS: {"input": "", "temprature": 1}}, "Did you mean 'temperature'?"),
        ({PARAMS: {"input": "", "max_output_tokens": 0}}, "max_output_tokens: Input should be greater"),
        ({PARAMS: {"input": "", "tools": [{"type": "function"}]}}, "tools.0"),
        ({PARAMS: {}}, "input: must be a string or a list"),
        ({PARAMS: {"input": ["hello"]}}, "input.0"),
        ({PARAMS: {"input": [{"role": "User", "content": ""}]}}, "Did you mean 'user'?"),
        ({PARAMS: {"input": [{"role": "user", "contnet": ""}]}}, "input.0.content: missing. The row has 'contnet'"),
        ({PARAMS: {"input": ""}, "Answer": 1}, "answer: missing. The row has 'Answer'"),
        ({PARAMS: {"input": ""}, "answer": 1, "max_guess": 1}, "Did you mean 'max_guesses'?"),
    ],
)
def test_bad_row_names_its_field(row, said):
    with pytest.raises(InputError) as error:
        Task.from_row(row).typed(Fields)
    assert said in str(error.value)


def test_materialized_row_nulls_and_extra_fields_are_accepted():
    request = {"input": "hi", "tools": None, "stream": None}
    task_input = {PARAMS: request, "task_data": {"answer": 1}, "source": "book"}
    task = Task.from_row({"task_id": {"taskset": "t", "task_id": "7"}, "task_input": task_input})
    assert (task.params, task.fields, task.typed(Fields).answer) == ({}, {"answer": 1, "source": "book"}, 1)
