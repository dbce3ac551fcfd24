"""Captured tokens on the real default model, checked against a forward pass that shares no code with the engines."""

import shutil
import sqlite3
from contextlib import closing

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from gym_adapters.engines import LlamaCppEngine
from gym_adapters.engines.transformers import DEFAULT_MODEL
from gym_core import Call, CaptureLedger, Conversation, ModelRequest, Response
from support.command import wait_for, write_jsonl
from support.harness import row
from support.tokens import FakeSGLang, FakeVLLM

GAME = ["eval", "run", "--environment", "guess_number", "--capture-tokens", "--output", "out.jsonl"]


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(DEFAULT_MODEL)


@pytest.fixture(scope="module")
def largest_drift():
    model = AutoModelForCausalLM.from_pretrained(DEFAULT_MODEL, dtype=torch.float32)

    def measure(rows):
        drifts = []
        for each in rows:
            ids, mask = torch.tensor(each["token_ids"]), torch.tensor(each["token_mask"][1:]).bool()
            with torch.no_grad():
                expected = model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[:, 0]
            drifts += (expected - torch.tensor(each["logprobs"][1:]))[mask].abs().tolist()
        print(f"largest drift {max(drifts):.2g} over {len(drifts)} tokens")
        return max(drifts)

    return measure


def trained_ids(each):
    return [token for token, mask in zip(each["token_ids"], each["token_mask"], strict=True) if mask]


def game_rows(gym, tokenizer, *options):
    """Rows of a game, each checked to spell its result's replies."""
    gym(*GAME, *options, timeout=280)
    rows = gym.rows("out_training_rows.jsonl")
    for result, each in zip(gym.rows(), rows, strict=True):
        said = [item["content"][0]["text"] for item in result["response"]["output"] if item["role"] == "assistant"]
        spelled = [
            tokenizer.decode(each["token_ids"][call["start"] : call["end"]], skip_special_tokens=True)
            for call in each["calls"]
        ]
        assert spelled == said
    assert max(len(each["calls"]) for each in rows) > 1
    return rows


def test_transformers(gym, tokenizer, largest_drift):
    assert largest_drift(game_rows(gym, tokenizer, "--limit", 6, "--temperature", 1.3)) < 1e-3


@pytest.mark.parametrize("own_tokenizer", [[], ["--tokenizer", DEFAULT_MODEL]])
def test_llama_server(gym, llama_server, tokenizer, largest_drift, own_tokenizer):
    rows = game_rows(
        gym, tokenizer, "--limit", 6, "--temperature", 1.3, "--model-url", f"{llama_server.url}/v1", *own_tokenizer
    )
    assert largest_drift(rows) < 0.05  # Its key-value cache is in half precision.


@pytest.mark.smoke
def test_llama_server_reply_with_emoji(gym, llama_server, tokenizer, largest_drift):
    shown = [{"role": "user", "content": "Repeat: 😀🎉😀"}, {"role": "assistant", "content": "😀🎉😀"}]
    write_jsonl(gym.folder / "rows.jsonl", [row([*shown, *shown, shown[0]], guesses=2)])
    options = ["--input", "rows.jsonl", "--temperature", 0, "--max-output-tokens", 14]

    [only] = game_rows(gym, tokenizer, *options, "--model-url", f"{llama_server.url}/v1")

    assert "😀" in tokenizer.decode(trained_ids(only))
    assert largest_drift([only]) < 0.05


@pytest.mark.anyio
async def test_llama_server_reply_that_is_not_utf8(llama_server, tokenizer, largest_drift):
    """The server answers 500 to a slice that holds a stray byte. A bias makes it sample nothing else."""

    class Biased(LlamaCppEngine):
        _extras = (*LlamaCppEngine._extras, "logit_bias")

    stray = tokenizer.encode("😀")[-1]
    request = ModelRequest(Conversation("Hi"), {"max_output_tokens": 5, "extra": {"logit_bias": [[stray, 100]]}})
    engine = Biased(f"{llama_server.url}/v1")
    await engine.open()
    reply = await engine.generate(request)
    await engine.aclose()

    ledger = CaptureLedger()
    ledger.record("r", request.draft.seal("c", request.conversation, request.params, reply.output))
    only = ledger.rows("r")[0].to_json()
    assert trained_ids(only) == [stray] * 5
    assert Response.of(reply, "c").output_text == "\ufffd" * 5
    assert largest_drift([only]) < 0.05


