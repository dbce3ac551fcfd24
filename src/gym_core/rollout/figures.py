"""What a run's results say beside their reward: how they ended, how their tools did, and what they cost."""

from collections import Counter
from contextlib import suppress
from typing import Any, Self

from attrs import define, field, frozen

from gym_core import items, strict_json
from gym_core.model_call import Response
from gym_core.strict_json import JsonObject, finite

_MOST_NAMES = 200  # Names come from models and verifiers, so there may be no end to them.


@frozen
class Prices:
    """Of a million tokens, in any currency."""

    input: float
    output: float

    @classmethod
    def from_json(cls, stored: Any) -> Self | None:
        match stored:
            case {"input": int() | float() as of_input, "output": int() | float() as of_output}:
                return cls(of_input, of_output)
        return None

    def cost_of(self, input_tokens: int, output_tokens: int) -> float | None:
        """None where no token was counted: that does not make it free."""
        if not (input_tokens or output_tokens):
            return None
        return (input_tokens * self.input + output_tokens * self.output) / 1e6


@define
class Figures:
    input_tokens: int = 0
    output_tokens: int = 0
    without_token_counts: int = 0
    failed_input_tokens: int = 0
    failed_output_tokens: int = 0
    tool_calls: int = 0
    tool_errors: int = 0
    tool_errors_by_name: Counter[str] = field(factory=Counter)
    truncated_by_reason: Counter[str] = field(factory=Counter)
    _component_sums: dict[str, float] = field(factory=dict)
    _component_counts: Counter[str] = field(factory=Counter)

    def add_tokens(self, response: Response) -> None:
        """Also of a masked result: it has been paid for."""
        input_tokens, output_tokens = tokens_in(response)
        self.input_tokens += input_tokens
        self.output_tokens += output_tokens
        self.without_token_counts += not (input_tokens or output_tokens)

    def add_failed_tokens(self, said: Any) -> None:
        input_tokens, output_tokens = tokens_in(said)
        self.failed_input_tokens += input_tokens
        self.failed_output_tokens += output_tokens

    def add_scored(self, result: JsonObject, response: Response) -> None:
        if reason := truncation_of(response):
            _count(self.truncated_by_reason, reason)
        self._add_tool_calls(response)
        components = result.get("reward_components")
        for name, value in components.items() if isinstance(components, dict) else ():
            if (number := finite(value)) is not None and _count(self._component_counts, name):
                self._component_sums[name] = self._component_sums.get(name, 0.0) + number

    def component_means(self) -> dict[str, float]:
        """Each over the results that have it."""
        return {name: self._component_sums[name] / count for name, count in sorted(self._component_counts.items())}

    def partial_components(self, scored: int) -> dict[str, int]:
        """The number of results behind each mean that lacks some."""
        return {name: count for name, count in sorted(self._component_counts.items()) if count < scored}

    def _add_tool_calls(self, response: Response) -> None:
        names: dict[str, str] = {}
        output = response.get("output")
        for item in output if isinstance(output, list) else ():
            kind = item.get("type") if isinstance(item, dict) else None
            if kind == "function_call":
                self.tool_calls += 1
                names[str(item.get("call_id"))] = str(item.get("name"))
            elif kind == "function_call_output" and _is_an_error(item):
                self.tool_errors += 1
                _count(self.tool_errors_by_name, names.get(str(item.get("call_id")), "unknown"))


def tokens_in(response: Any) -> tuple[int, int]:
    """Its input and its output. A turn's input is the whole conversation, as providers bill it."""
    usage = response.get("usage") if isinstance(response, dict) else None
    counts = [usage.get(name) if isinstance(usage, dict) else 0 for name in ("input_tokens", "output_tokens")]
    input_tokens, output_tokens = (count if type(count) is int else 0 for count in counts)
    return input_tokens, output_tokens


def truncation_of(response: JsonObject) -> str | None:
    """Why it stopped early. Other programs' agents may say so only in the Responses API's own field."""
    reason = Response(response).truncated if isinstance(response.get("metadata"), dict) else None
    if not reason and isinstance(details := response.get("incomplete_details"), dict):
        reason = details.get("reason")
    return str(reason) if reason else None


def _is_an_error(output: items.Item) -> bool:
    """As bad arguments, an unknown tool and a `ToolError` are answered."""
    text = output.get("output")
    if isinstance(text, str) and text.startswith("{") and '"error"' in text:
        with suppress(ValueError):
            return bool(strict_json.loads(text).get("error"))
    return False


def _count(counter: Counter[str], name: str) -> bool:
    if name not in counter and len(counter) == _MOST_NAMES:
        return False
    counter[name] += 1
    return True
