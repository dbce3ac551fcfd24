"""Model families, with their real chat templates from the `trl` package and a token for each byte and each marker.

A reply's tool calls are written by the template itself, so no test spells a notation out.
"""

import importlib.util
import json
import re
from pathlib import Path
from typing import NamedTuple

from gym_adapters.engines import Chunk, TokenEngine

BAR = "\N{FULLWIDTH VERTICAL LINE}"
DEEPSEEK_END, DEEPSEEK_CALLS = f"<{BAR}end▁of▁sentence{BAR}>", f"<{BAR}tool▁calls▁begin{BAR}>"
TAGS = r"</?(?:think|tool_call|tool_response|arg_key|arg_value)>"
CONTROL = rf"<[|{BAR}](?!DSML)[^<>\s]+>|<\w+\|>|<(?:start|end)_of_turn>|\[/?[A-Z_]+\]|</?s>"
THINKING = {"enable_thinking": True}, {"enable_thinking": False}


class Family(NamedTuple):
    name: str
    template: str
    calls_begin: str = "<tool_call>"
    call_stop: str = "<|im_end|>"
    answer_stop: str = "<|im_end|>"
    reasoning: tuple[str, str] | None = None
    """Its opening and closing."""
    switch: tuple[dict, dict] = ({}, {})
    """The template's variables for reasoning on and off."""
    has_parallel_calls: bool = True
    answer_begins: str = ""


THINK = "<think>", "</think>"
LLAMA = {"calls_begin": '{"name"', "call_stop": "<|eot_id|>", "answer_stop": "<|eot_id|>", "has_parallel_calls": False}
GLM = {"call_stop": "<|observation|>", "answer_stop": "<|user|>", "reasoning": THINK, "switch": THINKING}
DEEPSEEK = {"call_stop": DEEPSEEK_END, "answer_stop": DEEPSEEK_END}
MISTRAL = {
    "calls_begin": "[TOOL_CALLS]",
    "call_stop": "</s>",
    "answer_stop": "</s>",
    "reasoning": ("[THINK]", "[/THINK]"),
}

FAMILIES = [
    Family("Qwen2.5", "qwen2_5"),
    Family("Qwen3", "qwen3", reasoning=THINK, switch=THINKING),
    Family("Qwen3-Coder", "qwen3_coder"),
    Family("Qwen3.5", "qwen3_5_think", reasoning=THINK, switch=THINKING),
    Family("Qwen3.6", "qwen3_6", reasoning=THINK, switch=THINKING),
    Family("Qwen3.8", "qwen3_8", reasoning=THINK, switch=THINKING),
    Family("Llama 3.1", "llama3_1", **LLAMA),
    Family("Llama 3.2", "llama3_2", **LLAMA),
    Family("Mistral Medium 3.5", "mistral_medium_3_5", **MISTRAL),
    Family("Mistral Large 4", "mistral_large_4", **MISTRAL),
    Family("GLM-4.5", "glm4moe", **GLM),
    Family("GLM-4.7", "glm4_7", **GLM),
    Family("GLM-5", "glm5", **GLM),
    Family("Nemotron 3 Nano", "nemotron_3_nano", reasoning=THINK, switch=THINKING),
    Family("Nemotron 3 Ultra", "nemotron_3_ultra", reasoning=THINK, switch=THINKING),
    Family("DeepSeek-V3-0324", "deepseekv3_v4", DEEPSEEK_CALLS, **DEEPSEEK),
    Family(
        "DeepSeek-V3.1", "deepseekv3_v5", DEEPSEEK_CALLS, **DEEPSEEK, reasoning=THINK, switch=({"thinking": True}, {})
    ),
    Family(
        "DeepSeek-V4.1", "deepseekv4_1_flash", f"<{BAR}DSML{BAR} calls>", **DEEPSEEK, reasoning=THINK, switch=THINKING
    ),
    Family("Gemma 3", "gemma3", call_stop="<end_of_turn>", answer_stop="<end_of_turn>"),
    Family(
        "Gemma 4",
        "gemma4_v5",
        "<|tool_call>",
        "<|tool_response>",
        "<turn|>",
        ("<|channel>thought\n", "<channel|>"),
        THINKING,
    ),
    Family(
        "gpt-oss",
        "gptoss",
        " to=functions.",
        "<|call|>",
        "<|return|>",
        ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant"),
        has_parallel_calls=False,
        answer_begins="<|channel|>final<|message|>",
    ),
]
BY_NAME = {family.name: family for family in FAMILIES}


