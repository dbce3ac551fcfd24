"""Grade-school word problems, with a calculator. Nothing carries over between steps, so it is stateless."""

import ast
import operator
import re
from collections.abc import Callable, Iterator
from decimal import Decimal
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from gym_adapters import Resources, ToolError, VerifierFixture, tool
from gym_core import Response

OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.UAdd: operator.pos,
    ast.USub: operator.neg,
}


def evaluate(node: ast.expr) -> float:
    """Arithmetic only, and in floats, so that no expression can run code or take long."""
    match node:
        case ast.Constant(value=int() | float() as number):
            return float(number)
        case ast.BinOp(left, op, right) if type(op) in OPERATORS:
            return float(OPERATORS[type(op)](evaluate(left), evaluate(right)))
        case ast.UnaryOp(op, operand) if type(op) in OPERATORS:
            return float(OPERATORS[type(op)](evaluate(operand)))
    raise ValueError("use only numbers, brackets and + - * / // % **")


# In this order, these turn LaTeX, Markdown and typography into plain text.
PLAIN_TEXT = [
    (r"[\u2212\u2013]", "-"),
    (r"\{,\}|,\\!", ","),
    (r"\{\.\}", "."),
    (r"\\[,;: ]|\\thinspace ?|[~\u00a0\u2009\u202f]", " "),
    (r"(?<=[0-9]) ?\* ?(?=[0-9])|\\times|\\cdot|\u00d7", " * "),
    (r"\\[dt]?frac ?([0-9]) ?([0-9])", r" \1/\2"),
    (r"\\[dt]?frac\{([0-9.,-]+)\}\{([0-9.,]+)\}", r" \1/\2"),
    (r"\^\{?\\circ\}?|\\(?:text[a-z]*|math[a-z]+|mbox|displaystyle|left|right|quad|boxed|fbox|pounds|euro)\b", " "),
    (r"\\approx|\u2248", "="),
    (r"\\?[$\u20ac\u00a3\u00a5\u20b9] ?|\b(?:USD|EUR|GBP|Rs\.?) ?|\\[!()\[\]%]|(?<! )\*+|\*+(?! )|[_`{}]", ""),
    (r"(?<=[0-9]):00\b", ""),
    (r"[ \t]+", " "),
]
SCALES = {"hundred": 100, "k": 10**3, "thousand": 10**3, "million": 10**6, "billion": 10**9}
WORDS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven", "twelve"]
DIGITS = r"(?:[0-9]{1,3}(?:,[0-9]{3}|[ ][0-9]{3}(?!/[0-9]))+(?![0-9])|[0-9]+)(?:\.[0-9]+)?|\.[0-9]+"
NUMBER = re.compile(
    rf"""(?<![\w^])(?P<minus>(?<!\))-)?
    (?:(?P<whole>[0-9]+)\ (?=[0-9]+/[0-9]))?
    (?P<digits>{DIGITS})(?:\ ?/\ ?(?P<divisor>{DIGITS}))?
    (?:\ ?(?P<scale>{"|".join(SCALES)})\b)?""",
    re.VERBOSE | re.IGNORECASE,
)
# After a number, these make it part of a sum, a range or a list of guesses.
GOES_ON = re.compile(
    r"""(?:\ ?[-+*/^x\u00f7]\ ?\(?|[.e(]|[:,]\ ?|\ (?:and|to)\ |\ )-?[0-9]
    | [^.0-9]*\b(?:or|maybe)\b[^.0-9]{0,20}[0-9]
    | \ ?(?:\\pi|\\sqrt|\\div|\\pm|[\u03c0\u221a\u00b2\u00b3])""",
    re.VERBOSE | re.IGNORECASE,
)
# Before a number, these say that it is not the answer.
DENIED = re.compile(r"(?:\bnot|n't|\bthan|\\sqrt|\\[dt]?frac|[\u221a<>]) ?\(?$", re.IGNORECASE)
ANNOUNCED = re.compile(
    r"""(?P<box>\\(?:boxed|fbox)\ ?\{) | (?P<marker>\#{4,}) | <answer>
    | \banswer[*_]*(?:\ is\b|\ ?[:=]|(?<=final\ answer)(?=[*_ ]*\n)|(?<=\#\ answer)(?=\n))""",
    re.VERBOSE | re.IGNORECASE,
)
LONGEST_STATEMENT = 400


def answer_in(text: str, *, is_whole: bool) -> Decimal | None:
    """The last answer that the text announces, or else the number that it ends on.

    The expected answer plays no part, so a reply gains nothing by holding many numbers.
    """
    for statement in statements_in(text):
        if re.search("[0-9]", statement):
            return stated_number(statement)
        if (word := statement.strip(" .!").lower()) in WORDS:
            return Decimal(WORDS.index(word))
    # The last number of a reply that was cut short is part of its working.
    return closing_number(text) if is_whole else None


