"""The closing summary of a run, for people, and what a stopped run says of its work."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gym_cli import output
from gym_cli.output import counted
from gym_core.rollout.breakdown import Breakdown
from gym_core.rollout.metrics import Summary
from gym_core.rollout.rewards import PassRule
from gym_core.rollout.server_metrics import ServerMetrics
from gym_core.seeing.figure_texts import BREAKDOWN_HEADS, breakdown_rows, further_figures, rates_text

if TYPE_CHECKING:
    from gym_adapters.evaluation.series import Series

_MOST_METRICS = 8


def summary_text(
    summary: Summary,
    recovery: Mapping[str, int],
    changes: Sequence[Mapping[str, Any]],
    paths: Mapping[str, str],
    of_server: ServerMetrics,
) -> str:
    training = f"{counted(summary.training_rows, 'row')}, {counted(summary.trained_tokens, 'sampled token')}"
    rows = [
        *score_rows(summary),
        *_server_rows(of_server, paths["metrics"]),
        ("Training", "training_rows" in paths and f"{training}, in {paths['training_rows']}"),
        ("Branching", _branching_text(summary)),
        *(("Untrainable", f"{count}: {reason}") for reason, count in list(summary.untrainable_by_reason.items())[:5]),
        ("Next", _next_step(summary)),
        ("Recovery", _recovery_text(recovery)),
        ("Changed", ", ".join(dict.fromkeys(change["setting"] for change in changes))),
        ("Results", paths["results"] + (f"; failures in {paths['failures']}" if summary.failed else "")),
    ]
    return "\n\n".join([output.table(rows), *map(_breakdown_text, summary.by)])


def saved_text(unit: str, journal: Path, series: "Series | None") -> str:
    """What a stopped run has saved, and where. The journal has each `unit`: a step, or a rollout that servers run."""
    if series is None:
        return f"Every finished {unit} is saved: run the same command to continue."
    in_journal = f"Every finished {unit} is in the journal {journal}"
    if series.has_saved_its_last:
        return f"{in_journal}, and the last checkpoint is {series}/{series.newest}: run the same command to continue."
    if series.newest:
        otherwise = f"it goes back to {series.newest}"
    elif series.has_none:
        otherwise = "it starts again, since no checkpoint is known there"
    else:
        otherwise = "it has only the checkpoints that were there before"
    return (
        f"No last checkpoint was saved to {series}. {in_journal}: run the same command to continue from that. "
        f"Without that file, as on another machine, {otherwise}."
    )


def score_rows(summary: Summary) -> list[tuple[str, str]]:
    mean = "none" if summary.mean_reward is None else f"{summary.mean_reward:.3f}"
    if summary.standard_error is not None:
        mean += f" ± {summary.standard_error:.3f} (standard error across {summary.tasks} tasks)"
    counts = {"scored": summary.scored, "of them truncated": summary.truncated, "masked": summary.masked}
    shown = [f"{count} {what}" for what, count in counts.items() if count]
    rows = [
        ("Mean reward", f"{mean}; {summary.shares}"),
        ("Pass rate", pass_text(summary.pass_at_k, summary.tasks_behind, summary.pass_rule) if summary.scored else ""),
        ("Rollouts", ", ".join([*shown, f"{summary.failed} failed"])),
        *further_figures(summary),
    ]
    for kind, count in summary.failures_by_kind.items():
        example = " ".join(summary.failure_examples[kind].split())[:400]
        rows.append(("Failures", f"{count} {kind}, such as {example}"))
        groups = [each for each in summary.failures_by_message if each["kind"] == kind]
        if groups and groups[0]["count"] < count:
            rows += [("", f"  {each['count']}: {' '.join(each['message'].split())[:160]}") for each in groups]
    return rows


def pass_text(rates: Mapping[str, float], tasks_behind: Mapping[str, int], rule: PassRule) -> str:
    if not rates:
        return "not known, since the rewards leave 0 to 1; --pass-threshold says which ones pass"
    text = rates_text(rates, tasks_behind)
    return text if rule in (PassRule(), PassRule(1.0)) else f"{text} ({rule})"


def _breakdown_text(breakdown: Breakdown) -> str:
    if breakdown.problem:
        return f"--by {breakdown.field}: {breakdown.problem}"
    rows = [(breakdown.field, *BREAKDOWN_HEADS), *breakdown_rows(breakdown)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _server_rows(of_server: ServerMetrics, file: str) -> list[tuple[str, str]]:
    if of_server.error:
        return [("Its metrics", "missing, since the server gave none; the same command asks again")]
    lines = [f"{name} {value:.6g}" for name, value in of_server.headline().items()]
    if len(lines) > _MOST_METRICS:
        lines[_MOST_METRICS:] = [f"and {len(lines) - _MOST_METRICS} more, in {file}"]
    return [("" if number else "Its metrics", line) for number, line in enumerate(lines)]


def _branching_text(summary: Summary) -> str:
    if summary.training_rows <= summary.trainable_seats:
        return ""
    mean = summary.training_rows / summary.trainable_rollouts
    return f"{mean:.2f} rows per rollout; if the template drops earlier reasoning, --keep-reasoning makes it one"


def _next_step(summary: Summary) -> str:
    steps = []
    if retried := summary.failed - summary.terminal:
        steps.append(f"the same command retries {retried}")
    if summary.terminal:
        steps.append(f"{summary.terminal} terminal: to retry, add --retry-failed resume (or resample)")
    return "; ".join(steps)


def _recovery_text(recovery: Mapping[str, int]) -> str:
    if not any(recovery.values()):
        return "not needed"
    templates = {
        "turns_saved": "spared {turns_saved} ({tokens_saved}) mid-episode",
        "rollouts_restored": "{rollouts_restored} went on from a checkpoint",
        "rollouts_kept": "{rollouts_kept} had already ended",
    }
    nouns = {"turns_saved": "turn", "tokens_saved": "token"}
    counts = {name: counted(count, nouns.get(name, "rollout")) for name, count in recovery.items()}
    return "; ".join(text.format(**counts) for name, text in templates.items() if recovery.get(name))
