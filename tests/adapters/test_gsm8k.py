"""The GSM8K verifier reads the number that a reply gives as its answer, and no other."""

from decimal import Decimal

import pytest

from gym_adapters.bundled.resources_servers.gsm8k.app import answer_in
from gym_core import ModelReply, items
from support.cases import few_or_all
from support.harness import bundled, in_turn, row, run_one

HEADED = "#### Step 1: Pens\n3 * 3 = 9\n\n#### Step 2: Cost\n9 * 2 = 18\n\n"
ANSWERS = {
    "18": [
        "18",
        "#### 18.",
        "####18",
        "#### **18**",
        "**#### 18**",
        "####\n18",
        "18 ####",
        "#### 18 ####",
        "#### $18.00",
        "#### 18%",
        "#### €18",
        "#### 18/day",
        "#### 18 cm^2",
        "#### 18 m²",
        "#### 18 dollars for 2 days",
        "#### 18 (9 * 2 = 18)",
        "#### 9 * 2 = 18",
        "#### 9*2=18",
        "#### 3 * (2 + 4) = 18",
        "#### 36/2",
        "#### The total is 18",
        "#### 18\n\nI checked it 2 times.",
        "#### 18 dollars\r\n\r\nI checked it 2 times.",
        "#### 18. That is all.",
        "#### Final Answer: 18",
        "#### Final Answer\n\nShe makes **$18** in 2 days.",
        "### Answer\n18 eggs in 2 days",
        "**Final Answer:** 18 eggs, from 2 hens",
        "**Answer**: $18",
        "#### 17\nNo, wait. The final answer is 18.",
        "The answer is 18, since 20 - 2 = 18.",
        "The answer is:\n\\[\n18\n\\]",
        "<answer>18</answer> 2",
        r"\boxed{18 \text{ cm}^2}",
        r"\boxed{\textbf{18}}",
        r"\boxed{\$18}, over 2 days",
        r"\boxed{18\%}",
        r"\boxed{18^\circ}",
        r"\boxed{x = 18}",
        r"\boxed{\dfrac{36}{2}}",
        r"First \boxed{9}, and then \boxed{18}.",
        r"So \(9 \times 2 = 18\).",
        "She makes **18** dollars in 2 days.",
        "She makes $18 in 2 days.",
        "She has 18 eggs (2 are brown).",
        "So 9 * 2 = 18 eggs in 3 days.",
        HEADED,
        HEADED + "The answer is **18**.",
        "#### 1. Pens\n3 * 3 = 9\n#### 2. Cost\nThat makes 18.",
        "#### 2 kinds of pen\nEach has 9, so there are 18.",
        "#### Cost of 2 pens\nIt is 18.",
    ],
    "1250": [
        r"$\boxed{1{,}250}$",
        r"#### $\$1{,}250$",
        r"\boxed{1,\!250}",
        r"\boxed{1\,250}",
        "#### 1 250",
        "It is 1\u202f250.",
        "#### 1.25k",
        "#### $1,250/year",
        "#### 2,500/2",
    ],
    "1500000": ["#### $1.5 million", "It is 1,500,000."],
    "-5": ["#### -5", "#### \u22125", "#### -$5", "#### $-5", r"\boxed{-\$5}", r"\boxed{- 5}", "It is -5°C."],
    "2.5": ["#### 2.50.", "#### 5/2", "#### 2 1/2", r"\boxed{2\frac{1}{2}}", r"\boxed{\frac52}"],
    "-0.5": [r"#### $-\frac{1}{2}$", "#### -.5"],
    "3": ["The answer is three.", "#### 3:00 pm"],
}
NO_ANSWERS = [
    "",
    "#### 18 or 19",
    "#### 18 dollars, or maybe 19",
    "#### 17, 18, 19",
    "#### 17 18 19",
    "#### 18-20",
    "#### between 18 and 20",
    "#### 18 + 2",
    "#### 18,5",
    "#### 18:30",
    "#### 18e3",
    "#### 1/0",
    "The answer is not 18.",
    "It is either 17 or 18.",
    "It is more than 18.",
    r"\boxed{17} or \boxed{18}",
    r"\boxed{18^2}",
    r"\boxed{18\pi}",
    r"\boxed{\sqrt{18}}",
    r"\boxed{\frac{18}{x}}",
    "#### Step 2: Cost",
]


@pytest.mark.parametrize(("said", "number"), [(said, number) for number, ways in ANSWERS.items() for said in ways])
def test_the_answer_is_read_however_it_is_written(said, number):
    assert answer_in(said, is_whole=True) == Decimal(number)


@pytest.mark.parametrize("said", NO_ANSWERS)
def test_guesses_and_unfinished_sums_are_no_answer(said):
    assert answer_in(said, is_whole=True) is None


@pytest.mark.anyio
@pytest.mark.parametrize(("said", "reward"), [("So 9 * 2 = 18, and then", 0), ("#### 18\nTo check, 3", 1)])
async def test_a_reply_that_was_cut_short_counts_only_with_an_announced_answer(said, reward):
    cut = ModelReply(output=[items.assistant_message(said)], incomplete="max_output_tokens")
    assert (await run_one(bundled("gsm8k")[0], in_turn(cut), row(expected_answer="18"))).reward == reward


@pytest.mark.timeout(60)
@few_or_all("repeats", 2_000, 20_000)
@pytest.mark.parametrize("piece", ["9", "1,000", "#", "#### ", r"\boxed{", "1=", "(", "*", " ", "answer is "])
def test_a_reply_that_repeats_itself_to_the_limit_is_graded(piece, repeats):
    assert answer_in(piece * repeats, is_whole=True) != 18
