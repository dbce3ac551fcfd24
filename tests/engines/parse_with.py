"""Runs in an engine's own Python: `parse_with.py ENGINE CASES.json` replaces the cases by its parsers' readings."""

import importlib
import json
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2] / "scripts/engines"))


def with_vllm(case, tokenizer):
    from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
    from vllm.parser import ParserManager

    request = ChatCompletionRequest(model="m", messages=[], tools=case["tools"], tool_choice="auto")
    kind = ParserManager.get_parser(case["calls_parser"], case["reasoning_parser"], enable_auto_tools=True)
    for reply in case["replies"]:
        parser = kind(tokenizer, request.tools, chat_template_kwargs=case["variables"])
        ids = tokenizer.encode(reply, add_special_tokens=False)
        reasoning, text, calls = parser.parse(reply, request, enable_auto_tools=True, model_output_token_ids=ids)
        yield reasoning, text, [(call.name, call.arguments) for call in calls or ()]


def with_sglang(case, tokenizer):

    from sglang.srt.entrypoints.openai.protocol import Tool
    from sglang.srt.function_call.function_call_parser import FunctionCallParser
    from sglang.srt.parser.reasoning_parser import ReasoningParser

    tools = [Tool(**tool) for tool in case["tools"]]
    for reply in case["replies"]:
        reasoning, text = None, reply
        if name := case["reasoning_parser"]:
            reasoning, text = ReasoningParser(name, False, case["is_open"] or None).parse_non_stream(reply)
        text, calls = FunctionCallParser(tools, case["calls_parser"], tokenizer).parse_non_stream(text)
        yield reasoning, text, [(call.name, call.parameters) for call in calls]


if __name__ == "__main__":
    engine, path = sys.argv[1:]
    importlib.import_module(f"{engine}_cpu")  # It stands in for the imports that need a GPU.
    from transformers import AutoTokenizer

    parse = {"vllm": with_vllm, "sglang": with_sglang}[engine]
    cases = json.loads(Path(path).read_text())
    parsed = [list(parse(case, AutoTokenizer.from_pretrained(case["tokenizer"]))) for case in cases]
    Path(path).write_text(json.dumps(parsed))
