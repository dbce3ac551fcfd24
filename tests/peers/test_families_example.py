"""The command in docs/families.md, on Qwen3's real chat template behind a stand-in for vLLM."""

import pytest

from support.command import read_jsonl
from support.docs import example, shell
from support.families import BY_NAME, tokenizer_of
from support.tokens import FakeVLLM


@pytest.mark.smoke
def test_kept_reasoning_gives_one_row_for_each_game(gym):
    tokenizer = tokenizer_of(BY_NAME["Qwen3"])
    tokenizer.save_pretrained(gym.folder / "qwen3")
    reply = tokenizer.encode("<think>\nHm.\n</think>\n\n1<|im_end|>", add_special_tokens=False)
    with FakeVLLM() as server:
        server.tokenizer, server.context_length = str(gym.folder / "qwen3"), 8192
        server.rest_of_reply = lambda prompt: reply
        command = example("docs/families.md", "--keep-reasoning")
        shell(gym, command.replace("http://127.0.0.1:8000/v1", server.url))
    rows = read_jsonl(gym.folder / "out_training_rows.jsonl")
    assert len(rows) == len(gym.rows()) == 8
    assert sum(len(row["calls"]) for row in rows) == len(server.requests) > 8
    assert not any(row["untrainable"] for row in rows)