def saved_prefix(journal, copy):
    """Reads a copy, because the run holds the journal's lock."""
    for suffix in ("", "-wal"):
        shutil.copy(f"{journal}{suffix}", f"{copy}{suffix}")
    with closing(sqlite3.connect(copy)) as database:
        cuts = database.execute("SELECT body FROM records WHERE slot LIKE 'cut/%' ORDER BY rowid").fetchall()
    return [token for (body,) in cuts for call in Call.unpack(body) for token in call.generated]


@pytest.mark.parametrize(("engine", "temperature"), [("transformers", 0), ("transformers", 0.7), ("llamacpp", 0)])
def test_kill_in_mid_generation_continues_the_prefix(gym, request, largest_drift, engine, temperature):
    write_jsonl(gym.folder / "rows.jsonl", [row("Tell a long story about a lighthouse.", guesses=1)])
    command = [*GAME, "--input", "rows.jsonl", "--temperature", temperature, "--max-output-tokens", 70]
    if engine == "llamacpp":
        command += ["--model-url", f"{request.getfixturevalue('llama_server').url}/v1"]
    journal, copy = gym.folder / "out_journal.sqlite", gym.folder / "copy"
    run = gym.start(*command)
    wait_for((gym.folder / "out.jsonl").exists, 120)
    wait_for(lambda: len(saved_prefix(journal, copy)) >= 15)
    run.kill()
    run.wait()
    prefix = saved_prefix(journal, copy)

    summary = gym.json(*command)

    assert 15 <= summary["recovery"]["tokens_saved"] == len(prefix) < 70
    gym(*command, "--output", "unbroken.jsonl")
    [continued], [unbroken] = gym.rows("out_training_rows.jsonl"), gym.rows("unbroken_training_rows.jsonl")
    assert continued["token_ids"] == unbroken["token_ids"]
    assert trained_ids(continued)[: len(prefix)] == prefix
    assert largest_drift([continued]) < 0.05


TEMPLATE = (
    "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.reasoning_content and keep %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for c in m.tool_calls or [] %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}<|im_end|>\n"
    "{% endfor %}{{ '<|im_start|>assistant\n' }}"
)


@pytest.mark.parametrize(("kind", "keeps_reasoning"), [(FakeVLLM, True), (FakeSGLang, False)])
def test_real_tokenizer_and_parser_run_a_tool_loop(gym, kind, keeps_reasoning):
    """The server is a stand-in; the template, the tokenizer and the parser of Qwen's format are transformers' own."""
    tokenizer, folder = AutoTokenizer.from_pretrained(DEFAULT_MODEL), gym.folder / "tokenizer"
    tokenizer.chat_template = TEMPLATE.replace("keep", str(keeps_reasoning).lower())
    tokenizer.save_pretrained(folder)
    AutoConfig.for_model("qwen3").save_pretrained(folder)
    replies = [
        '<think>Add five.</think><tool_call>{"arguments":{"count":5},"name":"increment_counter"}</tool_call>',
        "5",
    ]
    spelled = [
        [*(token for letter in reply for token in tokenizer.encode(letter)), tokenizer.eos_token_id]
        for reply in replies
    ]
    with kind() as server:
        server.tokenizer, server.context_length = str(folder), 4096
        server.rest_of_reply = lambda prompt: spelled[len(server.requests) - 1]

        summary = gym.json(*GAME, "--environment", "counter", "--limit", 1, "--model-url", server.url)

    assert summary["mean_reward"] == 1
    expected = [spelled[0] + spelled[1]] if keeps_reasoning else spelled
    assert [trained_ids(each) for each in gym.rows("out_training_rows.jsonl")] == expected
