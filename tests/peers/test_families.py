"""Rollouts on the families' real chat templates. `GYM_WRITE_DOCS=1` rewrites the table in docs/families.md."""

import os
from pathlib import Path
from typing import Any

import httpx
import pytest

from gym_adapters import Resources, tool
from gym_adapters.asgi import model_app
from gym_core import SetupError, items
from support.families import BY_NAME, FAMILIES, Speaker, speaker, tokenizer_with
from support.harness import row, run_one

pytestmark = [pytest.mark.anyio, pytest.mark.smoke]

DOC = Path(__file__).parents[2] / "docs/families.md"
THOUGHT = "Let me see."
ONE = [("write", {"text": "hello"})]
TWO = [*ONE, ("write", {"text": "007", "line": 3})]
CODE = [("write", {"text": '    if a < b:\n\t\treturn "é\\n"  \n\n'})]
NESTED = [("write", {"text": "true", "options": {"tags": ["a b", "1", 2.5, None], "deep": {"on": False}}})]
ON_TOP = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
BELOW = "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"


class Editor(Resources):
    checkpoint_mode = "stateless"

    @tool
    def write(self, text: str, line: int = 0, options: dict[str, Any] | None = None) -> str:
        """Write text to the file."""
        return self.task.get("output", "Written.")

    def verify(self, response):
        return float(response.output_text == "Done.")


class Game(Resources):
    checkpoint_mode = "stateless"

    def respond(self, message):
        return self.task.get("output", "Again."), message == "Done."

    def verify(self, response):
        return 1


async def play(environment, engine, task=None, **sampling):
    outcome = await run_one(environment, engine, task, capture_tokens=True, sampling=sampling)
    assert outcome.reward == 1, outcome.failure or outcome.response.output
    trained = [
        token
        for one in outcome.training_rows()
        for token, mask in zip(one.token_ids, one.token_mask, strict=True)
        if mask
    ]
    assert sorted(trained) == sorted(token for reply in engine.replies for token in reply)
    return outcome


def calls_of(outcome):
    return [(call["name"], items.parsed_arguments(call["arguments"])) for call in outcome.response.tool_calls]


def thoughts_of(outcome):
    return {items.reasoning_text(item) for item in outcome.response.output if item["type"] == "reasoning"}


def with_variables(variables):
    return {"chat_template_kwargs": variables} if variables else {}


async def table_row(family):
    on, off = map(with_variables, family.switch)
    for calls in (ONE, TWO if family.has_parallel_calls else ONE, CODE, NESTED):
        outcome = await play(Editor, engine := speaker(family, calls, "Done."), **off)
        assert (calls_of(outcome), thoughts_of(outcome)) == (calls, set())
        assert "Write text to the file." in engine.prompt(0)
        assert engine.prompt(1).count("Written.") == len(calls)
    cells = [family.name, "yes", "yes" if family.has_parallel_calls else "no notation", "yes", "yes"]

    outcome = await play(Editor, speaker(family, ONE, "Done.", thought=THOUGHT), **on)
    assert (calls_of(outcome), thoughts_of(outcome)) == (ONE, {THOUGHT} if family.reasoning else set())
    cells.append("yes" if family.reasoning else "has none")

    for environment, first in ((Editor, ONE), (Game, "Hello.")):
        extends = []
        for thought, settings in ((THOUGHT, on), ("", off)):
            outcome = await play(environment, speaker(family, first, "Done.", thought=thought), **settings)
            extends.append("yes" if len(outcome.training_rows()) == 1 else "no")
        cells.append(" / ".join(extends) if family.reasoning else extends[1])
    return f"| {' | '.join(cells)} |"


async def test_the_table_in_the_docs_is_what_the_real_templates_give():
    rows = "\n".join([await table_row(family) for family in FAMILIES])
    head, rule, rest = DOC.read_text().partition("|---" * 8 + "|\n")
    generated = head + rule + rows + rest[rest.index("\n\n") :]
    if os.environ.get("GYM_WRITE_DOCS"):
        DOC.write_text(generated)
    assert DOC.read_text() == generated