def statements_in(text: str) -> Iterator[str]:
    """What follows each `####`, box or "the answer is", as plain text. The last comes first."""
    for found in reversed(list(ANNOUNCED.finditer(text))):
        rest = text[found.end() : found.end() + LONGEST_STATEMENT]
        if found["box"]:
            before = text[max(found.start() - LONGEST_STATEMENT, 0) : found.start()]
            other_guess = re.search(r"\\boxed\{[^\n]{0,60}\bor\b[^\n]{0,12}$", before)
            yield plain((other_guess[0] if other_guess else "") + in_braces(rest)).strip().replace("- ", "-")
            continue
        line, _, below = plain(rest).lstrip(" \r\n:").partition("\n")
        is_alone = not rest.partition("\n")[0].strip()
        if found["marker"] and is_heading(line.strip(), below):
            continue
        if not (is_alone and re.match(r"(?:step |[0-9]+[.)] )", line, re.IGNORECASE) and below.strip()):
            yield line.strip()


def is_heading(line: str, below: str) -> bool:
    """Markdown's headings begin with `####` too. They have words, and the working goes on below them."""
    if re.match(r"(?:step|part|day|case|method)\b", line, re.IGNORECASE):
        return True
    if not re.search("[0-9]", below) or line.strip(".").lower() in WORDS:
        return False
    return not re.fullmatch(rf"-?(?:{DIGITS})(?:/[0-9]+)?%?(?: [^\s0-9]*[^\s0-9:])?\.?", line)


def in_braces(text: str) -> str:
    """Up to the brace that closes an open one. Empty if none does."""
    depth = 1
    for at, letter in enumerate(text):
        depth += (letter == "{") - (letter == "}")
        if depth == 0:
            return text[:at]
    return ""


def stated_number(statement: str) -> Decimal | None:
    """The first number, or the result of the sum that it begins. None for several guesses or an unfinished sum."""
    first = NUMBER.search(statement)
    if first is None or DENIED.search(statement[: first.start()]):
        return None
    rest = statement[first.end() :]
    working, equals, result = rest.partition("=")
    is_remark = working.count("(") > working.count(")") or re.search(r"[.,;] |\b(?:since|because|as)\b", working)
    if equals and not is_remark:
        return stated_number(result)
    return None if GOES_ON.match(rest) else value_of(first)


def closing_number(text: str) -> Decimal | None:
    """In the last sentence with a number: the one in bold, or after an equals sign, or the only price, or the last."""
    sentences = re.split(r"\n|(?<=[.!?]) ", text)
    sentence = next((each for each in reversed(sentences) if re.search("[0-9]", each)), "")[-LONGEST_STATEMENT:]
    words = plain(re.sub(r"\([^()]*\)(?=[. ]*$)(?<!\\\))", "", sentence))  # Without a closing remark in brackets.
    words = words if NUMBER.search(words) else plain(sentence)
    numbers = list(NUMBER.finditer(words))
    is_label = re.fullmatch(r"[# ]*(?:step [0-9]+|[0-9]+[.)] )[^0-9]*", words, re.IGNORECASE)
    if not numbers or is_label or re.search(r"[0-9][^0-9]{0,20}\bor\b[^0-9]{0,12}[0-9]", words):
        return None
    bold = [each for each in sentence.split("**")[1::2] if re.search("[0-9]", each) and "step" not in each.lower()]
    if bold:
        return stated_number(plain(bold[-1]))
    if re.search("=.*[0-9]", words):
        return stated_number(words.rpartition("=")[2])
    if sentence.count("$") == 1 and (price := re.search(r"-?\\?\$-?[0-9].*", sentence)):
        return stated_number(plain(price[0]))
    return None if DENIED.search(words[: numbers[-1].start()]) else value_of(numbers[-1])


def plain(text: str) -> str:
    for pattern, replacement in PLAIN_TEXT:
        text = re.sub(pattern, replacement, text)
    return re.sub(r"(?<![\w)] )- (?=[0-9]+/[0-9])", "-", text)  # The sign of a LaTeX fraction.


def value_of(number: re.Match[str]) -> Decimal | None:
    digits, divisor = (Decimal(re.sub("[, ]", "", part)) for part in (number["digits"], number["divisor"] or "1"))
    if divisor == 0:
        return None
    value = (Decimal(number["whole"] or 0) + digits / divisor) * SCALES.get((number["scale"] or "").lower(), 1)
    return -value if number["minus"] else value


class Task(BaseModel):
    expected_answer: Decimal


class Gsm8K(Resources):
    checkpoint_mode = "stateless"
    checkpoint_verify = "replay"
    task: Task

    @tool
    def calculator(self, expression: str) -> str:
        """Work out an arithmetic expression, such as (16 - 3) * 2."""
        try:
            return f"{evaluate(ast.parse(expression.strip(), mode='eval').body):.15g}"
        except (SyntaxError, ValueError, TypeError, ArithmeticError, RecursionError, MemoryError) as error:
            raise ToolError(f"Cannot work that out: {error}") from None

    def verify(self, response: Response) -> dict[str, object]:
        answer = answer_in(response.output_text, is_whole=not response.truncated)
        return {"reward": answer == self.task.expected_answer, "answer": None if answer is None else f"{answer:f}"}


VERIFIER_FIXTURE = VerifierFixture(Gsm8K, Path(__file__).parent / "tests" / "verifier_cases.jsonl")
