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


ASKED, ANSWERED = {"role": "user", "content": "Why?"}, {"role": "assistant", "content": "Because."}


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Why?"},
        {"prompt": [ASKED], PARAMS: None},
        {"prompt": '[{"role": "user", "content": "Why?"}]'},
        {"prompt": None, "messages": [ASKED]},
        {"messages": [ASKED, ANSWERED]},
        {"prompt": "Why?", "messages": [ASKED, ANSWERED, ASKED]},
        {"prompt": "Not this.", PARAMS: {"input": "Why?"}},
        {"prompt": "Why?", "tools": ["a saw"]},
    ],
)
def test_the_prompt_of_a_trainers_row_is_found_and_its_fields_stay(row):
    task = Task.from_row(row)
    assert (task.input.digest, task.params) == (Task.from_row({PARAMS: {"input": "Why?"}}).input.digest, {})
    assert task.fields == {name: value for name, value in row.items() if name != PARAMS}
    assert Task.from_row(task.row).row == task.row


def test_verls_extra_info_gives_the_fields_that_the_row_lacks():
    extra_info = {"index": 3, "answer": 1, "name": "inner", PARAMS: {"max_output_tokens": 5}}
    task = Task.from_row({"prompt": [ASKED], "name": "outer", "extra_info": extra_info})
    assert task.fields == {"prompt": [ASKED], "name": "outer", "extra_info": extra_info, "answer": 1}
    assert task.params == {"max_output_tokens": 5}
    assert "answer" not in Task.from_row({PARAMS: {"input": "Why?"}, "extra_info": extra_info}).fields


@pytest.mark.parametrize(
    ("row", "said"),
    [
        ({"messages": [ANSWERED]}, "messages: it has nothing to ask the model"),
        ({"messages": [{"role": "human", "content": ""}]}, "messages.0.role: 'human' is not one of"),
        ({"prompt": 7}, "prompt: must be a string or a list of messages"),
        ({"prompt": "Why?", PARAMS: "text"}, f"{PARAMS}: must be an object"),
    ],
)
def test_a_bad_prompt_is_named_by_its_own_field(row, said):
    with pytest.raises(InputError, match=said):
        Task.from_row(row)