each_family = pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.name)


@each_family
async def test_a_long_game_with_kept_reasoning_is_one_row(family):
    class Both(Editor, Game):
        pass

    engine = speaker(family, "One.", ONE, ONE, "", "Done.", thought=THOUGHT)
    extra = {"chat_template_kwargs": family.switch[0], "keep_reasoning": True}
    assert len((await play(Both, engine, **extra)).training_rows()) == 1
    assert (engine.prompt(4).count("Again."), engine.prompt(4).count("Written.")) == (2, 2)


@each_family
async def test_what_a_turn_adds_is_what_the_template_writes_for_the_whole_conversation(family):
    class Both(Editor, Game):
        pass

    engine = speaker(family, ONE, ONE, ONE, "One.", "Two.", ONE, "Done.")
    outcome = await play(Both, engine, **with_variables(family.switch[1]))
    history = [{"role": "user", "content": "Go."}, *outcome.response.output]
    afresh = speaker(family, "Done.")
    await play(Both, afresh, row(history[:-2]), **with_variables(family.switch[1]))
    # A template may add white space and empty reasoning to a past turn, and close it with another marker.
    spliced, whole = (
        "".join(text.split()).replace("<think></think>", "").replace("<|return|>", "<|end|>")
        for text in (engine.prompt(6), afresh.prompt(0))
    )
    assert spliced == whole


@each_family
async def test_markers_in_tasks_and_outputs_are_text(family):
    async def control_tokens(text):
        engine = speaker(family, ONE, "Done.")
        await play(Editor, engine, row(f"Go. {text}", output=f"Seen. {text}"))
        return engine, [token for token in engine.prompts[1] if token >= 256]

    engine, expected = await control_tokens("")
    markers = [token.content for token in engine.tokenizer.added_tokens_decoder.values() if '"' not in token.content]
    engine, found = await control_tokens("[" + "".join(markers) + "]")
    assert found == expected
    assert engine.prompt(1).count("".join(markers)) == 2


@each_family
async def test_system_messages_reach_the_model_wherever_they_stand(family):
    roles = ["system", "developer", "user", "user", "assistant", "developer", "user", "system"]
    engine = speaker(family, "Done.")
    await play(Editor, engine, row([{"role": role, "content": f"Text {n}."} for n, role in enumerate(roles)]))
    places = [engine.prompt(0).index(f"Text {n}.") for n in range(len(roles))]
    assert places == sorted(places)