def templates_folder():
    return Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"


def tokenizer_with(template, end="<|endoftext|>"):
    from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    inner = Tokenizer(models.BPE({letter: number for number, letter in enumerate(letters)}, []))
    inner.pre_tokenizer, inner.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    for pattern, is_special in ((CONTROL, True), (TAGS, False)):
        found = sorted(set(re.findall(pattern, template)))
        inner.add_tokens([AddedToken(marker, normalized=False, special=is_special) for marker in found])
    return PreTrainedTokenizerFast(tokenizer_object=inner, bos_token="<s>", eos_token=end, chat_template=template)


def tokenizer_of(family):
    return tokenizer_with((templates_folder() / f"{family.template}.jinja").read_text("utf-8"), family.answer_stop)


def written_calls(family, tokenizer, calls):
    """`calls` are pairs of a name and arguments. The text has no stop marker."""
    if family.template == "gemma3":  # Its template has no notation, so it is shown this one.
        lines = (json.dumps({"name": name, "arguments": arguments}) for name, arguments in calls)
        return "\n".join(f"<tool_call>\n{line}\n</tool_call>" for line in lines)
    spell = json.dumps if family.calls_begin == DEEPSEEK_CALLS else dict
    made = [
        {"id": f"abcdefgh{number}", "type": "function", "function": {"name": name, "arguments": spell(arguments)}}
        for number, (name, arguments) in enumerate(calls)
    ]
    messages = [{"role": "user", "content": "Begin."}, {"role": "assistant", "content": "", "tool_calls": made}]
    messages += [{"role": "tool", "tool_call_id": call["id"], "content": "Done."} for call in made]
    turn = tokenizer.apply_chat_template(messages, tokenize=False).partition("Begin.")[2]
    return family.calls_begin + turn.partition(family.calls_begin)[2].partition(family.call_stop)[0]


def written_reasoning(family, prompt, thought):
    """As a model goes on from this prompt, which may have opened or closed the reasoning already."""
    if not family.reasoning:
        return ""
    opening, closing = family.reasoning
    if prompt.rstrip().endswith(opening.strip()):
        return thought + closing
    is_closed = prompt.rstrip().endswith(closing) and not family.answer_begins
    return opening + thought + closing if thought and not is_closed else ""


class Speaker(TokenEngine):
    """It says `turns` in order. Each is a function of the prompt's text, or the reply's text with its stop marker."""

    def __init__(self, tokenizer, *turns):
        super().__init__(tokenizer, context_length=1 << 17)
        self.tokenizer, self.turns, self.prompts, self.replies = tokenizer, turns, [], []

    async def sample(self, sampling):
        turn = self.turns[len(self.prompts)]
        self.prompts.append(list(sampling.prompt_ids))
        text = turn if isinstance(turn, str) else turn(self.tokenizer.decode(sampling.prompt_ids))
        self.replies.append(ids := self.tokenizer.encode(text, add_special_tokens=False))
        yield Chunk(ids, [-0.5] * len(ids), finish="stop")

    def prompt(self, number):
        return self.tokenizer.decode(self.prompts[number])


def speaker(family, *turns, thought=""):
    """Each turn is an answer or a list of calls."""
    tokenizer = tokenizer_of(family)

    def saying(turn):
        if isinstance(turn, str):
            said = family.answer_begins + turn + family.answer_stop
        else:
            said = written_calls(family, tokenizer, turn) + family.call_stop
        return lambda prompt: written_reasoning(family, prompt, thought) + said

    return Speaker(tokenizer, *map(saying, turns))
