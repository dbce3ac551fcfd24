"""Grade-school word problems, with a calculator. Nothing carries over between steps, so it is stateless."""

import ast
import operator
import re
from collections.abc import Callable
from decimal import Decimal
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from gym_adapters import Resources, ToolError, VerifierFixture, tool
from gym_core import Response

NUMBER = re.compile(r"(?:(?<![\w)])-\$?)?(?:[0-9]+(?:,[0-9]{3})*(?:\.[0-9]+)?|\.[0-9]+)")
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
        """The answer is the first number after the last `####`, or else the last number."""
        _, marker, ending = response.output_text.rpartition("####")
        numbers = NUMBER.findall(ending)
        answer = re.sub("[$,]", "", numbers[0 if marker else -1]) if numbers else None
        return {"reward": answer is not None and Decimal(answer) == self.task.expected_answer, "answer": answer}


VERIFIER_FIXTURE = VerifierFixture(Gsm8K, Path(__file__).parent / "tests" / "verifier_cases.jsonl")