@each_family
async def test_text_beside_a_call_stays_in_a_history_that_is_rendered_afresh(family):
    call = {"id": "call_1", "type": "function", "function": {"name": "write", "arguments": '{"text": "a"}'}}
    history = [
        {"role": "user", "content": "Go."},
        {"role": "assistant", "content": "One moment.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "call_1", "content": "Written."},
        {"role": "assistant", "content": "It is there."},
        {"role": "user", "content": "Thanks."},
    ]
    await play(Editor, engine := speaker(family, "Done."), row(history))
    assert engine.prompt(0).count("One moment.") == 1
    assert engine.prompt(0).index("One moment.") < engine.prompt(0).index("Written.")


async def test_text_beside_a_sampled_call_keeps_the_rollout_in_one_row():
    turn = 'One moment.\n{"name": "write", "parameters": {"text": "a"}}<|eot_id|>'
    engine = Speaker(speaker(BY_NAME["Llama 3.1"]).tokenizer, turn, turn, turn, "Done.<|eot_id|>")
    assert len((await play(Editor, engine)).training_rows()) == 1
    assert engine.prompt(3).count(turn) == 3


async def test_reasoning_that_the_template_opened_and_the_limit_cut_is_no_answer():
    engine = speaker(BY_NAME["Qwen3.5"], "Done.", thought="Done.")
    outcome = await run_one(Editor, engine, sampling={"max_output_tokens": 5})
    assert (outcome.reward, thoughts_of(outcome)) == (0, {"Done."})


@pytest.mark.parametrize(
    ("family", "settings", "remedy"),
    [
        ("DeepSeek-V3.1", with_variables({"enable_thinking": True}), "thinking"),
        ("gpt-oss", with_variables({"thinking": False}), "reasoning_effort"),
        ("Qwen3", {"reasoning_effort": "none"}, "enable_thinking"),
    ],
)
async def test_a_variable_that_the_template_lacks_is_refused(family, settings, remedy):
    outcome = await run_one(Editor, speaker(BY_NAME[family], "Done."), sampling=settings)
    assert f"It has {remedy}." in outcome.failure.message


async def prompt_for(family, **fields):
    """The prompt for a request to the model server's Messages API, or its refusal."""
    app = model_app(engine := speaker(BY_NAME[family], "Done."))
    client = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://model")
    async with app.router.lifespan_context(app), client:
        reply = await client.post("/v1/messages", json={"messages": [{"role": "user", "content": "Go."}], **fields})
    return engine.prompt(0) if reply.is_success else reply.json()["error"]["detail"]


@pytest.mark.parametrize("family", ["Qwen3", "Qwen3.8", "GLM-4.7", "Nemotron 3 Nano", "DeepSeek-V3.1", "Gemma 4"])
async def test_thinking_sets_the_templates_own_switch(family):
    on, off = [await prompt_for(family, chat_template_kwargs=variables) for variables in BY_NAME[family].switch]
    assert on != off
    assert await prompt_for(family, thinking={"type": "adaptive"}) == on
    assert await prompt_for(family, thinking={"type": "disabled"}) == off


async def test_thinking_where_the_template_has_no_such_switch():
    disabled = {"type": "disabled"}
    assert "cannot turn reasoning off" in await prompt_for("gpt-oss", thinking=disabled)
    assert await prompt_for("Qwen2.5", thinking=disabled) == await prompt_for("Qwen2.5", thinking={"type": "adaptive"})
    mistral = "Mistral Medium 3.5"
    assert await prompt_for(mistral, thinking=disabled) == await prompt_for(mistral, reasoning_effort="none")


async def test_a_switch_that_is_given_by_name_wins_over_thinking():
    off = with_variables({"enable_thinking": False})
    assert await prompt_for("Qwen3", thinking={"type": "adaptive"}, **off) == await prompt_for("Qwen3", **off)


def test_a_template_that_loses_the_task_is_refused():
    with pytest.raises(SetupError, match="leaves the user's message out"):
        Speaker(tokenizer_with("chatml"))


async def test_an_empty_move_is_a_turn():
    engine = speaker(BY_NAME["Qwen2.5"], "", "Done.")
    assert len((await play(Game, engine)).training_rows()) == 1


async def test_a_stop_token_that_opens_a_tools_output_does_not_close_a_move():
    engine = Speaker(speaker(BY_NAME["Gemma 4"]).tokenizer, "Hm<|tool_response>", "Done.<turn|>")
    await play(Game, engine, keep_reasoning=True)
    assert "Hm<|tool_response><turn|>\n<|turn>user" in engine.prompt(1)


@pytest.mark.parametrize("capture_tokens", [True, False])
async def test_calls_that_cannot_be_read_are_never_scored(capture_tokens):
    calls = "{% for call in m.tool_calls %}DO {{ call.function.name }} WITH {{ call.function.arguments }}{% endfor %}"
    engine = Speaker(tokenizer_with(ON_TOP + calls + BELOW), "DO write WITH {}<|im_end|>")
    with pytest.raises(SetupError, match=r"cannot be read.*--chat-template"):
        await run_one(Editor, engine, capture_tokens=capture_tokens)
    assert engine.prompts == []
