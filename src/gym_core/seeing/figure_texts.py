"""A summary's figures in words, for the terminal and the report alike."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gym_core.rollout.breakdown import Breakdown
from gym_core.rollout.metrics import Summary
from gym_core.seeing.timeline import ProcessHistory

BREAKDOWN_HEADS = ("Tasks", "Scored", "Left out", "Mean reward", "pass@1")
_MOST_NAMED = 6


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
        figures.append(Figure(f"{rate:.3f}", f"{name}: {summary.pass_rule}" if name == "pass@1" else name))
    figures += [
        Figure(f"{summary.scored:,}", f"scored, of {summary.tasks:,} task{'' if summary.tasks == 1 else 's'}"),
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
        rows.append(("All pass", ", ".join(f"{name} {rate:.3f}" for name, rate in summary.pass_hat_k.items())))
    if summary.no_signal_share is not None:
        rows.append(("No signal", f"{summary.no_signal_share:.1%} of the groups have one reward in all their rollouts"))
    if summary.reward_components:
        rows.append(("Components", _named({name: f"{mean:.3f}" for name, mean in summary.reward_components.items()})))
    if summary.truncated:
        rows.append(("Truncated", f"{summary.truncated / summary.scored:.1%} ({_named(summary.truncated_by_reason)})"))
    if summary.tool_calls:
        text = f"{summary.tool_calls:,}, of which {summary.tool_errors / summary.tool_calls:.1%} gave an error"
        rows.append(("Tool calls", f"{text} ({_named(summary.tool_errors_by_name)})" if summary.tool_errors else text))
    if summary.input_tokens or summary.output_tokens:
        cost = "" if summary.cost is None else f", which cost {summary.cost:,.{2 if summary.cost >= 1 else 4}f}"
        rows.append(("Tokens", f"{summary.input_tokens:,} in and {summary.output_tokens:,} out{cost}"))
    return rows


def breakdown_rows(breakdown: Breakdown) -> list[tuple[str, ...]]:
    """Each has the field's value, and then a cell for each of `BREAKDOWN_HEADS`."""
    rows: list[tuple[str, ...]] = []
    for each in breakdown.slices:
        mean = "none" if each.mean_reward is None else f"{each.mean_reward:.3f}"
        mean += "" if each.standard_error is None else f" ± {each.standard_error:.3f}"
        passing = "" if each.pass_at_1 is None else f"{each.pass_at_1:.3f}"
        rows.append((_short(each.value), f"{each.tasks:,}", f"{each.scored:,}", f"{each.left_out:,}", mean, passing))
    return rows


def _named(values: Mapping[str, object]) -> str:
    named = [f"{_short(name)} {value}" for name, value in values.items()]
    more = [f"and {len(named) - _MOST_NAMED} more"] if len(named) > _MOST_NAMED else []
    return ", ".join(named[:_MOST_NAMED] + more)


def _short(text: str) -> str:
    line = " ".join(text.split())
    return line if len(line) <= 60 else f"{line[:59]}…"
