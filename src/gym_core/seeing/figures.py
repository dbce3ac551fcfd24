"""The figures at the top of the report."""

from collections.abc import Sequence
from typing import NamedTuple

from gym_core.rollout.metrics import Summary
from gym_core.seeing.timeline import ProcessHistory


class Figure(NamedTuple):
    value: str
    meaning: str


def figures_of(summary: Summary, histories: Sequence[ProcessHistory], *, unscored: int) -> list[Figure]:
    """In the order in which the page shows them."""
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
