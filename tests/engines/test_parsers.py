"""Our parser against vLLM's and SGLang's own, on generated replies in each family's notation."""

import json
import os
import random
import re
import subprocess
from pathlib import Path

import pytest

from gym_adapters.engines.tokenizer_format import TokenizerFormat
from gym_core import chat, items
from support.families import BY_NAME, tokenizer_of, written_calls, written_reasoning

pytestmark = [pytest.mark.anyio, pytest.mark.timeout(900)]

REPLIES = 40
TYPES = {"text": "string", "count": "integer", "ratio": "number", "on": "boolean", "tags": "array", "more": "object"}
PARAMETERS = {"type": "object", "properties": {key: {"type": kind} for key, kind in TYPES.items()}}
TOOLS = [
    {"type": "function", "name": name, "description": "A tool.", "parameters": PARAMETERS} for name in ("f", "g_h")
]
WORDS = ["a", "7", "true", "  ", "\n", "\t", '"', "'", "\\", "{", "}", "[1]", ": ", ",", "x < y", "é", "😀", "def f():"]
PARSERS = {  # For calls and for reasoning.
    "vllm": {
        "Qwen2.5": ("hermes", None),
        "Qwen3": ("hermes", "qwen3"),
        "Qwen3-Coder": ("qwen3_coder", None),
        "Qwen3.6": ("qwen3_coder", "qwen3"),
        "Llama 3.1": ("llama3_json", None),
        "Mistral Medium 3.5": ("mistral", None),
        "GLM-4.5": ("glm45", "glm45"),
        "GLM-4.7": ("glm47", "glm47"),
        "Nemotron 3 Nano": ("qwen3_coder", "nemotron_v3"),
        "DeepSeek-V3-0324": ("deepseek_v3", None),
        "DeepSeek-V3.1": ("deepseek_v31", "deepseek_v3"),
        "DeepSeek-V4.1": ("deepseek_v41", "deepseek_v41"),
        "Gemma 4": ("gemma4", "gemma4"),
    },
    "sglang": {
        "Qwen2.5": ("qwen", None),
        "Qwen3": ("qwen", "qwen3"),
        "Qwen3-Coder": ("qwen3_coder", None),
        "Qwen3.6": ("qwen3_coder", "qwen3"),
        "Llama 3.1": ("llama3", None),
        "Mistral Medium 3.5": ("mistral", "mistral"),
        # Its parser for GLM-4.5 trims values and reads text as JSON, so that one is no measure.
        "GLM-4.7": ("glm47", "glm45"),
        "Nemotron 3 Nano": ("qwen3_coder", "nemotron_3"),
        "DeepSeek-V3-0324": ("deepseekv3", None),
        "DeepSeek-V3.1": ("deepseekv31", "deepseek-v3"),
        "DeepSeek-V4.1": ("deepseekv41", "deepseek-v41"),
        "Gemma 4": ("gemma4", "gemma4"),
        "gpt-oss": ("gpt-oss", "gpt-oss"),
    },
}


def drawn_calls(draw, family):
    def text():
        return "".join(draw.choices(WORDS, k=draw.randint(1, 6)))

    def arguments():
        values = {"text": text(), "count": draw.randint(-9, 99), "ratio": draw.random(), "on": draw.random() < 0.5}
        values |= {"tags": [text(), text()], "more": {"inner": {"key": text()}}}
        return {key: values[key] for key in draw.sample(sorted(values), draw.randint(1, 4))}

    count = draw.randint(1, 3) if family.has_parallel_calls else 1
    return [[draw.choice(TOOLS)["name"], arguments()] for _ in range(count)]


async def case_for(family, parsers, folder):
    """What the engine's parsers need, and what each reply means. Ours must read just that."""
    draw, tokenizer = random.Random(family.name), tokenizer_of(family)
    tokenizer.save_pretrained(folder)
    ours, variables = TokenizerFormat(tokenizer), family.switch[0]
    params = {"tools": TOOLS, chat.EXTRA: {"chat_template_kwargs": variables}}
    prompt = await ours.render([{"role": "user", "content": "Go."}], params)
    thought, replies, meanings = "Let me see." if parsers[1] else "", [], []
    for _ in range(REPLIES):
        calls = drawn_calls(draw, family)
        reply = written_reasoning(family, prompt, thought) + written_calls(family, tokenizer, calls)
        # The template names the recipient before the channel. The model, and so the engine, has it after.
        reply = re.sub(r"( to=[\w.]+)(<\|channel\|>commentary) json", r"\2\1 <|constrain|>json", reply)
        output = await ours.parse(await ours.encode(prompt, is_start=True), reply, True, params)
        [message] = chat.messages_as_written(output)
        made = [(call["function"]["name"], call["function"]["arguments"]) for call in message["tool_calls"]]
        meanings.append(meaning_of(message.get("reasoning_content"), message["content"], made))
        assert meanings[-1] == [thought, "", calls]
        # Harmony's parsers look for the stop token.
        replies.append(reply + family.call_stop if family.answer_begins else reply)
    is_open = bool(family.reasoning) and prompt.rstrip().endswith(family.reasoning[0].strip())
    case = {"tokenizer": str(folder), "tools": [chat.tool_to_chat(tool) for tool in TOOLS], "replies": replies}
    case |= {"calls_parser": parsers[0], "reasoning_parser": parsers[1], "variables": variables, "is_open": is_open}
    return case, meanings


def meaning_of(reasoning, text, calls):
    made = [[name, items.parsed_arguments(arguments)] for name, arguments in calls]
    return [(reasoning or "").strip(), (text or "").strip(), made]


@pytest.mark.parametrize("engine", PARSERS)
async def test_replies_mean_to_us_what_they_mean_to_the_engine(engine, tmp_path):
    made = {name: await case_for(BY_NAME[name], parsers, tmp_path / name) for name, parsers in PARSERS[engine].items()}
    path = tmp_path / "cases.json"
    path.write_text(json.dumps([case for case, _ in made.values()]))
    python = Path(os.environ.get("ENGINES", ".engines"), f"{engine}-env/bin/python")
    quiet = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "HF_HUB_OFFLINE": "1", "SGLANG_USE_CPU_ENGINE": "1"}
    subprocess.run(
        [python, Path(__file__).with_name("parse_with.py"), engine, path], env=os.environ | quiet, check=True
    )

    for (name, (_, meanings)), parsed in zip(made.items(), json.loads(path.read_text()), strict=True):
        assert [meaning_of(*theirs) for theirs in parsed] == meanings, name
