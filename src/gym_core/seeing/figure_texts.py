"""A summary's figures in words, for the terminal and the report alike."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gym_core.rollout.breakdown import Breakdown
from gym_core.rollout.metrics import Summary
from gym_core.seeing.timeline import ProcessHistory

BREAKDOWN_HEADS = ("Tasks", "Scored", "Left out", "Mean reward", "pass@1")
_MOST_NAMED, _MOST_COMPONENTS = 6, 30


class Figure(NamedTuple):
    value: str
    meaning: str


def figures_of(summary: Summary, histories: Sequence[ProcessHistory], *, unscored: int) -> list[Figure]:
    """Those at the top of the report, in its order."""
    mean = "none" if summary.mean_reward is None else f"{summary.mean_reward:.3f}"
    meaning = "mean reward"
    if summary.standard_error is not None:
        mean += f" ± {summary.standard_error:.3f}"
        meaning += ", ± its standard error"
    figures = [Figure(mean, f"{meaning}; {summary.shares}")]
    for name, rate in summary.pass_at_k.items():
        meaning = f"{name}: {summary.pass_rule}" if name == "pass@1" else name
        figures.append(Figure(f"{rate:.3f}", meaning + _only(summary.tasks_behind.get(name), "task")))
    figures += [
        Figure(f"{summary.scored:,}", f"scored, of {_counted(summary.tasks, 'task')}"),
        Figure(f"{summary.failed:,}", "failed"),
        Figure(f"{summary.truncated:,}", "truncated"),
    ]
    if summary.masked:
        figures.append(Figure(f"{summary.masked:,}", "masked"))
    if unscored:
        figures.append(Figure(f"{unscored:,}", "without a reward"))
    if len(histories) > 1:
        spared = sum(each.notes[-1].reused_turns for each in histories)
        figures.append(Figure(f"{spared:,}", "turns spared by recovery"))
    return figures


def further_figures(summary: Summary) -> list[tuple[str, str]]:
    """A label and a text for each that this run has."""
    rows = []
    if summary.pass_hat_k:
        rows.append(("All pass", rates_text(summary.pass_hat_k, summary.tasks_behind)))
    if summary.no_signal_share is not None:
        rows.append(("No signal", f"{summary.no_signal_share:.1%} of the groups have one reward in all their rollouts"))
    if summary.reward_components:
        means = {
            name: f"{mean:.3f}{_only(summary.partial_components.get(name), 'rollout')}"
            for name, mean in summary.reward_components.items()
        }
        rows.append(("Components", _named(means, _MOST_COMPONENTS)))
    if summary.truncated:
        rows.append(("Truncated", f"{summary.truncated / summary.scored:.1%} ({_named(summary.truncated_by_reason)})"))
    if summary.tool_calls:
        text = f"{summary.tool_calls:,}, of which {summary.tool_errors / summary.tool_calls:.1%} gave an error"
        rows.append(("Tool calls", f"{text} ({_named(summary.tool_errors_by_name)})" if summary.tool_errors else text))
    if tokens := _tokens_text(summary):
        rows.append(("Tokens", tokens))
    return rows


def rates_text(rates: Mapping[str, float], tasks_behind: Mapping[str, int]) -> str:
    return ", ".join(f"{name} {rate:.3f}{_only(tasks_behind.get(name), 'task')}" for name, rate in rates.items())


def breakdown_rows(breakdown: Breakdown) -> list[tuple[str, ...]]:
    """Each has the field's value, and then a cell for each of `BREAKDOWN_HEADS`."""
    rows: list[tuple[str, ...]] = []
    for each in breakdown.slices:
        mean = "none" if each.mean_reward is None else f"{each.mean_reward:.3f}"
        mean += "" if each.standard_error is None else f" ± {each.standard_error:.3f}"
        passing = "" if each.pass_at_1 is None else f"{each.pass_at_1:.3f}"
        rows.append((_short(each.value), f"{each.tasks:,}", f"{each.scored:,}", f"{each.left_out:,}", mean, passing))
    return rows


def _tokens_text(summary: Summary) -> str:
    parts = []
    if summary.input_tokens or summary.output_tokens:
        parts.append(_spent(summary.input_tokens, summary.output_tokens, summary.cost))
        if summary.without_token_counts:
            parts.append(f"that leaves out {_counted(summary.without_token_counts, 'result')} with no counts")
    if summary.failed_input_tokens or summary.failed_output_tokens:
        spent = _spent(summary.failed_input_tokens, summary.failed_output_tokens, summary.failed_cost)
        parts.append(f"failed rollouts took {'another ' if parts else ''}{spent}")
    return "; ".join(parts)


def _spent(input_tokens: int, output_tokens: int, cost: float | None) -> str:
    price = "" if cost is None else f", which cost {cost:,.{2 if cost >= 1 else 4}f}"
    return f"{input_tokens:,} in and {output_tokens:,} out{price}"


def _only(count: int | None, noun: str) -> str:
    """After a figure that rests on fewer than all."""
    return "" if count is None else f" (only {_counted(count, noun)})"


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _named(values: Mapping[str, object], most: int = _MOST_NAMED) -> str:
    named = [f"{_short(name)} {value}" for name, value in values.items()]
    more = [f"and {len(named) - most} more"] if len(named) > most else []
    return ", ".join(named[:most] + more)


def _short(text: str) -> str:
    line = " ".join(text.split())
    return line if len(line) <= 60 else f"{line[:59]}…"
